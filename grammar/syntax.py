"""Defines the syntax tree. Spans are left out of equality and `repr`, so a tree's `repr` is its canonical form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, dataclass_transform

from tracelang.errors import Span


@dataclass_transform(frozen_default=True)
class _Node:
    """Makes each subclass a dataclass. They are frozen only to mypy, since frozen dataclasses are slow to create."""

    __match_args__: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        dataclass(cls, repr=False, eq=False)  # generating these methods for every class would slow start-up

    def contents(self) -> tuple[object, ...]:
        """Returns every field but the span."""
        return tuple([getattr(self, name) for name in self.__match_args__[1:]])

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.contents() == self.contents()

    def __hash__(self) -> int:
        return hash(self.contents())

    def __repr__(self) -> str:
        shown = [f"{name}={getattr(self, name)!r}" for name in self.__match_args__[1:]]
        return f"{type(self).__name__}({', '.join(shown)})"


class Syntax(_Node):
    span: Span


class Literal(Syntax):
    value: bool | int | float | str


class Name(Syntax):
    name: str


class ListOf(Syntax):
    """A list or a tuple: the language does not tell them apart."""

    items: tuple[Expression, ...]


class Unary(Syntax):
    operator: str
    operand: Expression


class Chain(Syntax):
    """A series of operators that apply from the left, as in `a + b - c`. It is flat, so a long sum is not deep."""

    first: Expression
    rest: tuple[tuple[str, Expression], ...]


class Comparison(Syntax):
    first: Expression
    rest: tuple[tuple[str, Expression], ...]


class Conditional(Syntax):
    then: Expression
    condition: Expression
    otherwise: Expression


class Attribute(Syntax):
    target: Expression
    name: Name


class Slice(Syntax):
    bounds: tuple[Expression | None, ...]


class Argument(Syntax):
    name: str | None
    value: Expression


class Call(Syntax):
    function: Expression
    arguments: tuple[Argument, ...]
    block: Block | None


class Index(Syntax):
    target: Expression
    arguments: tuple[Argument, ...]


class Clause(Syntax):
    """One clause of a comprehension: `for pattern in value`, or `if value` when `pattern` is None."""

    pattern: Pattern | None
    value: Expression


class Comprehension(Syntax):
    item: Expression
    clauses: tuple[Clause, ...]


class Unpack(Syntax):
    parts: tuple[Pattern, ...]


class Binding(Syntax):
    pattern: Pattern
    value: Expression


class Write(Syntax):
    place: Expression
    value: Expression


class For(Syntax):
    pattern: Pattern
    items: Expression
    body: Block


class If(Syntax):
    condition: Expression
    then: Block
    otherwise: Block


class Parameter(Syntax):
    name: Name
    default: Expression | None


class Function(Syntax):
    name: Name
    parameters: tuple[Parameter, ...]
    body: tuple[Binding | Function, ...]
    result: Expression


class Model(Syntax):
    key: str
    options: tuple[Argument, ...]


class Sweep(Syntax):
    pattern: Pattern
    items: Expression


class Import(Syntax):
    source: Name | Literal
    names: tuple[Name, ...]


class Save(Syntax):
    values: tuple[Argument, ...]
    paths: tuple[Literal, ...]
    options: tuple[Argument, ...]


class Expect(Syntax):
    condition: Expression


class Unparsed(Syntax):
    """A statement with a syntax error. It records the names that it seems to bind, and every word in it."""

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
    """Yields each node of a tree, parents first."""
    if isinstance(node, Syntax):
        yield node
        node = node.contents()
    for child in node if isinstance(node, tuple) else ():
        yield from descendants(child)


def mentions(node: object, name: str) -> bool:
    return any(isinstance(each, Name) and each.name == name for each in descendants(node))
