"""This package reads the two JSON formats, validates them and expands their sweeps."""
