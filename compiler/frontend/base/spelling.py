"""The rule that an answer is a word that follows a space, unless a chat template would give its reply none."""

from tracelang.compiler.frontend.base.columns import as_text, is_empty
from tracelang.compiler.frontend.base.values import Column
from tracelang.ir.types import Ending


def spelled(cell: object, exact: bool) -> str | None:
    text = as_text(cell)
    if exact:
        return text
    return None if not text.strip(" ") else text if text.startswith(" ") else f" {text}"


def gets_space(column: Column, ending: Ending) -> bool:
    return not column.exact and (ending.spaced or column.spaced)


def texts_in(cell: object) -> list[str]:
    """The answers of one cell, which for `prob_mass` may be a list."""
    return [as_text(each) for each in (cell if isinstance(cell, list) else [cell]) if not is_empty(each)]
