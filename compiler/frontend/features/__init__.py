"""Featurizers and sparse autoencoders."""
