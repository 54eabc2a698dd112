"""Turns results into the files that a document declares."""
