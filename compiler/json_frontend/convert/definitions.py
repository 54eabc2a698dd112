"""Rewrites one sweep point's description as definitions, each of which is a term of calls and names alone.

Five calls are not built-ins. "block" is a run with writes, "writes" holds those, "<-" is one of them, "within" is a
term in an experiment that has been given its tables, and "save" is a file.
"""

from tracelang.compiler.frontend.base.values import is_list
from tracelang.compiler.json_frontend.base import description as d
from tracelang.compiler.json_frontend.base.description import Call, Name, Term, call
from tracelang.errors import TracelangError, refusal
from tracelang.models.components import COMPONENTS

Key = tuple[int | None, str, str]  # an experiment's index or None, then a table and a name
_THIS, _PROMPT = Name("write", "this"), Name("constants", "prompt")


def cannot_convert(reason: str) -> TracelangError:
    remedy = "Convert one point at a time, with `--set`, or keep the document in JSON."
    return refusal("unsupported", f"This document cannot be converted: {reason}", remedy)


class Definitions:
    def __init__(self, description: d.Description, spellings: d.Spellings):
        self._description, self._spellings = description, spellings
        self._experiments = description.experiments()
        self._fitted: dict[str, int] = {}  # for each trained featurizer, the latest step that fitted it
        self.terms: dict[Key, Term] = {}
        for name, site in description.sites.items():
            self.terms[None, "sites", name] = _narrowed(Name("constants", site.component), site)
        for name, featurizer in description.featurizers.items():
            self.terms[None, "featurizers", name] = self._plain(featurizer.term)
        for at, experiment in enumerate(self._experiments):
            self.terms |= {(at, "runs", name): self._run(run) for name, run in experiment.runs.items()}
            self.terms |= {(at, "reads", name): self._read(read) for name, read in experiment.reads.items()}
            self.terms |= {(at, "values", name): self._plain(own.term) for name, own in experiment.values.items()}
        for at, step in enumerate(description.steps):
            if isinstance(step, d.Fit):
                self._fit(at, step)
            else:
                self._observe(step)

    def _spelled(self, part: object, operand: Name | None = None) -> Term | None:
        found = set(self._spellings.get((id(part), operand), ()))
        if len(found) > 1:
            raise cannot_convert("one of its interventions means different things on different tables.")
        return found.pop() if found else None

    def _plain(self, term: Term, replaced: dict[Term, Term] | None = None) -> Term:
        if is_list(term):
            return tuple(self._plain(each, replaced) for each in term)
        if isinstance(term, Name):
            own = Name("reads", term.name) if term.table == "places" else term
            return (replaced or {}).get(own, own)
        if isinstance(term, Call):
            options = tuple((key, self._plain(own, replaced)) for key, own in term.options)
            return Call(term.function, tuple(self._plain(each, replaced) for each in term.arguments), options)
        if not isinstance(term, d.Node):
            return term
        spelled = self._spelled(term)  # there is none if nothing uses the term
        return d.REFUSED if spelled is None else self._plain(spelled)

    def _place(self, access: d.Access, source: Term | None) -> Term:
        site, labels = self._description.sites[access.site], self._spelled(access)
        is_bound = site.is_named and site.address != (access.site, None, None, None)
        place: Term = Name("sites", access.site) if is_bound else Name("constants", site.component)
        place = place if source is None else call(".", source, place)
        place = place if is_bound else _narrowed(place, site)
        chain: list[Term] = [Name("featurizers", name) for name in access.featurizers]
        if labels is not None and chain:
            chain[-1] = call("[]", chain[-1], labels)
        elif labels is not None:
            place = call("[]", place, unit=labels)
        if access.position is not None:
            position = self._plain(access.position)
            is_index = isinstance(position, Call) and position.function == "[]" and position.arguments[0] == _PROMPT
            if isinstance(position, Call) and is_index and type(position.arguments[1]) in (int, tuple):
                position = position.arguments[1]
            place = call("@", place, position)
        return d.chained("via", [place, *chain])

    def _read(self, read: d.Read) -> Term:
        place = self._place(read, Name("runs", read.run))
        return call("unembed", place) if read.view == "logits" else place

    def _run(self, run: d.Run) -> Term:
        started = Call("run", (self._plain(run.prompts),), run.options)
        writes = []
        for write in run.writes:
            operands = (each for each in d.nodes_in(write.value) if isinstance(each, Name))
            replaced: dict[Term, Term] = {each: self._spelled(write, each) or each for each in operands}
            value = self._plain(write.value, replaced | {d.BEFORE: self._place(write, _THIS)})
            writes.append((write.name, call("<-", self._place(write, None), value)))
        return call("block", started, Call("writes", (), tuple(writes)))

    def _within(self, scope: d.Scope, term: Term) -> Term:
        arguments = self._experiments.index(scope.experiment), tuple(self._fitted.items()), self._plain(term)
        return Call("within", arguments, tuple((role, self._plain(table)) for role, table in scope.tables.items()))

    def _fit(self, at: int, step: d.Fit) -> None:
        loss = self._within(step.scope, d.chained("+", step.objective))
        goals = [("minimize", loss), *([("watch", self._within(*step.watch))] if step.watch else [])]
        trained = self._within(step.scope, step.trained if step.trained[1:] else step.trained[0])
        self.terms[None, "fits", str(at)] = Call("fit", (trained,), (*goals, *step.options))
        self.terms[None, "trained", str(at)] = tuple(each.name for each in step.trained)
        self._fitted |= {each.name: at for each in step.trained}

    def _observe(self, step: d.Observe) -> None:
        self.terms |= {(None, "outputs", name): self._within(step.scope, term) for name, term in step.outputs.items()}
        for save in step.saves:
            values = tuple((name, self._within(step.scope, term)) for name, term in save.values.items())
            self.terms[None, "saves", save.file_path] = Call("save", (), values)


def _narrowed(place: Term, site: d.Site) -> Term:
    heads = {COMPONENTS[site.component].heads or "head": site.heads}
    made = call("[]", place, *(() if site.layers is None else (site.layers,)), at=None, **heads, unit=site.units)
    return made if made.arguments[1:] or made.options else place
