"""Checks a document's names, and the rules between its fields. Neither check needs the model or the data."""

from collections.abc import Collection, Iterator

from tracelang.compiler.json_frontend.problems import Problems, unknown_name
from tracelang.errors import listing, refusal, suggest
from tracelang.grammar.json_format import plan as j
from tracelang.grammar.json_format.parser import FieldPath, Json, children
from tracelang.grammar.json_format.sweeps import is_sweep
from tracelang.grammar.json_format.vocabulary import BASE, IDENTITY, MECHANISMS, ORIGINAL, PLAN
from tracelang.models.components import COMPONENTS, SITES

_WILDCARD = "*"
_STREAM = [name for name, component in SITES.items() if component.role == "stream"]


def check_rules(plan: j.Plan, problems: Problems, checked: dict[tuple[int, ...], j.Plan]) -> None:
    """Checks the rules between fields.

    `checked` holds earlier plans that passed. If this plan differs from one of them only in its sites, and no rule
    links its sites to other fields, then only the sites are checked.
    """
    for site in plan.sites.values():
        if site.heads is not None and site.units is not None:
            problems.add(site.path("units"), refusal("bad_address", "A site has `heads` or `units`.", "Remove one."))
    rest = id(plan.roles), id(plan.featurizers), id(plan.interventions)
    if problems.errors or rest not in checked:
        _check_all_but_sites(plan, problems)
        if not problems.errors and not any(map(_has_rules_about_sites, plan.interventions.values())):
            checked[rest] = plan


def _has_rules_about_sites(intervention: j.Intervention) -> bool:
    return (
        any(each.featurizer != IDENTITY for each in accesses(intervention))
        or any(read.view == "logits" for read in intervention.reads.values())
        or any(write.mechanism == "renormalize" for write in intervention.writes.values())
    )


def _check_all_but_sites(plan: j.Plan, problems: Problems) -> None:
    for name, featurizer in plan.featurizers.items():
        _check_featurizer(name, featurizer, problems)
    _check_one_site_each(plan, problems)
    for intervention in plan.interventions.values():
        for read in intervention.reads.values():
            _check_position(read, intervention, problems)
            _check_read(read, intervention, plan, problems)
        for write in intervention.writes.values():
            _check_position(write, intervention, problems)
            _check_mechanism(write, problems)
        for name, model in intervention.models.items():
            _check_model(name, model, intervention, plan, problems)
        for metric in intervention.metrics.values() if BASE not in plan.roles else ():
            message = f"A metric's columns are in the rows of the role `{BASE}`, and there is none."
            problems.add(metric.path(), refusal("missing_field", message, f"Call one role `{BASE}`."), of_key=True)


def accesses(intervention: j.Intervention) -> list[j.Read | j.Write]:
    return [*intervention.reads.values(), *intervention.writes.values()]


def featurizer_sites(plan: j.Plan) -> dict[str, str]:
    """Maps each featurizer to the site at which it is first used."""
    every = [each for intervention in plan.interventions.values() for each in accesses(intervention)]
    return {each.featurizer: each.site for each in reversed(every) if each.featurizer != IDENTITY}


def is_generated(pos: int | j.Where) -> bool:
    if not isinstance(pos, j.Where):
        return False
    return pos.frame == "generated" or (pos.scope is not None and pos.scope.segment == "eos")


def _check_featurizer(name: str, featurizer: j.Featurizer, problems: Problems) -> None:
    if name == IDENTITY:
        error = refusal("duplicate_name", f"`{IDENTITY}` means no featurizer.", "Give this one another name.")
        problems.add(featurizer.path(), error, of_key=True)
    needed = {"subspace": "k", "gate": None}.get(featurizer.kind, "file_path")
    if needed and featurizer.file_path is None and getattr(featurizer, needed) is None:
        error = refusal("missing_field", f"This `{featurizer.kind}` needs `{needed}`.", "Add it.", field=needed)
        problems.add(featurizer.path(), error, of_key=True)
    unused = {
        "k": featurizer.kind == "gate",
        "parametrization": featurizer.kind != "subspace",
        "seed": featurizer.kind != "subspace" or featurizer.file_path is not None,
    }
    for field in (field for field in unused if unused[field] and getattr(featurizer, field) is not None):
        message = f"A `{featurizer.kind}`{' from a file' if featurizer.file_path else ''} has no use for `{field}`."
        problems.add(featurizer.path(field), refusal("unknown_field", message, "Remove it.", field=field), of_key=True)


def _check_one_site_each(plan: j.Plan, problems: Problems) -> None:
    first_sites = featurizer_sites(plan)
    for each in (each for intervention in plan.interventions.values() for each in accesses(intervention)):
        first = first_sites.get(each.featurizer, each.site)
        if first != each.site and {first, each.site} <= set(plan.sites):
            message = f"The featurizer `{each.featurizer}` is used at the site `{first}`, and here at `{each.site}`."
            problems.add(each.path("featurizer"), refusal("bad_value", message, "Declare one for each site."))


def _check_position(owner: j.Read | j.Write, intervention: j.Intervention, problems: Problems) -> None:
    pos = owner.pos
    if isinstance(pos, j.Where) and (fault := _position_fault(pos, isinstance(owner, j.Write), intervention.decode)):
        problems.add(pos.path(), refusal("bad_position", *fault))


def _position_fault(pos: j.Where, is_written: bool, decode: int) -> tuple[str, str] | None:
    forms = [name for name in ("index", "span", "last") if getattr(pos, name) is not None] + ["all"] * pos.all
    scope = pos.scope or j.Anchor()
    if len(forms) != 1:
        message = f"A position has exactly one of index, span, last and all. This has {listing(forms) or 'none'}."
        return message, "Keep one." if forms else 'Add one, such as `"index": -1` or `"all": true`.'
    if pos.span is not None and pos.span[0] >= pos.span[1] and not pos.span[0] >= 0 > pos.span[1]:
        return "This span is empty.", "Give `[a, b]` with a below b; b itself is not included."
    if pos.scope is not None and scope.variable is None and scope.segment is None:
        return "This scope names nothing.", "Give it a `variable`, a `segment` or both, or remove it."
    if not is_generated(pos):
        return None
    if not decode:
        return "This position is in generated text, and nothing is generated.", "Give the intervention a `decode`."
    if scope.segment == "eos" and (scope.variable or ("frame" in pos.model_fields_set and pos.frame == "prompt")):
        return "`eos` is one position of the generated frame.", "Give it no `variable`, and no other `frame`."
    if scope.segment not in (None, "eos"):
        return "A chat turn is part of the prompt, not of the generated frame.", "Remove `frame`, or `segment`."
    if is_written and (pos.scope is not None or not (pos.all or (pos.index is not None and pos.index >= 0))):
        message = "This position is known only once generation has ended, and a write cannot wait for that."
        return message, "Use an `index` of 0 or more, or `all`, with no `scope`."
    return None


def _check_read(read: j.Read, intervention: j.Intervention, plan: j.Plan, problems: Problems) -> None:
    model = None if read.model == ORIGINAL else intervention.models.get(read.model)
    site = plan.sites.get(read.site)
    if model is not None and model.input != read.input and {model.input, read.input} <= set(plan.roles):
        message = f"The model `{read.model}` runs on `{model.input}`, and this reads it on `{read.input}`."
        problems.add(read.path("input"), refusal("bad_value", message, "Give both the same `input`."))
    is_stream = site is None or (site.component in _STREAM and site.units is None and read.featurizer == IDENTITY)
    if read.view == "logits" and not is_stream:
        remedy = f"Read one of {listing(_STREAM)}, with no `units` and no `featurizer`."
        problems.add(read.path("view"), refusal("bad_value", "Only the whole residual stream has logits.", remedy))


def _check_mechanism(write: j.Write, problems: Problems) -> None:
    name, mechanism = write.mechanism, MECHANISMS[write.mechanism]
    given = write.params.model_dump(exclude_none=True) if write.params else {}
    if mechanism.takes_operand and write.operand is None:
        error = refusal("missing_field", f"`{name}` needs an operand.", "Give a read's name, or a number such as 0.")
        problems.add(write.path("operand"), error)
    if not mechanism.takes_operand and write.operand is not None:
        problems.add(write.path("operand"), refusal("unknown_field", f"`{name}` takes no operand.", "Remove it."))
    takes = (*mechanism.required, *mechanism.optional)
    for key in (key for key in given if key not in takes):
        remedy = f"It takes: {listing(takes)}." if takes else "Remove it."
        error = refusal("unknown_field", f"`{name}` has no use for `{key}`.", remedy, field=key)
        problems.add(write.path("params", key), error, of_key=True)
    lacking = [f"`{key}`" for key in mechanism.required if key not in given]
    for words in lacking + ["`lo`, `hi` or both"] * (name == "clamp" and not given):
        error = refusal("missing_field", f"`{name}` needs {words}.", "Give that in the write's `params`.")
        problems.add(write.path("params"), error, of_key=True)


def _check_model(
    name: str, model: j.IntervenedModel, intervention: j.Intervention, plan: j.Plan, problems: Problems
) -> None:
    if name == ORIGINAL:
        error = refusal("duplicate_name", f"`{ORIGINAL}` is the model with no writes.", "Give this one another name.")
        problems.add(model.path(), error, of_key=True)
    writes = [intervention.writes.get(each) for each in model.writes]
    sites = [plan.sites.get(write.site) if write else None for write in writes]
    for at, (write, site) in enumerate(zip(writes, sites)):
        if write is None or site is None or write.mechanism != "renormalize" or None in sites:
            continue
        there = [index for index, other in enumerate(sites) if other and _overlap(site, other)]
        if len(there) < 2 or there[-1] != at:
            message = f"`{model.writes[at]}` restores the norm that other writes at its site changed."
            remedy = "List it last among at least two writes there."
            problems.add(model.path("writes", at), refusal("write_order", message, remedy))


def _overlap(first: j.Site, second: j.Site) -> bool:
    layers = [
        set(intervention) if isinstance(intervention, list) else {intervention}
        for intervention in (first.layers, second.layers)
    ]
    return first.component == second.component and bool(layers[0] & layers[1])


def check_names(problems: Problems, format_name: str, *, well_formed: bool) -> None:
    """Checks that every name is declared. It reads plain JSON, so it also works on a document that broke the schema."""
    document = problems.point.value

    def declared(path: FieldPath, *implicit: str) -> list[str] | None:
        """Lists the names declared at `path`. It gives None if a malformed document may have misspelt that field."""
        table: Json = next((value for _, value in _find(document, (), path)), {} if well_formed else None)
        return [*table, *implicit] if isinstance(table, dict) and not is_sweep(table) else None

    def check(base: FieldPath, pattern: str, noun: str, known: Collection[str] | None) -> None:
        for start, part in _find(document, (), base):
            for path, name in _find(part, start, tuple(pattern.split(".")), wildcards=True):
                if known is not None and isinstance(name, str) and name not in known:
                    problems.add(path, unknown_name(name, known, noun))

    is_plan = format_name == PLAN
    top: FieldPath = () if is_plan else ("method",)
    models = "models" if is_plan else "intervened_models"
    operands = ["operand"] if is_plan else [f"do.{name}" for name, each in MECHANISMS.items() if each.takes_operand]
    roles, sites = declared(("roles" if is_plan else "data",)), declared((*top, "sites"))
    featurizers = declared((*top, "featurizers"), IDENTITY)
    for path, name in _find(document, (), (*top, "sites", _WILDCARD, "component"), wildcards=True):
        if isinstance(name, str) and name not in COMPONENTS:
            message, known = f"There is no component `{name}`.", list(COMPONENTS)
            problems.add(path, refusal("missing_component", message, suggest(name, known), known=known))
    interventions = [("interventions", name) for name in declared(("interventions",)) or ()] if is_plan else [top]
    for base in interventions:
        for table in ("reads", "writes"):
            check(base, f"{table}.*.site", "site", sites)
            check(base, f"{table}.*.featurizer", "featurizer", featurizers)
        for table in ("reads", models):
            check(base, f"{table}.*.input", "role", roles)
        check(base, "reads.*.model", "model", declared((*base, models), ORIGINAL))
        check(base, f"{models}.*.writes.*", "write", declared((*base, "writes")))
        for pattern in (*(f"writes.*.{operand}" for operand in operands), "metrics.*.of"):
            check(base, pattern, "read", declared((*base, "reads")))
    check((), "steps.*.intervention", "intervention", declared(("interventions",)))
    for pattern in ("steps.*.params.*", "steps.*.names.*") if is_plan else ("train.params.*",):
        check(top, pattern, "featurizer", declared((*top, "featurizers")))
    check(top, "train.eval.metrics.*", "metric", declared((*top, "metrics")))


def _find(
    value: Json, path: FieldPath, pattern: FieldPath, wildcards: bool = False
) -> Iterator[tuple[FieldPath, Json]]:
    if not pattern:
        yield path, value
    elif not is_sweep(value):
        for step, child in children(value):
            if pattern[0] == step or (wildcards and pattern[0] == _WILDCARD):
                yield from _find(child, (*path, step), pattern[1:], wildcards)
