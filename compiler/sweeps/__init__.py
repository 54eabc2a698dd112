"""The required pass that expands sweeps to their points."""
