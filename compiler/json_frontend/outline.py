"""What the verbs need to know of a JSON document, beside its IR."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracelang.errors import Span


class PointOutline(NamedTuple):
    """Only a run needs each point written out, so that waits until it is asked for."""

    point: Any  # a `SweepPoint`
    typed: Any  # as the format's classes
    steps: tuple[str, ...]
    digests: tuple[tuple[str, str], ...]  # of the files that it reads

    @property
    def folder(self) -> str:
        """Empty where nothing is swept."""
        return str(self.point.folder)

    @property
    def document(self) -> Any:
        """With this point's value in place of each sweep."""
        return self.point.value

    @property
    def canonical(self) -> str:
        """The experiment. The model is named by its content, elsewhere. Only the steps have an order."""
        fields = self.typed.model_dump(exclude={"schema_url": True, "header": True, "model": {"key", "revision"}})
        return json.dumps([fields, self.steps, self.digests], sort_keys=True)


@dataclass
class Outline:
    points: list[PointOutline] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)  # under a sweep, the points' folders
    held_out_saves: set[Span] = field(default_factory=set)  # those in a fit's own `eval`
