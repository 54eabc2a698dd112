"""Finds and reads documents, and the libraries that they import."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tracelang import limits
from tracelang.compiler.inputs.text import ASSUMED, assumed_encoding, decode, encoding_of, with_plain_line_ends
from tracelang.errors import Span, TracelangWarning, refusal


@dataclass(frozen=True)
class Source:
    path: Path
    content: bytes
    text: str


def read_source(path: Path) -> Source:
    try:
        with path.open("rb") as file:
            content = file.read(limits.DOCUMENT_BYTES.most + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise refusal("document_not_found", f"Cannot open {path}: {cause}.", "Check the path.") from None
    limits.DOCUMENT_BYTES.check(len(content))
    try:
        text = decode(content)
    except ValueError as error:
        raise refusal("syntax_error", f"Cannot read {path}: {error}.", "Save it as UTF-8 text.") from None
    return Source(path, content, with_plain_line_ends(text))


def encoding_warnings(source: Source, shown: str) -> list[TracelangWarning]:
    """Warns if the encoding was assumed, at the first character that another encoding would read differently."""
    if encoding_of(source.content) != ASSUMED:
        return []
    lines = enumerate(source.text.split("\n"), 1)
    line, column = next((number, at) for number, own in lines for at, each in enumerate(own, 1) if not each.isascii())
    return [assumed_encoding(source.path.name, "Save it as UTF-8.", Span(shown, line, column, line, column + 1))]


def is_json_document(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".json" or text.lstrip().startswith("{")


def stdlib_modules() -> dict[str, Path]:
    folder = Path(__file__).parents[2] / "stdlib"
    return {path.stem: path for path in sorted(folder.glob("*.tl"))}


def documents_under(folder: Path) -> Iterator[Path]:
    """Yields a project's `.tl` files, leaving out hidden folders, installed packages and the output of runs."""
    for parent, folders, files in os.walk(folder):
        if Path(parent) != folder and not {"run.json", "pyvenv.cfg"}.isdisjoint(files):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "node_modules")
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(".tl") and not name.startswith("."))
