"""The `tracelang` command's entry point, with settings for the whole process. The Python API applies none of them."""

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
    """Stops glibc from returning freed activations to the system, since the next block needs the pages again."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@contextmanager
def own_process() -> Iterator[None]:
    gc.set_threshold(*COLLECTOR_THRESHOLDS)
    _keep_freed_memory()
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # pydantic would search every installed package
    yield
    gc.freeze()  # skips the slow last collection, since the process is about to end


def run() -> NoReturn:
    with own_process():
        from tracelang.cli.main import main

        status = main()
    sys.exit(status)
