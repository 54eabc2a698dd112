"""Cuts a document's graph into pieces: results that can be computed apart, kept, and put back in.

A piece is a result that needs the model, or a small value at the point where it meets other runs' values: each
point's score, a mean activation, a trained weight. What is left between the pieces and the saves needs no model.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from tracelang.ir.nodes import (
    Backward,
    Fit,
    Gradient,
    Node,
    Op,
    Read,
    Run,
    Tensor,
    is_live,
    is_small,
    walk,
)
from tracelang.ops.sources import Cached

Group = frozenset[Node]  # the runs, fits and backward passes that a value is read from

_MOST_IN_GROUP = 8
_WIDE = 16
# Each share computes its own base runs again, so it must not be short; and a killed run loses the share in hand.
_LEAST_GROUPS, _MOST_GROUPS, _SHARES_FOR_EACH_WORKER = 8, 128, 4


def _inputs(node: Node) -> tuple[Node, ...]:
    """A fit or a backward pass changes the values inside it, so none of those can be a finished one."""
    return () if isinstance(node, Fit | Backward) else node.inputs


def _is_worth_keeping(node: Node) -> bool:
    if not isinstance(node, Tensor) or isinstance(node, Read | Gradient) or is_live(node):
        return False
    return node.type.kind != "text" and (is_small(node) or "row" not in node.type.names)


class Pieces:
    def __init__(self, roots: Sequence[Tensor]):
        self.roots = roots
        self.group: dict[Node, Group] = {}
        self.pieces: set[Node] = set()
        self.depth: dict[Node, int] = {}  # how many pieces lie one behind another before it
        self.width: dict[Node, int] = {}  # the most pieces that meet in one value before it
        self.fit: dict[Node, Node | None] = {}
        for node in walk(roots, _inputs):
            self._place(node)
        self.pieces.update(root for root in roots if self.group[root])

    def _place(self, node: Node) -> None:
        inputs = _inputs(node)
        groups = {self.group[each] for each in inputs} - {frozenset()}
        meets = len(groups) > 1 or not isinstance(node, Tensor) or is_live(node)
        cut = {each for each in inputs if meets and self.group[each] and _is_worth_keeping(each)}
        group: Group = frozenset().union(*(self.group[each] for each in inputs if each not in cut))
        own = isinstance(node, Run | Fit | Backward) or len(group) > _MOST_IN_GROUP
        own = own or (not group and isinstance(node, Op) and node.op.needs_model)
        self.group[node] = frozenset([node]) if own else group
        self.pieces |= cut
        self.depth[node] = max((self.depth[each] + (each in cut) for each in inputs), default=0)
        self.width[node] = max([len(cut), *(self.width[each] for each in inputs)])
        self.fit[node] = node if isinstance(node, Fit) else next(filter(None, map(self.fit.get, inputs)), None)

    def _nearest(self, counts: Callable[[Node], bool]) -> list[Node]:
        """The first of these pieces that each path back from the results comes to."""

        def stops(node: Node) -> bool:
            return node in self.pieces and counts(node)

        return list(filter(stops, walk(self.roots, lambda node: () if stops(node) else _inputs(node))))

    def of_shard(self, index: int, count: int) -> list[Node]:
        """It depends on the document alone, so that shards need not agree on anything."""
        last = self._nearest(lambda _: True)
        wide = [piece for piece in last if self.width[piece] > _WIDE]
        if len({self.group[piece] for piece in wide}) < max((self.width[piece] for piece in wide), default=0):
            # A few results need a whole sweep. The shards take the sweep, and the last run takes those.
            last = self._nearest(lambda piece: self.width[piece] <= _WIDE)
        by_fit = len({self.fit[piece] for piece in last} - {None}) >= count
        numbers: dict[Any, int] = {}
        keys = ((by_fit and self.fit[piece]) or self.group[piece] for piece in last)
        return [piece for piece, key in zip(last, keys) if numbers.setdefault(key, len(numbers)) % count == index]

    def missing(self, wanted: Iterable[Node], is_held: Callable[[Node], bool]) -> list[Node]:
        """The pieces to compute. Nothing behind a piece that is held is looked at."""
        found: set[Node] = set()

        def inputs(node: Node) -> tuple[Node, ...]:
            if node in self.pieces:
                if is_held(node):
                    return ()
                found.add(node)
            return _inputs(node)

        return [node for node in walk(wanted, inputs) if node in found]

    def rounds(self, missing: Sequence[Node], workers: int) -> list[list[list[Tensor]]]:
        """Lists of shares. The shares of one round need only pieces from earlier rounds."""
        by_depth: dict[int, dict[Group, list[Tensor]]] = {}
        for piece in missing:
            by_depth.setdefault(self.depth[piece], {}).setdefault(self.group[piece], []).append(cast(Tensor, piece))
        return [_shares(by_depth[depth], workers) for depth in sorted(by_depth)]


def _shares(groups: dict[Group, list[Tensor]], workers: int) -> list[list[Tensor]]:
    fits = [own for group, own in groups.items() if any(isinstance(node, Fit) for node in group)]
    others = [own for group, own in groups.items() if not any(isinstance(node, Fit) for node in group)]
    size = max(_LEAST_GROUPS, min(_MOST_GROUPS, -(-len(others) // (workers * _SHARES_FOR_EACH_WORKER))))
    size = max(1, min(size, -(-len(others) // workers)))
    return fits + [[piece for own in others[at : at + size] for piece in own] for at in range(0, len(others), size)]


def with_held(roots: Sequence[Tensor], held: Mapping[Node, Callable[[], Any]]) -> tuple[Tensor, ...]:
    """The roots, with each finished piece as a constant. `held` gives that constant's options."""

    def is_constant(node: Node) -> bool:
        return node in held and _is_worth_keeping(node)

    done: dict[Node, Node] = {}
    for node in walk(roots, lambda node: () if is_constant(node) else _inputs(node)):
        if is_constant(node):
            done[node] = Op((), node.span, cast(Tensor, node).type, Cached(*held[node]()))
        else:
            inputs = tuple(done[each] for each in _inputs(node))
            done[node] = node if inputs == _inputs(node) else node.on(inputs)
    return tuple(cast(Tensor, done[root]) for root in roots)
