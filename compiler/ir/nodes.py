"""The dataflow graph. Nodes are immutable, and a `Graph` makes equal ones the same object."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple, Self, TypeVar, cast

from tracelang.compiler.ir.types import Ragged, Selection, TensorType, record
from tracelang.compiler.program import Generation, Site, Training
from tracelang.errors import Span
from tracelang.grammar import limits


@record
class KeySelection:
    """By row, then by attending token (or once for all of them)."""

    cells: tuple[tuple[tuple[int, ...], ...], ...]


class Cells(NamedTuple):
    """A place, resolved against some prompts."""

    site: Site
    selection: Selection
    heads: tuple[int, ...] | None
    units: tuple[int, ...] | None
    keys: KeySelection | None
    dims: tuple[str, ...]
    widths: tuple[int, int]  # how many heads, and how many features or keys


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    inputs: tuple[Node, ...]
    span: Span | None

    def key(self) -> tuple[Any, ...]:
        """What, with its class and inputs, makes it the same work as another node."""
        raise NotImplementedError

    def on(self, inputs: tuple[Node, ...]) -> Self:
        """The same node on other inputs. Passes do this for each node, and `replace` is several times slower."""
        kind: Any = type(self)
        return kind(inputs, *_fields_of(kind)(self)[1:])  # type: ignore[no-any-return]


@cache
def _fields_of(kind: Any) -> Callable[[Node], tuple[Any, ...]]:
    return attrgetter(*(each.name for each in fields(kind)))


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Tensor(Node):
    type: TensorType


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Op(Tensor):
    """An operation of the interpreter. A constant is one with no inputs."""

    name: str
    options: tuple[Any, ...]

    def key(self) -> tuple[Any, ...]:
        return self.name, self.options, self.type

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return cast("tuple[Tensor, ...]", self.inputs)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Live(Tensor):
    """`it`, or `this.place`: cells of the run whose write it feeds."""

    cells: Cells
    is_it: bool

    def key(self) -> tuple[Any, ...]:
        return self.cells, self.is_it, self.type


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Write(Node):
    """Its input is the value. Tokens below a row's `floor` are left alone."""

    cells: Cells
    floor: tuple[int, ...] | None = None

    def key(self) -> tuple[Any, ...]:
        return self.cells, self.floor

    @property
    def value(self) -> Tensor:
        return cast(Tensor, self.inputs[0])


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Run(Node):
    """Its inputs are its writes in the order that they apply, then, if `filtered`, the rows to include."""

    ids: Ragged
    causal: bool
    filtered: bool = False
    generation: Generation | None = None
    traced: tuple[Any, bool] | None = None  # under `grad`: the metric, and whether a gradient is taken at the head

    def key(self) -> tuple[Any, ...]:
        return self.ids, self.causal, self.filtered, self.generation, self.traced

    @property
    def writes(self) -> tuple[Write, ...]:
        return cast("tuple[Write, ...]", self.inputs[:-1] if self.filtered else self.inputs)

    def with_writes(self, writes: Iterable[Write]) -> Run:
        kept = tuple(writes)
        if kept and kept == self.writes:
            return self
        filtered = self.filtered and bool(kept)  # the filter only excuses writes
        return replace(self, inputs=kept + self.inputs[-1:] if filtered else kept, filtered=filtered)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Read(Tensor):
    cells: Cells

    def key(self) -> tuple[Any, ...]:
        return self.cells, self.type

    @property
    def run(self) -> Run:
        return cast(Run, self.inputs[0])


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Backward(Node):
    """One backward pass. Its inputs are the metric, and the traced run that the metric reads."""

    def key(self) -> tuple[Any, ...]:
        return ()

    @property
    def run(self) -> Run:
        return cast(Run, self.inputs[1])


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Gradient(Tensor):
    """Its input is the backward pass."""

    cells: Cells

    def key(self) -> tuple[Any, ...]:
        return self.cells, self.type

    @property
    def run(self) -> Run:
        return cast(Backward, self.inputs[0]).run


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Fit(Node):
    """Its inputs are the loss, perhaps a watched value, and the weights as they start."""

    training: Training
    goal_count: int
    watched_rows: frozenset[int]

    def key(self) -> tuple[Any, ...]:
        return self.training, self.goal_count

    @property
    def goals(self) -> tuple[Tensor, ...]:
        return cast(tuple[Tensor, ...], self.inputs[: self.goal_count])

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return cast(tuple[Tensor, ...], self.inputs[self.goal_count :])


N = TypeVar("N", bound=Node)


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def add(self, node: N) -> N:
        limits.GRAPH_NODES.check(len(self._nodes))
        found = self._nodes.setdefault((type(node), node.inputs, node.key()), node)
        if found is node:
            limits.spend(400)
        return cast(N, found)

    def rewrite(self, roots: Iterable[Tensor], rule: Callable[[Node, Node], Node]) -> tuple[Tensor, ...]:
        """Applies `rule(node, original)` from the leaves up; `node` is `original` on its rewritten inputs."""
        roots = tuple(roots)
        done: dict[Node, Node] = {}
        for original in walk(roots):
            inputs = tuple(map(done.__getitem__, original.inputs))
            node = original if inputs == original.inputs else self.add(original.on(inputs))
            result = rule(node, original)
            done[original] = node if result is node else self.add(result)
        return tuple(cast(Tensor, done[root]) for root in roots)


def walk(roots: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] | None = None) -> list[Node]:
    """Each node that the roots need, once, after its inputs."""
    seen: set[Node] = set()
    ordered: list[Node] = []
    stack: list[tuple[Node | None, Any]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(child.inputs if inputs is None else inputs(child))))
                break
        else:
            parent = stack.pop()[0]
            if parent is not None:
                ordered.append(parent)
    return ordered


def dependants(
    nodes: Iterable[Node], sources: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] | None = None
) -> list[Node]:
    """Those of the nodes, which are in order, that change with the sources. A fit only starts from its weights."""
    changing, found = set(sources), []
    for node in nodes:
        shielded = isinstance(node, Fit) and not changing.isdisjoint(node.weights)
        if not shielded and not changing.isdisjoint(node.inputs if inputs is None else inputs(node)):
            changing.add(node)
            found.append(node)
    return found


def is_small(node: Node) -> bool:
    """A few numbers for each row or token, as a metric is and an activation is not."""
    return isinstance(node, Tensor) and "feature" not in node.type.names and "key" not in node.type.names


def is_live(node: Node) -> bool:
    return isinstance(node, Tensor) and bool(node.type.live)


def live_part(write: Write) -> list[Node]:
    """The nodes of a write's value that can only be computed while the model runs."""
    if not write.value.type.live:
        return []
    return walk([write.value], lambda node: filter(is_live, node.inputs))


def live_reads(write: Write) -> list[Cells]:
    return [node.cells for node in live_part(write) if isinstance(node, Live)]


def reads_by_run(nodes: Iterable[Node]) -> dict[Run, list[Read]]:
    reads: dict[Run, list[Read]] = {}
    for node in nodes:
        if isinstance(node, Read):
            reads.setdefault(node.run, []).append(node)
    return reads
