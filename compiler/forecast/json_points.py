"""Compiles random points of a JSON document apart from the others, for a census of its nodes."""

import random
from collections.abc import Callable

from tracelang import limits
from tracelang.compiler.forecast.census import Census, refuse_if_too_large, room_in
from tracelang.errors import Span
from tracelang.grammar.json_format.sweeps import SweepPoint, Sweeps
from tracelang.ir.nodes import Graph, Tensor

LARGE_GRAPH = 50_000  # from this many nodes, a sweep is worth a forecast
_MOST_DRAWS = 1 << 13

Saved = list[tuple[Span, Tensor]]


def forecast_sweep(graph: Graph, sweeps: Sweeps, done: int, saved_at: Callable[[SweepPoint], Saved | None]) -> None:
    """`graph` holds `done` points. `saved_at` compiles into another graph, and gives None for a point that fails."""
    if len(graph) * sweeps.count <= room_in(graph) * done:
        return
    budget, known = limits.Apart(), dict[tuple[int, ...], Saved | None]()

    def sample(census: Census) -> bool:
        chance = random.Random(0)  # so that each sample begins with the points of the one before
        for draw in range(census.draws):
            point = sweeps.draw(chance)
            if (choice := tuple(point.chosen.values())) not in known:
                with budget.in_use():
                    known[choice] = saved_at(point)
            if (saved := known[choice]) is None:
                return False
            for span, value in saved:
                census.count(draw, (span,), [value])
        return census.draws < _MOST_DRAWS

    refuse_if_too_large(graph, sample, growth=2)
