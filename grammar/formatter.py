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
    runs: list[list[Line]] = []
    for line in lines:
        if runs and not line.blank_above and _can_align([*runs[-1], line]):
            runs[-1].append(line)
        else:
            runs.append([line])
    texts = []
    for run in runs:
        widest = max(line.equals or 0 for line in run)
        texts += [
            line.code[: line.equals or 0].ljust(widest) + line.code[line.equals or 0 :] + line.comment for line in run
        ]
    return texts


def _can_align(run: list[Line]) -> bool:
    columns = [line.equals for line in run if line.equals is not None and line.indent == run[0].indent]
    if len(columns) < len(run) or max(columns) - min(columns) > _MOST_PADDING:
        return False
    return all(len(line.code) + max(columns) - own <= WIDTH for line, own in zip(run, columns))
