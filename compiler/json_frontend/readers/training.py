"""Reads the `train` of protocol 4."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tracelang.compiler.json_frontend.base import description as d
from tracelang.compiler.json_frontend.base.description import REFUSED, Name, Term, call
from tracelang.compiler.json_frontend.readers.aggregations import STRUCTURED
from tracelang.compiler.json_frontend.readers.parameters import Parameters
from tracelang.compiler.json_frontend.readers.shared import Reader, weighted
from tracelang.grammar.json_format import protocol4 as v4
from tracelang.ir.manifest import Style

Parts = tuple[dict[str, Term], Style]  # of an aggregation


@dataclass
class Training:
    reader: Reader
    parameters: Parameters
    measure: Callable[[str, v4.Measure], Parts | None]
    named: dict[str, Parts | None] = field(default_factory=dict)  # what a save's `train` can name

    def steps(self, train: v4.Train, scope: d.Scope, held_out: d.Scope | None) -> list[d.Observe | d.Fit]:
        reader, optimizer, stop = self.reader, train.optimizer, train.early_stop
        trained, schedules = self._trained(train), self._schedules(train)
        objective = self._objective(train, schedules)
        scores = self._evaluated(train.eval) if train.eval else {}
        watch = None
        if stop and reader.is_known(stop.on, scores, "aggregation in `eval`", stop.path("on")) and held_out:
            watch = held_out, self._number(scores[stop.on], stop.path("on"))
        is_warmed = optimizer.schedule != "constant"
        unused = ["momentum" if optimizer.name != "sgd" else "betas", *["warmup_frac"] * (not is_warmed)]
        reader.check_fields(optimizer, f"`{optimizer.schedule}` `{optimizer.name}`", [], unused)
        reader.check_fields(
            train.steps, "`steps`", *(["epochs"], []) if train.steps.updates is None else ([], ["epochs"])
        )
        gates = self._temperatures()
        temperatures = tuple(schedules.get(each, (1, 1)) for each in gates) if schedules.keys() & gates else ()
        options = call(
            "fit",
            epochs=train.steps.epochs,
            updates=train.steps.updates,
            pairs=train.batch.pairs,
            lr=self._for_each(train, "lr", optimizer.lr),
            weight_decay=self._for_each(train, "weight_decay", optimizer.weight_decay),
            optimizer=optimizer.name,
            betas=optimizer.betas,
            momentum=optimizer.momentum,
            warmup=(0.1 if optimizer.warmup_frac is None else optimizer.warmup_frac) if is_warmed else None,
            every=train.eval.every.epochs if stop and train.eval and train.eval.every else None,
            mode=stop.mode if stop else None,
            patience=stop.patience if stop else None,
            anneal=temperatures[0] if len(temperatures) == 1 else temperatures or None,
            seed=train.seed,
        ).options
        fit = d.Fit(scope, trained, objective, options, watch, train)
        # No file has the aggregations of `eval`. They are compiled on its rows, so that their mistakes are reported.
        checked = {f"{name} {part}": term for name, own in scores.items() if own for part, term in own[0].items()}
        return [fit, d.Observe(held_out, train, checked)] if held_out else [fit]

    def _trained(self, train: v4.Train) -> tuple[Name, ...]:
        found: dict[str, Name] = {}
        for at, entry in enumerate(train.params):
            name, path = entry.partition(".")[0], train.path("params", at)
            if name != entry:
                self.parameters.tensor(entry, path)
            if self.reader.is_known(name, self.parameters.declared, "featurizer or param", path):
                if getattr(self.parameters.declared[name].source, "file_path", None):
                    remedy = "To start from a file, give a featurizer `init.file_path`."
                    self.reader.refuse(
                        path, "wrong_type", f"`{name}` comes from a file, and cannot be trained.", remedy
                    )
                found.setdefault(name, Name("featurizers", name, path=path))
        return tuple(found.values())

    def _for_each(self, train: v4.Train, name: str, given: float | Mapping[str, float]) -> Term:
        if not isinstance(given, Mapping):
            return given
        if given.keys() != set(train.params):
            message = f"`{name}` does not have exactly the names in `params`."
            return self.reader.refuse(train.optimizer.path(name), "bad_value", message, "Give each of them a number.")
        return tuple({entry.partition(".")[0]: given[entry] for entry in train.params}.values())

    def _temperatures(self) -> list[str]:
        """Gives the name by which `anneal` refers to each trained gate's temperature."""
        return [f"{name}.theta.temperature" for name in self.parameters.trained if self.parameters.kind(name) == "gate"]

    def _schedules(self, train: v4.Train) -> dict[str, Term]:
        terms = train.objective if isinstance(train.objective, dict) else ()
        known = [*self._temperatures(), *(f"train.objective.{name}.weight" for name in terms)]
        schedules: dict[str, Term] = {}
        for target, own in train.anneal.items():
            path = train.path("anneal", target)
            self.reader.is_known(target, known, "trained gate's temperature or named term's weight", path, of_key=True)
            numbers, shape = (own, "linear") if isinstance(own, tuple) else ((own.start, own.to, own.frac), own.shape)
            schedules[target] = call("schedule", *numbers, shape=shape, at=path)
        return schedules

    def _objective(self, train: v4.Train, schedules: Mapping[str, Term]) -> tuple[Term, ...]:
        if isinstance(train.objective, list):
            return tuple(
                weighted(weight, self._term(f"term{at}", own, False))
                for at, (weight, own) in enumerate(train.objective)
            )
        return tuple(
            weighted(schedules.get(f"train.objective.{name}.weight", own.weight), self._term(name, own, True))
            for name, own in train.objective.items()
        )

    def _term(self, name: str, given: v4.Term, is_named: bool) -> Term:
        if given.l1 is None and given.l2 is None:
            self.reader.check_fields(given, "term with an aggregation", [], ["reduce"])
            parts = self.measure(name, given)
            self.named |= {name: parts} if is_named else {}
            return d.Total("mean", self._number(parts, given.path("aggregation")), path=given.path())
        kind = "l1" if given.l1 else "l2"
        self.reader.check_fields(given, f"term with `{kind}`", [], [*v4.Measure.model_fields, *["l2"] * (kind == "l1")])
        listed = given.l1 or given.l2 or []
        names = [each.partition(".")[0] for each in ([listed] if isinstance(listed, str) else listed)]
        if not all(
            self.reader.is_known(each, self.parameters.trained, "trained featurizer or param", given.path(kind))
            for each in names
        ):
            return REFUSED
        numbers = [self.parameters.penalized(each) for each in dict.fromkeys(names)]
        sizes = [call("abs", each) if kind == "l1" else call("*", each, each) for each in numbers]
        if len(sizes) == 1:
            return d.Total(given.reduce or "mean", sizes[0], path=given.path())
        ones = [call("+", call("*", 0, each), 1) for each in numbers]
        return _total(sizes) if given.reduce == "sum" else call("/", _total(sizes), _total(ones))

    def _number(self, parts: Parts | None, path: tuple[str | int, ...]) -> Term:
        if parts and parts[1].kind in STRUCTURED:
            return self.reader.refuse(path, "wrong_type", f"`{parts[1].kind}` is not one number.", "Use another kind.")
        return parts[0][""] if parts else REFUSED

    def _evaluated(self, given: v4.Evaluation) -> dict[str, Parts | None]:
        scores = {name: self.measure(name, own) for name, own in given.aggregations.items()}
        for name in (each for each in scores if each in self.named and self.named[each] != scores[each]):
            message = f"A term of the objective is also called `{name}`."
            self.reader.refuse(given.path("aggregations", name), "duplicate_name", message, "Rename one.", of_key=True)
        self.named |= scores
        return scores


def _total(terms: Sequence[Term]) -> Term:
    return d.chained("+", (d.Total("sum", each) for each in terms))
