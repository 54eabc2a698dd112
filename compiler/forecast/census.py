"""How many nodes a whole graph has, from how often random points meet the same ones.

Equal nodes merge, so a graph may be far smaller than its points times the nodes of one. Chao's inequality holds however
they are shared: if `once` nodes were met by one draw and `twice` by two, at least `once² / (2 twice)` were not met.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracelang import limits
from tracelang.errors import Span, TracelangError
from tracelang.ir.nodes import NODE_BYTES, Graph, Node

Origin = tuple[Span, ...]  # the calls, outermost first, and then the expression

_FIRST_DRAWS = 64
# By chance, the root of a count varies by about a half. These margins are five and seven times that.
_FEWER, _MORE = 2.5, 3.7


class Size(NamedTuple):
    least: int
    likely_most: float
    largest_part: Origin


class Census:
    def __init__(self, draws: int):
        self.draws = draws
        self.met: dict[Node, dict[int, Origin]] = {}  # by each of the first three draws that met it: where

    def count(self, draw: int, origin: Origin, nodes: Iterable[Node]) -> None:
        """This draw needs these nodes, and so their inputs."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            draws = self.met.setdefault(node, {})
            if draw not in draws and len(draws) < 3:
                draws[draw] = origin
                pending += node.inputs

    def size(self) -> Size:
        """Each kind of node of each expression is bounded apart: those that many points share would hide the rest."""
        rare: dict[tuple[Origin, type], tuple[Counter[int], Counter[int]]] = defaultdict(lambda: (Counter(), Counter()))
        for node, draws in self.met.items():
            for draw, origin in draws.items() if len(draws) < 3 else ():
                rare[origin, type(node)][len(draws) - 1][draw] += 1
        unmet = {group: self._unmet(*counts) for group, counts in rare.items()}
        least, most = (len(self.met) + sum(each[end] for each in unmet.values()) for end in (0, 1))
        return Size(int(least), most, max(unmet, key=unmet.__getitem__)[0] if unmet else ())

    def _unmet(self, once: Counter[int], twice: Counter[int]) -> tuple[float, float]:
        """A draw's nodes come together, so what varies by chance is the number of such bunches."""
        bunch = max((once + twice).values())
        singles, pairs = math.sqrt(once.total() / bunch), math.sqrt(twice.total() / 2 / bunch)
        least = max(singles - _FEWER, 0) ** 4 / (2 * (pairs + _MORE) ** 2) * (1 - 1 / self.draws)
        return bunch * least, bunch * singles**4 / (2 * max(pairs - 1, 0.03) ** 2)


def room_in(graph: Graph) -> int:
    """The most nodes that it can come to have."""
    return min(limits.GRAPH_NODES.most, len(graph) + limits.bytes_left() // NODE_BYTES)


def refuse_if_too_large(graph: Graph, sample: Callable[[Census], bool], growth: int) -> None:
    """`sample` fills a census, and says whether it can afford the next, which has `growth` times the draws."""
    for step in itertools.count():
        census = Census(_FIRST_DRAWS * growth**step)
        can_go_on = sample(census)
        least, likely_most, origin = census.size()
        try:
            limits.foresee(NODE_BYTES * (least - len(graph)), 0, next(iter(origin), None))
            limits.GRAPH_NODES.check(least, next(iter(origin), None))
        except TracelangError as error:
            error.message += f" A sample shows that the graph would have over {least:,} nodes."
            raise
        if likely_most <= room_in(graph) or not can_go_on:
            return
