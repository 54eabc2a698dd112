"""Where in a statement the cursor is, as far as the tokens before it tell."""

from tracelang.grammar.lexer import CLOSERS, code_of, lex
from tracelang.grammar.tokens import Token, logical_lines, nest, scan
from tracelang.lsp.text import Cursor, Text


class Typing:
    """`word` is the token at the cursor, `before` those of its statement, and `opened` the brackets around it."""

    def __init__(self, text: Text, cursor: Cursor):
        typed = text.content[: text.offset(cursor)] + "_"  # so that there is always a word
        *tokens, self.word = scan(typed)
        self.cursor, code = cursor, code_of(lex(typed))
        own = {(code.lines[at], code.columns[at]) for line in list(logical_lines(code))[-1:] for at in line}
        self._with_line_ends = [token for token in tokens if (token.line, token.column) in own]
        self.first_line = min(token.line for token in (*self._with_line_ends, self.word))
        self.before: list[Token] = []
        self.opened: list[int] = []
        self._openers: dict[int, int] = {}
        for token in self._with_line_ends:
            if token.text == ";" and not self.opened:
                self.before, self._openers = [], {}
            elif token.kind != "newline":
                self.before.append(token)
                if token.text in CLOSERS.values() and self.opened:
                    self._openers[len(self.before) - 1] = self.opened[-1]
                nest(self.opened, self.before, len(self.before) - 1)

    @property
    def start(self) -> Cursor:
        first = self.before[0] if self.before else self.word
        return first.line, first.column

    def callee(self, bracket: int) -> str | None:
        words = ["", "", *(token.text for token in self.before[: bracket + 1])]
        is_call = words[-1] == "(" and words[-3] not in (".", "def") and words[-2].isidentifier()
        return words[-2] if is_call else None

    def arguments(self, bracket: int) -> list[str | None]:
        """The keyword of each item in a bracket, up to the one that the cursor is in."""
        at = next((inner for inner in self.opened if inner > bracket), len(self.before)) - 1
        keywords: list[str | None] = [None]
        while at > bracket:
            if self.before[at].text == ",":
                keywords.insert(0, None)
            elif self.before[at].text == "=":
                keywords[0] = self.before[at - 1].text
            at = self._openers.get(at, at) - 1
        return keywords

    def keyword(self) -> str | None:
        """Of the nearest argument around the cursor that has one."""
        return next(filter(None, (self.arguments(bracket)[-1] for bracket in reversed(self.opened))), None)

    def operand_before(self, end: int) -> str:
        """The text of a chain such as `rows.inputs[0]`."""
        start = end
        while start > 0 and self.before[start - 1].ends_value:
            is_bracket = start - 1 in self._openers
            start = self._openers.get(start - 1, start - 1)
            if start > 0 and self.before[start - 1].text == ".":
                start -= 1
            elif not is_bracket:
                break
        return " ".join(token.text for token in self.before[start:end])

    def local_names(self) -> list[str]:
        """Parameters, loop variables and the bindings of blocks, with `it` and `this` where they exist."""
        words = [token.text for token in self._with_line_ends]
        names, in_pattern, depth = [], False, 0
        for at, (before, token, after) in enumerate(zip(["", *words], self._with_line_ends, [*words[1:], ""])):
            depth += (token.text in ("(", "[")) - (token.text in (")", "]"))
            if token.text == "for" or (token.text == "(" and words[max(at - 2, 0)] == "def"):
                in_pattern = True
            elif token.text == "in" or (token.text in ("=", "{") and not depth):
                in_pattern = False
            is_bound = (after == "=" and not depth and before in ("\n", ";", "{")) or (before == "def" and at > 1)
            if token.kind == "name" and (is_bound or (in_pattern and before in ("for", "(", ",", "\n"))):
                names.append(token.text)
        in_block = "run" in words and any(self.before[bracket].text == "{" for bracket in self.opened)
        return names[::-1] + ["it"] * (in_block and "<-" in words) + ["this"] * in_block
