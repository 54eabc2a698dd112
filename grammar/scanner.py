"""Splits a text into tokens, for both the `.tl` lexer and the JSON lexer."""

import re
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, compress, islice, repeat
from operator import sub

from tracelang.errors import Span

MAX_SYNTAX_ERRORS = 20  # a text with more is probably not a document at all


@dataclass(slots=True)
class Tokens:
    """The tokens of a text, with the text, kind and starting position of each.

    A document can have two million tokens, so they are kept in parallel lists and not as objects.
    """

    texts: list[str]
    kinds: list[str]
    lines: list[int]
    columns: list[int]

    def span(self, file: str, first: int, last: int) -> Span:
        end = self.columns[last] + len(self.texts[last])
        return Span(file, self.lines[first], self.columns[first], self.lines[last], end)

    def between(self, start: int, stop: int) -> "Tokens":
        return Tokens(self.texts[start:stop], self.kinds[start:stop], self.lines[start:stop], self.columns[start:stop])

    def where(self, kept: list[bool]) -> "Tokens":
        if all(kept):
            return self
        texts, kinds = list(compress(self.texts, kept)), list(compress(self.kinds, kept))
        return Tokens(texts, kinds, list(compress(self.lines, kept)), list(compress(self.columns, kept)))


def tokenize(text: str, token: re.Pattern[str], kind_of: Callable[[str], str]) -> Tokens:
    """Splits the text by `token`, a pattern with exactly one group. Text that it does not match is skipped."""
    parts = token.split(text)
    texts = parts[1::2]
    starts = list(islice(accumulate(map(len, parts)), 0, len(parts) - 1, 2))
    line_ends = [-1, *(found.start() for found in re.finditer("\n", text))]
    lines = list(map(bisect, repeat([end + 1 for end in line_ends]), starts))
    columns = list(map(sub, starts, map([0, *line_ends].__getitem__, lines)))
    return Tokens(texts, list(map(cache(kind_of), texts)), lines, columns)
