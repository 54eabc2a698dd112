"""Chooses how a page shows each value. Whatever does not fit is left out by name, never silently."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tracelang.errors import counted
from tracelang.ir.manifest import Point, Positions, SavedFile, Series
from tracelang.ir.program import ABSENT, ELIGIBLE, Label
from tracelang.runtime.saves.figures import grids
from tracelang.runtime.saves.figures.drawing import Colours, colour_scale
from tracelang.runtime.saves.figures.heatmaps import (
    LONGEST_SIDE,
    Heatmaps,
    Legend,
    data_uri,
    heatmaps,
    legend_of,
    sides_last,
)
from tracelang.runtime.saves.figures.passages import Passage, passages
from tracelang.runtime.saves.figures.plots import write_plot
from tracelang.runtime.saves.results import Finished, Result, axis_labels, of_row, shared_unit
from tracelang.runtime.saves.tables import columns_of, records


class Room(NamedTuple):
    """The most that is shown of one value."""

    lines: int
    tokens: int
    panels: int
    cells: int


_MOST_CELLS_READ = 20_000_000
_MOST_PASSAGES_A_ROW = 8
_REPEATED = ("metric", "unit", "estimand_version", "produced_by", "eligible")  # the heading and `reason` say these


@dataclass
class Section:
    name: str
    unit: str | None
    extent: str
    single: tuple[Label, float | None, str] | None = None  # the value, its standard error, and a remark
    picture: str = ""
    passages: list[Passage] = field(default_factory=list)
    legend: Legend | None = None  # of the passages
    heatmaps: list[tuple[str, Heatmaps]] = field(default_factory=list)  # each with a caption
    columns: list[str] = field(default_factory=list)
    lines: list[list[Any]] = field(default_factory=list)
    line_count: int = 0
    notes: list[str] = field(default_factory=list)


def section_of(file: SavedFile, finished: Finished, room: Room) -> Section:
    """`file` holds one series."""
    (series,) = file.series
    one_shape = grids.has_one_shape(series)
    extent = grids.extent_of(series, finished) if one_shape else []
    shown = " × ".join(f"{name} ({size:,})" for name, size in extent if size != 1)
    section = Section(series.name, shared_unit(series), shown)
    if not series.points:
        return section
    _add_table(section, file, finished, room)
    size = math.prod(size for _, size in extent)
    if not one_shape:
        section.notes.append("Its dimensions differ from point to point, so it is not drawn.")
    elif size > _MOST_CELLS_READ:
        section.notes.append(f"It has {size:,} cells, which is too many to draw.")
    elif size == 1:
        line = next(records(file._replace(eligible_only=False), finished), {})
        used = f"n = {line['n']:,}" if line.get("n") else ""
        excluded = f"{line['excluded']:,} excluded" if line.get("excluded") else ""
        section.single = (line.get("value"), None, ", ".join(filter(None, [line.get("reason"), used, excluded])))
    elif size and not any(point.layout.kind in ("label", "text") for point in series.points):
        _draw(section, file, finished, dict(extent), room)
    return section


def _draw(section: Section, file: SavedFile, finished: Finished, extent: dict[str, int], room: Room) -> None:
    series = grids.with_generated_keys(file.series[0])
    layout = series.points[0].layout
    ragged = [dim for dim in layout.dims if grids.positions_of(layout, dim) is not None]
    rows = extent["row"] if "row" in layout.dims else 1
    others = math.prod(size for name, size in extent.items() if name not in ("row", *ragged))
    if not ragged:
        _add_mean(section, file, finished, rows, room)
        return
    results = (finished.results[point.output] for point in series.points)
    colours = colour_scale(np.concatenate([each.data[each.state == ELIGIBLE] for each in results]), section.unit)
    if len(ragged) == 1 and others <= _MOST_PASSAGES_A_ROW:
        total = rows * len(series.points) * math.prod(extent[dim] for dim in layout.dims if dim not in ("row", *ragged))
        _add_passages(section, passages(series, finished, ragged[0], colours), total, room)
        section.legend = legend_of(colours)
    else:
        _add_heatmaps(section, _row_by_row(series, finished, rows), colours, room)
        if rows > 1 and grids.rows_pair_up(series):
            mean = (f"mean over {rows:,} rows, with the first row's tokens", grids.grid_of(series, finished))
            _add_heatmaps(section, [mean], colours, room)
    if "row" not in layout.dims:
        section.notes.append("Rows were reduced. The tokens are those of the first row.")


def _add_mean(section: Section, file: SavedFile, finished: Finished, rows: int, room: Room) -> None:
    (series,) = file.series
    grid = grids.grid_of(series, finished)
    if not grid.scales:
        count = int((finished.results[series.points[0].output].state == ELIGIBLE).sum())
        remark = f"mean of {counted(count, 'row')}" + (f", {rows - count:,} excluded" if count < rows else "")
        error = float(grid.errors) if np.isfinite(grid.errors) else None
        section.single = (float(grid.means) if count else None, error, remark)
    elif len(grid.scales) == 1 and grid.words is None:
        stream = io.BytesIO()
        write_plot(file._replace(title=None), finished, ".svg", stream)
        section.picture = data_uri("svg+xml", stream.getvalue())
    else:
        caption = f"mean over {rows:,} rows" if rows > 1 else ""
        _add_heatmaps(section, [(caption, grid)], colour_scale(grid.means, grid.unit), room)


def _add_passages(section: Section, found: Iterator[Passage], total: int, room: Room) -> None:
    left = room.tokens
    for passage in found:
        section.passages.append(passage)
        left -= len(passage.tokens) + 1
        if left <= 0:
            break
    if len(section.passages) < total:
        section.notes.append(f"Only the first {len(section.passages):,} of {total:,} passages are shown.")


def _add_heatmaps(section: Section, found: Iterable[tuple[str, grids.Grid]], colours: Colours, room: Room) -> None:
    panels, cells = room.panels, room.cells
    for caption, grid in found:
        grid = sides_last(grid)
        *facets, height, width = grid.means.shape
        if max(height, width) > LONGEST_SIDE:
            section.notes.append(f"A heatmap of {height:,} × {width:,} cells is too large to draw.")
            return
        count, fitting = math.prod(facets), min(panels, cells // (height * width))
        if fitting:
            section.heatmaps.append((caption, heatmaps(grid, colours, fitting)))
        if fitting < count:
            whose = f" ({caption})" if caption else ""
            section.notes.append(f"Heatmaps stop after {fitting:,} of {counted(count, 'panel')}{whose}, for room.")
            return
        panels, cells = panels - count, cells - count * height * width


def _row_by_row(series: Series, finished: Finished, rows: int) -> Iterator[tuple[str, grids.Grid]]:
    """Each row with its own tokens. Points that have other tokens are drawn apart."""
    for row in range(rows):
        cut = [_one_row(point, finished.results[point.output], row) for point in series.points]
        own = replace(finished, results=[result for _, result in cut])
        points = tuple(point._replace(output=at) for at, (point, _) in enumerate(cut))
        alike = len({(point.layout.tokens, point.layout.keys) for point in points}) == 1
        for part in [points] if alike else [(point,) for point in points]:
            labels = {"row": part[0].layout.example_ids[0]} if rows > 1 else {}
            caption = ", ".join(
                f"{k} {v}" for k, v in (labels | ({} if alike else axis_labels(series, part[0]))).items()
            )
            if all(own.results[point.output].data.size for point in part):
                yield caption, grids.grid_of(series._replace(points=part), own)


def _one_row(point: Point, result: Result, row: int) -> tuple[Point, Result]:
    """Without its padding."""
    old = point.layout
    if "row" not in old.dims:
        return point, result

    def narrowed(positions: Positions | None) -> Positions | None:
        if positions is None:
            return None
        places, ids = of_row(positions, row), positions.ids and positions.ids[row if len(positions.ids) > 1 else 0]
        known = itertools.takewhile(lambda at: at < len(ids or ()), places)
        return Positions((places,), None, tuple(ids[at] for at in known) if ids else ())

    layout = old._replace(
        example_ids=old.example_ids[row : row + 1], tokens=narrowed(old.tokens), keys=narrowed(old.keys)
    )
    kept = (grids.positions_of(layout, dim) for dim in old.dims)
    index = tuple(
        slice(row, row + 1) if dim == "row" else slice(own and len(own.rows[0])) for dim, own in zip(old.dims, kept)
    )
    extras = {name: each[index] for name, each in result.extras.items()}
    return point._replace(layout=layout), result._replace(
        data=result.data[index], state=result.state[index], extras=extras
    )


def _add_table(section: Section, file: SavedFile, finished: Finished, room: Room) -> None:
    (series,) = file.series
    parts = (part for point in series.points for part in finished.results[point.output].parts())
    section.line_count = sum(
        int((each.reported_state == ELIGIBLE if file.eligible_only else each.state != ABSENT).sum()) for each in parts
    )
    found = list(itertools.islice(records(file, finished), room.lines))
    columns = [name for name in columns_of(file, finished) if name not in _REPEATED]
    section.columns = [
        name for name in columns if name == "value" or any(line[name] not in (None, "", []) for line in found)
    ]
    section.lines = [[line[name] for name in section.columns] for line in found]
    if len(found) < room.lines:
        section.line_count = len(found)
