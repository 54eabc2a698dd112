"""Where a value breaks its format's JSON Schema.

jsonschema-rs says whether it does, at once even for a huge one. Listing faults with it takes kilobytes for each, and
cannot be stopped. So jsonschema, which is slow to import and to run, lists them, and sees only the faulty parts.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any

import jsonschema_rs

from tracelang.grammar.json_format.vocabulary import schema_of

MOST_FAULTS = 1000

Schema = dict[str, Any]


def schema_faults(value: Any, format_name: str) -> list[Any]:
    if _fits(format_name)(value):
        return []
    return list(islice(_of_fitting_branches(_lister(format_name).iter_errors(value)), MOST_FAULTS))


def is_of_type(fault: Any) -> bool:
    return bool(fault.validator == "type" and not fault.relative_path)


def _of_fitting_branches(faults: Iterable[Any]) -> Iterator[Any]:
    """Of a union, only the faults of the branch that has the value's type."""
    for fault in faults:
        branches: dict[int, list[Any]] = {}
        for each in fault.context:
            branches.setdefault(each.relative_schema_path[0], []).append(each)
        fitting = [own for own in branches.values() if not any(map(is_of_type, own))]
        yield from _of_fitting_branches(fitting[0]) if fitting else [fault]


@cache
def _fits(format_name: str) -> Callable[[Any], bool]:
    return _test_of(schema_of(format_name))


def _test_of(schema: Schema) -> Callable[[Any], bool]:
    validator = jsonschema_rs.Draft202012Validator(schema)

    def fits(value: Any) -> bool:
        try:
            return validator.is_valid(value)
        except ValueError:  # text from the command line that is not UTF-8
            return False

    return fits


@cache
def _lister(format_name: str) -> Any:
    import jsonschema

    root, usual = schema_of(format_name), jsonschema.Draft202012Validator
    tests: dict[int, Callable[[Any], bool]] = {}

    def faulty(members: Iterable[tuple[Any, Any]], part: Schema) -> dict[Any, Any]:
        if id(part) not in tests:  # as a new field of the root, since its references start there
            tests[id(part)] = _test_of(root | {"required": [], "properties": root["properties"] | {"": part}})
        return dict(islice(((step, each) for step, each in members if not tests[id(part)]({"": each})), MOST_FAULTS))

    def items(validator: Any, part: Schema, value: Any, _: Schema) -> Iterator[Any]:
        if isinstance(value, list):
            for index, item in faulty(enumerate(value), part).items():
                yield from validator.descend(item, part, path=index)

    def members(validator: Any, part: Any, value: Any, schema: Schema) -> Any:
        if isinstance(value, dict) and isinstance(part, dict):
            value = faulty(value.items(), part)
        return usual.VALIDATORS["additionalProperties"](validator, part, value, schema)

    extend: Any = jsonschema.validators.extend
    return extend(usual, {"items": items, "additionalProperties": members})(root)
