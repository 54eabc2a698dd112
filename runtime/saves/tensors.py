"""Tensors in safetensors, each stamped with its dimensions and labels."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from tracelang.ir.manifest import STAMP_PREFIX, STATE_SUFFIX, Layout, SavedFile, Series
from tracelang.ir.program import ABSENT, ELIGIBLE, MASKED
from tracelang.runtime.saves.disk_storage import chunks
from tracelang.runtime.saves.results import Array, Finished, Result, items_used, shared_unit
from tracelang.runtime.saves.tensor_file import Streamed, streamed, write_safetensors


def write_tensors(file: SavedFile, finished: Finished, stream: IO[bytes]) -> None:
    tensors: dict[str, Streamed] = {}
    metadata = dict(finished.stamp)
    if file.bundle is not None:
        tensors = {name: streamed(finished.results[output].data) for name, output in file.bundle.tensors.items()}
        metadata |= file.bundle.header
    for series in file.series:
        grid = _Grid(series, finished)
        tensors[series.name] = grid.tensor(_numbers, np.float32, np.nan)
        if "token" in finished.results[series.points[0].output].extras:
            tensors[f"{series.name}.token"] = grid.tensor(
                lambda result, index: result.extras["token"][index], np.int64, -1
            )
        ineligible = any(piece.any() for piece in grid.tensor(_states, np.int8, ABSENT).pieces)
        if ineligible:
            tensors[series.name + STATE_SUFFIX] = grid.tensor(_states, np.int8, ABSENT)
        metadata[STAMP_PREFIX + series.name] = json.dumps(_stamp(series, grid.used) | {"ineligible": ineligible})
    write_safetensors(tensors, metadata, stream)


def _numbers(result: Result, index: tuple[Any, ...]) -> Array:
    data, state = result.data[index], result.state[index]
    # A masked score keeps its -inf, so that a softmax of the saved scores is the pattern.
    return np.where((state == ELIGIBLE) | ((state == MASKED) & (data == -np.inf)), data, np.float32("nan"))


def _states(result: Result, index: tuple[Any, ...]) -> Array:
    return np.asarray(result.state[index])


class _Grid:
    """A series as one tensor over its axes, then its dimensions. Short rows and gaps in the sweep are padded."""

    def __init__(self, series: Series, finished: Finished):
        self.used = items_used(series)
        self.results = {point.at: finished.results[point.output] for point in series.points}
        self.shape = tuple(map(max, zip(*(result.data.shape for result in self.results.values()))))

    def tensor(self, part: Callable[[Result, tuple[Any, ...]], Array], dtype: Any, fill: float) -> Streamed:
        blank = np.broadcast_to(np.array(fill, dtype), self.shape)

        def pieces() -> Iterator[Array]:
            for result in map(self.results.get, itertools.product(*self.used)):
                for index in chunks(blank if result is None else result.data, self.shape):
                    piece = blank[index].copy()
                    if result is not None:
                        found = part(result, index)
                        piece[tuple(map(slice, found.shape))] = found
                    yield piece

        return Streamed(blank.dtype, (*map(len, self.used), *self.shape), pieces())


def _stamp(series: Series, used: list[list[int]]) -> dict[str, Any]:
    layout = series.points[0].layout
    labels: dict[str, Any] = {
        "_".join(axis.variables): [
            axis.items[at][0] if len(axis.variables) == 1 else str(axis.items[at]) for at in items
        ]
        for axis, items in zip(series.axes, used)
    }
    kinds = {point.layout.kind for point in series.points}
    stamp: dict[str, Any] = {
        "dims": [*labels, *layout.dims],
        "labels": labels,
        "kind": layout.kind.replace("text", "label") if len(kinds) == 1 else "number",
        "unit": shared_unit(series),
    }
    own = [_labels_of(point.layout) for point in series.points]
    shared = {key: value for key, value in own[0].items() if all(each[key] == value for each in own)}
    if len(shared) < len(own[0]):
        stamp["by_point"] = [{key: value for key, value in each.items() if key not in shared} for each in own]
    for key, value in shared.items():
        if value is not None:
            (labels if key in layout.dims else stamp)[key] = value
    return stamp | ({"categories": layout.categories} if layout.kind in ("label", "text") else {})


def _labels_of(layout: Layout) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: None if isinstance(own, range) else list(own) for name, own in zip(layout.dims, layout.labels)
    }
    if "row" in layout.dims:
        found |= {"example_ids": layout.example_ids, "serves_every_row": layout.serves_every_row}
        found |= {"rows_digest": layout.rows_digest}
    for name, positions in (("token", layout.tokens), ("key", layout.keys)):
        if name in layout.dims and positions is not None:
            found[f"{name}_positions"] = positions.rows
    return found
