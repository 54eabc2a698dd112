"""Turns both JSON formats into the IR, through the same operations that evaluate `.tl`."""
