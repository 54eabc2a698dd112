"""The command as a process of its own, which can leave to the system what Python would tidy slowly."""

import gc
import sys
from typing import NoReturn


def run() -> NoReturn:
    # Imports and a sweep's graph make millions of objects that all live on, and the usual collector revisits them.
    gc.set_threshold(200_000, 10, 10)
    from tracelang.cli.main import main

    status = main()
    gc.freeze()
    sys.exit(status)
