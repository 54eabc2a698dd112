"""This package turns both JSON formats into the IR, with the same functions that evaluate `.tl`."""
