"""Keeps Python's cycle collector from walking a large graph again and again. Nodes form no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_OBJECTS = 500_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """Only for work that leaves few cycles behind: they stay in memory until it ends."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()  # this pair moves them to the oldest generation without a visit
            gc.unfreeze()
        gc.enable()
