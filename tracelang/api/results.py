"""A run's saved values, by name. The manifest lists them by file, and one value can be in many files."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

from tracelang.api.values import Graphs, Rows, Value, Weights
from tracelang.errors import Diagnostic, suggest
from tracelang.ir.manifest import FIELDS, SavedFile, Series, SweepAxis
from tracelang.ir.program import Label
from tracelang.runtime.saves.results import Finished


class Results(Mapping[str, Value]):
    """Each saved value by its name.

    Attributes:
        written: The files that were written; none if there was no `out`.
        work: The counts that `tracelang run --json` reports.
        warnings: Each warning that was issued, as a `Diagnostic`.
        provenance: `produced_by`, the engine, and the model's key, revision and dtype.
    """

    def __init__(
        self,
        finished: Finished,
        digests: dict[str, str],
        written: list[Path],
        work: dict[str, int],
        warnings: list[Diagnostic],
    ):
        self.written, self.work, self.warnings, self.provenance = written, work, warnings, dict(finished.stamp)
        self._finished, self._digests = finished, {folder: each for folder, each in digests.items() if folder}
        self._values = self._named()

    def __getitem__(self, name: str) -> Value:
        if name in self._values:
            return self._values[name]
        items = [value for key, value in self._values.items() if key.startswith(f"{name}.") and ":" not in key]
        if items:  # `name` is a named list, which is saved item by item
            series = tuple(each for value in items for each in value._file.series)
            return Value(name, items[0]._file._replace(series=series), self._finished, items[0]._digests)
        alike = [key for key in self._values if key.endswith(f":{name}")]
        if alike:
            raise KeyError(f"Several values are saved as `{name}`. Use one of: {', '.join(alike)}.")
        raise KeyError(f"Nothing is saved as `{name}`. {suggest(str(name), self._values)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return "Results(" + "".join(f"\n  {value!r}" for value in self.values()) + ("\n)" if self else ")")

    def _repr_html_(self) -> str:
        from tracelang.runtime.saves.figures.pages import fragment

        return fragment([part for value in self.values() for part in value._shown()], self._finished)

    def _named(self) -> dict[str, Value]:
        """Gathers each value from its files. Different values that share a name get the keys `path:name`."""
        statements: dict[tuple[str, object], list[SavedFile]] = {}
        for file in self._finished.manifest.files:
            inner = file.path.partition("/")[2] if self._digests else None
            if file.bundle is not None:
                statements.setdefault((file.bundle.name, inner or file.span), []).append(file)
            if file.graphs is not None:  # each point of a sweep has a file, and is a value, of its own
                statements.setdefault((file.graphs.name, file.graphs.output), []).append(file)
            if file.table is not None:
                statements.setdefault((file.table.name, id(file.table.records)), []).append(file)
            for series in file.series:
                plot = None if file.plot == "scatter" else file.plot
                alone = file._replace(series=(series,), intervals=(), plot=plot)
                statements.setdefault((series.name, inner or series.span), []).append(alone)
        distinct: dict[str, dict[object, list[SavedFile]]] = {}
        for (name, _), files in statements.items():
            distinct.setdefault(name, {}).setdefault(frozenset(_contents(files)), files)
        values = {}
        for name, versions in distinct.items():
            for files in versions.values():
                path = files[0].path.partition("/")[2] if self._digests else files[0].path
                key = name if len(versions) == 1 else f"{path}:{name}"
                values[key] = self._value(key, files)
        return values

    def _value(self, name: str, files: list[SavedFile]) -> Value:
        if files[0].bundle is not None:
            return Weights(name, files, self._finished)
        if files[0].graphs is not None:
            return Graphs(name, files[0], files[0].graphs, self._finished)
        if files[0].table is not None:
            return Rows(name, files[0], files[0].table, self._finished)
        if self._digests:
            series, digests = _over_folders(files, self._digests)
            return Value(name, files[0]._replace(series=(series,)), self._finished, digests)
        points = {point.at: point for file in files for point in file.series[0].points}
        series = files[0].series[0]._replace(points=tuple(points[at] for at in sorted(points)))
        return Value(name, files[0]._replace(series=(series,)), self._finished, {})


def _contents(files: list[SavedFile]) -> Iterator[object]:
    for file in files:
        yield from file.bundle.tensors.items() if file.bundle else ()
        yield from [file.graphs.output] if file.graphs else ()
        yield from [id(file.table.records)] if file.table else ()
        yield from ((series.axes, point.at, point.output) for series in file.series for point in series.points)


def _over_folders(files: list[SavedFile], digests: dict[str, str]) -> tuple[Series, dict[tuple[int, ...], str]]:
    """Joins the points of a JSON sweep into one series, and gives each point's digest.

    Each point is saved in its own folder, such as `layers=3,pos=-1`, and the axes are read from those names.
    """
    first, folders = files[0].series[0], [file.path.partition("/")[0] for file in files]
    pairs = [[part.partition("=")[::2] for part in folder.split(",")] for folder in folders]
    names = [unquote(name) for name, _ in pairs[0]]
    taken = {*FIELDS, "text", *(dim for file in files for dim in file.series[0].points[0].layout.dims)}
    if len(set(names)) < len(names) or not taken.isdisjoint(names):
        names, pairs = ["point"], [[("point", folder)] for folder in folders]
    columns = [[unquote(own[at][1]) for own in pairs] for at in range(len(names))]
    items = [list(dict.fromkeys(column)) for column in columns]
    axes = tuple(SweepAxis((name,), tuple((each,) for each in _labels(own)), None) for name, own in zip(names, items))
    indices = [tuple(own.index(label) for own, label in zip(items, labels)) for labels in zip(*columns)]
    points = tuple(file.series[0].points[0]._replace(at=at) for file, at in zip(files, indices))
    # Where the saves themselves are swept, some folders lack this value.
    gaps = frozenset(itertools.product(*(range(len(own)) for own in items))).difference(indices)
    series = first._replace(axes=axes, points=points, gaps=gaps)
    return series, {at: digests[folder] for at, folder in zip(indices, folders)}


def _labels(texts: list[str]) -> list[Label]:
    if all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[+-]\d+)?", text) for text in texts):
        return [int(text) if text.lstrip("-").isdigit() else float(text) for text in texts]
    return list(texts)
