"""Translates a protocol document into a plan with up to three steps: fit, observe, and save the weights."""

from tracelang.compiler.json_frontend.problems import Problems, unknown_name
from tracelang.compiler.json_frontend.rules import featurizer_sites
from tracelang.errors import listing, refusal
from tracelang.grammar.json_format import plan as j
from tracelang.grammar.json_format import protocol as p
from tracelang.grammar.json_format.vocabulary import MECHANISMS, TRAIN_EVAL, TRAIN_LOSS


class Plans:
    """Translates each point, and reuses the plan of an earlier point that differs only in its sites."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, ...], tuple[p.Protocol, j.Plan]] = {}  # keeping the document keeps its ids unique

    def of(self, document: p.Protocol, problems: Problems) -> j.Plan:
        sites = document.method.sites
        rest = (id(document.data), *[id(part) for part in vars(document.method).values() if part is not sites])
        if rest in self._made:
            return self._made[rest][1].with_fields({"sites": sites})
        plan = _as_plan(document, problems)
        if not problems.errors:
            self._made[rest] = document, plan
        return plan


def _as_plan(document: p.Protocol, problems: Problems) -> j.Plan:
    """Makes the plan. Each part keeps its original path, so refusals point into the protocol document."""
    method = document.method
    writes = {name: _write(write, problems) for name, write in method.writes.items()}
    intervention = j.Intervention(
        reads=method.reads, writes=writes, models=method.intervened_models, metrics=method.metrics
    ).written_at(method.path())
    plan = j.Plan.model_construct(
        model=document.model,
        roles=dict(document.data),
        sites=method.sites,
        featurizers=method.featurizers,
        interventions={"method": intervention},
        steps={},
    )
    saves = _saves_by_step(method, featurizer_sites(plan), problems)
    rows = {role: data.dataset for role, data in document.data.items()}
    if method.train is not None:
        plan.steps["fit"] = _fit(method.train, rows, saves["fit"], problems)
    observe = j.Observe(kind="observe", rows=rows, saves=saves["observe"])
    plan.steps["observe"] = observe.written_at(method.path(), rows=("data",))
    if saves["weights"]:
        weights = j.Weights(kind="weights", names=[save.value for save in saves["weights"]], saves=saves["weights"])
        plan.steps["weights"] = weights.written_at(method.path("save"))
    return plan


def _write(write: p.Write, problems: Problems) -> j.Write:
    given = [name for name in MECHANISMS if name in write.do.model_fields_set]
    shared = {name: getattr(write, name) for name in j.Target.model_fields}
    if len(given) != 1:
        message = f"`do` names one mechanism, and this has {listing(given) or 'none'}."
        problems.add(write.path("do"), refusal("bad_value", message, 'Write it as in `{"swap": "a_read"}`.'))
        # A stand-in that breaks no other rule. It is never compiled.
        harmless = {"params": None, "mechanism": "swap", "operand": 0}
        return j.Write.model_validate(shared | harmless).written_at(write.path())
    made = j.Write.model_validate(shared | {"mechanism": given[0], "operand": getattr(write.do, given[0])})
    return made.written_at(write.path(), operand=write.path("do", given[0]))


def _fit(train: p.Train, rows: dict[str, str], saves: list[j.Save], problems: Problems) -> j.Fit:
    held_out, early_stop = train.eval, train.early_stop
    evaluation = None
    if held_out is not None:
        evaluation = j.Evaluation(rows=dict.fromkeys(rows, held_out.split))
        evaluation.written_at(held_out.path(), rows=held_out.path("split"))
        if early_stop is None:
            message = "`eval` names the rows that `early_stop` watches, and there is no `early_stop`."
            problems.add(held_out.path(), refusal("missing_field", message, "Add it, or remove `eval`."), of_key=True)
        elif early_stop.metric not in held_out.metrics:
            problems.add(early_stop.path("metric"), unknown_name(early_stop.metric, held_out.metrics, "`eval` metric"))
    return j.Fit(
        kind="fit",
        rows=rows,
        params=train.params,
        objective=train.objective,
        epochs=train.steps.epochs,
        pairs=train.batch.pairs,
        seed=train.seed,
        optimizer=train.optimizer,
        early_stop=early_stop,
        eval=evaluation,
        saves=saves,
    ).written_at(train.path(), rows=("data",))


def _saves_by_step(method: p.Method, first_sites: dict[str, str], problems: Problems) -> dict[str, list[j.Save]]:
    saves: dict[str, list[j.Save]] = {"fit": [], "observe": [], "weights": []}
    curves = [TRAIN_LOSS, TRAIN_EVAL] if method.train else []
    known = [*method.metrics, *method.reads, *method.featurizers, *curves]
    for save in method.save:
        name = save.value
        if name not in known:
            problems.add(save.path("value"), unknown_name(name, known, "metric, read or featurizer"))
            continue
        if known.count(name) > 1:
            message = f"More than one metric, read or featurizer is called `{name}`."
            problems.add(save.path("value"), refusal("duplicate_name", message, "Rename one."))
            continue
        saves["fit" if name in curves else "weights" if name in method.featurizers else "observe"].append(save)
        read = method.reads.get(method.metrics[name].of if name in method.metrics else name)
        if read is not None:
            _check_repeated(save, {"model": read.model, "input": read.input, "site": read.site}, problems)
        elif name not in method.metrics:
            _check_repeated(save, {"site": first_sites[name]} if name in first_sites else {}, problems)
    return saves


def _check_repeated(save: p.Save, declared: dict[str, str], problems: Problems) -> None:
    for field in ("model", "input", "site"):
        if getattr(save, field) not in (None, declared.get(field)):
            has = f"the `{field}` `{declared[field]}`" if field in declared else f"no `{field}`"
            message = f"`{save.value}` has {has}, and this save says `{getattr(save, field)}`."
            problems.add(save.path(field), refusal("bad_save", message, f"Correct this `{field}`, or leave it out."))
