"""The typed dataflow graph that every document becomes."""
