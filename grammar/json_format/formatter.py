"""Formats a JSON document. Only white space changes, so numbers and strings stay as they were typed."""

from itertools import accumulate

from tracelang import limits
from tracelang.grammar.formatter import WIDTH
from tracelang.grammar.json_format.parser import valid_tokens
from tracelang.grammar.json_format.syntax import bracket_ends

_INDENT = "  "


def format_json(text: str, file: str) -> str:
    """Returns the formatted text.

    A list or object that was on one line stays there if it fits. Otherwise each item gets its own line, except that
    numbers fill their lines.
    """
    tokens = valid_tokens(text, file)
    texts, ends = tokens.texts, bracket_ends(tokens.kinds)
    spaced = [f"{each} " if each in (",", ":") else each for each in texts]
    offsets = [0, *accumulate(map(len, spaced))]
    lines, depth, at = [""], 0, 0
    while at < len(texts):
        end = ends.get(at, at)
        fits = len(lines[-1]) + offsets[end + 1] - offsets[at] + len(",") <= WIDTH
        if texts[at] in ("]", "}"):
            depth -= 1
            lines.append(_INDENT * depth + texts[at])
        elif end <= at + 1 or (fits and tokens.lines[at] == tokens.lines[end]):
            lines[-1] += "".join(spaced[at : end + 1])
            if texts[at] == "," and not _continues_line(lines[-1], texts[at - 1], texts[at + 1]):
                lines.append(_INDENT * depth)
            at = end
        else:
            limits.NESTING.check(depth, tokens.span(file, at, end))
            depth += 1
            lines[-1] += texts[at]
            lines.append(_INDENT * depth)
        at += 1
    return "".join(f"{line.rstrip(' ')}\n" for line in lines)


def _continues_line(line: str, before: str, after: str) -> bool:
    return before[-1].isdigit() and after[-1].isdigit() and len(line) + len(after) + len(",") <= WIDTH
