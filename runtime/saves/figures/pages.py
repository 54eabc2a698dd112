"""`.html` saves, and results in a notebook. Each value gets a section with its figure and its table."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from markupsafe import Markup

from tracelang.ir.manifest import Point, SavedFile, Series
from tracelang.runtime.saves.figures.figure import Html, PageLimits, SavedValue
from tracelang.runtime.saves.figures.kinds import figure_for
from tracelang.runtime.saves.figures.templates import policy_for, template, visible
from tracelang.runtime.saves.results import Finished, has_one_shape, shared_unit
from tracelang.runtime.saves.tables import Cell, columns_of, has_line, records

ON_A_PAGE = PageLimits(lines=1000, tokens=30_000, panels=1200, cells=2_000_000)
IN_A_NOTEBOOK = PageLimits(lines=20, tokens=2000, panels=160, cells=100_000)

_MOST_ELEMENTS_DRAWN = 20_000_000
_HIDDEN_COLUMNS = ("metric", "unit", "estimand_version", "produced_by", "eligible")  # headings and `reason` say these


class Table(NamedTuple):
    columns: list[str]
    lines: list[list[Cell]]
    total: int  # of lines, including those that are left out


class Section(NamedTuple):
    name: str
    unit: str | None
    extent: str
    figure: Html
    table: Table


def write_page(
    file: SavedFile, finished: Finished, document: str, record: Mapping[str, object], stream: IO[bytes]
) -> None:
    page = template("page.jinja").render(
        title=file.title or PurePosixPath(file.path).stem,
        sections=_sections([file], finished, ON_A_PAGE),
        stamp=finished.stamp,
        document=document.rstrip().split("\n"),
        provenance=list(_flattened({**record, "produced_by": finished.stamp["produced_by"]})),
        policy=policy_for("page.js"),
    )
    stream.write(page.encode())


def fragment(files: Iterable[SavedFile], finished: Finished) -> str:
    """Renders the values for a notebook. If the notebook runs no scripts, only hovering over heatmaps is lost."""
    return template("page.jinja").render(sections=_sections(files, finished, IN_A_NOTEBOOK))


def _sections(files: Iterable[SavedFile], finished: Finished, limits: PageLimits) -> list[Section]:
    sections = []
    for file in files:
        own = [_section(series, file, finished, limits) for series in file.series]
        included = {name for _, names in own for name in names}
        sections += [each._replace(figure=Html(Markup())) if each.name in included else each for each, _ in own]
    return sections


def _section(series: Series, file: SavedFile, finished: Finished, limits: PageLimits) -> tuple[Section, list[str]]:
    """Gives a value's section, and the names of any other values that its figure shows."""
    extent, figure, table, included = "", Html(Markup()), Table([], [], 0), list[str]()
    if series.points:
        table = _table(file._replace(series=(series,)), finished, limits.lines)
        if has_one_shape(series):
            value = SavedValue(_with_generated_keys(series), file, finished, on_page=True)
            extent = " × ".join(f"{name} ({size:,})" for name, size in value.extent if size != 1)
            figure, included = _figure(value, limits)
        else:
            figure = Html(Markup(), ["Its dimensions differ from point to point, so it is not drawn."])
    return Section(series.name, shared_unit(series), extent, figure, table), included


def _figure(value: SavedValue, limits: PageLimits) -> tuple[Html, list[str]]:
    if value.size > _MOST_ELEMENTS_DRAWN:
        return Html(Markup(), [f"It has {value.size:,} cells, which is too many to draw."]), []
    figure = figure_for(value) if value.size else None
    if figure is None:
        return Html(Markup()), []
    html = figure.html(limits)
    body = Markup(visible(html.body))  # a kind may have built it without a template
    return html._replace(body=body), figure.includes()


def _table(file: SavedFile, finished: Finished, most_lines: int) -> Table:
    found = list(itertools.islice(records(file, finished), most_lines))
    columns = [
        name
        for name in columns_of(file, finished)
        if name not in _HIDDEN_COLUMNS and (name == "value" or any(line[name] not in (None, "", []) for line in found))
    ]
    parts = (part for point in file.series[0].points for part in finished.results[point.output].parts())
    total = len(found) if len(found) < most_lines else sum(int(has_line(file, part).sum()) for part in parts)
    return Table(columns, [[line[name] for name in columns] for line in found], total)


def _with_generated_keys(series: Series) -> Series:
    """Gives the keys the ids of generated tokens. The compiler could not know them, but the queries have them."""

    def completed(point: Point) -> Point:
        tokens, keys = point.layout.tokens, point.layout.keys
        if tokens is None or keys is None or not tokens.ids or not keys.ids or len(tokens.ids) != len(keys.ids):
            return point
        if tokens.ids == keys.ids or any(whole[: len(own)] != own for whole, own in zip(tokens.ids, keys.ids)):
            return point
        return point._replace(layout=point.layout._replace(keys=keys._replace(ids=tokens.ids)))

    return series._replace(points=tuple(map(completed, series.points)))


def _flattened(record: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key} ")
        elif value not in (None, ""):
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)
