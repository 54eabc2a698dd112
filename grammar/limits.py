"""Bounds that keep a mistaken document from hanging the compiler. Each is far above real use."""

from typing import NamedTuple

from tracelang.errors import Span, refusal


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
LIST_LENGTH = Limit(1_000_000, "items in a list, or characters in a string")
INTEGER_BITS = Limit(64, "bits in an integer")
SWEEP_POINTS = Limit(2_000_000, "sweep points in one value")
STEPS = Limit(2_000_000, "expressions evaluated, not counting sweep points")
GRAPH_NODES = Limit(10_000_000, "nodes in the graph")
TABLE_ROWS = Limit(5_000_000, "rows in a table")
SAVED_LINES = Limit(50_000_000, "lines in a saved table")
