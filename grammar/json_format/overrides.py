"""Applies `--set path=value` to a JSON document, before its sweeps are expanded."""

import re

from tracelang.errors import Span, TracelangError, refusal, suggest
from tracelang.grammar.json_format.parser import (
    FieldPath,
    Json,
    ParsedJson,
    Written,
    children,
    dotted,
    parse_json,
    replaced,
)

_ALWAYS_TEXT = (("model", "key"), ("model", "revision"))


def apply_json_override(document: ParsedJson, name: str, text: str, file: str) -> ParsedJson:
    """Replaces the value at the dotted path `name`. Its last key may be new, so that an optional field can be set."""
    path = _resolved(document.value, name)
    given = _parsed(text, file, path)

    def written(field: FieldPath) -> Written | None:
        return given.written(field[len(path) :]) if field[: len(path)] == path else document.written(field)

    return ParsedJson(replaced(document.value, path, given.value), written, document.duplicates + given.duplicates)


def _resolved(value: Json, name: str) -> FieldPath:
    steps = re.sub(r"\[(-?[0-9]+)\]", r".\1", name).split(".")
    path: FieldPath = ()
    for at, step in enumerate(steps):
        is_last = at == len(steps) - 1
        if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step) and -len(value) <= int(step) < len(value):
            path, value = (*path, int(step) % len(value)), value[int(step)]
        elif isinstance(value, dict) and (step in value or is_last):
            path, value = (*path, step), value.get(step)
        else:
            known = [str(key) for key, _ in children(value)]
            owner = f"`{dotted(path)}`" if path else "the document"
            remedy = suggest(step, known) if known else f"Set {owner} as a whole."
            raise refusal("bad_override", f"`--set {name}`: {owner} has no `{step}`.", remedy, known=known)
    return path


def _parsed(text: str, file: str, path: FieldPath) -> ParsedJson:
    """Parses the value. Text that is not JSON is taken as a string, since a shell strips quotes."""
    try:
        parsed = parse_json(text, file)
        if path not in _ALWAYS_TEXT or isinstance(parsed.value, str):
            return parsed
    except TracelangError:
        if text.lstrip().startswith(("{", "[", '"')):
            raise
    return ParsedJson(text, lambda field: None if field else Written(Span(file, 1, 1, 1, len(text) + 1), None), [])
