"""Joins the compiler to the runtime: compiles a document, runs it, and records what ran."""

# Imports and a sweep's graph make millions of objects that all live on. Python's usual thresholds would have its
# cycle collector visit them again and again.
COLLECTOR_THRESHOLDS = (200_000, 10, 10)
