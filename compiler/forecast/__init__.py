"""Refuses a graph that cannot fit, from a sample of its points, long before building it would show that."""
