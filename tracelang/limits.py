"""Bounds that keep a mistaken document from hanging the compiler. Each is far above real use.

Past a limit, the refusal is `limit_exceeded`. The bytes for compiling are an estimate, added up before each list, text,
table, prompt and sweep point is made, so they also bound sizes that multiply, such as rows times points. The process
may use the least of the machine's memory, its container's and `ulimit`'s.

A loop or a call that is certain to pass the limit on expressions, bytes or visits is refused before it starts. So is
the rest of a loop or a sweep whose first rounds show that it would need twenty times the bytes or the visits, and a
graph that a sample of its points shows to be too large. Anything else is refused when it reaches the limit.
[Performance](performance.md#limits) has the times.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tracelang.errors import Span, refusal

T = TypeVar("T")


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, amount: int, span: Span | None = None) -> None:
        if amount > self.most:
            raise refusal(
                "limit_exceeded",
                f"There is a limit of {self.most:,} {self.what}, and this is past it.",
                "Make it smaller, or split the experiment into several documents.",
                span,
                limit=self.most,
            )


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
PARAMETERS = Limit(101_000_000, "numbers in one `param`")
SAVED_LINES = Limit(50_000_000, "lines in a saved table")
ERRORS = Limit(1_000, "errors in a document, after which the rest is not checked")
MEMORY = Limit(8_000_000_000, "bytes for compiling, or if that is less, 60% of the memory that the process may use")


@dataclass(slots=True)
class _Budget:
    memory: Limit
    size: int = 0
    visits: int = 0


_BUDGET: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def budget(memory: int) -> Iterator[None]:
    """Adds up what is spent inside, since sizes that are each within their limit can multiply past any machine."""
    most = min(MEMORY.most, memory * 6 // 10)
    token = _BUDGET.set(_BUDGET.get() or _Budget(Limit(most, "bytes for compiling on this machine")))
    try:
        yield
    finally:
        _BUDGET.reset(token)


def bytes_left() -> int:
    own = _BUDGET.get()
    return MEMORY.most if own is None else own.memory.most - own.size


class Apart:
    """A small budget of its own, for work that is thrown away."""

    def __init__(self) -> None:
        self._own = _Budget(Limit(min(bytes_left() // 6, 1 << 28), "bytes for a sample"))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _BUDGET.set(self._own)
        try:
            yield
        finally:
            _BUDGET.reset(token)


def spend(size: int = 0, visits: int = 0) -> None:
    """Called before the work, with roughly the bytes that it keeps and the items that it looks at."""
    own = _BUDGET.get()
    if own is not None:
        size, visits = own.size + size, own.visits + visits
        if size > own.memory.most or visits > VISITS.most:
            own.memory.check(size)
            VISITS.check(visits)
        own.size, own.visits = size, visits


def foresee(size: int, visits: int, span: Span | None) -> None:
    """Refuses now what is certain to spend this much more."""
    own = _BUDGET.get()
    if own is not None:
        own.memory.check(own.size + size, span)
        VISITS.check(own.visits + visits, span)


def paced(items: Iterable[T], count: int) -> Iterator[T]:
    """The items of a loop, which is refused early if at its present rate it would spend many times the budget.

    The first rounds often do work that later ones share. So the rate is that of the latter half of the rounds so
    far, and counts only once that half has itself spent a fair part of the budget.
    """
    return itertools.chain.from_iterable(_doubling(iter(items), count))


def _doubling(rest: Iterator[T], count: int) -> Iterator[Iterator[T]]:
    own = _BUDGET.get()
    yield itertools.islice(rest, 2)
    done = 2
    while own is not None and 2 * done < count:
        before = own.size, own.visits
        yield itertools.islice(rest, done)
        for limit, spent in ((own.memory, own.size - before[0]), (VISITS, own.visits - before[1])):
            if 40 * spent > limit.most:
                limit.check(spent * count // done // 20)
        done *= 2
    yield rest
