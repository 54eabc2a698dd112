"""What the verbs need to know of a JSON document, beside its IR. Plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracelang.errors import Span


class PointOutline(NamedTuple):
    folder: str  # empty where nothing is swept
    document: Any  # with this point's value in place of each sweep
    canonical: str  # the experiment, and the digests of the files that it reads


@dataclass
class Outline:
    points: list[PointOutline] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)  # under a sweep, the points' folders
    held_out_saves: set[Span] = field(default_factory=set)  # those in a fit's own `eval`
