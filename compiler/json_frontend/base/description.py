"""The description of an experiment at one sweep point. Every JSON format is translated into it.

Whatever the language already has a name for is a *term*: a call of a built-in or an operator. So a reader needs no
compiler code for a new metric or mechanism, and `convert` can print it. Each `source` is what the user wrote.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Literal

from tracelang.compiler.positions.position import SliceValue
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.plan import Part
from tracelang.ir.manifest import Style

# "places" is a read before its value is taken, and "fitted" is a featurizer that an earlier step must have trained.
# "write" has the names "it" and "before": the value being written, and that value before any of the site's writes.
Table = Literal[
    "constants", "roles", "sites", "featurizers", "fitted", "runs", "reads", "places", "values", "outputs", "write"
]
AnswerForm = Literal["space_prefixed", "exact", "bare", "id", "first_token"]


@dataclass(frozen=True)
class Node:
    path: FieldPath | None = field(default=None, compare=False, kw_only=True)  # where a refusal of it points


@dataclass(frozen=True)
class Refused(Node):
    """Stands in for a term whose error has been reported."""


@dataclass(frozen=True)
class Call(Node):
    """A call of a built-in, or one of the operators, which include "[]" and "."."""

    function: str
    arguments: tuple[Term, ...]
    options: tuple[tuple[str, Term], ...] = ()


@dataclass(frozen=True)
class Name(Node):
    table: Table
    name: str


@dataclass(frozen=True)
class Cells(Node):
    """The column at a path such as `a.b[0]`, in a role's table."""

    role: str
    column: str


@dataclass(frozen=True)
class Scores(Node):
    """A read that a metric takes. It must be at one position, unless it is in generated text."""

    of: Term
    needs_logits: bool = True
    keeps_tokens: bool = False


@dataclass(frozen=True)
class Answers(Node):
    """A column of answers to some scores. `least` is how many rows must have one."""

    cells: Cells
    form: AnswerForm
    scores: Scores
    may_be_sets: bool = False
    least: int = 0


@dataclass(frozen=True)
class Total(Node):
    """The mean or the sum of all of a value's elements."""

    kind: Literal["mean", "sum"]
    of: Term


@dataclass(frozen=True)
class Masked(Node):
    """A read through a gate, times the gate's mask."""

    of: Term
    gate: str


@dataclass(frozen=True)
class Loaded(Node):
    """A featurizer of this kind from a file, or with a `slot`, the tensor of that name."""

    file: str
    kind: str | None = None
    k: int | None = None
    slot: str | None = None
    entry: tuple[tuple[str, str], ...] | None = None  # the coordinates that choose among a sweep's entries
    holds_basis: bool = False  # with no header, a subspace's `weight` is its basis
    over: str | None = None  # what a gate's weights must be for


Term = Node | SliceValue | tuple["Term", ...] | str | int | float
# The plain term that something was at each use: by the `id` of a node or an access, and for a write, by its operand.
Spellings = dict[tuple[int, Name | None], list[Term]]
MATRIX = ("input", "feature")  # the dimensions of a param with two
IT, BEFORE, REFUSED = Name("write", "it"), Name("write", "before"), Refused()


def call(function: str, *arguments: Term, at: FieldPath | None = None, **options: Term | None) -> Call:
    """Makes a call. It leaves out the options that are None."""
    return Call(function, arguments, tuple((key, own) for key, own in options.items() if own is not None), path=at)


def chained(operator: str, terms: Iterable[Term]) -> Term:
    """Puts an operator between some terms, from left to right."""
    return reduce(lambda first, second: call(operator, first, second), terms)


def nodes_in(term: object) -> Iterator[Node]:
    if isinstance(term, Node):
        yield term
    for each in vars(term).values() if isinstance(term, Node) else term if type(term) is tuple else ():
        yield from nodes_in(each)


@dataclass(frozen=True, eq=False)
class Value:
    term: Term
    source: Part
    is_checked: bool = True  # it is compiled even if nothing uses it, so that its mistakes are reported


Indices = int | tuple[int, ...] | None  # an integer drops its dimension


@dataclass(frozen=True, eq=False)
class Site:
    component: str
    layers: Indices
    heads: Indices
    units: Indices
    source: Part
    is_named: bool = True

    @property
    def address(self) -> tuple[str, Indices, Indices, Indices]:
        return self.component, self.layers, self.heads, self.units


@dataclass(frozen=True, eq=False, kw_only=True)
class Access:
    site: str
    position: Term | None  # None is every token, including generated ones
    source: Part
    featurizers: tuple[str, ...] = ()
    features: tuple[int, ...] | None = None
    alignment: str | None = None  # how its tokens must correspond between the experiment's `pair` of prompts


@dataclass(frozen=True, eq=False, kw_only=True)
class Read(Access):
    run: str
    view: str = "raw"


@dataclass(frozen=True, eq=False, kw_only=True)
class Write(Access):
    name: str
    value: Term
    # The protocol's rules for its unordered writes.
    is_absolute: bool = False  # no other such write may overlap it
    needs_equal_rows: bool = False
    needs_earlier_operands: bool = False

    @property
    def restores_norm(self) -> bool:
        return isinstance(self.value, Call) and self.value.function == "renormalize"


@dataclass(frozen=True, eq=False)
class Run:
    title: str  # for `explain`, which adds the table's name
    prompts: Term
    options: tuple[tuple[str, Term], ...]  # those of the built-in `run`
    writes: tuple[Write, ...]
    source: Part
    is_checked: bool = True


@dataclass(eq=False)
class Experiment:
    """Some runs, and what is read and computed from them. A scope gives it tables."""

    name: str
    runs: dict[str, Run] = field(default_factory=dict)
    reads: dict[str, Read] = field(default_factory=dict)
    values: dict[str, Value] = field(default_factory=dict)
    pair: tuple[Term, ...] = ()  # the base and counterfactual prompts

    def accesses(self) -> list[Access]:
        return [*self.reads.values(), *(write for run in self.runs.values() for write in run.writes)]


@dataclass(frozen=True, eq=False)
class Scope:
    title: str
    experiment: Experiment
    tables: Mapping[str, Term]  # by role


@dataclass(frozen=True, eq=False)
class Save:
    """A file of one value, or of the several parts of one."""

    values: Mapping[str, Term]
    file_path: str
    path: FieldPath  # of the value's name
    file_field: FieldPath
    site: str | None = None  # for a featurizer's header
    style: Style | None = None


@dataclass(frozen=True, eq=False)
class Observe:
    """Computes values for files, and `outputs` for later steps."""

    scope: Scope
    source: Part
    outputs: dict[str, Term] = field(default_factory=dict)
    saves: list[Save] = field(default_factory=list)
    is_held_out: bool = False  # its rows are those that a fit watched


@dataclass(frozen=True, eq=False)
class Fit:
    """Trains featurizers and params. Later steps use the trained ones."""

    scope: Scope
    trained: tuple[Name, ...]
    objective: tuple[Term, ...]  # these are added up
    options: tuple[tuple[str, Term], ...]  # those of the built-in `fit`
    watch: tuple[Scope, Term] | None
    source: Part


@dataclass(frozen=True, eq=False)
class Description:
    sites: Mapping[str, Site]
    featurizers: Mapping[str, Value]  # with any params
    steps: tuple[Observe | Fit, ...]
    step_names: tuple[str, ...]
    shares_featurizers: bool = False  # one may be used at several sites

    def experiments(self) -> list[Experiment]:
        return list(dict.fromkeys(step.scope.experiment for step in self.steps))

    def featurizer_uses(self) -> dict[str, list[Access]]:
        uses: dict[str, list[Access]] = {}
        for access in (each for experiment in self.experiments() for each in experiment.accesses()):
            for name in access.featurizers:
                uses.setdefault(name, []).append(access)
        return uses


def no_rows(title: str) -> Scope:
    """Gives the scope of a step that only saves what earlier ones made."""
    return Scope(title, Experiment(title), {})
