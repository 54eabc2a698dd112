"""The kinds of value that exist only at compile time. Numbers, strings and lists (tuples) are Python's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

from tracelang import limits
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.inputs.tables.reader import Record
from tracelang.errors import TracelangError, refusal
from tracelang.grammar import syntax
from tracelang.ir.nodes import Run, Tensor, Write
from tracelang.ir.program import Missing
from tracelang.ir.types import Prompts, Rows, immutable, record

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    records: tuple[Record, ...]
    rows: Rows
    whole: tuple[Record, ...]  # before any split, `take` or `where`
    missing: Missing = ()  # the rows that a `where` is known to leave out
    included: Tensor | None = None  # a `where` on a measured value: ineligible at the rows it leaves out
    given: dict[str, Column] = field(default_factory=dict)  # for `table(…)`: the columns that it was made of


@dataclass(frozen=True, eq=False)
class Column:
    table: Table
    path: tuple[str | int, ...]
    cells: tuple[Any, ...]
    kind: str = "cells"  # "number", "bool", "ids" or "classes"
    exact: bool = False
    classes: tuple[Any, ...] = ()
    parts: tuple[Column, ...] = ()  # the fields that `+` joined to make it
    spaced: bool = False  # answers that get a space after every chat template too, as in JSON documents

    @property
    def name(self) -> str:
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)
        return "".join(parts).lstrip(".") or "[…]"


class SliceValue(NamedTuple):
    """`[start:stop:step]`. A slice that can be hashed."""

    start: int | None
    stop: int | None
    step: int | None = None

    def of(self, items: Any) -> Any:
        return items[self.start : self.stop : self.step]


@record
class Position:
    form: str
    args: tuple[Any, ...] = ()
    size: ClassVar[int]  # how many parts it has, which `p | p` doubles. Not a field, so that no digest holds it

    def __post_init__(self) -> None:
        size = 1
        for part in self.args:
            size += part.size if type(part) is Position else 0
        limits.PARTS.check(size)
        object.__setattr__(self, "size", size)


class Picked(NamedTuple):
    """Indices along a dimension. A single one removes it."""

    indices: tuple[int, ...]
    single: bool


class Origin(NamedTuple):
    """Where a featurizer was made: the file that it came from, if any, and the stamps of its places."""

    path: str
    places: tuple[dict[str, str], ...]


@dataclass(frozen=True, eq=False)
class Featurizer:
    kind: ClassVar[str]
    origin: Origin | None = field(default=None, kw_only=True)

    def parts(self) -> list[Featurizer]:
        return [self]

    def at_layer(self, ctx: Context, layer: Picked | None) -> Featurizer:
        return self

    def encode(self, ctx: Context, x: Tensor) -> Tensor:
        raise NotImplementedError

    def decode(self, ctx: Context, features: Tensor) -> Tensor:
        raise NotImplementedError

    def write(self, ctx: Context, x: Tensor, new: Tensor) -> Tensor:
        """`x` with these features, and all that the featurizer does not see left as it was."""
        raise NotImplementedError

    def pull_back(self, ctx: Context, x: Tensor, gradient: Tensor) -> Tensor:
        """From a gradient at `x` to the gradient at the features that are written."""
        raise NotImplementedError


class Place(NamedTuple):
    component: str
    layers: Picked | None = None
    heads: Picked | None = None
    units: Picked | None = None
    key: Position | None = None
    position: Position | None = None
    featurizer: Featurizer | None = None

    def at(self, position: Position, featurizer: Featurizer | None) -> Place:
        return Place(self.component, self.layers, self.heads, self.units, self.key, position, featurizer)


@immutable
class RunValue:
    prompts: Prompts
    node: Run
    writes: tuple[Write, ...]
    skips: bool  # unresolved="skip"
    missing: Missing
    included: Tensor | None


@immutable
class This:
    """The run whose block is being evaluated. `depth` tells it from the runs that are nested in that block."""

    prompts: Prompts
    depth: int
    band: tuple[Picked | None, Picked | None] = (None, None)  # in a write to a band: all of it, and the current layer


@dataclass(unsafe_hash=True, slots=True)  # a frozen one takes twice as long to make
class Reading:
    """A place of a run. It can still be refined, and becomes a tensor where one is needed."""

    source: RunValue | This
    place: Place


@dataclass(frozen=True, eq=False)
class Closure:
    definition: syntax.Function
    scope: Any
    defaults: dict[str, Any]

    @property
    def name(self) -> str:
        return self.definition.name.name


@dataclass(frozen=True, eq=False)
class Builtin:
    """`lifting` is how it meets sweeps: at each "point", on a "list" whose items may be swept, or "whole"."""

    name: str
    function: Callable[..., Any]
    group: str
    lifting: str


_KINDS: tuple[tuple[Any, str], ...] = (
    (bool, "true or false"),
    (int, "an integer"),
    (float, "a number"),
    (str, "a string"),
    (SliceValue, "a slice"),
    (Place, "a place"),
    (tuple, "a list"),
    (Table, "a table"),
    (Column, "a column"),
    (Position, "a position"),
    (Featurizer, "a featurizer"),
    (RunValue, "a run"),
    (This, "`this`"),
    (Reading | Tensor, "a measured value"),
    (Closure | Builtin, "a function"),
)


def kind_of(value: Any) -> str:
    return next((words for cls, words in _KINDS if isinstance(value, cls)), "a value that varies over a sweep")


def is_list(value: Any) -> bool:
    return type(value) is tuple or (isinstance(value, tuple) and not hasattr(value, "_fields"))


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float))


def wrong_type(what: str, wanted: str, value: Any, remedy: str | None = None) -> TracelangError:
    return refusal("wrong_type", f"{what} must be {wanted}, and is {kind_of(value)}.", remedy or f"Give {wanted}.")


def not_constant(what: str) -> TracelangError:
    return refusal(
        "not_constant",
        f"{what} must be known at compile time, and this is a measured value.",
        "It may depend on sweep variables and the model's shape. To choose by a measurement, "
        "use `where(x, condition)`, or multiply by a comparison or by `top(…)`.",
    )


def require(value: Any, cls: type[T], what: str) -> T:
    """The value, if it is of this kind."""
    if is_list(value) if cls is tuple else type(value) is cls:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Reading | Tensor) and cls in (bool, int, str, tuple):
        raise not_constant(what)
    raise wrong_type(what, next(words for kind, words in _KINDS if kind is cls), value)


def as_featurizer(value: Any) -> Featurizer:
    if not isinstance(value, Featurizer):
        raise wrong_type("This", "a featurizer", value, "Make one with `subspace`, `gate`, `pca`, `span` or `sae`.")
    return value


def at_least(value: Any, least: int, what: str) -> int:
    number = require(value, int, what)
    if number < least:
        raise refusal("bad_value", f"{what} is {number}.", f"Give {least} or more.")
    return number


def as_seed(value: Any) -> int:
    if value is None:
        raise refusal("bad_call", "Anything random takes a seed.", "Add `seed=0`.")
    return at_least(value, 0, "`seed`")


def truth(value: Any) -> bool:
    if isinstance(value, (int, float, str)) or is_list(value):
        return bool(value)
    if isinstance(value, Reading | Tensor):
        raise not_constant("A condition")
    raise wrong_type("A condition", "true or false", value, "To keep some rows, use `where(rows, condition)`.")
