"""Merges the terms of all a sweep's points into one, in which only what differs between them is swept."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tracelang.compiler.frontend.base.values import is_list
from tracelang.compiler.json_frontend.base import description as d
from tracelang.compiler.json_frontend.base.description import Call, Name, Term, call
from tracelang.grammar.json_format.sweeps import LabelledAxis

Point = tuple[int, ...]  # an index along each axis
_FIXED = {".": slice(1, 2), "within": slice(0, 2)}  # the arguments that cannot be a sweep's variable
# One variable cannot stand for these: each is a new trainable wherever it is written, or is not an expression.
_IN_PLACE = ("subspace", "gate", "param", "schedule", "writes", "<-", "within")


@dataclass(frozen=True)
class Varying(d.Node):
    """A term that depends on some axes. `hint` is the name of the option or definition that it is in."""

    axes: tuple[int, ...]
    terms: tuple[tuple[Point, Term], ...]  # by the indices along those axes
    hint: str = field(compare=False)


@dataclass(frozen=True)
class Variable(d.Node):
    axis: int
    items: tuple[Term, ...]
    hint: str = field(compare=False)


def merged(terms: dict[Point, Term], hint: str) -> Term:
    first = next(iter(terms.values()))
    if all(each == first for each in terms.values()):
        return first
    if any(_outline(each) != _outline(first) for each in terms.values()) or _outline(first) is None:
        return _varying(terms, hint)

    def parts(of: Callable[[Term], Sequence[Term]], hints: Iterable[str]) -> tuple[Term, ...]:
        return tuple(merged(dict(zip(terms, own)), name) for own, name in zip(zip(*map(of, terms.values())), hints))

    if not isinstance(first, Call):
        items = parts(_items, [hint] * len(_items(first)))
        return items if sum(isinstance(each, Varying) for each in items) < 2 else _varying(terms, hint)
    keys = [key for key, _ in first.options]
    own = parts(_items, [*[hint] * len(first.arguments), *keys])
    return Call(first.function, own[: len(first.arguments)], tuple(zip(keys, own[len(first.arguments) :])))


def _items(term: Term) -> Sequence[Term]:
    if isinstance(term, Call):
        return (*term.arguments, *(own for _, own in term.options))
    return term if is_list(term) else ()


def _outline(term: Term) -> object:
    """Gives what two terms must have in common to be merged part by part."""
    if isinstance(term, Call):
        fixed = term.arguments[_FIXED.get(term.function, slice(0))]
        return term.function, len(term.arguments), [key for key, _ in term.options], fixed
    return len(term) if type(term) is tuple else None


def _varying(terms: dict[Point, Term], hint: str) -> Varying:
    """Finds the axes that the terms depend on, by leaving out each one without which they are still a function."""
    axes = list(range(len(next(iter(terms)))))

    def along(kept: list[int]) -> dict[Point, Term] | None:
        found: dict[Point, Term] = {}
        is_function = all(found.setdefault(tuple(at[axis] for axis in kept), own) == own for at, own in terms.items())
        return found if is_function else None

    for axis in list(axes):
        if along(fewer := [each for each in axes if each != axis]) is not None:
            axes = fewer
    return Varying(tuple(axes), tuple((along(axes) or {}).items()), hint)


class Sweeps:
    """Chooses each axis's variables. A term that no variable can hold becomes a choice by the first of them."""

    def __init__(self, axes: Sequence[LabelledAxis], varying: Iterable[Varying]):
        self.variables: list[list[Variable]] = [[] for _ in axes]
        self._sizes, chosen_by = [len(axis.labels) for axis in axes], set[int]()
        for each in varying:
            variable = self._as_variable(each)
            if variable is None:
                chosen_by.update(each.axes)
            elif variable not in self.variables[variable.axis]:
                self.variables[variable.axis].append(variable)
        for at, (axis, own) in enumerate(zip(axes, self.variables)):
            own.sort(key=lambda each: not _tells_apart(each.items))
            is_plain = len(own) == 1 and at not in chosen_by and len(set(own[0].items)) == len(axis.labels)
            if (own or at in chosen_by) and not is_plain and not (own and _tells_apart(own[0].items)):
                items = tuple(each for each in axis.coordinates if isinstance(each, str | int | float))
                is_usable = len(items) == len(axis.labels) and _tells_apart(items)
                own.insert(0, Variable(at, items if is_usable else tuple(axis.labels), axis.name))

    def _as_variable(self, varying: Varying) -> Variable | None:
        if len(varying.axes) > 1 or len(varying.terms) < self._sizes[varying.axes[0]]:
            return None
        items = tuple(term for _, term in varying.terms)
        for node in d.nodes_in(items):
            if node.table != "constants" if isinstance(node, Name) else getattr(node, "function", "") in _IN_PLACE:
                return None
        return Variable(varying.axes[0], items, varying.hint)

    def term_for(self, varying: Varying) -> Term:
        if variable := self._as_variable(varying):
            return variable
        groups: dict[Term, list[Point]] = {}
        for at, term in varying.terms:
            groups.setdefault(term, []).append(at)
        *others, result = groups
        for term in reversed(others):
            result = call("if", term, self._condition(varying.axes, groups[term]), result)
        return result

    def _condition(self, axes: tuple[int, ...], points: list[Point]) -> Term:
        firsts = [self.variables[axis][0] for axis in axes]
        if len(axes) == 1 and len(points) > 1:
            return call("in", firsts[0], tuple(firsts[0].items[at] for (at,) in points))
        tests = ([call("==", own, own.items[at]) for own, at in zip(firsts, point)] for point in points)
        return d.chained("or", (d.chained("and", each) for each in tests))


def _tells_apart(items: tuple[Term, ...]) -> bool:
    return all(isinstance(each, str | int | float) for each in items) and len(set(items)) == len(items)
