"""Reads documents and the libraries that they import."""

from dataclasses import dataclass
from pathlib import Path

from tracelang.compiler.inputs.text import decode, with_plain_line_ends
from tracelang.errors import refusal
from tracelang.grammar import limits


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


def is_json_document(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".json" or text.lstrip().startswith("{")


def stdlib_modules() -> dict[str, Path]:
    folder = Path(__file__).parents[2] / "stdlib"
    return {path.stem: path for path in sorted(folder.glob("*.tl"))}
