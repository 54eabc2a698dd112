"""How much memory this process may use."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracelang import limits

_CONTAINER_CAPS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@contextmanager
def memory_budget() -> Iterator[None]:
    """What is compiled inside is refused before it would use up this machine's memory."""
    with limits.budget(_usable_memory()):
        yield


def _usable_memory() -> int:
    """In bytes: the least of the machine's memory, the container's and `ulimit`'s."""
    caps = [sys.maxsize]
    if sys.platform != "win32":
        import resource

        caps.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        caps += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_CAPS:
        with suppress(OSError, ValueError):  # no container, or `max`
            caps.append(int(Path(path).read_bytes()))
    return min(cap for cap in caps if cap > 0)
