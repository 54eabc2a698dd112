"""Evaluates a `.tl` document at random points, and at random rounds of its long loops, for a census of its nodes.

The draws are the points of one axis, over which every sweep variable varies. All that is counted, the real evaluation
makes too. What needs a whole sweep or a whole loop, such as its mean, is left out, with all that follows from it.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracelang import limits
from tracelang.compiler.forecast.census import Census, refuse_if_too_large
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.observer import Observer
from tracelang.compiler.frontend.base.values import RunValue, is_list
from tracelang.compiler.frontend.document import DocumentEvaluator, EndsChecking
from tracelang.compiler.frontend.evaluator import AlreadyReported, Evaluator, Parts, Scope
from tracelang.compiler.frontend.interventions.runs import Assignment
from tracelang.compiler.inputs.documents import Source
from tracelang.compiler.sweeps.swept import (
    NO_POINT,
    Axis,
    Failed,
    Swept,
    cells_of,
    each_point,
    hoist_sweeps,
    point_count,
    select,
)
from tracelang.errors import Span, TracelangError
from tracelang.grammar import syntax as s
from tracelang.ir.manifest import SweepAxis
from tracelang.ir.nodes import Node

# These three count expressions, and the points that they are computed at.
_LARGE = 200_000  # from here, a document is worth a forecast
_MOST_EFFORT = 500_000
_MOST_FOR_A_DRAW = 1000  # past this, enough draws to show anything cannot be afforded
_MOST_DRAWS = 1 << 16
_MANY_ROUNDS = 32  # of a loop and those around it
_WHOLE_SWEEP = Axis(-1, SweepAxis(("sweep",), ((0,),), None), ((0,),))  # no value has it, so `over=` it is refused


@contextmanager
def forecast_if_large(ctx: Context, document: s.Document, source: Source, texts: dict[str, str]) -> Iterator[None]:
    """Around the real evaluation, which is interrupted once it has shown itself to be long."""

    def forecast() -> None:
        try:
            refuse_if_too_large(ctx.graph, Rehearsal(ctx, document, source, texts).sample, growth=4)
        except TracelangError as error:
            raise EndsChecking(error) from None

    outer, ctx.observer = ctx.observer, _Effort(_LARGE, forecast)
    try:
        yield
    finally:
        ctx.observer = outer


class _Spent(Exception):
    pass


@dataclass
class _Effort(Observer):
    """Counts expressions and the points that they are computed at, and calls `at_most` once there are that many."""

    left: int
    at_most: Callable[[], None]

    def evaluated(self, node: s.Expression, value: Any) -> None:
        self._take(1)

    def spreading(self, axes: Sequence[Axis]) -> None:
        self._take(point_count(axes))

    def _take(self, count: int) -> None:
        before, self.left = self.left, self.left - count
        if self.left < 0 <= before:
            self.at_most()


class Rehearsal:
    def __init__(self, real: Context, document: s.Document, source: Source, texts: dict[str, str]):
        self._document, self._source, self._texts = document, source, texts
        self._budget = limits.Apart()
        # One context for all the samples, which then share the tables' work. It knows some syntax only by its id.
        self._ctx = _DrawnContext.beside(real, Observer())
        self._effort_left = _MOST_EFFORT
        self._libraries: list[list[s.Document]] = []

    def sample(self, census: Census) -> bool:
        sweeps = (each for each in self._document if isinstance(each, s.Sweep))
        names = tuple(name.name for sweep in sweeps for name in s.bound_by(sweep))
        self._ctx.census, self._ctx.axis = census, Axis(0, SweepAxis(names, ((),) * census.draws, None), ())
        allowed = min(self._effort_left, _MOST_FOR_A_DRAW * census.draws)
        effort = self._ctx.observer = _Effort(allowed, _stop)
        evaluator = _DrawnDocument(self._ctx, self._texts)
        self._libraries.append(evaluator.libraries)
        try:
            with self._budget.in_use():
                evaluator.evaluate(self._document, self._source)
        except _Spent:
            return False
        self._effort_left -= allowed - effort.left
        return census.draws < _MOST_DRAWS and all(error.code != "limit_exceeded" for error in evaluator.errors)


def _stop() -> None:
    raise _Spent


@dataclass
class _DrawnContext(Context):
    census: Census = field(init=False)
    axis: Axis = field(init=False)
    in_branch: Any = True  # the draws that take the branch that is being evaluated

    def map_points(self, span: Span | None, function: Callable[..., Any], *values: Any) -> Any:
        """Draws with equal operands get one result, or a table or a trainable would be a new one for each."""
        settled = list(map(hoist_sweeps, values))
        varying = [at for at, value in enumerate(settled) if type(value) is Swept]
        if not varying:
            return super().map_points(span, function, *settled)
        # A sweep evaluates a branch at all its points. A loop does not, and its other rounds may name other files.
        settled[varying[0]] = select(self.in_branch, settled[varying[0]], NO_POINT)
        made: dict[tuple[Any, ...], Any] = {}
        names = _Names()

        def once(ctx: Context, *operands: Any) -> Any:
            key = tuple([names.of(operands[at]) for at in varying])
            if key not in made:
                made[key] = function(ctx, *operands)
            return made[key]

        result = super().map_points(span, once, *settled)
        origin = (*reversed(self.calls), *filter(None, [span]))
        for draw, cell in enumerate(result.cells):
            node = cell.node if type(cell) is RunValue else cell.value if type(cell) is Assignment else cell
            if isinstance(node, Node):
                self.census.count(draw, origin, [node])
        return result


class _Names:
    """Equal for equal numbers, strings and lists, and otherwise only for the same object."""

    def __init__(self) -> None:
        self._by_id: dict[int, int] = {}
        self._by_items: dict[Any, int] = {}

    def of(self, value: Any) -> Any:
        if isinstance(value, int | float | str):
            return type(value), value
        if not is_list(value):
            return None, id(value)
        if id(value) not in self._by_id:
            items = tuple(map(self.of, value)), getattr(value, "labels", None)
            self._by_id[id(value)] = self._by_items.setdefault(items, len(self._by_items))
        return self._by_id[id(value)]


class _DrawnEvaluator(Evaluator):
    ctx: _DrawnContext

    def __init__(self, ctx: _DrawnContext):
        super().__init__(ctx)
        self._chance, self._rounds = random.Random(ctx.census.draws), 1

    def one_of(self, items: Any) -> Swept:
        def chosen(own: Any, share: float) -> Any:
            return own[int(share * len(own))] if is_list(own) and own else NO_POINT

        axis = self.ctx.axis
        drawn: Swept = each_point(chosen, items, Swept((axis,), [self._chance.random() for _ in range(len(axis))]))
        return drawn

    def _where(self, condition: Any, evaluate: Callable[[], Any]) -> Any:
        outer = self.ctx.in_branch
        self.ctx.in_branch = select(condition, outer, False)
        try:
            return super()._where(condition, evaluate)
        finally:
            self.ctx.in_branch = outer

    def _loop(
        self,
        pattern: s.Pattern | None,
        items: Any,
        span: Span,
        scope: Scope,
        written: Sequence[s.Syntax],
        body: Callable[[Scope, Any], Parts],
    ) -> Parts:
        outer = self._rounds
        self._rounds *= max((len(own) for own in cells_of(items) if is_list(own)), default=1)
        try:
            if pattern is None or self._rounds < _MANY_ROUNDS:
                return super()._loop(pattern, items, span, scope, written, body)
            item, inner = self.one_of(items), scope.new_child()
            self._rounds = outer
            self.bind(pattern, item, inner)
            self._under(each_point(lambda cell: type(cell) is not Failed, item), lambda: body(inner, item))
            return [(True, Swept(item.axes, [NO_POINT] * len(item.cells)))]
        finally:
            self._rounds = outer

    def _at_item(self, span: Span, value: Swept, axis: Any, wanted: dict[str, Any]) -> Any:
        raise AlreadyReported


class _DrawnDocument(DocumentEvaluator):
    _evaluator: _DrawnEvaluator

    def __init__(self, ctx: _DrawnContext, texts: dict[str, str]):
        super().__init__(ctx, texts)
        self._evaluator = _DrawnEvaluator(ctx)

    def _statement(self, statement: s.Statement, scope: Scope, path: Path) -> None:
        evaluator = self._evaluator
        match statement:
            case s.Sweep():
                evaluator.bind(statement.pattern, evaluator.one_of(evaluator.value(statement.items, scope)), scope)
                for name in s.bound_by(statement):
                    scope[name.name] = Swept(scope[name.name].axes, scope[name.name].cells, _WHOLE_SWEEP)
            case s.Save():
                for each in statement.values:
                    evaluator.value(each.value, scope)
            case s.Expect():
                evaluator.value(statement.condition, scope)
            case _:
                super()._statement(statement, scope, path)
