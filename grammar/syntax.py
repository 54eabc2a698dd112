"""The syntax tree. Spans stay out of equality and `repr`, so a tree's `repr` is its canonical form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tracelang.errors import Span


@dataclass(frozen=True)
class Syntax:
    span: Span = field(compare=False, repr=False)


@dataclass(frozen=True)
class Literal(Syntax):
    value: bool | int | float | str


@dataclass(frozen=True)
class Name(Syntax):
    name: str


@dataclass(frozen=True)
class ListOf(Syntax):
    """A list or a tuple: the language does not tell them apart."""

    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Unary(Syntax):
    operator: str
    operand: Expression


@dataclass(frozen=True)
class Chain(Syntax):
    """`a + b - c`: operators applied from the left. Flat, so that a long sum is not a deep tree."""

    first: Expression
    rest: tuple[tuple[str, Expression], ...]


@dataclass(frozen=True)
class Comparison(Syntax):
    first: Expression
    rest: tuple[tuple[str, Expression], ...]


@dataclass(frozen=True)
class Conditional(Syntax):
    then: Expression
    condition: Expression
    otherwise: Expression


@dataclass(frozen=True)
class Attribute(Syntax):
    target: Expression
    name: Name


@dataclass(frozen=True)
class Slice(Syntax):
    bounds: tuple[Expression | None, ...]


@dataclass(frozen=True)
class Argument(Syntax):
    name: str | None
    value: Expression


@dataclass(frozen=True)
class Call(Syntax):
    function: Expression
    arguments: tuple[Argument, ...]
    block: Block | None


@dataclass(frozen=True)
class Index(Syntax):
    target: Expression
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Clause(Syntax):
    """`for pattern in value`, or with no pattern, `if value`."""

    pattern: Pattern | None
    value: Expression


@dataclass(frozen=True)
class Comprehension(Syntax):
    item: Expression
    clauses: tuple[Clause, ...]


@dataclass(frozen=True)
class Unpack(Syntax):
    parts: tuple[Pattern, ...]


@dataclass(frozen=True)
class Binding(Syntax):
    pattern: Pattern
    value: Expression


@dataclass(frozen=True)
class Write(Syntax):
    place: Expression
    value: Expression


@dataclass(frozen=True)
class For(Syntax):
    pattern: Pattern
    items: Expression
    body: Block


@dataclass(frozen=True)
class If(Syntax):
    condition: Expression
    then: Block
    otherwise: Block


@dataclass(frozen=True)
class Parameter(Syntax):
    name: Name
    default: Expression | None


@dataclass(frozen=True)
class Function(Syntax):
    name: Name
    parameters: tuple[Parameter, ...]
    body: tuple[Binding | Function, ...]
    result: Expression


@dataclass(frozen=True)
class Model(Syntax):
    key: str
    options: tuple[Argument, ...]


@dataclass(frozen=True)
class Sweep(Syntax):
    pattern: Pattern
    items: Expression


@dataclass(frozen=True)
class Import(Syntax):
    source: Name | Literal
    names: tuple[Name, ...]


@dataclass(frozen=True)
class Save(Syntax):
    values: tuple[Argument, ...]
    paths: tuple[Literal, ...]
    options: tuple[Argument, ...]


@dataclass(frozen=True)
class Expect(Syntax):
    condition: Expression


@dataclass(frozen=True)
class Unparsed(Syntax):
    """A statement with a syntax error: the names that it seems to bind, and all its words."""

    names: tuple[Name, ...]
    words: frozenset[str]


Expression = (
    Literal | Name | ListOf | Unary | Chain | Comparison | Conditional | Attribute | Slice | Call | Index
    | Comprehension
)  # fmt: skip
Pattern = Name | Unpack
Block = tuple[Write | Binding | For | If, ...]
Statement = Model | Binding | Sweep | Function | Import | Save | Expect | Unparsed
Document = tuple[Statement, ...]


def names_in(pattern: Pattern) -> list[Name]:
    if isinstance(pattern, Name):
        return [pattern]
    return [name for part in pattern.parts for name in names_in(part)]


def bound_by(statement: Statement) -> list[Name]:
    if isinstance(statement, Binding | Sweep):
        return names_in(statement.pattern)
    if isinstance(statement, Function):
        return [statement.name]
    return list(statement.names) if isinstance(statement, Import | Unparsed) else []


def descendants(node: object) -> Iterator[Syntax]:
    """Each node of a tree, before those inside it."""
    if isinstance(node, Syntax):
        yield node
        node = tuple(value for name, value in vars(node).items() if name != "span")
    for child in node if isinstance(node, tuple) else ():
        yield from descendants(child)


def mentions(node: object, name: str) -> bool:
    return any(isinstance(each, Name) and each.name == name for each in descendants(node))
