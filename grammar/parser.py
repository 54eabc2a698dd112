"""Text to a syntax tree, or a refusal that says what is wrong in the user's terms."""

from functools import cache, lru_cache
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any, cast

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken
from lark.lexer import Pattern

from tracelang.errors import Span, TracelangError, refusal
from tracelang.grammar import syntax
from tracelang.grammar.builder import build
from tracelang.grammar.lexer import CLOSERS, Layout, UnclosedBracket

_STRAY_CHARACTERS = {
    '"': ("This string is never closed.", 'End it with `"` on the same line; write a line break as `\\n`.'),
    "'": ("Strings take double quotes.", 'Write `"…"`.'),
    "!": ("There is no `!` operator.", "Write `not`."),
    "&": ("There is no `&` operator.", "Write `and`."),
    "^": ("There is no `^` operator.", "Write `**` for a power."),
    "\\": ("A line cannot be continued with `\\`.", "Put the expression in brackets, where line ends are free."),
    **dict.fromkeys("“”„‘’", ("This is a curly quote.", 'Replace it with a straight `"`.')),
}
_TERMINAL_WORDS = {"NAME": "a name", "STRING": "a string", "_END": "the end of the line"}
_OPERATORS = {"|", "..", "+", "-", "*", "**", "/", "//", "%", "@", "==", "!=", "<", "<=", ">", ">="}
_CONTINUATIONS = _OPERATORS | {".", "[", "or", "and", "not", "via", "if"}


@cache
def _lark() -> Lark:
    return Lark(
        Path(__file__).with_name("tl.lark").read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        postlex=Layout(),
        start=["document", "lone_expression"],
        propagate_positions=True,
        maybe_placeholders=False,
        # Building the tables takes longer than checking a document. They are kept where Python keeps its bytecode.
        cache=str(Path(cache_from_source(__file__)).with_name("tl.lark.tables")),
    )


def terminals() -> dict[str, Pattern]:
    return {terminal.name: terminal.pattern for terminal in _lark().terminals}


@lru_cache(maxsize=32)  # an editor asks for the same libraries at every edit
def parse_document(text: str, file: str, first_line: int = 1) -> syntax.Document:
    return cast(syntax.Document, _parse(text, file, "document", first_line - 1))


def parse_expression(text: str, file: str) -> syntax.Expression:
    return cast(syntax.Expression, _parse(text, file, "lone_expression"))


def _parse(text: str, file: str, start: str, lines_above: int = 0) -> Any:
    try:
        tree = _tree(text, file, start)
    except TracelangError as error:
        if span := error.span:
            error.span = span._replace(line=span.line + lines_above, end_line=span.end_line + lines_above)
        raise
    return build(tree, file, lines_above)


def _tree(text: str, file: str, start: str) -> Any:
    try:
        return _lark().parse(text, start=start)
    except UnexpectedCharacters as error:
        message, remedy = _STRAY_CHARACTERS.get(
            error.char, (f"The character {error.char!r} has no meaning here.", "Remove it, or put it in a string.")
        )
        span = Span(file, error.line, error.column, error.line, error.column + 1)
        raise refusal("syntax_error", message, remedy, span) from None
    except UnclosedBracket as error:
        raise _unclosed(error.bracket, file) from None
    except UnexpectedToken as error:
        bracket = _unclosed_before(text, error.token.start_pos or 0)
        if bracket is not None and bracket != "{" and (bracket.line or 0) < error.line:
            raise _unclosed(bracket, file) from None
        raise _unexpected(error, file) from None


def _span_of(token: Token, file: str) -> Span:
    line, column = token.line or 1, token.column or 1
    return Span(file, line, column, line, column + max(len(token), 1))


def _unclosed_before(text: str, position: int) -> Token | None:
    """A bracket that is never closed joins the lines after it, so the parser fails far from the cause."""
    try:
        list(_lark().lex(text))
    except UnclosedBracket as error:
        return error.bracket if (error.bracket.start_pos or 0) < position else None
    return None


def _unclosed(bracket: Token, file: str) -> TracelangError:
    message = f"This `{bracket}` is never closed."
    return refusal("syntax_error", message, f"Add the `{CLOSERS[bracket]}`.", _span_of(bracket, file))


def _unexpected(error: UnexpectedToken, file: str) -> TracelangError:
    token = error.token
    expected = set(error.accepts or error.expected)
    found = "the end of the line" if token == "\n" or token.type == "$END" else f"`{token}`"
    if token == "<-":
        remedy = "A write goes in the block after `run(…)`. To compare with a negative number, write `< -`."
    elif token == "{":
        remedy = "A block of writes follows `run(…)`, with its `{` on the same line."
    elif "NAME" in expected and token.isidentifier() and "MODEL" not in expected:
        remedy = f"`{token}` is a reserved word: put a value or another name here."
    elif "MODEL" in expected:
        remedy = "Start a statement: `name = …`, `model`, `sweep`, `def`, `from`, `save` or `expect`."
    elif "NUMBER" in expected:
        remedy = "Put a value here."
    else:
        remedy = f"Put {' or '.join(_describe(expected))} here."
    return refusal("syntax_error", f"Did not expect {found}.", remedy, _span_of(token, file))


def _describe(expected: set[str]) -> list[str]:
    """The terminals that could come next, less those that would only continue the expression."""
    patterns = {name: pattern.value for name, pattern in terminals().items()}
    hidden = _CONTINUATIONS | {"(", "in"} if "PLUS" in expected else set()
    words = {
        _TERMINAL_WORDS.get(name) or f"`{patterns[name]}`"
        for name in expected
        if name in patterns and patterns[name] not in hidden
    }
    return sorted(words) or ["an operator"]
