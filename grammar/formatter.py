"""The one layout of a `.tl` text. It moves white space, `;` and optional commas, and checks that nothing else moved."""

from tracelang.errors import TracelangError, refusal
from tracelang.grammar.line_breaks import WIDTH, Line, lay_out, pieces_of
from tracelang.grammar.parser import parse_document
from tracelang.grammar.tokens import scan

_MOST_PADDING = 8  # further than that from its `=`, a name is harder to read, not easier


def format_document(text: str, file: str) -> str:
    """Refuses a text that does not parse."""
    before = _substance(text, file)
    lines = lay_out(pieces_of(scan(text)))
    formatted = "".join("\n" * line.blank_above + f"{own}\n" for line, own in zip(lines, _aligned(lines)))
    try:
        unchanged = _substance(formatted, file) == before
    except TracelangError:
        unchanged = False
    if not unchanged:
        message = f"Formatting would change what {file} says, so it is left as it is."
        raise refusal("internal_error", message, "This is a fault in Tracelang. Please report it, with the file.")
    return formatted


def _substance(text: str, file: str) -> tuple[str, list[str]]:
    """The tree is compared by its `repr`, since to `==`, 1 and 1.0 are the same."""
    return repr(parse_document(text, file)), [token.text.rstrip() for token in scan(text) if token.kind == "comment"]


def _aligned(lines: list[Line]) -> list[str]:
    """Neighbouring bindings get their `=` in one column."""
    texts = []
    for run in _runs(lines):
        widest = max(line.equals or 0 for line in run)
        for line in run:
            at = line.equals or 0
            texts.append(line.code[:at].ljust(widest) + line.code[at:] + line.comment)
    return texts


def _runs(lines: list[Line]) -> list[list[Line]]:
    runs: list[list[Line]] = []
    nearest = furthest = longest_value = 0
    for line in lines:
        equals = line.equals or 0
        own = (equals, equals, len(line.code) - equals)
        joined = (min(nearest, equals), max(furthest, equals), max(longest_value, own[2]))
        is_neighbour = bool(nearest and equals) and not line.blank_above and line.indent == runs[-1][0].indent
        if is_neighbour and joined[1] - joined[0] <= _MOST_PADDING and joined[1] + joined[2] <= WIDTH:
            runs[-1].append(line)
            nearest, furthest, longest_value = joined
        else:
            runs.append([line])
            nearest, furthest, longest_value = own
    return runs
