"""Keeps the check of a huge sweep quick, by leaving out some of its items."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from tracelang import limits
from tracelang.compiler.sweeps.swept import Axis, values_of

# A value with more points than the first number is checked at no more than the second.
_HUGE, _SAMPLE = 1000, 150
_HUGE_JSON, _SAMPLE_JSON = 200, 24  # each point of a JSON document is compiled on its own
_MOST_PINS = 8


class Resample(Exception):
    """Restarts a check, because the sample has changed."""


def _evenly(count: int, among: int) -> list[int]:
    """Picks evenly spaced indices. They include the first and the last, where a range that is off by one fails."""
    return [round(at * (among - 1) / max(count - 1, 1)) for at in range(count)]


class Sampler:
    """Chooses the items of each sweep to check.

    Which sweeps a value spans is known only once it is computed, so the sample is refined over several restarts.
    """

    def __init__(self) -> None:
        self.points = self.checked = 0  # of the largest value
        self._whole: dict[int, Axis] = {}
        self._parents: dict[int, Sequence[Axis]] = {}
        self._quotas: dict[int, int] = {}
        self._pinned: dict[int, set[int]] = {}

    @property
    def is_sample(self) -> bool:
        return self.checked < self.points

    def size_of(self, variables: tuple[str, ...]) -> int:
        return next(len(axis) for axis in self._whole.values() if axis.shown.variables == variables)

    def items_to_keep(self, axis: Axis, parents: Sequence[Axis]) -> list[int] | None:
        self._whole[axis.order], self._parents[axis.order] = axis, parents
        if axis.order not in self._quotas:
            return None
        pinned = (at for at in self._pinned.get(axis.order, ()) if at < len(axis))
        return sorted({*_evenly(self._quotas[axis.order], len(axis)), *pinned})

    def spreading(self, axes: Sequence[Axis]) -> None:
        """Shrinks the sample and restarts, if a value over these axes would have too many points."""
        sizes = {axis.order: self._quotas.get(axis.order, len(axis)) for axis in axes}
        points = math.prod(len(self._whole[order]) for order in sizes)
        limits.SWEEP_POINTS.check(points)
        if math.prod(sizes.values()) > _HUGE and max(sizes.values()) > 2:
            while math.prod(sizes.values()) > _SAMPLE and max(sizes.values()) > 2:
                largest = max(sizes, key=sizes.__getitem__)
                sizes[largest] = max(2, sizes[largest] * 7 // 8)
            self._quotas |= sizes
            self.points = self.checked = 0
            raise Resample
        if points >= self.points:
            self.points, self.checked = points, math.prod(map(len, axes))

    def picking(self, variable: str, axis: Axis, label: object) -> None:
        """Adds an item to the sample and restarts, if the document picks one that is left out, as in `x[layer=7]`."""
        for parent in self._parents[axis.order]:  # the item may exist only at points that the sample lacks
            if len(parent) < len(self._whole[parent.order]):
                self._pinned[parent.order] = set(range(len(self._whole[parent.order])))
                raise Resample
        whole = self._whole[axis.order]
        if len(whole) == len(axis):
            return
        column, wanted = axis.shown.variables.index(variable), values_of(label)
        kept = set(axis.shown.items)
        matches = [
            at
            for at, (labels, values) in enumerate(zip(whole.shown.items, whole.values))
            if labels[column] in wanted or values[column] in wanted
        ]
        if matches and all(whole.shown.items[at] in kept for at in matches):
            return
        pinned = self._pinned.setdefault(axis.order, set())
        pinned.update(matches)
        if not matches or len(pinned) > _MOST_PINS:  # a refusal then lists the items that there really are
            pinned.update(range(len(whole)))
        raise Resample

    def json_points(self, sizes: Sequence[int]) -> Iterator[tuple[int, ...]]:
        self.points = self.checked = math.prod(sizes)
        if self.points <= _HUGE_JSON:
            return itertools.product(*map(range, sizes))
        columns = [_evenly(_SAMPLE_JSON, size) for size in sizes]
        for seed, column in enumerate(columns):
            column[1:-1] = random.Random(seed).sample(column[1:-1], _SAMPLE_JSON - 2)
        chosen = sorted(set(zip(*columns)))
        self.checked = len(chosen)
        return iter(chosen)
