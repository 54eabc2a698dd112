"""Warns when a tensor from a file is paired with rows that it was not measured on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from tracelang.errors import Span, warning
from tracelang.ir.types import Rows, record

if TYPE_CHECKING:
    from tracelang.compiler.frontend.base.context import Context

_REMEDY = "Use the same rows, or reduce it with `mean`. To pair them on purpose, give `tensor` its `dims=`."


@record
class SavedRows(Rows):
    file: str = ""
    saved_digest: str | None = None  # of the table's contents; older files have none

    @property
    def digest(self) -> str:
        return self.saved_digest or ""


def check_pairing(ctx: Context, paired: Iterable[Rows | None], span: Span | None) -> None:
    """Warns once for each pair of saved rows and other rows that are equally many, but seem to be unrelated."""
    distinct = [rows for rows in dict.fromkeys(paired) if rows is not None and not rows.broadcasts]
    saved = next((rows for rows in distinct if isinstance(rows, SavedRows)), None)
    for rows in distinct:
        if saved is not None and rows is not saved and len(rows) == len(saved):
            ctx.memo(("paired rows", saved, rows), _warn_if_unrelated, ctx, saved, rows, span)


def _warn_if_unrelated(ctx: Context, saved: SavedRows, rows: Rows, span: Span | None) -> None:
    if fault := _difference(saved, rows):
        message = f"{saved.file} was saved from other rows than those that it is paired with here: {fault}."
        ctx.warn(warning("doubtful_artifact", message, _REMEDY, span, path=saved.file))


def _difference(saved: SavedRows, rows: Rows) -> str | None:
    for row, (theirs, ours) in enumerate(zip(saved.example_ids, rows.example_ids)):
        if theirs != ours:
            return f"row {row} has the `example_id` `{theirs}` there, and `{ours}` here"
    # Tables with no `example_id` all number their rows alike, so only their contents can tell them apart.
    numbered = all(map(str.isdigit, saved.example_ids))
    if numbered and saved.digest and rows.digest and saved.digest != rows.digest:
        return "their tables have different contents"
    return None
