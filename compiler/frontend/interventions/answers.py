"""Turns answers into token ids."""

from dataclasses import replace
from functools import cache
from typing import Any

from tracelang.compiler.frontend.base.columns import as_column, convert, per_row
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.origins import check_same_tokens
from tracelang.compiler.frontend.base.values import Column, Picked, Table
from tracelang.compiler.frontend.interventions.boundaries import (
    gets_space,
    spelled,
    texts_in,
    warn_of_boundary,
    warn_of_mixed_rules,
)
from tracelang.compiler.frontend.interventions.indexing import take
from tracelang.compiler.frontend.interventions.prompts import check_ids_of
from tracelang.compiler.frontend.interventions.tensors import as_numbers, is_measured
from tracelang.errors import name_rows, refusal
from tracelang.ir.model import Model
from tracelang.ir.nodes import Tensor
from tracelang.ir.shapes import common_rows
from tracelang.ir.types import Ending, Rows, TensorType, TokenPositions

TokenSets = tuple[list[int] | None, ...]


def model_of_logits(ctx: Context, logits: Tensor) -> Model:
    """Gives the model in whose tokens an answer to these logits is spelled."""
    models = (ctx.several_models and ctx.origins.vocabularies(logits)) or ctx.models_of(logits)
    check_same_tokens(models, "Take the logits from one model, as `unembed(x, model=m)` does.")
    return models[0]


def target_ids(ctx: Context, given: object, logits: Tensor | Model, what: str) -> Tensor:
    """Returns, for each row, the index of its answer along the "feature" dimension of the logits.

    With a model in place of logits, that is the answer's token id.
    """
    if is_measured(given):
        tensor = as_numbers(ctx, given, what)
        if tensor.type.kind != "integer":
            raise refusal("wrong_type", f"{what} is measured, and not a token id.", "Use `input_ids`, or an `argmax`.")
        if isinstance(logits, Model) and ctx.several_models:
            check_same_tokens([*ctx.origins.vocabularies(tensor), logits])
        return tensor
    column, scores = as_column(ctx, given, what), None if isinstance(logits, Model) else logits.type
    model = logits if isinstance(logits, Model) else None if column.kind == "classes" else model_of_logits(ctx, logits)
    return ctx.memo(("answers", model, column, scores), _ids_for, ctx, model, column, scores)


def _ids_for(ctx: Context, model: Model | None, column: Column, logits: TensorType | None) -> Tensor:
    check_width(model, column, logits)
    scored, spacings = (logits.tokens, logits.spacings) if logits else (None, frozenset())
    key = ("targets", model, column, scored, spacings)
    ids = ctx.memo(key, lambda: _target_ids(ctx, model, column, scored, spacings))
    rowless = logits is None or logits.rows is None  # then a single answer must not add a row dimension
    return take(ctx, ids, "row", Picked((0,), True)) if rowless and ids.type.rows and ids.type.rows.broadcasts else ids


def check_width(model: Model | None, column: Column, logits: TensorType | None) -> None:
    wanted = len(column.classes) if model is None or column.kind == "classes" else model.facts.vocab
    have = wanted if logits is None else len(logits.dim("feature"))
    reordered = logits is not None and column.kind != "classes" and logits.dim("feature").labels != range(wanted)
    if have != wanted or reordered:
        if column.kind == "classes":
            message, remedy = (f"There are {wanted} classes, and {have} scores.", "Give one score for each class.")
        else:
            message = f"These are {have} features, not the logits of the whole vocabulary of {wanted}."
            remedy = "Pass a run or its `logits`; for a hidden state, `unembed(x)`; for a probe, `classes(column)`."
        raise refusal("shape_mismatch", message, remedy)


def _target_ids(
    ctx: Context, model: Model | None, column: Column, scored: TokenPositions | None, spacings: frozenset[bool]
) -> Tensor:
    if model is None or column.kind == "classes":
        labels = convert(column, column.classes.index, "class labels", "Use `classes(column)`.")
        return per_row(ctx, column.table, labels, "integer")
    table, rows = token_sets(ctx, model, column, scored, spacings, several=False)
    ids = tuple(None if row is None else row[0] for row in rows)
    first = next((token for token in ids if token is not None), None)
    if first is not None:
        ctx.notes.answers.setdefault(
            column.name if column.path else repr(column.cells[0]), model.tokenizer.piece(first)
        )
    return per_row(ctx, table, ids, "integer")


def token_sets(
    ctx: Context, model: Model, column: Column, scored: TokenPositions | None, spacings: frozenset[bool], several: bool
) -> tuple[Table, TokenSets]:
    """Returns the table of the rows, and each row's answers as token ids, spelled to follow the `scored` tokens."""
    ending, prompts = Ending(spaced=False not in spacings), scored.prompts if scored else None
    spaces = [gets_space(column, ending)] * len(column.cells)
    is_by_row = prompts is not None and len(prompts.spacings) > 1
    if prompts is not None and is_by_row:  # the table mixes kinds of prompt, whose answers are spaced differently
        column = _for_each(column, prompts.rows)
        spaces = [gets_space(column, each) for each in prompts.endings]
    key = ("token ids", model, column, several, tuple(spaces))
    by_rule = {own: ctx.memo((*key, own), _token_sets, model, column, several, own, spaces) for own in set(spaces)}
    if len(spacings) > 1 and not is_by_row and _depends_on_rule(column):
        warn_of_mixed_rules(ctx)
    warn_of_boundary(ctx, model, column, scored, ending)
    return column.table, tuple(by_rule[own][row] for row, own in enumerate(spaces))


def _for_each(column: Column, rows: Rows) -> Column:
    common_rows(rows, column.table.rows)
    if not column.table.rows.broadcasts:
        return column
    records = column.table.records * len(rows)
    return replace(column, table=Table(column.table.name, records, rows, records), cells=column.cells * len(rows))


def _depends_on_rule(column: Column) -> bool:
    if column.exact or column.spaced or column.kind == "ids":
        return False
    cells = convert(column, texts_in, "answers", "Give text.")
    return any(not text.startswith(" ") for texts in cells for text in texts or ())


def _token_sets(model: Model, column: Column, several: bool, is_spaced: bool, spaces: list[bool]) -> TokenSets:
    """Tokenizes the answers of the rows at which `spaces` equals `is_spaced`. Each must be one token."""
    check_ids_of(column, model)
    encode = cache(model.tokenizer.encode_continuation)

    def answers(cell: Any) -> list[tuple[str, tuple[int, ...]]] | None:
        if column.kind == "ids":
            return [("", (token,)) for token in cell] if several else [(model.tokenizer.decode(cell), tuple(cell))]
        is_set = several and isinstance(cell, list)
        texts = [spelled(each, not is_spaced) for each in (texts_in(cell) if is_set else [cell])]
        if is_set and None in texts:
            message = "An answer of this set is only spaces, and an answer is a word after a space."
            raise refusal("bad_cell", message, "Wrap the set in `exact(…)`, and type each space that you mean.")
        return [(text, encode(text)) for text in texts if text] or None

    own = replace(column, cells=tuple(cell if rule == is_spaced else None for cell, rule in zip(column.cells, spaces)))
    rows = convert(own, answers, "answers", "Give one word in each cell. For a set of them, use `prob_mass`.")
    if several:  # an empty set has probability 0, where an empty cell would be ineligible
        left_out = dict(column.table.missing)
        rows = tuple([] if own.cells[row] == [] and row not in left_out else found for row, found in enumerate(rows))
    faults = {
        row: (text, ids)
        for row, found in enumerate(rows)
        for text, ids in found or ()
        if len(ids) != 1 or ids[0] >= model.facts.vocab or (text and model.tokenizer.is_unknown(ids[0], text))
    }
    if faults:
        text, ids = next(iter(faults.values()))
        pieces = [model.tokenizer.piece(token) for token in ids]
        where = "" if column.table.rows.broadcasts else f" on {name_rows(faults)}"
        remedy = "Choose answers of one token, or score several with `run(…, answer=column)` and `answer_logprob`."
        if is_spaced and column.kind != "ids" and len(encode(text[1:])) == 1:
            remedy += " Without the space it is one token, which `exact(…)` scores."
        raise refusal(
            "not_one_token",
            f"An answer is not one token{where}: {text!r} is {pieces}.",
            remedy,
            rows=list(faults),
            pieces=pieces,
        )
    return tuple(found and list(dict.fromkeys(ids[0] for _, ids in found)) for found in rows)
