"""Techniques written in .tl."""
