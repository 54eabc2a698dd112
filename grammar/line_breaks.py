"""Where the formatter ends a line, and what it puts between two tokens.

The author's line breaks stay. A bracket with one directly inside it is *open*: its contents are indented on lines of
their own. A line that is too long gets more breaks. As the breaks are the only state, and the text shows them all,
formatting twice gives the same result.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

from tracelang.grammar.lexer import CLOSERS
from tracelang.grammar.tokens import Token, scan

WIDTH = 120
_INDENT = 2
_SHORTEST_WORTH_OPENING = 16
_BREAK_BEFORE = (("for", "if", "else"), ("or",), ("and",), ("==", "!=", "<", "<=", ">", ">="), ("|",), ("+", "-"))


@dataclass(eq=False)
class Piece:
    """A token in the tree of brackets. An opening bracket holds its contents, and its closer."""

    token: Token
    breaks: int = 0  # before it: 1 starts a line, and 2 leaves an empty one too
    children: list[Piece] = field(default_factory=list)
    closer: Piece | None = None
    parent: Piece | None = None
    space: bool = False  # before it, unless it starts a line
    binds: bool = False  # it is the `=` of a binding to one name
    takes_comma: bool = False  # when this bracket is open, its last item ends with one

    @property
    def text(self) -> str:
        return self.token.text

    @property
    def is_comment(self) -> bool:
        return self.token.kind == "comment"

    @property
    def holds_statements(self) -> bool:
        return self.text in ("{", "")

    @property
    def code(self) -> list[Piece]:
        return [child for child in self.children if not child.is_comment]

    @property
    def last(self) -> Token:
        return (self.closer or self).token


@dataclass
class Line:
    indent: int
    blank_above: bool
    code: str
    comment: str = ""
    equals: int | None = None  # where a binding's `=` is
    extents: dict[Piece, tuple[int, int]] = field(default_factory=dict)  # the columns of each piece on it


def pieces_of(tokens: list[Token]) -> Piece:
    """The tree of a text that parses."""
    root = current = Piece(Token("symbol", "", 1, 1))
    breaks, separated = 0, False
    for token in tokens:
        if token.text in ("\n", ";"):
            breaks, separated = breaks + (token.text == "\n"), separated or token.text == ";"
            continue
        ends = token.kind == "comment" or token.text == "}"
        piece = Piece(token, min(2, max(breaks, separated and not ends)), parent=current)
        breaks, separated = 0, False
        if token.text in CLOSERS.values():
            current.closer, current = piece, current.parent or root
        else:
            current.children.append(piece)
            current = piece if token.text in CLOSERS else current
    _tidy(root, is_applied=False)
    return root


def _tidy(bracket: Piece, is_applied: bool) -> None:
    """`is_applied` is whether it follows a value, as a call's does."""
    _commas_to_line_ends(bracket.children)
    code = bracket.code
    if not bracket.holds_statements and code:
        commas = sum(piece.text == "," for piece in code)
        listed = is_applied or bracket.text == "[" or commas > 0
        bracket.takes_comma = listed and not any(_is_keyword(piece, "for") for piece in code)
        if code[-1].text == ",":
            if is_applied or bracket.text == "[" or commas > 1:
                bracket.children.remove(code.pop())
            else:
                bracket.takes_comma = False  # `(a,)` keeps its own
    for before, piece in pairwise([bracket, *bracket.children]):
        if bracket.holds_statements and _is_keyword(piece, "else"):
            piece.breaks = 0 if before.text == "{" and before is not bracket else min(piece.breaks, 1)
    for item in _statements(code) if bracket.holds_statements else [code] * bool(code):
        _space(bracket, item)


def _is_keyword(piece: Piece, *words: str) -> bool:
    return piece.token.kind == "keyword" and piece.text in words


def _commas_to_line_ends(pieces: list[Piece]) -> None:
    for at, comma in enumerate(pieces):
        if comma.text == "," and comma.breaks:
            if at + 1 < len(pieces):
                pieces[at + 1].breaks = max(1, pieces[at + 1].breaks)
            comma.breaks = 0
            while pieces[at - 1].is_comment:
                pieces[at - 1], pieces[at] = comma, pieces[at - 1]
                at -= 1


def _statements(code: list[Piece]) -> list[list[Piece]]:
    statements: list[list[Piece]] = []
    for piece in code:
        if not statements or (piece.breaks and not _is_keyword(piece, "else")):
            statements.append([])
        statements[-1].append(piece)
    return statements


def _space(bracket: Piece, pieces: list[Piece]) -> None:
    """Of one statement, or of all that a round or square bracket holds."""
    has_options = bracket.holds_statements and _is_keyword(pieces[0], "model", "save")
    if has_options:
        start = next(at for at, piece in enumerate(pieces) if _is_keyword(piece, "model", "to"))
        for comma, after in pairwise(pieces[start:]):
            if comma.text == "," and after.token.kind == "name":
                pieces.remove(comma)
                bracket.children.remove(comma)
    tight = {".", "..", ":"} | (set() if bracket.holds_statements and not has_options else {"="})
    before, after_sign = None, False
    for piece in pieces:
        follows_value = before is not None and before.last.ends_value
        is_applied = follows_value and piece.text in ("(", "[")
        if before is None:
            piece.space = bracket.text == "{"
        elif before.text == ",":
            piece.space = True
        else:
            touches = is_applied or after_sign or piece.text == "," or bool(tight & {before.text, piece.text})
            piece.space = not touches or (
                "." in before.last.text[-1] + piece.text[0] and _merge(before.last.text, piece.text)
            )
        piece.binds = piece.text == "=" and "=" not in tight and before is pieces[0] and before.token.kind == "name"
        before, after_sign = piece, piece.text in ("-", "+") and not follows_value
        if piece.closer:
            _tidy(piece, is_applied)


@lru_cache(maxsize=1024)
def _merge(first: str, second: str) -> bool:
    """Whether they would be read as other tokens with no space between, as `1.` and `..` would."""
    return [token.text for token in scan(first + second)] != [first, second]


def lay_out(root: Piece) -> list[Line]:
    while True:
        _open_brackets(root)
        lines: list[Line] = []
        _print(root, 0, lines)
        if not sum(_shorten(line) for line in lines if len(line.code) > WIDTH):
            return lines


def _open_brackets(bracket: Piece) -> bool:
    """Settles the breaks at both ends of each bracket, and says whether this one takes several lines."""
    nested = sum(_open_brackets(child) for child in bracket.children if child.closer) > 0
    children, closer = bracket.children, bracket.closer
    if closer is None:
        return True
    closer.breaks = int(
        bool(children)
        and any([closer.breaks, nested and bracket.holds_statements, *(child.breaks for child in children)])
    )
    if closer.breaks and (children[0].breaks or not children[0].is_comment):
        children[0].breaks = 1
    return nested or bool(closer.breaks)


def _print(bracket: Piece, indent: int, lines: list[Line]) -> None:
    def start_line(piece: Piece, own: int) -> None:
        lines.append(Line(own, piece.breaks > 1 and bool(lines), " " * own))

    code = bracket.code
    for before, piece in pairwise([bracket, *bracket.children]):
        starts = bool(piece.breaks) or not lines
        if starts:
            continues = (
                bracket.holds_statements and _is_keyword(piece, "else") and code[code.index(piece) - 1].text != "{"
            )
            start_line(piece, indent + _INDENT * continues)
        line = lines[-1]
        if piece.is_comment:
            line.comment = ("" if starts else "  ") + piece.text.rstrip()
            continue
        line.code += " " * (piece.space and not starts)
        start = len(line.code)
        line.equals = start if piece.binds and line.extents.get(before, (0,))[0] == line.indent else line.equals
        line.code += piece.text
        if piece.closer:
            _print(piece, line.indent + _INDENT, lines)
            if piece.closer.breaks:
                start_line(piece.closer, line.indent)
            elif piece.text == "{" and piece.children:
                lines[-1].code += " "
            lines[-1].code += piece.closer.text
        line.extents[piece] = (start, len(line.code))
        if bracket.takes_comma and bracket.closer and bracket.closer.breaks and piece is code[-1]:
            lines[-1].code += ","


def _shorten(line: Line) -> bool:
    """Adds breaks to a line that is too long, if there is a good place for any."""
    first = min(line.extents, key=line.extents.__getitem__, default=None)
    if first and first.breaks and first.parent and not first.parent.holds_statements:
        row = [piece for piece in line.extents if piece.parent is first.parent]
        if cuts := _cuts(row, line):
            for piece in cuts:
                piece.breaks = 1
            return True
    sizes = {
        piece: (piece.holds_statements, end - start)
        for piece, (start, end) in line.extents.items()
        if piece.closer and piece.children and not piece.closer.breaks and start < WIDTH
        if end - start >= _SHORTEST_WORTH_OPENING and not _is_short_signature(piece, end)
    }
    if sizes:
        max(sizes, key=sizes.__getitem__).children[0].breaks = 1
    return bool(sizes)


def _is_short_signature(bracket: Piece, end: int) -> bool:
    """A definition's parameters stay on its first line if they can."""
    siblings = bracket.parent.children if bracket.parent else []
    at = siblings.index(bracket)
    return at > 1 and _is_keyword(siblings[at - 2], "def") and end + len(" {") <= WIDTH


def _cuts(row: list[Piece], line: Line) -> list[Piece]:
    """Where to break a line inside a bracket: between its items, or else before its loosest operators."""
    is_comprehension = row[0].parent is not None and any(_is_keyword(piece, "for") for piece in row[0].parent.children)
    items = [piece for before, piece in pairwise(row) if before.text == "," and not is_comprehension]
    if items and not any(piece.closer or piece.text == "=" for piece in row):  # plain values fill their lines
        cuts, room = [], WIDTH
        ends = [*(line.extents[piece][0] - 1 for piece in items[1:]), len(line.code)]
        for piece, end in zip(items, ends):
            if end > room:
                cuts.append(piece)
                room = line.extents[piece][0] + WIDTH - line.indent
        return cuts
    operators = (
        [
            piece
            for before, piece in pairwise(row)
            if piece.text in words and piece.token.kind != "name" and before.last.ends_value
        ]
        for words in _BREAK_BEFORE
    )
    return items or next(filter(None, operators), [])
