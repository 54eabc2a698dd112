"""Writes a compiled JSON document as the text of a `.tl` document."""

import json
import textwrap
from dataclasses import asdict

from tracelang.compiler.json_frontend.base.description import Term
from tracelang.compiler.json_frontend.convert.definitions import Definitions, Key, cannot_convert
from tracelang.compiler.json_frontend.convert.statements import Statements
from tracelang.compiler.json_frontend.convert.sweeps import Point, Sweeps, merged
from tracelang.compiler.json_frontend.document import Described, model_options
from tracelang.grammar.formatter import WIDTH, format_document
from tracelang.grammar.json_format.validation import Document
from tracelang.ir.manifest import FIELDS, SavedFile
from tracelang.ir.model import ModelOptions


def as_tl(document: Document, points: list[Described], files: list[SavedFile]) -> str:
    by_point: dict[Key, dict[Point, Term]] = {}
    for point, description, spellings in points:
        for key, term in Definitions(description, spellings).terms.items():
            by_point.setdefault(key, {})[point.indices] = term
    terms = {key: merged(own, key[2]) for key, own in by_point.items()}
    saves = {key[2]: term for key, term in terms.items() if key[1] == "saves"}
    for path in (each for each in saves if len(by_point[None, "saves", each]) < len(points)):
        raise cannot_convert(f"only some of its points save {path}.")
    axes, titles = points[0][0].sweeps.axes, [each.name for each in points[0][1].experiments()]

    first = Statements(terms, titles, None, None)
    for path, term in saves.items():
        first.save(path, term)
    sweeps = Sweeps(axes, first.varying)
    final = Statements(terms, titles, first, sweeps)
    dims = {dim for file in files for series in file.series for point in series.points for dim in point.layout.dims}
    for axis, variables in zip(axes, sweeps.variables):
        if variables:
            final.sweep(variables, axis.name.removeprefix("axes."), {*FIELDS, "text", *dims})
    for path, term in saves.items():
        final.save(path, term)

    own = final.sections
    paragraphs = [
        _heading(document),
        own["sweeps"] + own["roles"],
        own["sites"] + own["featurizers"],
        own["body"],
        own["saves"],
    ]
    return format_document("\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n", "converted.tl")


def _heading(document: Document) -> list[str]:
    header, model = document.header, document.model
    notes = [each for each in ((header.title, header.description) if header else ()) if each]
    comments = [f"# {line}" for note in notes for line in textwrap.wrap(note, WIDTH - 2)]
    given, defaults = asdict(model_options(model)), asdict(ModelOptions(model.key))
    options = [f"{key}={json.dumps(own)}" for key, own in given.items() if own != defaults[key]]
    return [*comments, " ".join([f"model {json.dumps(model.key, ensure_ascii=False)}", *options])]
