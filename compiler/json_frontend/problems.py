"""Gathers what is wrong with one sweep point, going on after each refusal so that every problem is reported."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from tracelang.compiler.frontend.context import Context
from tracelang.compiler.frontend.evaluator import AlreadyReported
from tracelang.errors import TracelangError, refusal, suggest
from tracelang.grammar.json_parser import FieldPath
from tracelang.grammar.json_sweeps import SweepPoint


class Problems:
    def __init__(self, point: SweepPoint):
        self.point = point
        self.errors: list[TracelangError] = []
        self._refused: set[FieldPath] = set()

    def add(self, path: FieldPath, error: TracelangError, *, of_key: bool = False) -> None:
        error.span = self.point.span(path, of_key=of_key)
        self.errors.append(error)
        self._refused.update(path[:length] for length in range(len(path) + 1))

    def skip_if_refused(self, path: FieldPath) -> None:
        """What holds a refused field is not compiled, and neither is what needs it."""
        if path in self._refused:
            raise AlreadyReported

    @contextmanager
    def at(self, ctx: Context, path: FieldPath, *, of_key: bool = False) -> Iterator[None]:
        """Nodes made inside, and refusals raised there, belong to this field."""
        outer, span = ctx.span, self.point.span(path, of_key=of_key)
        ctx.span = span
        try:
            yield
        except TracelangError as error:
            error.span = error.span or span
            raise
        finally:
            ctx.span = outer

    @contextmanager
    def attempt(self, ctx: Context, path: FieldPath, *, of_key: bool = False) -> Iterator[None]:
        """Like `at`, and a refusal is recorded and goes no further."""
        try:
            with self.at(ctx, path, of_key=of_key):
                yield
        except TracelangError as error:
            self.errors.append(error)
        except AlreadyReported:
            if not self.errors:  # a part must never be left out in silence
                raise
        except RecursionError:
            message = "This depends on too long a chain of reads and models."
            self.add(path, refusal("limit_exceeded", message, "Break the chain with a step's `outputs`."))


def unknown_name(name: str, known: Collection[str], noun: str) -> TracelangError:
    remedy = suggest(name, known) if known else "Declare it first."
    return refusal("unknown_name", f"There is no {noun} `{name}`.", remedy, name=name, known=list(known))
