"""Checks the names in a document of the plan-shaped format or of protocol 3, even one that broke its schema."""

from collections.abc import Collection, Iterator

from tracelang.compiler.json_frontend.base.problems import Problems, unknown_component, unknown_name
from tracelang.errors import TracelangWarning, warning
from tracelang.grammar.json_format import plan as j
from tracelang.grammar.json_format.parser import FieldPath, Json, children
from tracelang.grammar.json_format.steps import StepsDocument
from tracelang.grammar.json_format.sweeps import SweepPoint
from tracelang.grammar.json_format.validation import Document
from tracelang.grammar.json_format.vocabulary import IDENTITY, MECHANISMS, ORIGINAL, PLAN, PROTOCOL
from tracelang.grammar.json_format.wrappers import is_wrapper
from tracelang.models.components import COMPONENTS

_WILDCARD = "*"


def check_names(problems: Problems, format_name: str, *, well_formed: bool) -> None:
    """Checks that every name is declared. It reads plain JSON, and skips what is malformed."""
    if format_name not in (PLAN, PROTOCOL):  # the later formats' readers check each name where they use it
        return
    document = problems.point.value

    def declared(path: FieldPath, *implicit: str) -> list[str] | None:
        """Lists the names declared at `path`. It gives None if a malformed document may have misspelt that field."""
        table: Json = next((value for _, value in _find(document, (), path)), {} if well_formed else None)
        return [*table, *implicit] if isinstance(table, dict) and not is_wrapper(table) else None

    def check(base: FieldPath, pattern: str, noun: str, known: Collection[str] | None) -> None:
        for start, part in _find(document, (), base):
            for path, name in _find(part, start, tuple(pattern.split(".")), wildcards=True):
                if known is not None and isinstance(name, str) and name not in known:
                    problems.add(path, unknown_name(name, known, noun))

    is_plan = format_name == PLAN
    top: FieldPath = () if is_plan else ("method",)
    models = "models" if is_plan else "intervened_models"
    operands = [f"do.{name}{inner}" for name, each in MECHANISMS.items() for inner in ("", ".op") if each.takes_operand]
    roles, sites = declared(("roles" if is_plan else "data",)), declared((*top, "sites"))
    featurizers = declared((*top, "featurizers"), IDENTITY)
    for path, name in _find(document, (), (*top, "sites", _WILDCARD, "component"), wildcards=True):
        if isinstance(name, str) and name not in COMPONENTS:
            problems.add(path, unknown_component(name))
    places = (
        ["intervention", "interventions.*", "steps.*.interventions", "steps.*.interventions.*"]
        if is_plan
        else ["method"]
    )
    for base, _ in (
        found for place in places for found in _find(document, (), tuple(place.split(".")), wildcards=True)
    ):
        for table in ("reads", "writes"):
            check(base, f"{table}.*.site", "site", sites)
            check(base, f"{table}.*.featurizer", "featurizer", featurizers)
        for table in ("reads", models):
            check(base, f"{table}.*.input", "role", roles)
        check(base, "reads.*.model", "model", declared((*base, models), ORIGINAL))
        check(base, f"{models}.*.writes.*", "write", declared((*base, "writes")))
        for pattern in (*(f"writes.*.{operand}" for operand in ("operand", *operands)), "metrics.*.of"):
            check(base, pattern, "read", declared((*base, "reads")))
    for pattern in ("intervention", "interventions") if is_plan else ():
        check((), f"steps.*.{pattern}", "intervention", declared(("interventions",)))
    for pattern in ("steps.*.params.*", "steps.*.names.*") if is_plan else ("train.params.*",):
        check(top, pattern, "featurizer", declared((*top, "featurizers")))
    check(top, "train.eval.metrics.*", "metric", declared((*top, "metrics")))


def unused_writes(document: Document, point: SweepPoint) -> list[TracelangWarning]:
    """Warns of each write that no model makes, unless `writes` is swept, where leaving one out is intended."""
    if isinstance(document, StepsDocument) or any("writes" in path[-2:] for path in point.chosen):
        return []
    unused: list[tuple[str, j.Part]] = []
    for owner in (
        [*document.interventions.values(), document.intervention] if isinstance(document, j.Plan) else [document.method]
    ):
        if owner is not None:
            models = owner.models if isinstance(owner, j.Measurements) else owner.intervened_models
            listed = [name for model in models.values() for name in model.writes]
            unused += [(name, write) for name, write in owner.writes.items() if name not in listed]
    remedy = "Add it to a model's `writes`, or remove it."
    return [
        warning("unused_binding", f"No model makes the write `{name}`.", remedy, point.span(write.path(), of_key=True))
        for name, write in unused
    ]


def _find(
    value: Json, path: FieldPath, pattern: FieldPath, wildcards: bool = False
) -> Iterator[tuple[FieldPath, Json]]:
    if not pattern:
        yield path, value
    elif not is_wrapper(value):
        for step, child in children(value):
            if pattern[0] == step or (wildcards and pattern[0] == _WILDCARD):
                yield from _find(child, (*path, step), pattern[1:], wildcards)
