"""Converts a document and its overrides from the forms that a Python caller may give."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tracelang import limits
from tracelang.compiler.inputs.documents import Source, read_source
from tracelang.compiler.inputs.text import with_plain_line_ends
from tracelang.errors import TracelangError, refusal
from tracelang.grammar import syntax as s
from tracelang.grammar.parser import parse_document

Document = str | os.PathLike[str] | Mapping[str, object]
UNNAMED_MODEL = "in memory"


def source_of(document: Document | Source, has_model: bool) -> Source:
    """Reads a document. One with no file gets a name in the working directory, so its tables are looked for there."""
    if isinstance(document, Mapping):
        whole = dict(document) | ({"model": {"key": UNNAMED_MODEL}} if has_model and "model" not in document else {})
        return source_from_text(_as_json(whole, "The document", indent=1) + "\n", "<dict>")
    if isinstance(document, Source):
        source = document
    elif isinstance(document, str) and not _is_path(document):
        source = source_from_text(document, "<source>")
    elif isinstance(document, str | os.PathLike):
        source = read_source(Path(document).expanduser())
    else:
        message = f"A document is a path, its source or a dict, and this is a `{type(document).__name__}`."
        raise refusal("wrong_type", message, "Pass one of those.")
    if has_model and _lacks_model(source):  # add one at the end, so that line numbers stay the same
        return replace(source, text=f'{source.text}\nmodel "{UNNAMED_MODEL}"\n')
    return source


def source_from_text(text: str, name: str) -> Source:
    try:
        content = text.encode()
    except UnicodeEncodeError as error:
        raise refusal("syntax_error", f"The document is not text: {error.reason}.", "Remove that character.") from None
    limits.DOCUMENT_BYTES.check(len(content))
    return Source(Path(name), content, with_plain_line_ends(text.removeprefix("\ufeff")))


def _is_path(text: str) -> bool:
    """Tells a path from a document's source. Every useful document contains a quote, and hardly any path does."""
    return "\n" not in text and ('"' not in text or os.path.isfile(text))


def _lacks_model(source: Source) -> bool:
    try:
        return not any(isinstance(each, s.Model) for each in parse_document(source.text, str(source.path)))
    except TracelangError:  # it is JSON, or the compiler will report it
        return False


def overrides_of(given: Mapping[str, object] | None) -> list[tuple[str, str]]:
    """Converts `set` to the text that `--set` takes. A string is an expression, and other values become literals."""
    if not isinstance(given, Mapping | None):
        raise refusal("wrong_type", "`set` maps names to values.", 'Write `set={"layer": [0, 1]}`.')
    return [
        (
            str(name).replace(" ", ""),
            str(value) if isinstance(value, str | os.PathLike) else _as_json(value, f"The value of `{name}` in `set`"),
        )
        for name, value in (given or {}).items()
    ]


def _as_json(value: object, what: str, indent: int | None = None) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        remedy = "Use finite numbers, strings, truth values, lists and dicts."
        raise refusal("wrong_type", f"{what} cannot be written down: {error}.", remedy) from None


def _plain(value: object) -> object:
    if isinstance(value, range):
        limits.LIST_LENGTH.check(len(value[: limits.LIST_LENGTH.most + 1]))
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy, pandas and torch
        return value.tolist()
    raise TypeError(f"it holds a `{type(value).__name__}`")
