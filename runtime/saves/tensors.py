"""Tensors in safetensors, each stamped with its dimensions and labels."""

import json
from typing import IO, Any

import numpy as np
import safetensors.numpy

from tracelang.compiler.manifest import STAMP_PREFIX, STATE_SUFFIX, Layout, SavedFile, Series
from tracelang.compiler.program import ABSENT, ELIGIBLE, MASKED
from tracelang.runtime.saves.results import Array, Finished, assembled


def write_tensors(file: SavedFile, finished: Finished, stream: IO[bytes]) -> None:
    tensors: dict[str, Array] = {}
    metadata = dict(finished.stamp)
    if file.bundle is not None:
        tensors = {
            name: np.array(finished.results[output].data, order="C") for name, output in file.bundle.tensors.items()
        }
        metadata |= file.bundle.header
    for series in file.series:
        results = [finished.results[point.output] for point in series.points]
        data, used = assembled(series, [result.data for result in results], np.nan)
        state, _ = assembled(series, [result.state for result in results], ABSENT)
        # A masked score keeps its -inf, so that a softmax of the saved scores is the pattern.
        data[(state != ELIGIBLE) & ~((state == MASKED) & (data == -np.inf))] = np.nan
        tensors[series.name] = data
        if "token" in results[0].extras:
            tensors[f"{series.name}.token"] = assembled(series, [result.extras["token"] for result in results], -1)[0]
        if state.any():
            tensors[series.name + STATE_SUFFIX] = state
        metadata[STAMP_PREFIX + series.name] = json.dumps(_stamp(series, used) | {"ineligible": bool(state.any())})
    write_safetensors(tensors, metadata, stream)


def write_safetensors(tensors: dict[str, Array], metadata: dict[str, str], stream: IO[bytes]) -> None:
    """The library orders its header at random, so it is written again, sorted, for the same bytes each time."""
    content = memoryview(safetensors.numpy.save(tensors, metadata))
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(json.loads(bytes(content[8:end])), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    stream.writelines([len(header).to_bytes(8, "little"), header, content[end:]])


def _stamp(series: Series, used: list[list[int]]) -> dict[str, Any]:
    layout = series.points[0].layout
    labels: dict[str, Any] = {
        "_".join(axis.variables): [
            axis.items[at][0] if len(axis.variables) == 1 else str(axis.items[at]) for at in items
        ]
        for axis, items in zip(series.axes, used)
    }
    stamp: dict[str, Any] = {
        "dims": [*labels, *layout.dims],
        "labels": labels,
        "kind": layout.kind.replace("text", "label"),
        "unit": layout.unit,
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
    for name, positions in (("token", layout.tokens), ("key", layout.keys)):
        if name in layout.dims and positions is not None:
            found[f"{name}_positions"] = positions.rows
    return found
