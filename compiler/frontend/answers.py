"""Turns answers into token ids."""

from dataclasses import replace
from functools import cache
from typing import Any

from tracelang.compiler.frontend.columns import as_column, convert, per_row
from tracelang.compiler.frontend.context import Context
from tracelang.compiler.frontend.indexing import take
from tracelang.compiler.frontend.spelling import spelled, warn_of_boundary
from tracelang.compiler.frontend.tensors import as_numbers, is_measured
from tracelang.compiler.frontend.values import Column, Picked
from tracelang.compiler.ir.nodes import Tensor
from tracelang.compiler.ir.types import Anchor, TensorType
from tracelang.errors import name_rows, refusal
from tracelang.grammar import limits


def target_ids(ctx: Context, given: Any, logits: TensorType | None, what: str) -> Tensor:
    """The index along "feature" that each row's answer stands for."""
    if is_measured(given):
        tensor = as_numbers(ctx, given, what)
        if tensor.type.kind != "integer":
            raise refusal("wrong_type", f"{what} is measured, and not a token id.", "Use `input_ids`, or an `argmax`.")
        return tensor
    column = as_column(ctx, given, what)
    return ctx.once(("answers", column, logits), lambda: _ids_for(ctx, column, logits))


def _ids_for(ctx: Context, column: Column, logits: TensorType | None) -> Tensor:
    check_width(ctx, column, logits)
    anchor, chat = (logits.tokens, logits.chat) if logits else (None, False)
    ids = ctx.once(("targets", column, anchor, chat), lambda: _target_ids(ctx, column, anchor, chat))
    rowless = logits is None or logits.rows is None  # then one answer for every row must not bring rows back
    return take(ctx, ids, "row", Picked((0,), True)) if rowless and column.table.rows.universal else ids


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


def _target_ids(ctx: Context, column: Column, anchor: Anchor | None, chat: bool) -> Tensor:
    if column.kind == "classes":
        ids = convert(column, column.classes.index, "class labels", "Use `classes(column)`.")
    else:
        ids = tuple(None if row is None else row[0] for row in token_sets(ctx, column, chat, several=False))
        first = next((token for token in ids if token is not None), None)
        if first is not None:
            ctx.notes.answers.setdefault(
                column.name if column.path else repr(column.cells[0]), ctx.tokenizer.piece(first)
            )
        if anchor is not None and column.kind != "ids":
            warn_of_boundary(ctx, column, anchor)
    return per_row(ctx, column.table, ids, "integer")


def token_sets(ctx: Context, column: Column, chat: bool, several: bool) -> tuple[Any, ...]:
    """Each row's answers, as token ids. Each answer must be one token."""
    exact = column.exact or chat
    encode = cache(ctx.tokenizer.encode_continuation)

    def answers(cell: Any) -> list[tuple[str, tuple[int, ...]]] | None:
        if column.kind == "ids":
            return [("", (token,)) for token in cell] if several else [(ctx.tokenizer.decode(cell), tuple(cell))]
        texts = (spelled(each, exact) for each in (cell if several and isinstance(cell, list) else [cell]))
        return [(text, encode(text)) for text in texts if text] or None

    limits.spend(300 * len(column.cells))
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


def every_row(ctx: Context, items: tuple[Any, ...], what: str) -> Column:
    """A list of answers that serves every row, where a plain list would give each row one."""
    source = as_column(ctx, items, what)
    one = as_column(ctx, "", what)
    return ctx.once(("every row", source), lambda: replace(one, cells=(list(source.cells),)))
