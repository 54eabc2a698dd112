"""Gathers what is wrong with one sweep point, going on after each refusal so that every problem is reported."""

from collections.abc import Callable, Collection, Mapping

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.evaluator import AlreadyReported
from tracelang.errors import Span, TracelangError, refusal, suggest
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.plan import Part
from tracelang.grammar.json_format.sweeps import SweepPoint


class Problems:
    def __init__(self, point: SweepPoint):
        self.point, self.spans = point, point.sweeps.spans
        self.errors: list[TracelangError] = []
        self._refused: set[FieldPath] = set()

    def add(self, path: FieldPath, error: TracelangError, *, of_key: bool = False) -> None:
        error.span = self.point.span(path, of_key=of_key)
        self.errors.append(error)
        self._refused.update(path[:length] for length in range(len(path) + 1))

    def skip_if_refused(self, part: Part, *steps: str) -> None:
        """What holds a refused field is not compiled, and neither is what needs it."""
        if self._refused and part.path(*steps) in self._refused:
            raise AlreadyReported

    def at(self, ctx: Context, path: FieldPath, *, of_key: bool = False) -> "_At":
        """Nodes made inside, and refusals raised there, belong to this field."""
        return _At(self, ctx, path, of_key)

    def attempt(self, ctx: Context, path: FieldPath, *, of_key: bool = False) -> "_Attempt":
        """Like `at`, and a refusal is recorded and goes no further."""
        return _Attempt(self, ctx, path, of_key)

    def attempt_each(self, ctx: Context, parts: Mapping[str, Part], make: Callable[[str], object]) -> None:
        """`attempt`, for a `make` that says itself where its nodes belong. Only a refusal then needs the field."""
        for name, part in parts.items():
            try:
                make(name)
            except (TracelangError, AlreadyReported, RecursionError):
                with self.attempt(ctx, part.path()):
                    raise


class _At:
    """A class, since `contextmanager` costs several times as much and each point enters dozens of these."""

    __slots__ = ("_ctx", "_outer", "_path", "_problems", "_span")

    def __init__(self, problems: Problems, ctx: Context, path: FieldPath, of_key: bool):
        self._problems, self._ctx, self._path, self._outer = problems, ctx, path, ctx.span
        self._span = problems.spans.get((path, of_key)) or problems.point.span(path, of_key=of_key)

    def __enter__(self) -> Span:
        self._ctx.span = self._span
        return self._span

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._ctx.span = self._outer
        if isinstance(error, TracelangError):
            error.span = error.span or self._span


class _Attempt(_At):
    __slots__ = ()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:  # type: ignore[override]
        if error is None:
            self._ctx.span = self._outer
            return False
        _At.__exit__(self, kind, error, traceback)
        problems = self._problems
        if isinstance(error, TracelangError):
            problems.errors.append(error)
        elif isinstance(error, RecursionError):
            message = "This depends on too long a chain of reads and models."
            problems.add(self._path, refusal("limit_exceeded", message, "Break the chain with a step's `outputs`."))
        else:
            return isinstance(error, AlreadyReported) and bool(problems.errors)  # never leave a part out in silence
        return True


def unknown_name(name: str, known: Collection[str], noun: str) -> TracelangError:
    remedy = suggest(name, known) if known else "Declare it first."
    return refusal("unknown_name", f"There is no {noun} `{name}`.", remedy, name=name, known=list(known))
