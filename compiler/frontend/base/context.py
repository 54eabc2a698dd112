"""What the front end shares while it evaluates one document."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from tracelang import limits
from tracelang.compiler.frontend.base.observer import Observer
from tracelang.compiler.frontend.base.saved_rows import check_pairing
from tracelang.compiler.inputs.checkpoints.tokenizer import Tokenizer
from tracelang.compiler.sources import Inputs
from tracelang.compiler.sweeps.swept import (
    Failed,
    Labelled,
    Swept,
    axes_of,
    describe_point,
    first_failure,
    hoist_sweeps,
    spread,
)
from tracelang.errors import Diagnostic, Span, TracelangError, TracelangWarning, refusal
from tracelang.ir.nodes import Graph, Node, Op, Tensor
from tracelang.ir.operation import Operation
from tracelang.ir.shapes import retyped
from tracelang.ir.types import TensorType
from tracelang.models.facts import ModelFacts
from tracelang.ops.eligibility import SameLengths
from tracelang.ops.sources import Constant

T = TypeVar("T")

_MAY_VARY = frozenset({Swept, tuple, Labelled})
_NOT_YET = object()
_LONG_LIST = 10_000


@dataclass(frozen=True)
class ModelOptions:
    key: str
    revision: str = "main"
    dtype: str = "fp32"
    bos: bool | None = None
    attn: str | None = None


@dataclass
class Notes:
    """What `explain` and `run.json` report, gathered on the way."""

    files: dict[str, tuple[Path, str]] = field(default_factory=dict)  # by ref: the path and its digest
    run_names: dict[Node, str] = field(default_factory=dict)
    run_prompts: dict[Node, Any] = field(default_factory=dict)
    answers: dict[str, str] = field(default_factory=dict)  # by column: the first row's piece
    weights: dict[int, dict[tuple[Tensor, ...], list[Any]]] = field(default_factory=dict)  # the points that use each
    places: dict[Any, dict[Any, set[Node]]] = field(default_factory=dict)  # by featurizer and place: what it made
    positions: dict[Any, str] = field(default_factory=dict)  # by selection: how it was written


@dataclass
class Context:
    options: ModelOptions
    model: ModelFacts
    tokenizer: Tokenizer
    model_identity: Callable[[], str]
    folder: Path
    inputs: Inputs
    observer: Observer = field(default_factory=Observer)
    graph: Graph = field(default_factory=Graph)
    notes: Notes = field(default_factory=Notes)
    warnings: dict[tuple[str, Span | None], Diagnostic] = field(default_factory=dict)
    span: Span | None = None  # of the expression being evaluated
    calls: tuple[Span, ...] = ()
    point: tuple[tuple[Any, ...], int] = ((), 0)  # its axes, and its index among their points
    branches: int = 0  # how many enclosing branches only some points take
    last_read: tuple[object, Span | None, Tensor] | None = None
    has_saved_rows: bool = False  # whether a tensor with rows has been read from a file
    _identities: int = 0
    _flat_lists: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # by id
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    def memo(self, key: Hashable, compute: Callable[..., T], *arguments: Any) -> T:
        """Work that is per row is done once, not at each sweep point."""
        known = self._memo.get(key, _NOT_YET)
        if known is _NOT_YET:
            known = self._memo[key] = compute(*arguments)
        return known  # type: ignore[no-any-return]

    def memo_keys(self, kind: str) -> list[tuple[Any, ...]]:
        """The rest of each key of `once` that starts with `kind`."""
        return [key[1:] for key in self._memo if isinstance(key, tuple) and key[0] == kind]

    def new_identity(self) -> int:
        """Keeps trainables apart that look alike."""
        self._identities += 1
        return self._identities

    def op(
        self, op: Operation, *operands: Tensor, metric: str | None = None, result: TensorType | None = None
    ) -> Tensor:
        """Adds an op to the graph, with the type that its rule gives, and perhaps the unit of a `metric`.

        A caller that knows more than the rule, such as labels or positions, passes that type as `result`. The verifier
        checks that the two have the same shape.
        """
        types = [each.type for each in operands]
        for own in types:
            if own.live:
                _check_batch_independent(op, own)
        result = result or op.type(*types)
        if metric is not None:
            result = retyped(result, result.kind, metric)
        if self.has_saved_rows and result.rows is not None:
            check_pairing(self, (each.rows for each in types), self.span)
        if len(operands) > 1 and "token" in result.names and "token" not in op.mixes():
            operands = self._with_lengths_checked(operands)
        return self.graph.add(Op(operands, self.span, result, op))

    def _with_lengths_checked(self, operands: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Lengths that only generation decides are compared as the program runs."""
        paired = [each for each in operands if "token" in each.type.names]
        if len({each.type.anchor("token").pending for each in paired}) < 2 or any(each.type.live for each in paired):
            return operands
        checked = self.graph.add(Op(tuple(paired), self.span, paired[0].type, SameLengths(self.span and self.span[:])))
        return tuple(checked if each is paired[0] else each for each in operands)

    def constant(self, result: TensorType, values: Sequence[float], states: Sequence[int] = ()) -> Tensor:
        constant = Constant(result.names, result.shape, tuple(values), tuple(states) if any(states) else ())
        return self.op(constant, result=result)

    def warn(self, warning: TracelangWarning) -> None:
        self.locate(warning)
        self.warnings.setdefault((warning.fields["code"], warning.span), warning.diagnostic)

    def locate(self, problem: TracelangError | TracelangWarning) -> None:
        problem.span = problem.span or self.span
        problem.calls = problem.calls or self.calls

    def _settle(self, value: Any) -> Any:
        """A long list is searched for swept items once, though each use counts towards the limit on visits."""
        if type(value) is not tuple or len(value) < _LONG_LIST:
            return hoist_sweeps(value)
        if id(value) not in self._flat_lists and not _MAY_VARY.isdisjoint(map(type, value)):
            return hoist_sweeps(value)
        self._flat_lists[id(value)] = value
        limits.count_visits(len(value))
        return value

    def map_points(self, span: Span | None, function: Callable[..., Any], *values: Any) -> Any:
        """`function(self, *values)`, at each point of the values' axes."""
        self.span = span
        if _MAY_VARY.isdisjoint(map(type, values)):
            self.point = ((), 0)
            return function(self, *values)
        settled = list(map(self._settle, values))
        axes = axes_of(*settled)
        if not axes:
            self.point = ((), 0)
            return function(self, *settled)
        self.observer.spreading(axes)
        cells: list[Any] = []
        has_failures = any(Failed in map(type, value.cells) for value in settled if type(value) is Swept)
        for at, arguments in enumerate(zip(*(spread(value, axes) for value in settled))):
            self.point = (axes, at)
            try:
                limits.check_memory()
                cells.append((has_failures and first_failure(arguments)) or function(self, *arguments))
            except TracelangError as error:
                self.locate(error)
                point = describe_point(axes, at)
                error.fields.setdefault("point", point)
                if not self.branches or error.fields["code"] == "limit_exceeded":
                    raise
                cells.append(Failed(error))
        return Swept(axes, cells)


def _check_batch_independent(op: Operation, operand: TensorType) -> None:
    """Refuses an op that would need more of `it` or `this` than a batch holds."""
    if operand.stepwise and "token" in op.mixes():
        message = "This needs several tokens, and under `generate=`, `it` and `this` come one token at a time."
        raise refusal("batch_dependent", message, "Take the value from another run.")
    if "row" in op.mixes():
        message = f"{op.title} needs every row, and `it` and `this` hold only the rows of one batch."
        remedy = 'Take the value from another run. To reduce within each row, name a dimension: `over="feature"`.'
        raise refusal("batch_dependent", message, remedy)
