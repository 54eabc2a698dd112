"""Collects the errors of one sweep point. Checking goes on after each, so that all are reported at once."""

from collections.abc import Callable, Collection, Mapping

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.evaluator import AlreadyReported
from tracelang.errors import Span, TracelangError, refusal, suggest
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.plan import Part
from tracelang.grammar.json_format.sweeps import SweepPoint
from tracelang.models.components import COMPONENTS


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
        """Raises `AlreadyReported` if the part has a refused field, which skips it and whatever depends on it."""
        if self._refused and part.path(*steps) in self._refused:
            raise AlreadyReported

    def at(self, ctx: Context, path: FieldPath, *, of_key: bool = False) -> "_At":
        """Returns a context manager that gives this field's span to the nodes and refusals made inside it."""
        return _At(self, ctx, path, of_key)

    def attempt(self, ctx: Context, path: FieldPath, *, of_key: bool = False) -> "_Attempt":
        """Works like `at`, but records a refusal and does not raise it."""
        return _Attempt(self, ctx, path, of_key)

    def attempt_each(self, ctx: Context, parts: Mapping[str, Part], make: Callable[[str], object]) -> None:
        """Calls `make` for each part, and records any refusal as `attempt` does. `make` sets its nodes' spans."""
        for name, part in parts.items():
            try:
                make(name)
            except (TracelangError, AlreadyReported, RecursionError):
                with self.attempt(ctx, part.path()):
                    raise


class _At:
    """Implements `Problems.at`. Each point enters dozens of these, and `contextmanager` is several times slower."""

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
            return isinstance(error, AlreadyReported) and bool(problems.errors)  # skip a part only after an error
        return True


def unknown_component(name: str) -> TracelangError:
    known = list(COMPONENTS)
    return refusal("missing_component", f"There is no component `{name}`.", suggest(name, known), known=known)


def unknown_name(name: str, known: Collection[str], noun: str) -> TracelangError:
    remedy = suggest(name, known) if known else "Declare it first."
    return refusal("unknown_name", f"There is no {noun} `{name}`.", remedy, name=name, known=list(known))
