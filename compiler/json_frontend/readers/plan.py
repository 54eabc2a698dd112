"""Reads causalab-mini's plan-shaped format. `names.py` has already refused the names that are not declared."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from tracelang.compiler.json_frontend.base import description as d
from tracelang.compiler.json_frontend.base.description import REFUSED, Name, Term, call
from tracelang.compiler.json_frontend.readers import shared
from tracelang.compiler.json_frontend.readers.positions import in_generated_frame, new_tokens_for
from tracelang.compiler.json_frontend.readers.shared import Reader, indices
from tracelang.errors import listing, refusal, suggest
from tracelang.grammar.json_format import plan as j
from tracelang.grammar.json_format.vocabulary import (
    BASE,
    IDENTITY,
    MECHANISMS,
    METRIC_COLUMNS,
    ORIGINAL,
    TRAIN_EVAL,
    TRAIN_LOSS,
)

T = TypeVar("T")
_Chosen = dict[str, j.Intervention]  # a step's interventions, by the prefix of their names: "" if there is only one


def site_of(site: j.Site) -> d.Site:
    layers = indices(site.layers)
    one = layers[0] if isinstance(layers, tuple) and len(layers) == 1 else layers
    return d.Site(site.component, one, indices(site.heads), indices(site.units), site)


def write_with_do(reader: Reader, write: j.Changing, do: j.Part, pos: int | j.Where) -> j.Write:
    """Rewrites a write whose mechanism and operand are in `do`."""
    given = [name for name in MECHANISMS if name in do.model_fields_set]
    fields = {name: getattr(write, name) for name in j.Changing.model_fields} | {"pos": pos}
    if not reader.has_one_mechanism(write, given):
        stand_in = {"params": None, "mechanism": "swap", "operand": 0}  # it breaks no other rule
        return j.Write.model_construct(None, **fields | stand_in).written_at(write.path())
    made = j.Write.model_construct(None, **fields | {"mechanism": given[0], "operand": getattr(do, given[0])})
    return made.written_at(write.path(), operand=write.path("do", given[0]))


@dataclass
class PlanReader(Reader):
    plan: j.Plan
    _experiments: dict[tuple[int, ...], d.Experiment] = field(default_factory=dict)
    _kept: list[j.Intervention] = field(default_factory=list)  # so that their ids stay unique

    def read(self) -> d.Description:
        plan, declared = self.plan, self._interventions()
        fits = {title: step for title, step in plan.steps.items() if isinstance(step, j.Fit)}
        seeds = {name: step.seed for step in reversed(fits.values()) for name in step.params}
        featurizers = {name: self.featurizer(name, own, seeds.get(name, 0)) for name, own in plan.featurizers.items()}
        for name, intervention in declared.items():  # even one that no step runs is checked
            self._experiment(name, {"": intervention})
        unfitted = {name: title for title, step in reversed(fits.items()) for name in step.params}
        steps: list[d.Observe | d.Fit] = []
        for title, step in plan.steps.items():
            unfitted = {name: fitter for name, fitter in unfitted.items() if fitter != title}
            if isinstance(step, j.Weights):
                self._check_fitted(step, step.names, unfitted)
                saves = self._saves(step.saves, {name: Name("featurizers", name) for name in step.names})
                steps.append(d.Observe(d.no_rows(title), step, saves=saves))
            elif chosen := self._chosen(step, declared):
                experiment = self._experiment(step.intervention or next(iter(declared), title), chosen)
                self._check_fitted(
                    step, [name for each in experiment.accesses() for name in each.featurizers], unfitted
                )
                scope = d.Scope(title, experiment, self._tables(step))
                earlier = [name for each in steps if isinstance(each, d.Observe) for name in each.outputs]
                steps += (
                    self._fit(step, scope, chosen)
                    if isinstance(step, j.Fit)
                    else [self._observe(step, scope, chosen, earlier)]
                )
        sites = {name: site_of(site) for name, site in plan.sites.items()}
        return d.Description(sites, featurizers, tuple(steps), tuple(plan.steps))

    # Interventions

    def _interventions(self) -> dict[str, j.Intervention]:
        earliest = self.plan.intervention
        if earliest is None:
            return self.plan.interventions
        if self.plan.interventions:
            message = "A document has `interventions`, or one `intervention`."
            self.refuse(earliest.path(), "unknown_field", message, "Move this among the others.", of_key=True)
        writes = {name: self._earliest_write(write) for name, write in earliest.writes.items()}
        made = j.Intervention.model_construct(None, **vars(earliest) | {"writes": writes})
        return {"intervention": made.written_at(earliest.path())}

    def _earliest_write(self, write: j.EarliestWrite) -> j.Write:
        if write.do is not None:
            self.check_fields(write, "write with `do`", [], ["mechanism", "operand"])
            return write_with_do(self, write, write.do, write.pos)
        self.check_fields(write, "write", ["mechanism"], [])
        fields = {name: getattr(write, name) for name in j.Write.model_fields} | {
            "mechanism": write.mechanism or "swap"
        }
        return j.Write.model_construct(None, **fields).written_at(write.path())

    def _chosen(self, step: j.Running, declared: Mapping[str, j.Intervention]) -> _Chosen:
        if step.intervention is not None:
            self.check_fields(step, "step with `intervention`", [], ["interventions"])
        given = step.interventions or step.intervention
        if given is None and len(declared) != 1:
            remedy = f"Add `intervention`, with one of: {listing(declared)}." if declared else "Declare one."
            message = "This step does not say which intervention it runs."
            self.refuse(step.path(), "missing_field", message, remedy, of_key=True)
            return {}
        if not isinstance(given, list):
            one = declared.get(given or next(iter(declared))) if not isinstance(given, j.Intervention) else given
            return {"": one} if one else {}
        chosen = {}
        for at, each in enumerate(given):
            if not isinstance(each, str) or self.is_known(
                each, declared, "intervention", step.path("interventions", at)
            ):
                name = each if isinstance(each, str) else str(at)
                chosen[f"{name}/" * (len(given) > 1)] = declared[each] if isinstance(each, str) else each
        return chosen

    def _experiment(self, name: str, chosen: _Chosen) -> d.Experiment:
        key = tuple(map(id, chosen.values()))
        if key not in self._experiments:
            self._experiments[key] = d.Experiment(name)
            self._kept += chosen.values()
            for prefix, intervention in chosen.items():
                self._add(self._experiments[key], prefix, intervention)
        return self._experiments[key]

    def _add(self, made: d.Experiment, prefix: str, given: j.Intervention) -> None:
        roles = self.plan.roles
        made.pair = tuple(self._prompts(role) for role in (BASE, "counterfactual") if role in roles)
        for name, write in given.writes.items():  # even one that no model makes is checked
            self._write(prefix, name, write, BASE, given)
        for name, own in given.models.items():
            if name == ORIGINAL:
                message = f"`{ORIGINAL}` is the model with no writes."
                self.refuse(own.path(), "duplicate_name", message, "Give this one another name.", of_key=True)
            self._run(made, prefix, given, name, own.input, False)
        for name, read in given.reads.items():
            model = None if read.model == ORIGINAL else given.models.get(read.model)
            if model is not None and model.input != read.input and {model.input, read.input} <= set(roles):
                message = f"The model `{read.model}` runs on `{model.input}`, and this reads it on `{read.input}`."
                self.refuse(read.path("input"), "bad_value", message, "Give both the same `input`.")
            run = self._run(made, prefix, given, read.model, model.input if model else read.input, False)
            position = self.position(read, read.pos, read.input, False, bool(given.decode))
            made.reads[prefix + name] = d.Read(**self._access(read), position=position, run=run, view=read.view)
        for name, metric in given.metrics.items():
            if BASE not in roles:
                message = f"A metric's columns are in the rows of the role `{BASE}`, and there is none."
                self.refuse(metric.path(), "missing_field", message, f"Call one role `{BASE}`.", of_key=True)
            scores = d.Scores(Name("reads", prefix + metric.of), path=metric.path("of"))
            cells = (d.Cells(BASE, getattr(metric, key), path=metric.path(key)) for key in METRIC_COLUMNS[metric.kind])
            answers = (d.Answers(each, metric.token_form, scores, path=each.path) for each in cells)
            made.values[prefix + name] = d.Value(call(metric.kind, scores, *answers), metric)

    def _access(self, given: j.Read | j.Write) -> shared.AccessFields:
        featurizers = () if given.featurizer == IDENTITY else (given.featurizer,)
        alignment = getattr(given.pos, "alignment", None)
        return {"site": given.site, "source": given, "featurizers": featurizers, "alignment": alignment}

    def _prompts(self, role: str) -> Term:
        own = self.plan.roles.get(role)
        return d.Cells(role, own.field, path=own.path("field")) if own else REFUSED

    def _write(self, prefix: str, name: str, write: j.Write, role: str, given: j.Intervention) -> d.Write:
        operand: Term | None
        if isinstance(write.operand, j.Reference):
            operand = Name("outputs", write.operand.ref, path=write.operand.path("ref"))
        else:
            operand = Name("reads", prefix + write.operand) if isinstance(write.operand, str) else write.operand
        return d.Write(
            **self._access(write),
            position=self.position(write, write.pos, role, True, bool(given.decode)),
            features=tuple(write.features) if write.features else None,
            name=name,
            value=self.mechanism(write, write.mechanism, operand),
        )

    def _run(
        self, made: d.Experiment, prefix: str, given: j.Intervention, name: str, role: str, must_generate: bool
    ) -> str:
        """Adds a model's run on a role, and returns its name. It generates only if something needs that."""
        model = None if name == ORIGINAL else given.models.get(name)
        writes = {each: given.writes[each] for each in (model.writes if model else ()) if each in given.writes}
        reads = [read for read in given.reads.values() if (read.model, read.input) == (name, role)]
        positions = [*(each.pos for each in reads), *(each.pos for each in writes.values())]
        needed = max([given.decode * any(map(in_generated_frame, positions)), *map(new_tokens_for, positions)])
        count = given.decode if must_generate else needed
        key = prefix + (name if model else role) + " generating" * (count != needed)
        key += f" {ORIGINAL}" * (not model and role in given.models)
        if key not in made.runs:
            listed = (each for each in (model.writes if model else ()) if each in writes)
            own = tuple(self._write(prefix, each, writes[each], role, given) for each in listed)
            options = (("generate", count),) if count else ()
            source = model or self.plan.roles.get(role) or given
            made.runs[key] = d.Run(
                f"{name} on {role}", self._prompts(role), options, own, source, bool(model) and count == needed
            )
        return key

    # Steps

    def _tables(self, owner: j.Running | j.Evaluation) -> dict[str, Term]:
        tables: dict[str, Term] = {}
        for role, ref in owner.rows.items():
            path = owner.path("rows", role)
            if self.is_known(role, self.plan.roles, "role", path, of_key=True):
                tables[role] = call("data", ref, at=(*path, "dataset") if path[0] == "data" else path)
        lacking = [role for role in self.plan.roles if role not in owner.rows]
        if lacking and len(tables) == len(owner.rows):
            message = f"`rows` has no table for: {listing(lacking)}."
            self.refuse(owner.path("rows"), "missing_field", message, "Give every role one.", of_key=True)
        return tables

    def _check_fitted(self, step: j.Part, featurizers: Collection[str], unfitted: Mapping[str, str]) -> None:
        if name := next((each for each in featurizers if each in unfitted), None):
            message = f"This step uses `{name}` before the step `{unfitted[name]}` fits it."
            remedy = "Move it after that step. For an untrained control, declare a second featurizer."
            self.refuse(step.path(), "step_order", message, remedy, of_key=True)

    def _produced(self, experiment: d.Experiment, chosen: _Chosen, saves: list[j.Save]) -> dict[str, Term]:
        """Lists what a step can save. A metric hides a read of the same name."""
        found: dict[str, Term] = {name: Name("values", name) for name in experiment.values}
        found |= {name: Name("reads", name) for name in experiment.reads if name not in found}
        for prefix, given in chosen.items():
            for name in (*given.models, ORIGINAL) if given.decode else ():
                key = f"{prefix}{name}.generated"
                wanted = next((each for each in saves if key in (each.value, prefix + each.value)), None)
                found.setdefault(key, self._generated(experiment, prefix, given, name, wanted) if wanted else REFUSED)
        return _with_short_names(found, chosen)

    def _generated(self, made: d.Experiment, prefix: str, given: j.Intervention, name: str, save: j.Save) -> Term:
        read_on = [read.input for read in given.reads.values() if read.model == ORIGINAL]
        roles = [given.models[name].input] if name in given.models else list(dict.fromkeys(read_on or self.plan.roles))
        if len(roles) != 1:
            remedy = "Declare a model with the `input` that you mean and no writes, and save what it generates."
            return self.refuse(save.path("value"), "bad_save", f"`{ORIGINAL}` runs on more than one role.", remedy)
        return call(".", Name("runs", self._run(made, prefix, given, name, roles[0], True)), "tokens")

    def _saves(self, saves: list[j.Save], known: Mapping[str, Term], sites: Mapping[str, str] = {}) -> list[d.Save]:
        made = []
        for save in saves:
            name, path = save.value, save.path("value")
            if name not in known:
                remedy = (
                    "Save it from a `weights` step that names it."
                    if name in self.plan.featurizers
                    else suggest(name, known)
                )
                self.problems.add(
                    path, refusal("unknown_name", f"This step produces no `{name}`.", remedy, known=list(known))
                )
            elif known[name] is not REFUSED:
                made.append(d.Save({name: known[name]}, save.file_path, path, save.path("file_path"), sites.get(name)))
        return made

    def _observe(self, step: j.Observe, scope: d.Scope, chosen: _Chosen, earlier: list[str]) -> d.Observe:
        reads = {
            prefix + name: (prefix + name, own) for prefix, each in chosen.items() for name, own in each.reads.items()
        }
        reads, outputs, sites = _with_short_names(reads, chosen), dict[str, Term](), {}
        for name, given in step.outputs.items():
            path = step.path("outputs", name)
            output = j.Output(read=given).written_at(path, read=path) if isinstance(given, str) else given
            outputs[name] = REFUSED
            if name in earlier or name in scope.experiment.values:
                message = f"A metric or an earlier output is called `{name}`."
                self.refuse(path, "duplicate_name", message, "Rename one.", of_key=True)
            elif self.is_known(output.read, reads, "read", output.path("read")):
                outputs[name] = self._output(output, *reads[output.read])
                sites[name] = reads[output.read][1].site
        kept = {name: REFUSED if term is REFUSED else Name("outputs", name) for name, term in outputs.items()}
        saves = self._saves(step.saves, kept | self._produced(scope.experiment, chosen, step.saves) | kept, sites)
        return d.Observe(scope, step, outputs, saves)

    def _output(self, output: j.Output, name: str, read: j.Read) -> Term:
        if output.reduce == "pca" and output.k is None:
            return self.refuse(
                output.path("k"), "missing_field", "`pca` needs `k`.", "Say how many directions to keep."
            )
        if output.reduce == "pca":
            return call("pca", Name("places", name), output.k or 0, at=output.path("k"))
        if output.k is not None:
            remedy = 'Remove it, or add `"reduce": "pca"`.'
            return self.refuse(output.path("k"), "unknown_field", "Only `pca` has a use for `k`.", remedy)
        return Name("reads", name) if output.reduce == "none" else shared.mean_of(Name("reads", name), read.pos)

    def _fit(self, step: j.Fit, scope: d.Scope, chosen: _Chosen) -> list[d.Observe | d.Fit]:
        stop, declared = step.early_stop, self.plan.featurizers
        gates = [name for name in step.params if name in declared and declared[name].kind == "gate"]
        metrics = _with_short_names({name: Name("values", name) for name in scope.experiment.values}, chosen)
        terms = metrics | {f"{name}.mask": shared.mask_of(name) for name in gates}
        held_out = step.eval and d.Scope(f"{scope.title} held out", scope.experiment, self._tables(step.eval))
        watch = None
        if stop and not held_out:
            remedy = "Add `eval`, with held-out rows."
            self.refuse(stop.path(), "missing_field", "`early_stop` has no rows to watch.", remedy, of_key=True)
        elif stop and held_out and self.is_known(stop.metric, metrics, "metric", stop.path("metric")):
            watch = held_out, metrics[stop.metric]
        options = call(
            "fit",
            epochs=step.epochs,
            pairs=step.pairs,
            lr=step.optimizer.lr,
            weight_decay=step.optimizer.weight_decay,
            mode=stop.mode if stop else None,
            patience=stop.patience if stop else None,
            anneal=self.temperatures(step, step.anneal, gates),
            seed=step.seed,
        ).options
        trained = tuple(Name("featurizers", name, path=step.path("params", at)) for at, name in enumerate(step.params))
        fit = d.Fit(scope, trained, self.objective(step, step.objective, terms), options, watch, step)
        curves = {TRAIN_LOSS: shared.curve(step.params[0], "loss"), TRAIN_EVAL: shared.curve(step.params[0], "watch")}
        for save in (each for each in step.saves if each.value == TRAIN_EVAL and not stop):
            message = f"`{TRAIN_EVAL}` is the `early_stop` metric by epoch, and this fit has no `early_stop`."
            curves[TRAIN_EVAL] = self.refuse(save.path("value"), "missing_field", message, "Add one.")
        steps: list[d.Observe | d.Fit] = [
            fit,
            d.Observe(d.no_rows(scope.title), step, saves=self._saves(step.saves, curves)),
        ]
        if step.eval and held_out:
            saves = self._saves(step.eval.saves, self._produced(scope.experiment, chosen, step.eval.saves))
            steps.append(d.Observe(held_out, step, saves=saves, is_held_out=True))
        return steps


def _with_short_names(named: dict[str, T], chosen: _Chosen) -> dict[str, T]:
    """Adds each name without its intervention's, if only one intervention has it."""
    short = [
        (name.removeprefix(prefix), own) for prefix in chosen for name, own in named.items() if name.startswith(prefix)
    ]
    counts = Counter(name for name, _ in short)
    return named | {name: own for name, own in short if counts[name] == 1}
