"""Runs a program, and writes its saves."""
