"""Builds runs from their prompts and writes, and reads places from them."""
