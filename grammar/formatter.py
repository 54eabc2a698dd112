"""Formats `.tl` text. It changes only white space, `;` and optional commas, and checks that the meaning is the same.

The author's line breaks stay. A bracket with a line break directly inside it is *open*: its contents are indented on
lines of their own. A line that is too long gets more breaks. The layout depends only on the breaks, which the output
keeps, so formatting twice gives the same result.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

from tracelang.errors import TracelangError, refusal
from tracelang.grammar.lexer import CLOSERS
from tracelang.grammar.parser import parse_document
from tracelang.grammar.tokens import Token, scan

WIDTH = 120
_INDENT = 2
_SHORTEST_WORTH_OPENING = 16
_BREAK_BEFORE = (("for", "if", "else"), ("or",), ("and",), ("==", "!=", "<", "<=", ">", ">="), ("|",), ("+", "-"))
_MAX_PADDING = 8  # a name that is further than this from its `=` is hard to read


@dataclass(eq=False)
class Node:
    """One token in the tree of brackets. An opening bracket's node also holds its contents and its closing bracket."""

    token: Token
    breaks: int = 0  # line breaks before it: 1 starts a new line, and 2 also leaves an empty line
    children: list[Node] = field(default_factory=list)
    closer: Node | None = None
    parent: Node | None = None
    space: bool = False  # whether a space comes before it, unless it starts a line
    binds: bool = False  # whether it is the `=` of a binding to one name
    takes_comma: bool = False  # whether this bracket, when it is open, has a comma after its last item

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
    def code(self) -> list[Node]:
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
    equals: int | None = None  # the column of a binding's `=`
    extents: dict[Node, tuple[int, int]] = field(default_factory=dict)  # the start and end column of each node


def format_document(text: str, file: str) -> str:
    """Returns the formatted text, or refuses a text that does not parse."""
    before = _content(text, file)
    lines = _lay_out(_bracket_tree(scan(text)))
    formatted = "".join("\n" * line.blank_above + f"{code}\n" for line, code in zip(lines, _aligned(lines)))
    try:
        unchanged = _content(formatted, file) == before
    except TracelangError:
        unchanged = False
    if not unchanged:
        message = f"Formatting would change what {file} says, so it is left as it is."
        raise refusal("internal_error", message, "This is a fault in Tracelang. Please report it, with the file.")
    return formatted


def _content(text: str, file: str) -> tuple[str, list[str]]:
    """Returns the syntax tree and the comments. The tree is given as its `repr`, since `==` takes 1 for 1.0."""
    return repr(parse_document(text, file)), [token.text.rstrip() for token in scan(text) if token.kind == "comment"]


def _aligned(lines: list[Line]) -> list[str]:
    """Returns the text of each line, with the `=` of neighbouring bindings in one column."""
    texts = []
    for group in _alignment_groups(lines):
        widest = max(line.equals or 0 for line in group)
        for line in group:
            at = line.equals or 0
            texts.append(line.code[:at].ljust(widest) + line.code[at:] + line.comment)
    return texts


def _alignment_groups(lines: list[Line]) -> list[list[Line]]:
    groups: list[list[Line]] = []
    leftmost = rightmost = longest_value = 0
    for line in lines:
        equals = line.equals or 0
        alone = (equals, equals, len(line.code) - equals)
        joined = (min(leftmost, equals), max(rightmost, equals), max(longest_value, alone[2]))
        is_neighbour = bool(leftmost and equals) and not line.blank_above and line.indent == groups[-1][0].indent
        if is_neighbour and joined[1] - joined[0] <= _MAX_PADDING and joined[1] + joined[2] <= WIDTH:
            groups[-1].append(line)
            leftmost, rightmost, longest_value = joined
        else:
            groups.append([line])
            leftmost, rightmost, longest_value = alone
    return groups


def _bracket_tree(tokens: list[Token]) -> Node:
    """Nests the tokens of a valid text by their brackets, and decides its spaces and commas."""
    root = current = Node(Token("symbol", "", 1, 1))
    breaks, separated = 0, False
    for token in tokens:
        if token.text in ("\n", ";"):
            breaks, separated = breaks + (token.text == "\n"), separated or token.text == ";"
            continue
        ends = token.kind == "comment" or token.text == "}"
        node = Node(token, min(2, max(breaks, separated and not ends)), parent=current)
        breaks, separated = 0, False
        if token.text in CLOSERS.values():
            current.closer, current = node, current.parent or root
        else:
            current.children.append(node)
            current = node if token.text in CLOSERS else current
    _tidy(root, is_suffix=False)
    return root


def _tidy(bracket: Node, is_suffix: bool) -> None:
    """Decides the commas and spaces inside a bracket. `is_suffix` says that it follows a value, as in a call."""
    _commas_to_line_ends(bracket.children)
    code = bracket.code
    if not bracket.holds_statements and code:
        commas = sum(node.text == "," for node in code)
        listed = is_suffix or bracket.text == "[" or commas > 0
        bracket.takes_comma = listed and not any(_is_keyword(node, "for") for node in code)
        if code[-1].text == ",":
            if is_suffix or bracket.text == "[" or commas > 1:
                bracket.children.remove(code.pop())
            else:
                bracket.takes_comma = False  # `(a,)` keeps the comma that it has
    for before, node in pairwise([bracket, *bracket.children]):
        if bracket.holds_statements and _is_keyword(node, "else"):
            node.breaks = 0 if before.text == "{" and before is not bracket else min(node.breaks, 1)
    for item in _statements(code) if bracket.holds_statements else [code] * bool(code):
        _set_spaces(bracket, item)


def _is_keyword(node: Node, *words: str) -> bool:
    return node.token.kind == "keyword" and node.text in words


def _commas_to_line_ends(nodes: list[Node]) -> None:
    for at, comma in enumerate(nodes):
        if comma.text == "," and comma.breaks:
            if at + 1 < len(nodes):
                nodes[at + 1].breaks = max(1, nodes[at + 1].breaks)
            comma.breaks = 0
            while nodes[at - 1].is_comment:
                nodes[at - 1], nodes[at] = comma, nodes[at - 1]
                at -= 1


def _statements(code: list[Node]) -> list[list[Node]]:
    statements: list[list[Node]] = []
    for node in code:
        if not statements or (node.breaks and not _is_keyword(node, "else")):
            statements.append([])
        statements[-1].append(node)
    return statements


def _set_spaces(bracket: Node, nodes: list[Node]) -> None:
    """Decides the spaces in one statement, or in the contents of one round or square bracket."""
    has_options = bracket.holds_statements and _is_keyword(nodes[0], "model", "save")
    if has_options:
        start = next(at for at, node in enumerate(nodes) if _is_keyword(node, "model", "to"))
        for comma, after in pairwise(nodes[start:]):
            if comma.text == "," and after.token.kind == "name":
                nodes.remove(comma)
                bracket.children.remove(comma)
    tight = {".", "..", ":"} | (set() if bracket.holds_statements and not has_options else {"="})
    before, after_sign = None, False
    for node in nodes:
        follows_value = before is not None and before.last.ends_value
        is_suffix = follows_value and node.text in ("(", "[")
        if before is None:
            node.space = bracket.text == "{"
        elif before.text == ",":
            node.space = True
        else:
            touches = is_suffix or after_sign or node.text == "," or bool(tight & {before.text, node.text})
            node.space = not touches or (
                "." in before.last.text[-1] + node.text[0] and _would_merge(before.last.text, node.text)
            )
        node.binds = node.text == "=" and "=" not in tight and before is nodes[0] and before.token.kind == "name"
        before, after_sign = node, node.text in ("-", "+") and not follows_value
        if node.closer:
            _tidy(node, is_suffix)


@lru_cache(maxsize=1024)
def _would_merge(first: str, second: str) -> bool:
    """Tells whether two tokens need a space to stay apart, as `1.` and `..` do."""
    return [token.text for token in scan(first + second)] != [first, second]


def _lay_out(root: Node) -> list[Line]:
    while True:
        _open_brackets(root)
        lines: list[Line] = []
        _print(root, 0, lines)
        if not sum(_shorten(line) for line in lines if len(line.code) > WIDTH):
            return lines


def _open_brackets(bracket: Node) -> bool:
    """Decides the breaks at both ends of each bracket, and returns whether this one takes several lines."""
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


def _print(bracket: Node, indent: int, lines: list[Line]) -> None:
    def start_line(node: Node, column: int) -> None:
        lines.append(Line(column, node.breaks > 1 and bool(lines), " " * column))

    code = bracket.code
    for before, node in pairwise([bracket, *bracket.children]):
        starts = bool(node.breaks) or not lines
        if starts:
            continues = (
                bracket.holds_statements and _is_keyword(node, "else") and code[code.index(node) - 1].text != "{"
            )
            start_line(node, indent + _INDENT * continues)
        line = lines[-1]
        if node.is_comment:
            line.comment = ("" if starts else "  ") + node.text.rstrip()
            continue
        line.code += " " * (node.space and not starts)
        start = len(line.code)
        line.equals = start if node.binds and line.extents.get(before, (0,))[0] == line.indent else line.equals
        line.code += node.text
        if node.closer:
            _print(node, line.indent + _INDENT, lines)
            if node.closer.breaks:
                start_line(node.closer, line.indent)
            elif node.text == "{" and node.children:
                lines[-1].code += " "
            lines[-1].code += node.closer.text
        line.extents[node] = (start, len(line.code))
        if bracket.takes_comma and bracket.closer and bracket.closer.breaks and node is code[-1]:
            lines[-1].code += ","


def _shorten(line: Line) -> bool:
    """Adds breaks to a line that is too long, and returns whether it found a good place for any."""
    first = min(line.extents, key=line.extents.__getitem__, default=None)
    if first and first.breaks and first.parent and not first.parent.holds_statements:
        row = [node for node in line.extents if node.parent is first.parent]
        if starts := _break_points(row, line):
            for node in starts:
                node.breaks = 1
            return True
    sizes = {
        node: (node.holds_statements, end - start)
        for node, (start, end) in line.extents.items()
        if node.closer and node.children and not node.closer.breaks and start < WIDTH
        if end - start >= _SHORTEST_WORTH_OPENING and not _is_short_signature(node, end)
    }
    if sizes:
        max(sizes, key=sizes.__getitem__).children[0].breaks = 1
    return bool(sizes)


def _is_short_signature(bracket: Node, end: int) -> bool:
    """Tells whether the bracket holds a definition's parameters that fit on its first line."""
    siblings = bracket.parent.children if bracket.parent else []
    at = siblings.index(bracket)
    return at > 1 and _is_keyword(siblings[at - 2], "def") and end + len(" {") <= WIDTH


def _break_points(row: list[Node], line: Line) -> list[Node]:
    """Chooses where to break a line inside a bracket: between its items, or else before its loosest operators."""
    is_comprehension = row[0].parent is not None and any(_is_keyword(node, "for") for node in row[0].parent.children)
    items = [node for before, node in pairwise(row) if before.text == "," and not is_comprehension]
    if items and not any(node.closer or node.text == "=" for node in row):  # plain values fill their lines
        starts, room = [], WIDTH
        ends = [*(line.extents[node][0] - 1 for node in items[1:]), len(line.code)]
        for node, end in zip(items, ends):
            if end > room:
                starts.append(node)
                room = line.extents[node][0] + WIDTH - line.indent
        return starts
    operators = (
        [
            node
            for before, node in pairwise(row)
            if node.text in words and node.token.kind != "name" and before.last.ends_value
        ]
        for words in _BREAK_BEFORE
    )
    return items or next(filter(None, operators), [])
