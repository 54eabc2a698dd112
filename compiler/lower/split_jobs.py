"""Splits a document's graph into jobs, for `--cache`, `--shard` and `--ray`.

A *cached result* is a node that is computed on its own and stored. It is a saved value that needs the model, or a small
value at the point where it meets other runs' values: one point's score, a mean activation, a trained weight. A *job* is
some cached results, compiled as one program.

Before, for `save effect=score(patched) - score(clean)`:

    %0 = run
    %1 = score %0
    %2 = run, with a write
    %3 = score %2
    %4 = subtract %3 %1

The two runs meet at %4, so %1 and %3 are cached results. Once jobs have computed them, the rest needs no model:

    %1 = cached
    %3 = cached
    %4 = subtract %3 %1

This is sound because a node's value depends only on its inputs. Nothing inside a fit or a backward pass is cut out, and
nor is a value that exists only while its run is under way.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

from tracelang.ir.nodes import Backward, Fit, Gradient, Node, Op, Read, Run, Tensor, is_live, is_small, walk
from tracelang.ops.sources import Cached

Group = frozenset[Node]  # the runs, fits and backward passes that a value is read from, without a cached result between

_MOST_IN_GROUP = 8
_WIDE = 16  # a value that combines more cached results than this is taken to need a whole sweep
# Each job computes its base runs again, so jobs must not be tiny. A killed run loses a job, so they must not be huge.
_LEAST_GROUPS, _MOST_GROUPS, _JOBS_FOR_EACH_WORKER = 8, 128, 4


def _inputs(node: Node) -> tuple[Node, ...]:
    """A node's inputs, or none for a fit or a backward pass: the values inside those change, so cannot be cached."""
    return () if isinstance(node, Fit | Backward) else node.inputs


def _is_worth_keeping(node: Node) -> bool:
    if not isinstance(node, Tensor) or isinstance(node, Read | Gradient) or is_live(node):
        return False
    return node.type.kind != "text" and (is_small(node) or "row" not in node.type.names)


class JobPlan:
    """Chooses which nodes are cached results, and divides them among shards and jobs."""

    def __init__(self, roots: Sequence[Tensor]):
        self.roots = roots
        self.group: dict[Node, Group] = {}
        self.cached: set[Node] = set()
        self.depth: dict[Node, int] = {}  # the longest chain of cached results that a node depends on
        self.width: dict[Node, int] = {}  # the most cached results that meet in a node or in one of its ancestors
        self.fit: dict[Node, Node | None] = {}  # a fit that the node depends on
        for node in walk(roots, _inputs):
            self._add(node)
        self.cached.update(root for root in roots if self.group[root])

    def _add(self, node: Node) -> None:
        """Records a node's group. Where several groups meet, the inputs worth keeping become cached results."""
        inputs = _inputs(node)
        groups = {self.group[each] for each in inputs} - {frozenset()}
        meets = len(groups) > 1 or not isinstance(node, Tensor) or is_live(node)
        cut = {each for each in inputs if meets and self.group[each] and _is_worth_keeping(each)}
        group: Group = frozenset().union(*(self.group[each] for each in inputs if each not in cut))
        own = isinstance(node, Run | Fit | Backward) or len(group) > _MOST_IN_GROUP
        own = own or (not group and isinstance(node, Op) and node.op.needs_model)
        self.group[node] = frozenset([node]) if own else group
        self.cached |= cut
        self.depth[node] = max((self.depth[each] + (each in cut) for each in inputs), default=0)
        self.width[node] = max([len(cut), *(self.width[each] for each in inputs)])
        self.fit[node] = node if isinstance(node, Fit) else next(filter(None, map(self.fit.get, inputs)), None)

    def _nearest(self, among: set[Node]) -> list[Node]:
        """Finds those of the given nodes that are nearest to the saves."""
        return [node for node in walk(self.roots, lambda node: () if node in among else _inputs(node)) if node in among]

    def of_shard(self, index: int, count: int) -> list[Node]:
        """Lists one shard's cached results. The choice depends only on the document, so shards need not communicate."""
        last = self._nearest(self.cached)
        wide = [node for node in last if self.width[node] > _WIDE]
        if len({self.group[node] for node in wide}) < max((self.width[node] for node in wide), default=0):
            # A few results need a whole sweep. The shards divide the sweep, and leave those few to the final run.
            last = self._nearest({node for node in self.cached if self.width[node] <= _WIDE})
        by_fit = len({self.fit[node] for node in last} - {None}) >= count
        numbers: dict[Node | Group, int] = {}
        keys = ((by_fit and self.fit[node]) or self.group[node] for node in last)
        return [node for node, key in zip(last, keys) if numbers.setdefault(key, len(numbers)) % count == index]

    def missing(self, wanted: Iterable[Node], is_stored: Callable[[Node], bool]) -> list[Node]:
        """Lists the cached results that are still to be computed. The inputs of a stored one are not visited."""
        found: set[Node] = set()

        def inputs(node: Node) -> tuple[Node, ...]:
            if node in self.cached:
                if is_stored(node):
                    return ()
                found.add(node)
            return _inputs(node)

        return [node for node in walk(wanted, inputs) if node in found]

    def rounds(self, missing: Sequence[Node], workers: int) -> list[list[list[Tensor]]]:
        """Arranges the results into rounds of jobs. A job needs only results from earlier rounds."""
        by_depth: dict[int, dict[Group, list[Tensor]]] = {}
        for node in missing:
            by_depth.setdefault(self.depth[node], {}).setdefault(self.group[node], []).append(cast(Tensor, node))
        return [_jobs(by_depth[depth], workers) for depth in sorted(by_depth)]


def _jobs(groups: dict[Group, list[Tensor]], workers: int) -> list[list[Tensor]]:
    """Makes a job of each fit, and divides the other groups into jobs of equal size."""
    fits = [own for group, own in groups.items() if any(isinstance(node, Fit) for node in group)]
    others = [own for group, own in groups.items() if not any(isinstance(node, Fit) for node in group)]
    size = max(_LEAST_GROUPS, min(_MOST_GROUPS, math.ceil(len(others) / (workers * _JOBS_FOR_EACH_WORKER))))
    size = max(1, min(size, math.ceil(len(others) / workers)))
    return fits + [[node for own in others[at : at + size] for node in own] for at in range(0, len(others), size)]


def with_cached(roots: Sequence[Tensor], finished: Mapping[Node, Callable[[], Cached]]) -> tuple[Tensor, ...]:
    """Rebuilds the roots with each finished result as a constant. `finished` makes those constants."""

    def is_constant(node: Node) -> bool:
        return node in finished and _is_worth_keeping(node)

    done: dict[Node, Node] = {}
    for node in walk(roots, lambda node: () if is_constant(node) else _inputs(node)):
        if is_constant(node):
            done[node] = Op((), node.span, cast(Tensor, node).type, finished[node]())
        else:
            inputs = tuple(done[each] for each in _inputs(node))
            done[node] = node if inputs == _inputs(node) else node.on(inputs)
    return tuple(cast(Tensor, done[root]) for root in roots)
