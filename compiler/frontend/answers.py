"""Turns answers into token ids, by the rule that an answer is a word that follows a space."""

from dataclasses import replace
from functools import cache
from typing import Any

from tracelang.compiler.frontend.columns import as_column, as_text, convert, per_row
from tracelang.compiler.frontend.context import Context
from tracelang.compiler.frontend.tensors import as_numbers, is_measured
from tracelang.compiler.frontend.values import Column
from tracelang.compiler.ir.nodes import Tensor
from tracelang.compiler.ir.types import Anchor, Prompts, TensorType
from tracelang.errors import name_rows, refusal, warning


def spelled(cell: Any, exact: bool) -> str | None:
    text = as_text(cell)
    if exact:
        return text
    return None if not text.strip(" ") else text if text.startswith(" ") else f" {text}"


def is_exact(column: Column, prompts: Prompts | None) -> bool:
    return column.exact or (prompts is not None and prompts.is_chat)


def target_ids(ctx: Context, given: Any, logits: TensorType | None, what: str) -> Tensor:
    """The index along "feature" that each row's answer stands for."""
    if is_measured(given):
        tensor = as_numbers(ctx, given, what)
        if tensor.type.kind != "integer":
            raise refusal("wrong_type", f"{what} is measured, and not a token id.", "Use `input_ids`, or an `argmax`.")
        return tensor
    column = as_column(ctx, given, what)
    check_width(ctx, column, logits)
    anchor = logits.tokens if logits else None
    return ctx.once(("targets", column, anchor), lambda: _target_ids(ctx, column, anchor))


def check_width(ctx: Context, column: Column, logits: TensorType | None) -> None:
    wanted = len(column.classes) if column.kind == "classes" else ctx.model.vocab
    have = wanted if logits is None else len(logits.dim("feature"))
    reordered = logits is not None and column.kind != "classes" and logits.dim("feature").labels != range(wanted)
    if have != wanted or reordered:
        if column.kind == "classes":
            message, remedy = (f"There are {wanted} classes, and {have} scores.", "Give one score for each class.")
        else:
            message = f"These are {have} features, not the logits of the whole vocabulary of {wanted}."
            remedy = "Pass a run or its `logits`; for a hidden state, `unembed(x)`; for a probe, `classes(column)`."
        raise refusal("shape_mismatch", message, remedy)


def _target_ids(ctx: Context, column: Column, anchor: Anchor | None) -> Tensor:
    prompts = anchor.prompts if anchor else None
    if column.kind == "classes":
        ids = convert(column, column.classes.index, "class labels", "Use `classes(column)`.")
    else:
        ids = tuple(None if row is None else row[0] for row in token_sets(ctx, column, prompts, several=False))
        first = next((token for token in ids if token is not None), None)
        if first is not None:
            ctx.notes.answers.setdefault(
                column.name if column.path else repr(column.cells[0]), ctx.tokenizer.piece(first)
            )
        if anchor is not None and column.kind != "ids":
            warn_of_boundary(ctx, column, anchor)
    return per_row(ctx, column.table, ids, "integer")


def token_sets(ctx: Context, column: Column, prompts: Prompts | None, several: bool) -> tuple[Any, ...]:
    """Each row's answers, as token ids. Each answer must be one token."""
    exact = is_exact(column, prompts)
    encode = cache(ctx.tokenizer.encode_continuation)

    def answers(cell: Any) -> list[tuple[str, tuple[int, ...]]] | None:
        if column.kind == "ids":
            return [("", (token,)) for token in cell] if several else [(ctx.tokenizer.decode(cell), tuple(cell))]
        texts = (spelled(each, exact) for each in (cell if several and isinstance(cell, list) else [cell]))
        return [(text, encode(text)) for text in texts if text] or None

    rows = convert(column, answers, "answers", "Give one word in each cell. For a set of them, use `prob_mass`.")
    faults = {
        row: (text, ids)
        for row, found in enumerate(rows)
        for text, ids in found or ()
        if len(ids) != 1 or ids[0] >= ctx.model.vocab or (text and ctx.tokenizer.is_unknown(ids[0], text))
    }
    if faults:
        text, ids = next(iter(faults.values()))
        pieces = [ctx.tokenizer.piece(token) for token in ids]
        where = "" if column.table.rows.universal else f" on {name_rows(faults)}"
        raise refusal(
            "not_one_token",
            f"An answer is not one token{where}: {text!r} is {pieces}.",
            "Choose answers of one token, or score several with `run(…, answer=column)` and `answer_logprob`.",
            rows=list(faults),
            pieces=pieces,
        )
    return tuple(found and list(dict.fromkeys(ids[0] for _, ids in found)) for found in rows)


def warn_of_boundary(ctx: Context, column: Column, anchor: Anchor) -> None:
    prompts = anchor.prompts
    if prompts is None or is_exact(column, prompts):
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


def every_row(ctx: Context, items: tuple[Any, ...], what: str) -> Column:
    """A list of answers that serves every row, where a plain list would give each row one."""
    source = as_column(ctx, items, what)
    one = as_column(ctx, "", what)
    return ctx.once(("every row", source), lambda: replace(one, cells=(list(source.cells),)))
