"""JSON text to plain values, with the span of every key and value."""

import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from tracelang import limits
from tracelang.errors import Span, TracelangError, refusal
from tracelang.grammar.json_format.syntax import bracket_ends, lex_json, syntax_errors
from tracelang.grammar.scanner import Tokens

FieldPath = tuple[str | int, ...]

_MOST_DUPLICATES = 1000


class Written(NamedTuple):
    value: Span
    key: Span | None


class ParsedJson(NamedTuple):
    value: Any
    written: Callable[[FieldPath], Written | None]
    duplicates: list[TracelangError]

    def span(self, path: FieldPath, *, of_key: bool = False) -> Span:
        """Of the value, or of the nearest one that holds it. A value of several lines is shown by its key."""
        while (found := self.written(path)) is None:
            path, of_key = path[:-1], True
        own, key = found
        return key if key and (of_key or own.line != own.end_line) else own


def dotted(path: FieldPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def parse_json(text: str, file: str) -> ParsedJson:
    reader = _Reader(sound_tokens(text, file), file)
    return ParsedJson(reader.read(0, 0), cache(reader.written), reader.duplicates)


def sound_tokens(text: str, file: str) -> Tokens:
    """The first syntax error is raised, with the rest as its `others`."""
    if not text.strip():
        raise refusal("syntax_error", "The text is empty.", "Write a JSON object in it.", Span(file, 1, 1, 1, 2))
    tokens = lex_json(text)
    if errors := syntax_errors(tokens, file):
        errors[0].others = tuple(errors[1:])
        raise errors[0]
    return tokens


class _Reader:
    """A value is known by the index of its first token. Few spans are ever asked for, so each is made only then."""

    def __init__(self, tokens: Tokens, file: str):
        self.tokens, self.texts, self.file = tokens, tokens.texts, file
        self.duplicates: list[TracelangError] = []
        self.scalars: dict[str, Any] = {}
        self.ends = bracket_ends(tokens.kinds)
        self.starts: dict[int, dict[str | int, int]] = {}  # of what is inside each list and object

    def read(self, at: int, depth: int) -> Any:
        text = self.texts[at]
        if at not in self.ends:
            return self.scalars[text] if text in self.scalars else self.scalar(at)
        if depth > limits.NESTING.most:
            limits.NESTING.check(depth, self.span(at))
        if text == "[":
            return [self.read(start, depth + 1) for start in self.inside(at, 0)]
        members, starts = {}, {}
        for start in self.inside(at, 2):
            key = self.read(start - 2, depth)
            if key not in members:
                members[key], starts[key] = self.read(start, depth + 1), start
            elif len(self.duplicates) < _MOST_DUPLICATES:
                message = f"`{key}` is already given, on line {self.tokens.lines[starts[key] - 2]}."
                remedy = "Remove one, or rename it."
                self.duplicates.append(refusal("duplicate_name", message, remedy, self.span(start - 2)))
        return members

    def inside(self, bracket: int, key_tokens: int) -> list[int]:
        starts, at, end = [], bracket + 1 + key_tokens, self.ends[bracket]
        while at < end:
            starts.append(at)
            at = self.ends.get(at, at) + 2 + key_tokens
        return starts

    def scalar(self, at: int) -> Any:
        text = self.texts[at]
        if text[-1].isdigit() and not math.isfinite(float(text)):
            raise refusal("bad_value", "This number is too large.", "Use a smaller one.", self.span(at))
        value = self.scalars[text] = json.loads(text)
        if isinstance(value, int) and value.bit_length() > limits.INTEGER_BITS.most:
            limits.INTEGER_BITS.check(value.bit_length(), self.span(at))
        return value

    def span(self, at: int) -> Span:
        return self.tokens.span(self.file, at, self.ends.get(at, at))

    def written(self, path: FieldPath) -> Written | None:
        at = 0
        for step in path:
            if at not in self.ends or step not in self.steps(at):
                return None
            at = self.steps(at)[step]
        return Written(self.span(at), self.span(at - 2) if path and isinstance(path[-1], str) else None)

    def steps(self, bracket: int) -> dict[str | int, int]:
        if bracket not in self.starts:
            if self.texts[bracket] == "[":
                self.starts[bracket] = dict(enumerate(self.inside(bracket, 0)))
            else:  # of duplicates, the first counts
                self.starts[bracket] = {self.read(at - 2, 0): at for at in reversed(self.inside(bracket, 2))}
        return self.starts[bracket]
