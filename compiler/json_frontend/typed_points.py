"""Each point of a sweep as the format's classes. Points share one object for each part that they agree on.

So a field is validated once for each of its values, and what is worked out from a part can be kept by its identity.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import pydantic

from tracelang.errors import TracelangError
from tracelang.grammar.json_format.parser import FieldPath
from tracelang.grammar.json_format.plan import Part, Plan, record_paths
from tracelang.grammar.json_format.protocol import Protocol
from tracelang.grammar.json_format.sweeps import SweepPoint
from tracelang.grammar.json_format.validation import typed, with_integers


class TypedPoints:
    def __init__(self, format_name: str):
        self._format = format_name
        self._document: _Varying | None = None

    def at(self, point: SweepPoint) -> Plan | Protocol | list[TracelangError]:
        if self._document is not None:
            try:
                return self._document.at(point)  # type: ignore[no-any-return]
            except pydantic.ValidationError:  # it is wrong, or of another `kind`: the whole will tell
                pass
        document = typed(point, self._format)
        if self._document is None and point.chosen and not isinstance(document, list):
            self._document = _varying(document, (), list(point.chosen))
        return document


class _Varying:
    """A value that holds sweeps. It is made once for each choice of theirs."""

    def __init__(self, sweeps: Sequence[FieldPath], make: Callable[[SweepPoint], Any]):
        self._choice, self._make = itemgetter(*sweeps), make
        self._made: dict[Any, Any] = {}

    def at(self, point: SweepPoint) -> Any:
        choice = self._choice(point.chosen)
        if choice not in self._made:
            self._made[choice] = self._make(point)
        return self._made[choice]


def _varying(value: Any, path: FieldPath, sweeps: Sequence[FieldPath]) -> _Varying | None:
    """None for what can be validated only with the part that holds it."""
    if path in sweeps or not isinstance(value, Part | dict | list):
        return None
    inside: Any = vars(value) if isinstance(value, Part) else value
    by_step: dict[Any, list[FieldPath]] = {}
    for sweep in sweeps:
        by_step.setdefault(sweep[len(path)], []).append(sweep)
    children = {}
    for step, own in by_step.items():
        if child := _varying(inside[step], (*path, step), own):
            children[step] = child
        elif isinstance(value, Part):
            children[step] = _Varying(own, partial(_validated_field, type(value), path, step))
        else:
            return None
    return _Varying(sweeps, partial(_assembled, value, children))


def _validated_field(kind: type[Part], path: FieldPath, name: str, point: SweepPoint) -> Any:
    """No field's value bears on how another is validated, so this holds at each point that makes the same choice."""
    part = kind.model_validate_json(with_integers(json.dumps(point.value_at(path))), strict=True)
    record_paths(part, path)
    return getattr(part, name)


def _assembled(like: Any, children: dict[Any, _Varying], point: SweepPoint) -> Any:
    changed = {}
    for step, child in children.items():
        changed[step] = child.at(point)
    if type(like) is dict:
        return like | changed
    if type(like) is list:
        return [changed.get(at, item) for at, item in enumerate(like)]
    return like.with_fields(changed)
