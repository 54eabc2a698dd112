"""Makes the JSON Schemas from the pydantic models, with a sweep allowed at every field. `make docs` writes them."""

import ast
import inspect
import json
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from tracelang.grammar.json_format.plan import Part, Plan
from tracelang.grammar.json_format.protocol import Protocol
from tracelang.grammar.json_format.sweeps import NEVER_SWEPT, SWEEP_TEST
from tracelang.grammar.json_format.vocabulary import PLAN

Schema = dict[str, Any]

_WIDEST_LINE = 120
_WHOLE_NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3}
# Kept out of `$defs`, which lists just the format's own nouns.
_SWEEPS = {
    "IsSweep": {
        "type": "object",
        "required": ["sweep"],
        "properties": {"sweep": {"anyOf": [{"not": {"type": "object"}}, {"required": ["range"]}]}},
    },
    "Sweep": {
        "description": "Runs the document once for each value. Sweeps with the same `as` move together.",
        "properties": {
            "sweep": {
                "type": ["array", "object"],
                "minItems": 1,
                "items": {"not": SWEEP_TEST},
                "properties": {"range": _WHOLE_NUMBERS},
                "additionalProperties": False,
            },
            "as": {"type": "string", "minLength": 1},
        },
        "additionalProperties": False,
    },
}


class _WithDocstrings(GenerateJsonSchema):
    """The string below a field describes it. pydantic's own option for that would read the source at every import."""

    def model_schema(self, schema: Any) -> Schema:
        own, model = super().model_schema(schema), schema["cls"]
        for base in (each for each in reversed(model.__mro__) if issubclass(each, Part)):
            definition: Any = ast.parse(inspect.getsource(base)).body[0]
            for statement, following in pairwise(definition.body):
                match statement, following:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        own["properties"][model.model_fields[name].alias or name]["description"] = inspect.cleandoc(
                            text
                        )
        return own


def schema_text(format_name: str) -> str:
    return _laid_out(_schema(format_name), "") + "\n"


def _schema(format_name: str) -> Schema:
    root = (Plan if format_name == PLAN else Protocol).model_json_schema(schema_generator=_WithDocstrings)
    nouns = root.pop("$defs")
    nouns["Write"]["properties"]["params"]["anyOf"][0] = nouns.pop("Params")
    fixed = {name: root["properties"].pop(name) for name in NEVER_SWEPT}
    root = _inside(root, "#")
    root["properties"] = fixed | root["properties"]
    nouns = {
        name: own if name in ("Header", "Model") else _inside(own, f"#/$defs/{name}") for name, own in nouns.items()
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": nouns, "definitions": _SWEEPS}


def _inside(schema: Schema, pointer: str) -> Schema:
    """The same, with a sweep allowed at each of its parts."""
    own = _by_kind(schema) if "discriminator" in schema else dict(schema)
    if "properties" in own:
        own["properties"] = {
            name: _sweepable(each, f"{pointer}/properties/{name}") for name, each in own["properties"].items()
        }
    for key in ("additionalProperties", "items"):
        if isinstance(own.get(key), dict):
            own[key] = _sweepable(own[key], f"{pointer}/{key}")
    for key, convert in (("prefixItems", _sweepable), ("anyOf", _inside)):
        if key in own:
            own[key] = [convert(each, f"{pointer}/{key}/{at}") for at, each in enumerate(own[key])]
    return own


def _by_kind(union: Schema) -> Schema:
    """Choosing by `kind` lets a validator report the chosen branch's faults alone."""
    kinds = union["discriminator"]["mapping"]
    branches = [
        {"if": {"type": "object", "required": ["kind"], "properties": {"kind": {"const": kind}}}, "then": {"$ref": ref}}
        for kind, ref in kinds.items()
    ]
    return {"type": "object", "required": ["kind"], "properties": {"kind": {"enum": list(kinds)}}, "allOf": branches}


def _sweepable(schema: Schema, pointer: str) -> Schema:
    notes = {key: schema[key] for key in ("description", "default") if key in schema}
    plain = {key: each for key, each in schema.items() if key not in (*notes, "title")}
    takes_range = any(each.get("type") in ("integer", "number") for each in plain.get("anyOf", [plain]))
    values = {"items": {"$ref": f"{pointer}/else"}} | ({} if takes_range else {"type": "array"})
    return notes | {
        "if": SWEEP_TEST,
        "then": {"$ref": "#/definitions/Sweep", "properties": {"sweep": values}},
        "else": _inside(plain, f"{pointer}/else"),
    }


def _laid_out(value: Any, indent: str) -> str:
    """What fits on a line stays on one."""
    flat, inner = json.dumps(value), indent + " "
    if len(indent + flat) <= _WIDEST_LINE or not isinstance(value, dict | list):
        return flat
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _laid_out(each, inner) for each in value) + f"\n{indent}]"
    members = (f"{inner}{json.dumps(key)}: {_laid_out(each, inner)}" for key, each in value.items())
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"
