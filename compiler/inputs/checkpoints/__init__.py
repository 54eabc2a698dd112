"""Reads a checkpoint's config, tokenizer and chat template. It never loads weights."""
