"""Settings for the command as a process of its own. A program that imports Tracelang gets none of them."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tracelang.driver import COLLECTOR_THRESHOLDS

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_memory() -> None:
    """glibc hands a freed activation back to the system, and the next block would fault every page of it in again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@contextmanager
def own_process() -> Iterator[None]:
    gc.set_threshold(*COLLECTOR_THRESHOLDS)
    _keep_freed_memory()
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # or it looks for them in every installed package
    yield
    gc.freeze()  # the system takes the memory back far sooner than a last collection would


def run() -> NoReturn:
    with own_process():
        from tracelang.cli.main import main

        status = main()
    sys.exit(status)
