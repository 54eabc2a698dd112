"""Bounds that keep a mistaken document from hanging the compiler. Each is far above real use.

Past a limit, the refusal is `limit_exceeded`. A size, a depth of nesting or a count of points is refused at once. The
other limits are refused when they are reached. The rest of the document is then not checked.
Once compiling has taken two seconds, a terminal shows its progress.

The bytes for compiling are how much the process has grown since compiling began, so they also bound sizes that
multiply, such as rows times points. The process may use the least of the machine's memory, its container's and
`ulimit`'s. [Performance](performance.md#limits) has the times.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import psutil

from tracelang.errors import Span, TracelangError, refusal

_CONTAINER_CAPS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SECONDS_BETWEEN_LOOKS, _SECONDS_BEFORE_PROGRESS = 0.01, 2
_SMALL_BYTES = 1 << 20


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, amount: int, span: Span | None = None) -> None:
        if amount > self.most:
            raise self.refusal(span)

    def refusal(self, span: Span | None = None) -> TracelangError:
        message = f"There is a limit of {self.most:,} {self.what}, and this is past it."
        remedy = "Make it smaller, or split the experiment into several documents."
        return refusal("limit_exceeded", message, remedy, span, limit=self.most)


DOCUMENT_BYTES = Limit(2_000_000, "bytes in a document")
NESTING = Limit(100, "levels of nested expressions, calls or imports")
CELL_NESTING = Limit(100, "levels of lists and objects in a table")
LIST_LENGTH = Limit(1_000_000, "items in a list, or characters in a string")
NESTED_ITEMS = Limit(20_000_000, "items in a list and the lists inside it")
PARTS = Limit(10_000, "parts in one position, or featurizers in one stack")
INTEGER_BITS = Limit(64, "bits in an integer")
SWEEP_POINTS = Limit(2_000_000, "sweep points in one value")
STEPS = Limit(2_000_000, "expressions evaluated, not counting sweep points")
VISITS = Limit(300_000_000, "visits to list items and rows while compiling")
GRAPH_NODES = Limit(10_000_000, "nodes in the graph")
TABLE_ROWS = Limit(5_000_000, "rows in a table")
RANDOM_TOKENS = Limit(20_000_000, "tokens from one `random_tokens`")
PARAMETERS = Limit(101_000_000, "numbers in one `param` or `identity`")
VALUE_SIZE = Limit(250_000_000_000, "numbers in one row of a value, which is a terabyte")
SAVED_LINES = Limit(50_000_000, "lines in a saved table")
ERRORS = Limit(1_000, "errors in a document, after which the rest is not checked")
MEMORY = Limit(8_000_000_000, "bytes for compiling, or if that is less, 60% of the memory that the process may use")


class _Usage:
    """The memory, visits and time that one compilation has used."""

    def __init__(self) -> None:
        self.memory = Limit(min(MEMORY.most, _usable_memory() * 6 // 10), "bytes for compiling on this machine")
        self.process, self.visits, self.progress = psutil.Process(), 0, ""
        self.bytes_at_start = self.process.memory_info().rss
        self.started = self.last_look = time.monotonic()

    def look(self, coming: int) -> None:
        self.last_look, grown = time.monotonic(), self.process.memory_info().rss - self.bytes_at_start
        self.memory.check(grown + coming)
        seconds = int(self.last_look - self.started)
        if seconds >= _SECONDS_BEFORE_PROGRESS:
            self.show(f"Compiling: {seconds} s, {grown / 1e9:.1f} of at most {self.memory.most / 1e9:.1f} GB")

    def show(self, progress: str) -> None:
        if progress != self.progress and sys.stderr.isatty():
            print(f"\r{progress:{len(self.progress)}}\r", end="", file=sys.stderr, flush=True)
            self.progress = progress


_USAGE: ContextVar[_Usage | None] = ContextVar("usage", default=None)


@contextmanager
def enforced() -> Iterator[None]:
    """Applies the limits on memory and visits to the work inside. A nested use counts towards the outer one."""
    usage = _USAGE.get() or _Usage()
    token = _USAGE.set(usage)
    try:
        yield
    finally:
        _USAGE.reset(token)
        usage.show("")


def check_memory(coming: int = 0) -> None:
    """Refuses if the process has grown too much, or would with `coming` more bytes. It is cheap enough for a loop."""
    usage = _USAGE.get()
    if usage and (coming > _SMALL_BYTES or time.monotonic() - usage.last_look > _SECONDS_BETWEEN_LOOKS):
        usage.look(coming)


def memory_refusal() -> TracelangError:
    """The refusal for a `MemoryError`, which comes first if the process was nearly full when compiling began."""
    return (_USAGE.get() or _Usage()).memory.refusal()


def count_visits(visits: int) -> None:
    """Bounds work that takes time and keeps no memory, such as searching a long list again and again."""
    if usage := _USAGE.get():
        usage.visits += visits
        VISITS.check(usage.visits)


def forget_visits() -> None:
    if usage := _USAGE.get():
        usage.visits = 0


def _usable_memory() -> int:
    caps = [int(psutil.virtual_memory().total)]
    if sys.platform != "win32":
        import resource

        caps += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_CAPS:
        with suppress(OSError, ValueError):  # there is no container, or its cap is `max`
            caps.append(int(Path(path).read_bytes()))
    return min(cap for cap in caps if cap > 0)
