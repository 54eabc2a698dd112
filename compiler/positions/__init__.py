"""The required pass that turns a position into each row's token indices.

Its entry point is `resolve_positions.resolve_positions`, and `position.py` holds the value that it takes.
"""
