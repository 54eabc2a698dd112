"""The files of a `save`: the paths that it names, and whether each format can hold its values."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath, PureWindowsPath
from urllib.parse import quote

from tracelang.compiler.frontend.base.values import is_number, require
from tracelang.errors import Span, TracelangError, listing, refusal, suggest
from tracelang.ir import manifest
from tracelang.ir.manifest import Appearance, Point, SavedFile, Series
from tracelang.ir.program import Label
from tracelang.ir.shapes import without
from tracelang.ir.types import BUILTIN_DIMS, RAGGED_DIMS, TensorType
from tracelang.models.edges import node_of
from tracelang.ops.circuits.edges import EDGE

_FORMATS = (
    *manifest.TABLE_FORMATS,
    manifest.TENSOR_FORMAT,
    manifest.CONTROL_FORMAT,
    *manifest.PLOT_FORMATS,
    manifest.PAGE_FORMAT,
)
_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")


def bad_save(message: str, remedy: str, span: Span | None = None) -> TracelangError:
    return refusal("bad_save", message, remedy, span)


def expand_path(template: str, series: list[Series]) -> Iterator[tuple[str, tuple[Series, ...]]]:
    """Fills in the sweep variables of a path. Yields each path with the points that go in that file."""
    wanted = _PLACEHOLDER.findall(template)
    if not wanted:
        yield str(PurePosixPath(template)), tuple(series)
        return
    variables = [[name for axis in each.axes for name in axis.variables] for each in series]
    for name in wanted:
        if not any(name in own for own in variables):
            remedy = suggest(name, {each for own in variables for each in own}, "Name a sweep that it depends on.")
            raise bad_save(f"The path names `{name}`, and no saved value varies over it.", remedy)
    by_labels: list[dict[tuple[Label, ...], list[Point]]] = []
    for each, own in zip(series, variables):
        by_labels.append({})
        for point in each.points:
            labels = dict(zip(own, (label for axis, at in zip(each.axes, point.at) for label in axis.items[at])))
            by_labels[-1].setdefault(tuple(labels.get(name) for name in wanted), []).append(point)
    complete = [groups for groups, own in zip(by_labels, variables) if set(wanted) <= set(own)]
    if not complete:
        raise bad_save(f"No one value varies over all of {listing(wanted)}.", "Save the values apart.")
    for key in dict.fromkeys(key for groups in complete for key in groups):
        labels = dict(zip(wanted, key))
        path = _filled(template, labels)
        parts = (
            each._replace(points=tuple(groups.get(tuple(labels[n] if n in own else None for n in wanted), ())))
            for each, own, groups in zip(series, variables, by_labels)
        )
        yield str(PurePosixPath(path)), tuple(part for part in parts if part.points)


def _filled(template: str, labels: dict[str, Label]) -> str:
    return _PLACEHOLDER.sub(lambda found: _file_name_part(labels[found[1]]), template)


def _file_name_part(label: Label) -> str:
    """Percent-encodes a label, so that different labels give different names and none leads out of its folder."""
    text = str(label).lower() if isinstance(label, bool) else str(label)
    safe = "".join(c if c.isalnum() or c in "-_.+=," else quote(c, safe="").replace("~", "%7E") for c in text)
    return safe if safe.strip(".") else safe.replace(".", "%2E") or "%00"


def check_path(text: str) -> str:
    """Refuses a path that cannot be saved to. Returns its extension."""
    _check_name(text)
    extension = PurePosixPath(text).suffix.lower()
    if extension not in _FORMATS:
        raise bad_save(f"There is no way to save {text}.", f"End the name with one of: {', '.join(_FORMATS)}.")
    return extension


def check_folder(text: str) -> str:
    """Refuses a folder that a model cannot be saved to. Returns "/", which stands for its extension."""
    _check_name(text)
    if not PurePosixPath(text).parts:
        raise bad_save("A model needs a folder of its own.", 'Name one, such as "edited/".')
    return "/"


def _check_name(text: str) -> None:
    path = PurePosixPath(text)
    if path.is_absolute() or PureWindowsPath(text).drive or ".." in path.parts or "\\" in text:
        raise bad_save(f"{text} is outside the output folder.", "Use a relative path with `/`, and no `..`.")
    if any(ord(character) < 32 for character in text) or any(len(part.encode()) > 200 for part in path.parts):
        raise bad_save("This path has a control character, or a name of over 200 bytes.", "Use a short, plain name.")
    first = path.parts[0].casefold() if path.parts else ""
    if first == "run.json" or first.startswith("document."):
        raise bad_save(f"{path.parts[0]} is written by every run.", "Choose another name.")


def paths_with_option(
    options: Mapping[str, object], name: str, choices: tuple[str, ...], paths: list[str], extensions: tuple[str, ...]
) -> list[str]:
    """Checks an option that only some formats take, and lists the paths that it applies to."""
    if name not in options:
        return []
    if not isinstance(options[name], str) or options[name] not in choices:
        written = " or ".join(f'`{name}="{each}"`' for each in choices)
        raise refusal("bad_value", f"There is no such `{name}`.", f"Write {written}, or leave it out.")
    found = [path for path in paths if path.lower().endswith(extensions)]
    if not found:
        raise bad_save(f"`{name}` applies to none of these files.", f"Add a path that ends in {listing(extensions)}.")
    return found


def appearance_of(options: Mapping[str, object], paths: list[str]) -> Appearance:
    given = [name for name in Appearance._fields if name in options]
    if given and not any(path.lower().endswith((*manifest.PLOT_FORMATS, manifest.PAGE_FORMAT)) for path in paths):
        raise bad_save(f"`{given[0]}` applies to none of these files.", "Add a path that ends in .png or .pdf.")
    width = options.get("width")
    if width is not None and not (is_number(width) and 2 <= width <= 20):
        raise refusal("bad_value", "`width` is a number of inches from 2 to 20.", "A narrow column is about 3.3.")
    labels = [require(options[name], str, f"`{name}`") if name in options else None for name in ("xlabel", "ylabel")]
    return Appearance(labels[0], labels[1], width)


def check_chosen_plot(file: SavedFile) -> None:
    if file.plot == "circuit":
        return _check_circuit_plot(file.series)
    ends = file.interval_ends if file.plot == "scatter" else ()
    drawn = [series for series in file.series if series.name not in ends]
    for series in drawn:
        if any(point.layout.is_categorical for point in series.points):
            raise bad_save(f"`{series.name}` is text, which cannot be plotted.", "Save it as a table.")
    if file.plot != "scatter":
        return None
    if len(drawn) != 2:
        message = f"A scatter plot shows two values, and this has {len(drawn)}."
        raise bad_save(message, 'Write `save x=…, y=… to "a.png" plot="scatter"`.')
    if _elements(drawn[0]) != _elements(drawn[1]):
        message = f"`{drawn[0].name}` and `{drawn[1].name}` differ in their sweeps, dimensions, rows or tokens."
        raise bad_save(message, "A dot pairs one element of each. Reduce or pick until they agree.")
    return None


def _elements(series: Series) -> list[object]:
    """Describes a value's elements, so that two with equal descriptions pair one to one."""
    found: list[object] = [series.axes]
    for at, _, layout in series.points:
        ragged = (layout.positions_along(name) for name in layout.dims)
        counts = [own and not own.pending and [len(row) for row in own.rows] for own in ragged]
        labels = [len(own) if name in BUILTIN_DIMS else tuple(own) for name, own in zip(layout.dims, layout.labels)]
        found.append((at, layout.dims, labels, counts))
    return found


def _check_circuit_plot(parts: tuple[Series, ...]) -> None:
    for series in parts:
        layout = series.points[0].layout
        labels = dict(zip(layout.dims, layout.labels))
        if len(series.points) > 1:
            remedy = 'Name the sweep in the path, as in "{steps}.png".'
            raise bad_save(f"A diagram shows one circuit, and `{series.name}` is a sweep of them.", remedy)
        is_edges = set(labels) - {"row"} == set(EDGE) and not layout.is_categorical
        if not is_edges or not all(node_of(str(label)) for name in EDGE for label in labels[name]):
            message = f'`{series.name}` is not a number for each edge, along "sender" and "receiver".'
            raise bad_save(message, "Reduce any other dimension. For the labels of the edges, write `edges() * x`.")


def check_columns(file: SavedFile, extension: str) -> None:
    """Refuses a file in which two columns, or two of a tensor's dimensions, would have the same name."""
    is_table = extension in (*manifest.TABLE_FORMATS, manifest.PAGE_FORMAT)
    for group in [file.series] if extension in manifest.TABLE_FORMATS else [(each,) for each in file.series]:
        axes = {axis for series in group for axis in series.axes}
        dims = {name for series in group for point in series.points for name in point.layout.dims} - (
            {"row"} if is_table else set()
        )
        columns = [name for axis in axes for name in axis.variables] + sorted(dims)
        if is_table:
            columns += [f"{axis.variables[0]}_label" for axis in axes if axis.ticks] + list(manifest.FIELDS)
            columns += ["text"] * ("rank" in dims) + ["context"] * bool(file.context)
        for name in columns:
            if columns.count(name) > 1:
                message = f"{file.path} would have two columns called `{name}`."
                raise bad_save(message, "Rename the sweep variable, or save the values in separate files.")


def check_one_shape(series: Series, types: list[TensorType], extension: str) -> None:
    shapes_seen = {tuple((d.name, None if d.name in RAGGED_DIMS else len(d)) for d in each.dims) for each in types}
    if len(shapes_seen) > 1 or len({each.categories for each in types}) > 1:
        message = f"`{series.name}` has different dimensions at different points, and {extension} needs one shape."
        raise bad_save(message, "Save it as a table, or name the sweep in the path to get a file for each point.")


def check_plot(series: Series, types: list[TensorType]) -> None:
    for each in types:
        if each.kind in ("label", "text"):
            raise bad_save(f"`{series.name}` is text, which cannot be plotted.", "Save it as a table.")
        without(each, ("row",))  # rows are averaged, so their tokens must pair up
    sizes = [(axis.variables[0], len({p.at[at] for p in series.points})) for at, axis in enumerate(series.axes)]
    sizes += [(dim.name, len(dim)) for each in types[:1] for dim in each.dims if dim.name != "row"]
    varying = [(name, size) for name, size in sizes if size > 1]
    if len(varying) > 3 or (len(varying) == 3 and min(size for _, size in varying) > manifest.MOST_PANELS):
        shown = listing(f"{name} ({size})" for name, size in varying)
        message = f"`{series.name}` varies along {shown}. A plot shows three at most, in {manifest.MOST_PANELS} panels."
        raise bad_save(message, 'Reduce one, pick from it, or name a sweep in the path: "layer={layer}.png".')
