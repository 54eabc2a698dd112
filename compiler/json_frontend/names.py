"""Checks that names are declared. It reads plain values, so it also serves a document whose shape was refused."""

from collections.abc import Collection, Iterator
from typing import Any

from tracelang.compiler.json_frontend.problems import Problems, unknown_name
from tracelang.errors import refusal, suggest
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.sweeps import is_sweep
from tracelang.grammar.json_format.vocabulary import IDENTITY, MECHANISMS, ORIGINAL, PLAN
from tracelang.models.components import COMPONENTS

_ANY = "*"


def check_names(problems: Problems, format_name: str, *, well_formed: bool) -> None:
    document = problems.point.value

    def declared(path: FieldPath, *implicit: str) -> list[str] | None:
        """None where it cannot be told: a table that a malformed document lacks may only be misspelt."""
        table: Any = next((value for _, value in _found(document, (), path)), {} if well_formed else None)
        return [*table, *implicit] if isinstance(table, dict) and not is_sweep(table) else None

    def check(base: FieldPath, pattern: str, noun: str, known: Collection[str] | None) -> None:
        for own, part in _found(document, (), base):
            for path, name in _found(part, own, tuple(pattern.split(".")), wildcards=True):
                if known is not None and isinstance(name, str) and name not in known:
                    problems.add(path, unknown_name(name, known, noun))

    is_plan = format_name == PLAN
    top: FieldPath = () if is_plan else ("method",)
    models = "models" if is_plan else "intervened_models"
    operands = ["operand"] if is_plan else [f"do.{name}" for name, own in MECHANISMS.items() if own.takes_operand]
    roles, sites = declared(("roles" if is_plan else "data",)), declared((*top, "sites"))
    featurizers = declared((*top, "featurizers"), IDENTITY)
    for path, name in _found(document, (), (*top, "sites", _ANY, "component"), wildcards=True):
        if isinstance(name, str) and name not in COMPONENTS:
            message, known = f"There is no component `{name}`.", list(COMPONENTS)
            problems.add(path, refusal("missing_component", message, suggest(name, known), known=known))
    interventions = [("interventions", name) for name in declared(("interventions",)) or ()] if is_plan else [top]
    for own in interventions:
        for table in ("reads", "writes"):
            check(own, f"{table}.*.site", "site", sites)
            check(own, f"{table}.*.featurizer", "featurizer", featurizers)
        for table in ("reads", models):
            check(own, f"{table}.*.input", "role", roles)
        check(own, "reads.*.model", "model", declared((*own, models), ORIGINAL))
        check(own, f"{models}.*.writes.*", "write", declared((*own, "writes")))
        for pattern in (*(f"writes.*.{operand}" for operand in operands), "metrics.*.of"):
            check(own, pattern, "read", declared((*own, "reads")))
    check((), "steps.*.intervention", "intervention", declared(("interventions",)))
    for pattern in ("steps.*.params.*", "steps.*.names.*") if is_plan else ("train.params.*",):
        check(top, pattern, "featurizer", declared((*top, "featurizers")))
    check(top, "train.eval.metrics.*", "metric", declared((*top, "metrics")))


def _found(value: Any, path: FieldPath, pattern: FieldPath, wildcards: bool = False) -> Iterator[tuple[FieldPath, Any]]:
    if not pattern:
        yield path, value
    elif isinstance(value, dict | list) and not is_sweep(value):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            if pattern[0] == step or (wildcards and pattern[0] == _ANY):
                yield from _found(child, (*path, step), pattern[1:], wildcards)
