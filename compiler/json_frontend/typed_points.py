"""Each point of a sweep as the format's classes. Points share one object for each part that they agree on.

So a part is validated once for each value that it takes, and what is worked out from it can be kept by its identity.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import pydantic

from tracelang.errors import TracelangError
from tracelang.grammar.json_parser import FieldPath
from tracelang.grammar.json_plan import Part, Plan, record_paths
from tracelang.grammar.json_protocol import Protocol
from tracelang.grammar.json_sweeps import SweepPoint
from tracelang.grammar.json_validation import typed, with_integers


class TypedPoints:
    def __init__(self, format_name: str):
        self._format = format_name
        self._document: _Varying | None = None

    def at(self, point: SweepPoint) -> Plan | Protocol | list[TracelangError]:
        if self._document is not None:
            with suppress(pydantic.ValidationError):  # it is wrong, or of another `kind`: the whole will tell
                return self._document.at(point)  # type: ignore[no-any-return]
        document = typed(point, self._format)
        if self._document is None and point.chosen and not isinstance(document, list):
            self._document = _varying(document, (), list(point.chosen))
        return document


class _Varying:
    """A part, table or list that holds sweeps. Without `children`, it is a part that is validated afresh."""

    def __init__(self, like: Any, path: FieldPath, sweeps: Sequence[FieldPath], children: dict[Any, "_Varying"]):
        self._like, self._path, self._children = like, path, children
        self._choice = itemgetter(*sweeps)
        self._made: dict[Any, Any] = {}

    def at(self, point: SweepPoint) -> Any:
        choice = self._choice(point.chosen)
        if choice not in self._made:
            self._made[choice] = self._assembled(point) if self._children else self._validated(point)
        return self._made[choice]

    def _validated(self, point: SweepPoint) -> Part:
        text = with_integers(json.dumps(point.value_at(self._path)))
        part: Part = type(self._like).model_validate_json(text, strict=True)
        record_paths(part, self._path)
        return part

    def _assembled(self, point: SweepPoint) -> Any:
        children = {step: child.at(point) for step, child in self._children.items()}
        if isinstance(self._like, dict):
            return self._like | children
        if isinstance(self._like, list):
            return [children.get(at, item) for at, item in enumerate(self._like)]
        return self._like.model_copy(update=children).written_at(self._path)


def _varying(value: Any, path: FieldPath, sweeps: Sequence[FieldPath]) -> _Varying | None:
    """None for what can be validated only with the part that holds it."""
    if path in sweeps or not isinstance(value, Part | dict | list):
        return None
    inside: Any = vars(value) if isinstance(value, Part) else value
    by_step: dict[Any, list[FieldPath]] = {}
    for sweep in sweeps:
        by_step.setdefault(sweep[len(path)], []).append(sweep)
    children = {step: child for step, own in by_step.items() if (child := _varying(inside[step], (*path, step), own))}
    if len(children) == len(by_step):
        return _Varying(value, path, sweeps, children)
    return _Varying(value, path, sweeps, {}) if isinstance(value, Part) else None
