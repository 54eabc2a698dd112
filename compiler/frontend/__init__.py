"""Evaluates a document's syntax into the IR, expanding sweeps and checking types as it goes."""
