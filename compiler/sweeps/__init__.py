"""The required pass that expands sweeps to their points. Its entry point is `expand_sweeps.expand_sweeps`.

`axes.py` makes the axis of a `sweep` statement, and `swept.py` holds the values that vary along axes.
`symbolic.py` lets a sweep over heads or units go unexpanded.
"""
