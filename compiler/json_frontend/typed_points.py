"""Converts each point of a sweep to its format's pydantic model.

Points use the same object for each part that they agree on. So a field is validated once for each of its values, and
results computed from a part can be cached by the part's `id`.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter

import pydantic

from tracelang.errors import TracelangError
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.plan import Part, Plan, record_paths
from tracelang.grammar.json_format.protocol import Protocol
from tracelang.grammar.json_format.sweeps import SweepPoint
from tracelang.grammar.json_format.validation import normalize_integers, to_model


class TypedPoints:
    def __init__(self, format_name: str):
        self._format = format_name
        self._document: _Varying | None = None

    def at(self, point: SweepPoint) -> Plan | Protocol | list[TracelangError]:
        if self._document is not None:
            # A part fails if it is wrong, or if its `kind` changed. Validating the whole document tells which.
            with suppress(pydantic.ValidationError):
                if isinstance(assembled := self._document.at(point), Plan | Protocol):
                    return assembled
        document = to_model(point, self._format)
        if self._document is None and point.chosen and not isinstance(document, list):
            self._document = _varying(document, (), list(point.chosen))
        return document


class _Varying:
    """A value with sweeps inside it. It is made once for each combination of their values."""

    def __init__(self, sweeps: Sequence[FieldPath], make: Callable[[SweepPoint], object]):
        self._choice, self._make = itemgetter(*sweeps), make
        self._made: dict[object, object] = {}

    def at(self, point: SweepPoint) -> object:
        choice = self._choice(point.chosen)
        if choice not in self._made:
            self._made[choice] = self._make(point)
        return self._made[choice]


def _varying(value: object, path: FieldPath, sweeps: Sequence[FieldPath]) -> _Varying | None:
    """Describes how a value varies. It returns None if the value can be validated only as a field of its parent."""
    if path in sweeps or not isinstance(value, Part | dict | list):
        return None
    inside = vars(value) if isinstance(value, Part) else value
    by_step: dict[str | int, list[FieldPath]] = {}
    for sweep in sweeps:
        by_step.setdefault(sweep[len(path)], []).append(sweep)
    children = {}
    for step, inner in by_step.items():
        if child := _varying(
            inside[int(step)] if isinstance(inside, list) else inside[str(step)], (*path, step), inner
        ):
            children[step] = child
        elif isinstance(value, Part):
            children[step] = _Varying(inner, partial(_validated_field, type(value), path, str(step)))
        else:
            return None
    return _Varying(sweeps, partial(_assembled, value, children))


def _validated_field(kind: type[Part], path: FieldPath, name: str, point: SweepPoint) -> object:
    """Validates one field. No field's validity depends on another, so other points can reuse the result."""
    part = kind.model_validate_json(normalize_integers(json.dumps(point.value_at(path))), strict=True)
    record_paths(part, path)
    return getattr(part, name)


def _assembled(
    like: Part | dict[str, object] | list[object], children: dict[str | int, _Varying], point: SweepPoint
) -> object:
    if isinstance(like, list):
        return [children[at].at(point) if at in children else item for at, item in enumerate(like)]
    changed = {str(step): child.at(point) for step, child in children.items()}
    return like | changed if isinstance(like, dict) else like.with_fields(changed)
