"""`.html` saves, and results in a notebook: one template, which fetches nothing and escapes everything."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import resources
from pathlib import PurePosixPath
from typing import IO, Any

import jinja2

from tracelang.ir.manifest import SavedFile
from tracelang.runtime.saves.figures.drawing import shortened
from tracelang.runtime.saves.figures.sections import Room, Section, section_of
from tracelang.runtime.saves.results import Finished

ON_A_PAGE = Room(lines=1000, tokens=30_000, panels=1200, cells=2_000_000)
IN_A_NOTEBOOK = Room(lines=20, tokens=2000, panels=160, cells=100_000)

# Control characters but for tab and line feed, halves of surrogate pairs, and what reverses the text around it.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def write_page(file: SavedFile, finished: Finished, document: str, record: dict[str, Any], stream: IO[bytes]) -> None:
    script = base64.b64encode(hashlib.sha256(_asset("page.js").encode()).digest()).decode()
    page = _template().render(
        title=file.title or PurePosixPath(file.path).stem,
        sections=list(_sections([file], finished, ON_A_PAGE)),
        stamp=finished.stamp,
        document=document.rstrip().split("\n"),
        provenance=list(_flattened(record | {"produced_by": finished.stamp["produced_by"]})),
        policy=f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{script}'",
    )
    stream.write(page.encode())


def fragment(files: Iterable[SavedFile], finished: Finished) -> str:
    """For a notebook. Where scripts are not run, only a heatmap's hover is lost."""
    return _template().render(sections=list(_sections(files, finished, IN_A_NOTEBOOK)), stamp=finished.stamp)


def _sections(files: Iterable[SavedFile], finished: Finished, room: Room) -> Iterator[Section]:
    return (section_of(file._replace(series=(each,)), finished, room) for file in files for each in file.series)


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key} ")
        elif value not in (None, ""):
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)


def _visible(value: Any) -> Any:
    """Applied to all that the template prints."""
    if type(value) is not str:
        return value
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), value)


def _one_line(text: str, most: int = 10_000) -> str:
    shown = str(_visible(text)).replace("\n", "↵").replace("\t", "⇥")
    return shortened(shown, most)


def _shown(value: Any, digits: int = 6) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1 << 24 else f"{float(f'{value:.{digits}g}'):g}"
    if isinstance(value, list):
        whole = len(value) > 2 and value == list(range(value[0], value[-1] + 1))
        return f"{value[0]}–{value[-1]}" if whole else ", ".join(map(str, value))
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


@cache
def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, finalize=_visible, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(shown=_shown, one_line=_one_line)
    return environment.from_string(_asset("page.jinja"), {"style": _asset("page.css"), "script": _asset("page.js")})
