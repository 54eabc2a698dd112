"""The rules between a plan's fields, which need neither the model nor the data."""

from tracelang.compiler.json_frontend.problems import Problems
from tracelang.errors import listing, refusal
from tracelang.grammar.json_format import plan as j
from tracelang.grammar.json_format.vocabulary import BASE, IDENTITY, MECHANISMS, ORIGINAL
from tracelang.models.components import SITES

_STREAM = [name for name, component in SITES.items() if component.role == "stream"]


def check_rules(plan: j.Plan, problems: Problems, sound: dict[tuple[int, ...], j.Plan]) -> None:
    """`sound` holds the plans whose parts need no second look at a point that only has other sites."""
    for site in plan.sites.values():
        if site.heads is not None and site.units is not None:
            problems.add(site.path("units"), refusal("bad_address", "A site has `heads` or `units`.", "Remove one."))
    rest = id(plan.roles), id(plan.featurizers), id(plan.interventions)
    if problems.errors or rest not in sound:
        _check_the_rest(plan, problems)
        if not problems.errors and not any(map(_has_rules_about_sites, plan.interventions.values())):
            sound[rest] = plan


def _has_rules_about_sites(own: j.Intervention) -> bool:
    return (
        any(each.featurizer != IDENTITY for each in accesses(own))
        or any(read.view == "logits" for read in own.reads.values())
        or any(write.mechanism == "renormalize" for write in own.writes.values())
    )


def _check_the_rest(plan: j.Plan, problems: Problems) -> None:
    for name, featurizer in plan.featurizers.items():
        _check_featurizer(name, featurizer, problems)
    _check_one_site_each(plan, problems)
    for own in plan.interventions.values():
        for read in own.reads.values():
            _check_position(read, own, problems)
            _check_read(read, own, plan, problems)
        for write in own.writes.values():
            _check_position(write, own, problems)
            _check_mechanism(write, problems)
        for name, model in own.models.items():
            _check_model(name, model, own, plan, problems)
        for metric in own.metrics.values() if BASE not in plan.roles else ():
            message = f"A metric's columns are in the rows of the role `{BASE}`, and there is none."
            problems.add(metric.path(), refusal("missing_field", message, f"Call one role `{BASE}`."), of_key=True)


def accesses(intervention: j.Intervention) -> list[j.Read | j.Write]:
    return [*intervention.reads.values(), *intervention.writes.values()]


def featurizer_sites(plan: j.Plan) -> dict[str, str]:
    """The site at which each featurizer is first used."""
    every = [each for own in plan.interventions.values() for each in accesses(own)]
    return {each.featurizer: each.site for each in reversed(every) if each.featurizer != IDENTITY}


def is_generated(pos: int | j.Where) -> bool:
    if not isinstance(pos, j.Where):
        return False
    return pos.frame == "generated" or (pos.scope is not None and pos.scope.segment == "eos")


def _check_featurizer(name: str, own: j.Featurizer, problems: Problems) -> None:
    if name == IDENTITY:
        error = refusal("duplicate_name", f"`{IDENTITY}` means no featurizer.", "Give this one another name.")
        problems.add(own.path(), error, of_key=True)
    needed = {"subspace": "k", "gate": None}.get(own.kind, "file_path")
    if needed and own.file_path is None and getattr(own, needed) is None:
        error = refusal("missing_field", f"This `{own.kind}` needs `{needed}`.", "Add it.", field=needed)
        problems.add(own.path(), error, of_key=True)
    unused = {
        "k": own.kind == "gate",
        "parametrization": own.kind != "subspace",
        "seed": own.kind != "subspace" or own.file_path is not None,
    }
    for field in (field for field in unused if unused[field] and getattr(own, field) is not None):
        message = f"A `{own.kind}`{' from a file' if own.file_path else ''} has no use for `{field}`."
        problems.add(own.path(field), refusal("unknown_field", message, "Remove it.", field=field), of_key=True)


def _check_one_site_each(plan: j.Plan, problems: Problems) -> None:
    homes = featurizer_sites(plan)
    for each in (each for own in plan.interventions.values() for each in accesses(own)):
        home = homes.get(each.featurizer, each.site)
        if home != each.site and {home, each.site} <= set(plan.sites):
            message = f"The featurizer `{each.featurizer}` is used at the site `{home}`, and here at `{each.site}`."
            problems.add(each.path("featurizer"), refusal("bad_value", message, "Declare one for each site."))


def _check_position(owner: j.Read | j.Write, intervention: j.Intervention, problems: Problems) -> None:
    pos = owner.pos
    if isinstance(pos, j.Where) and (fault := _position_fault(pos, isinstance(owner, j.Write), intervention.decode)):
        problems.add(pos.path(), refusal("bad_position", *fault))


def _position_fault(pos: j.Where, is_written: bool, decode: int) -> tuple[str, str] | None:
    cuts = [name for name in ("index", "span", "last") if getattr(pos, name) is not None] + ["all"] * pos.all
    scope = pos.scope or j.Anchor()
    if len(cuts) != 1:
        message = f"A position has exactly one of index, span, last and all. This has {listing(cuts) or 'none'}."
        return message, "Keep one." if cuts else 'Add one, such as `"index": -1` or `"all": true`.'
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
    layers = [set(own) if isinstance(own, list) else {own} for own in (first.layers, second.layers)]
    return first.component == second.component and bool(layers[0] & layers[1])
