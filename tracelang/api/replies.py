"""What `validate` and `explain` return, and how diagnostics become Python's errors and warnings."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tracelang.driver.render import render_all
from tracelang.errors import Diagnostic, TracelangError, counted, warning

if TYPE_CHECKING:
    from tracelang.api.results import Results


@dataclass(frozen=True, repr=False)
class Validation:
    """A document that has no errors. `format` is "tl", "plan-shaped" or "protocol"."""

    format: str
    files: list[str]
    warnings: list[Diagnostic]

    def __repr__(self) -> str:
        doubts = f", {counted(len(self.warnings), 'warning')}" if self.warnings else ""
        return f"ok: a valid {self.format} document, {counted(len(self.files), 'file')} to save{doubts}"


class ExpectationFailed(TracelangError, AssertionError):
    """An `expect` is false. The saves were still written, and `results` holds them."""

    def __init__(self, failure: Diagnostic, results: Results):
        super().__init__(failure.code, failure.message, failure.remedy, failure.span, failure.fields)
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.diagnostic, self.results), self.__dict__


def annotated(error: TracelangError, diagnostics: list[Diagnostic], texts: dict[str, str]) -> TracelangError:
    """The first error stands for them all, and its traceback ends as the command line's report would."""
    error.fields["diagnostics"] = diagnostics
    error.add_note("\n" + render_all(diagnostics, texts))
    return error


def warn(diagnostics: Iterable[Diagnostic]) -> None:
    """Each warning points at the caller's own line."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    for each in diagnostics:
        issued = warning(each.code, each.message, each.remedy, each.span, **each.fields)
        issued.calls = each.calls
        warnings.warn(issued, stacklevel=level)
