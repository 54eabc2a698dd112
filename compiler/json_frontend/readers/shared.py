"""What the readers share: causalab-mini's sites, featurizers, mechanisms and metrics, with their rules."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypedDict

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.json_frontend.base import description as d
from tracelang.compiler.json_frontend.base.description import BEFORE, IT, REFUSED, Name, Term, call
from tracelang.compiler.json_frontend.base.problems import Problems, unknown_component, unknown_name
from tracelang.compiler.json_frontend.readers.positions import CONTENT, PROMPT, Positions, Written, has_fixed_width
from tracelang.errors import TracelangError, listing, refusal
from tracelang.grammar.json_format import plan as j
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.vocabulary import IDENTITY, MECHANISMS
from tracelang.models.components import COMPONENTS


class AccessFields(TypedDict):
    """The fields that a read and a write have in common, apart from the position."""

    site: str
    source: j.Part
    featurizers: tuple[str, ...]
    alignment: str | None


def indices(given: int | list[int] | None) -> d.Indices:
    """Gives heads or units, which keep their dimension even if there is only one."""
    return None if given is None else tuple(given) if isinstance(given, list) else (given,)


def mini_positions(model: j.Checkpoint) -> Positions:
    """A document that sets `bos` says itself which tokens there are, so all of them count."""
    return Positions(CONTENT if model.bos is None else PROMPT, counts_back_in_prompt=False)


@dataclass
class Reader:
    """The base class of the readers. `context` opens the model when it is first called."""

    problems: Problems
    context: Callable[[], Context]
    positions: Positions

    def refuse(self, path: FieldPath, code: str, message: str, remedy: str, of_key: bool = False) -> Term:
        self.problems.add(path, refusal(code, message, remedy), of_key=of_key)
        return REFUSED

    def is_known(self, name: str, known: Collection[str], noun: str, path: FieldPath, of_key: bool = False) -> bool:
        if name not in known:
            self.problems.add(path, unknown_name(name, known, noun), of_key=of_key)
        return name in known

    def check_fields(self, part: j.Part, what: str, needed: Iterable[str], unused: Iterable[str]) -> bool:
        """Refuses a part that lacks a field that it needs, or has one that it has no use for."""
        count = len(self.problems.errors)
        for field in (each for each in needed if getattr(part, each) is None):
            error = refusal("missing_field", f"This {what} needs `{field}`.", "Add it.", field=field)
            self.problems.add(part.path(), error, of_key=True)
        for field in (each for each in unused if getattr(part, each) is not None):
            error = refusal("unknown_field", f"A {what} has no use for `{field}`.", "Remove it.", field=field)
            self.problems.add(part.path(field), error, of_key=True)
        return len(self.problems.errors) == count

    def check_component(self, site: j.Part, name: str) -> None:
        if name not in COMPONENTS:
            self.problems.add(site.path("component"), unknown_component(name))

    def has_one_mechanism(self, write: j.Part, given: Collection[str]) -> bool:
        if len(given) != 1:
            message = f"`do` names one mechanism, and this has {listing(given) or 'none'}."
            self.refuse(write.path("do"), "bad_value", message, 'Write it as in `{"swap": "a_read"}`.')
        return len(given) == 1

    def position(self, owner: j.Part, pos: Written, role: str, is_written: bool, generates: bool) -> Term:
        try:
            return self.positions.term(pos, role, is_written, generates)
        except TracelangError as error:
            self.problems.add(owner.path("pos"), error)
            return REFUSED

    def featurizer(self, name: str, given: j.Featurizer, default_seed: int) -> d.Value:
        kind, file = given.kind, given.file_path
        if name == IDENTITY:
            message = f"`{IDENTITY}` means no featurizer."
            self.refuse(given.path(), "duplicate_name", message, "Give this one another name.", of_key=True)
        needed = [] if file or kind == "gate" else ["k" if kind == "subspace" else "file_path"]
        unused = ["k"] * (kind == "gate") + ["parametrization"] * (kind != "subspace")
        unused += ["seed"] * (kind != "subspace" or file is not None)
        self.check_fields(given, f"`{kind}`{' from a file' * bool(file)}", needed, unused)
        if file:
            return d.Value(d.Loaded(file, kind, given.k, path=given.path("file_path")), given)
        seed = default_seed if given.seed is None else given.seed
        return d.Value(call("gate") if kind == "gate" else call("subspace", given.k or 0, seed=seed), given)

    def mechanism(self, write: j.Selecting, name: str, operand: Term | None) -> Term:
        """Gives the value that a write puts in place of `it`."""
        mechanism, params = MECHANISMS[name], write.params or j.Params()
        given = {key: value for key, value in vars(params).items() if value is not None}
        if mechanism.takes_operand and operand is None:
            remedy = "Give a read's name, or a number such as 0."
            self.refuse(write.path("operand"), "missing_field", f"`{name}` needs an operand.", remedy)
        if not mechanism.takes_operand and operand is not None:
            self.refuse(write.path("operand"), "unknown_field", f"`{name}` takes no operand.", "Remove it.")
        takes = (*mechanism.required, *mechanism.optional)
        for key in (key for key in given if key not in takes):
            remedy = f"It takes: {listing(takes)}." if takes else "Remove it."
            error = refusal("unknown_field", f"`{name}` has no use for `{key}`.", remedy, field=key)
            self.problems.add(write.path("params", key), error, of_key=True)
        lacking = [f"`{key}`" for key in mechanism.required if key not in given]
        for words in lacking + ["`lo`, `hi` or both"] * (name == "clamp" and not given):
            remedy = "Give that in the write's `params`."
            self.refuse(write.path("params"), "missing_field", f"`{name}` needs {words}.", remedy, of_key=True)
        return new_value(name, REFUSED if operand is None else operand, given)

    def objective(self, step: j.Part, pairs: j.Objective, terms: Mapping[str, Term]) -> tuple[Term, ...]:
        """Gives the weighted means. `terms` has what a term may name."""
        paths = (step.path("objective", at, 1) for at in range(len(pairs)))
        return tuple(
            weighted(weight, d.Total("mean", terms[name], path=path))
            for (weight, name), path in zip(pairs, paths)
            if self.is_known(name, terms, "metric or fitted gate's mask", path)
        )

    def temperatures(self, step: j.Part, anneal: Mapping[str, j.Anneal], gates: list[str]) -> Term | None:
        for name in anneal:
            self.is_known(name, gates, "fitted gate", step.path("anneal", name), of_key=True)
        pairs = tuple((anneal[name].start, anneal[name].end) if name in anneal else (1, 1) for name in gates)
        return None if not anneal or not pairs else pairs[0] if len(pairs) == 1 else pairs


def new_value(mechanism: str, operand: Term, params: Mapping[str, Term]) -> Term:
    match mechanism:
        case "add_scaled":
            return call("+", IT, weighted(params.get("scale", 1), operand))
        case "lerp":
            return call("lerp", IT, operand, params.get("t", REFUSED))
        case "gaussian":
            return d.Call("gaussian", (IT,), tuple(params.items()))
        case "clamp":
            return d.Call("clamp", (IT,), tuple(params.items()))
        case "renormalize":
            return call("renormalize", IT, BEFORE)
    return operand


def weighted(weight: Term, term: Term) -> Term:
    return call("*", weight, term)


def mask_of(gate: str) -> Term:
    return call(".", Name("featurizers", gate), "mask")


def mean_of(read: Term, pos: Written) -> Term:
    """Averages over rows, and over tokens too if rows may have different numbers of them."""
    return call("mean", read, over=None if has_fixed_width(pos) else ("row", "token"))


def curve(fitted: str, name: str) -> Term:
    return call(".", call("history", Name("fitted", fitted)), name)
