"""Compiles a plan's steps, in order."""

from collections.abc import Callable, Collection
from functools import reduce
from typing import Any

from tracelang.compiler.frontend.base.values import Table
from tracelang.compiler.frontend.builtins import BUILTINS
from tracelang.compiler.frontend.builtins.data import data
from tracelang.compiler.frontend.builtins.featurizing import pca
from tracelang.compiler.frontend.builtins.fitting import fit, history
from tracelang.compiler.frontend.evaluator import AlreadyReported
from tracelang.compiler.frontend.features.featurizers import Gate, Trainable
from tracelang.compiler.frontend.interventions.tensors import binary
from tracelang.compiler.json_frontend.declarations import Declarations, has_fixed_width
from tracelang.compiler.json_frontend.experiment import Experiment
from tracelang.compiler.json_frontend.problems import unknown_name
from tracelang.compiler.json_frontend.rules import accesses, featurizer_sites
from tracelang.compiler.json_frontend.saves import PointOutputs
from tracelang.errors import Span, listing, refusal, suggest
from tracelang.grammar.json_format import plan as j
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.vocabulary import IDENTITY, TRAIN_EVAL, TRAIN_LOSS
from tracelang.ir.nodes import Tensor


class Steps:
    def __init__(self, declared: Declarations, outputs: PointOutputs):
        self.tables_read: set[str] = set()  # as they are written, with any split
        self.held_out_saves: set[Span] = set()
        self._declared, self._outputs = declared, outputs
        self._ctx, self._plan, self._problems = declared.ctx, declared.plan, declared.problems
        self._sites = dict(declared.memo("homes", self._plan.interventions, featurizer_sites, self._plan))
        self._awaited: dict[str, str] = {}  # by featurizer: the step, still to come, that first fits it

    def compile(self) -> None:
        ctx, plan, attempt = self._ctx, self._plan, self._problems.attempt
        self._problems.attempt_each(ctx, plan.sites, self._declared.site)
        for name, featurizer in plan.featurizers.items():
            with attempt(ctx, featurizer.path()):
                self._declared.featurizer(name)
        for title, step in reversed(plan.steps.items()):
            if type(step) is j.Fit:
                self._awaited |= dict.fromkeys(step.params, title)
        for title, step in plan.steps.items():
            if self._awaited:
                self._awaited = {name: fitter for name, fitter in self._awaited.items() if fitter != title}
            with attempt(ctx, step.path(), of_key=True):
                if isinstance(step, j.Observe):
                    self._observe(step, title)
                elif isinstance(step, j.Fit):
                    self._fit(step, title)
                else:
                    self._weights(step)
            for name in step.outputs if isinstance(step, j.Observe) else ():
                self._declared.outputs.setdefault(name, None)

    # What the kinds of step share

    def _experiment(self, step: j.Observe | j.Fit, rows: j.Observe | j.Fit | j.Evaluation, title: str) -> Experiment:
        known = self._plan.interventions
        self._problems.skip_if_refused(step, "intervention")
        if step.intervention is None and len(known) != 1:
            remedy = f"Add `intervention`, with one of: {listing(known)}." if known else "Declare one."
            raise refusal("missing_field", "This step does not say which intervention it runs.", remedy)
        intervention = next(iter(known.values())) if step.intervention is None else known[step.intervention]
        if self._awaited:
            self._check_fitted([each.featurizer for each in accesses(intervention)])
        tables = self._declared.memo(("tables", *self._plan.roles), rows, self._tables, rows)
        self.tables_read.update(rows.rows.values())
        experiment = Experiment(self._declared, intervention, tables, title)
        experiment.check_everything()
        return experiment

    def _check_fitted(self, featurizers: list[str]) -> None:
        for name in featurizers:
            if name in self._awaited:
                message = f"This step uses `{name}` before the step `{self._awaited[name]}` fits it."
                remedy = "Move it after that step. For an untrained control, declare a second featurizer."
                raise refusal("step_order", message, remedy)

    def _tables(self, owner: j.Observe | j.Fit | j.Evaluation) -> dict[str, Table]:
        tables, roles = {}, self._plan.roles
        for role, ref in owner.rows.items():
            path = owner.path("rows", role)
            if role not in roles:
                self._problems.add(path, unknown_name(role, roles, "role"), of_key=True)
                continue
            with self._problems.attempt(self._ctx, (*path, "dataset") if path[0] == "data" else path):
                tables[role] = data(self._ctx, ref)
        lacking = [role for role in roles if role not in owner.rows]
        if lacking and set(owner.rows) <= set(roles):
            error = refusal("missing_field", f"`rows` has no table for: {listing(lacking)}.", "Give every role one.")
            self._problems.add(owner.path("rows"), error, of_key=True)
        return tables

    def _save(self, saves: list[j.Save], known: Collection[str], value: Callable[[str], Any]) -> None:
        for save in saves:
            with self._problems.attempt(self._ctx, save.path("value")) as value_span:
                if save.value not in known:
                    is_featurizer = save.value in self._plan.featurizers
                    remedy = (
                        "Save it from a `weights` step that names it." if is_featurizer else suggest(save.value, known)
                    )
                    raise refusal("unknown_name", f"This step produces no `{save.value}`.", remedy, known=list(known))
                spans = value_span, self._problems.point.span(save.path("file_path"))
                self._outputs.save_one(save, value(save.value), self._sites.get(save.value), *spans)

    def _mean(self, value: Tensor, over: Collection[str]) -> Tensor:
        return BUILTINS["mean"].function(self._ctx, value, over=tuple(over))  # type: ignore[no-any-return]

    # observe

    def _observe(self, step: j.Observe, title: str) -> None:
        experiment, made = self._experiment(step, step, title), dict.fromkeys(step.outputs)
        for name, given in step.outputs.items():
            path = step.path("outputs", name)
            with self._problems.attempt(self._ctx, path, of_key=True):
                if name in self._declared.outputs or name in experiment.intervention.metrics:
                    raise refusal("duplicate_name", f"A metric or an earlier output is called `{name}`.", "Rename one.")
                own = j.Output(read=given).written_at(path, read=path) if isinstance(given, str) else given
                made[name] = self._output(experiment, name, own)

        def value(name: str) -> Any:
            if name in made and made[name] is None:
                raise AlreadyReported
            return made[name] if name in made else experiment.value(name)

        self._save(step.saves, [*made, *experiment.produces()], value)
        self._declared.outputs |= made

    def _output(self, experiment: Experiment, name: str, output: j.Output) -> Any:
        ctx, reads = self._ctx, experiment.intervention.reads
        with self._problems.at(ctx, output.path("read")):
            if output.read not in reads:
                raise unknown_name(output.read, reads, "read")
        read, value = reads[output.read], experiment.read(output.read)
        with self._problems.at(ctx, output.path("k")):
            if output.reduce == "pca":
                if output.k is None:
                    raise refusal("missing_field", "`pca` needs `k`.", "Say how many directions to keep.")
                self._sites[name] = read.site
                is_raw = read.view == "raw" and read.featurizer == IDENTITY
                return pca(ctx, experiment.reading(output.read) if is_raw else value, output.k)
            if output.k is not None:
                raise refusal("unknown_field", "Only `pca` has a use for `k`.", 'Remove it, or add `"reduce": "pca"`.')
        if output.reduce == "none":
            return value
        return self._mean(value, ("row",) if has_fixed_width(read.pos) else ("row", "token"))

    # fit

    def _fit(self, step: j.Fit, title: str) -> None:
        ctx, stop, reported = self._ctx, step.early_stop, len(self._problems.errors)
        training = self._experiment(step, step, title)
        trainables = self._trainables(step)
        terms, watched = [], None
        for at, (weight, name) in enumerate(step.objective):
            with self._problems.attempt(ctx, step.path("objective", at, 1)):
                term = self._term(training, name, trainables)
                terms.append(binary(ctx, "*", weight, self._mean(term, term.type.names)))
        if stop is not None:
            with self._problems.attempt(ctx, stop.path(), of_key=True):
                watched = self._watched(step, stop, title)
        schedules = self._schedules(step, trainables)
        curves: dict[str, Any] = dict.fromkeys([TRAIN_LOSS, TRAIN_EVAL])
        if len(self._problems.errors) == reported and len(terms) == len(step.objective) and (watched or not stop):
            trained = fit(
                ctx,
                tuple(trainables.values()),
                minimize=reduce(lambda total, term: binary(ctx, "+", total, term), terms),
                epochs=step.epochs,
                pairs=step.pairs,
                lr=step.optimizer.lr,
                weight_decay=step.optimizer.weight_decay,
                watch=watched,
                mode=stop and stop.mode,
                patience=stop and stop.patience,
                anneal=schedules,
                seed=step.seed,
            )
            self._declared.trained.update(zip(trainables, trained))
            curves.update(zip(list(curves), history(ctx, trained)))

        def curve(name: str) -> Any:
            if name == TRAIN_EVAL and stop is None:
                message = f"`{TRAIN_EVAL}` is the `early_stop` metric by epoch, and this fit has no `early_stop`."
                raise refusal("missing_field", message, "Add one.")
            if curves[name] is None:
                raise AlreadyReported
            return curves[name]

        self._save(step.saves, curves, curve)
        if step.eval is not None:
            held_out = self._experiment(step, step.eval, title)
            self._save(step.eval.saves, held_out.produces(), held_out.value)
            self.held_out_saves |= {self._problems.point.span(save.path("value")) for save in step.eval.saves}

    def _trainables(self, step: j.Fit) -> dict[str, Trainable]:
        self._problems.skip_if_refused(step, "params")
        found = {}
        for at, name in enumerate(step.params):
            featurizer = self._declared.featurizer(name)
            with self._problems.at(self._ctx, step.path("params", at)):
                if not isinstance(featurizer, Trainable):
                    message = f"`{name}` is a `{featurizer.kind}`, which cannot be trained."
                    raise refusal("wrong_type", message, "Name a `subspace` or a `gate`.")
            found[name] = featurizer
        return found

    def _term(self, training: Experiment, name: str, trainables: dict[str, Trainable]) -> Tensor:
        metrics = training.intervention.metrics
        masks = {f"{key}.mask": own for key, own in trainables.items() if isinstance(own, Gate)}
        if name not in metrics and name not in masks:
            raise unknown_name(name, [*metrics, *masks], "metric or fitted gate's mask")
        if name not in metrics and self._problems.errors:  # the gate may not have met its site, and so has no width
            raise AlreadyReported
        return training.metric(name) if name in metrics else masks[name].mask(self._ctx, None)

    def _watched(self, step: j.Fit, stop: j.EarlyStop, title: str) -> Tensor:
        if step.eval is None:
            raise refusal("missing_field", "`early_stop` has no rows to watch.", "Add `eval`, with held-out rows.")
        self._problems.skip_if_refused(stop)
        held_out = self._experiment(step, step.eval, title)
        with self._problems.at(self._ctx, stop.path("metric")):
            if stop.metric not in held_out.intervention.metrics:
                raise unknown_name(stop.metric, held_out.intervention.metrics, "metric")
        return held_out.metric(stop.metric)

    def _schedules(self, step: j.Fit, trainables: dict[str, Trainable]) -> tuple[tuple[float, float], ...] | None:
        gates = [name for name, own in trainables.items() if isinstance(own, Gate)]
        for name in (name for name in step.anneal if name not in gates):
            path: FieldPath = step.path("anneal", name)
            self._problems.add(path, unknown_name(name, gates, "fitted gate"), of_key=True)
        given = {name: (own.start, own.end) for name, own in step.anneal.items()}
        return tuple(given.get(name, (1.0, 1.0)) for name in gates) or None

    # weights

    def _weights(self, step: j.Weights) -> None:
        self._problems.skip_if_refused(step, "names")
        self._check_fitted(step.names)

        def featurizer(name: str) -> Any:
            own = self._declared.featurizer(name)
            if isinstance(own, Trainable) and not own.weights and own.identity not in self._ctx.notes.weights:
                if self._problems.errors:
                    raise AlreadyReported
                message = f"No earlier step uses `{name}`, so it has no width yet."
                raise refusal("step_order", message, "Save it after a step that reads or writes through it.")
            return own

        self._save(step.saves, step.names, featurizer)
