"""Lists the fixed words of the JSON formats. It does not import pydantic, so it loads quickly."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

PLAN, PROTOCOL = "plan-shaped", "protocol"
SCHEMA_FILES = {
    PLAN: Path(__file__).parents[1] / "plan.schema.json",
    PROTOCOL: Path(__file__).parents[1] / "protocol.schema.json",
}

# Names that exist without being declared.
ORIGINAL, IDENTITY = "original", "identity"
BASE = "base"  # the role whose rows hold a metric's columns
TRAIN_LOSS, TRAIN_EVAL = "train/loss", "train/eval"


class Mechanism(NamedTuple):
    takes_operand: bool
    required: tuple[str, ...]
    optional: tuple[str, ...]
    meaning: str


MECHANISMS = {
    "swap": Mechanism(True, (), (), "operand"),
    "add_scaled": Mechanism(True, (), ("scale",), "f + scale * operand"),
    "lerp": Mechanism(True, ("t",), (), "(1 - t) * f + t * operand"),
    "gaussian": Mechanism(False, ("seed",), ("scale",), "f + scale * noise(seed)"),
    "clamp": Mechanism(False, (), ("lo", "hi"), "f, kept within lo, hi or both"),
    "renormalize": Mechanism(False, (), (), "f, at the norm that it had before this site's writes"),
}
FEATURIZER_KINDS = ("subspace", "pca", "gate", "sae", "linear")
METRIC_COLUMNS = {
    "match": ("expected",),
    "logit_diff": ("a", "b"),
    "cross_entropy": ("target",),
    "token_logit": ("token",),
    "token_prob": ("token",),
}
POSITION_FORMS = {
    "index": "one token; -1 is the last. A bare integer means the same",
    "span": "[a, b]: the tokens from a up to, and not including, b",
    "last": "the last n tokens",
    "all": "true: every token",
    "scope": "count inside a `variable`, a `segment` (system, user, assistant, eos), or both",
    "frame": "count in the `prompt`, or in what is `generated`",
}


@cache
def schema_of(format_name: str) -> dict[str, Any]:
    return dict(json.loads(SCHEMA_FILES[format_name].read_bytes()))
