"""The rule that an answer is a word that follows a space, and the warning for where it is doubtful."""

from typing import Any

from tracelang.compiler.frontend.columns import as_text
from tracelang.compiler.frontend.context import Context
from tracelang.compiler.frontend.values import Column
from tracelang.compiler.ir.types import Anchor
from tracelang.errors import name_rows, warning


def spelled(cell: Any, exact: bool) -> str | None:
    text = as_text(cell)
    if exact:
        return text
    return None if not text.strip(" ") else text if text.startswith(" ") else f" {text}"


def warn_of_boundary(ctx: Context, column: Column, anchor: Anchor) -> None:
    prompts = anchor.prompts
    if prompts is None or column.exact or prompts.is_chat:
        return
    doubtful = []
    for row in range(max(len(prompts.texts), len(column.cells))):
        own, cell = row % len(prompts.texts), column.cells[row % len(column.cells)]
        end, scored = prompts.texts[own][-1:], anchor.positions.of_row(own)
        joins = end.isspace() or (end.isdigit() and str(cell)[:1].isdigit())
        if joins and len(prompts.offsets[own]) - 1 in scored:
            doubtful.append(row)
    if doubtful:
        message = (
            f"The answer is scored with a space before it, but on {name_rows(doubtful)} the prompt ends in "
            "white space, or in a digit that the answer may continue."
        )
        remedy = "Remove the space from the prompt, or wrap the answers in `exact(…)`."
        ctx.warn(warning("answer_boundary", message, remedy, rows=doubtful))
