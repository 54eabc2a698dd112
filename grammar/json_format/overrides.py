"""`--set path=value`, applied to a JSON document before its sweeps are expanded."""

import re
from typing import Any

from tracelang.errors import Span, TracelangError, refusal, suggest
from tracelang.grammar.json_format.parser import FieldPath, ParsedJson, Written, dotted, parse_json
from tracelang.grammar.json_format.sweeps import replaced

_ALWAYS_TEXT = (("model", "key"), ("model", "revision"))


def apply_json_override(document: ParsedJson, name: str, text: str, file: str) -> ParsedJson:
    """The last key may be new, as an optional field is; the schema then judges it."""
    path = _resolved(document.value, name)
    given = _parsed(text, file, path)

    def written(own: FieldPath) -> Written | None:
        return given.written(own[len(path) :]) if own[: len(path)] == path else document.written(own)

    return ParsedJson(replaced(document.value, path, given.value), written, document.duplicates + given.duplicates)


def _resolved(value: Any, name: str) -> FieldPath:
    steps = re.sub(r"\[(-?[0-9]+)\]", r".\1", name).split(".")
    path: FieldPath = ()
    for at, step in enumerate(steps):
        is_last = at == len(steps) - 1
        if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step) and -len(value) <= int(step) < len(value):
            path, value = (*path, int(step) % len(value)), value[int(step)]
        elif isinstance(value, dict) and (step in value or is_last):
            path, value = (*path, step), value.get(step)
        else:
            known = (
                list(value)
                if isinstance(value, dict)
                else list(map(str, range(len(value))))
                if isinstance(value, list)
                else []
            )
            owner = f"`{dotted(path)}`" if path else "the document"
            remedy = suggest(step, known) if known else f"Set {owner} as a whole."
            raise refusal("bad_override", f"`--set {name}`: {owner} has no `{step}`.", remedy, known=known)
    return path


def _parsed(text: str, file: str, path: FieldPath) -> ParsedJson:
    """A shell strips quotes, so what is not JSON is a string."""
    try:
        parsed = parse_json(text, file)
        if path not in _ALWAYS_TEXT or isinstance(parsed.value, str):
            return parsed
    except TracelangError:
        if text.lstrip().startswith(("{", "[", '"')):
            raise
    return ParsedJson(text, lambda own: None if own else Written(Span(file, 1, 1, 1, len(text) + 1), None), [])
