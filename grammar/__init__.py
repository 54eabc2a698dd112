"""This package reads and formats documents, both `.tl` and JSON."""
