"""Built-ins that read and make tables and columns, and turn columns into chat prompts."""

import json
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tracelang import limits
from tracelang.compiler.frontend.base import columns
from tracelang.compiler.frontend.base.columns import as_column, as_text, convert, plain_cell
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.values import Column, Picked, Table, as_seed, at_least, is_list, require
from tracelang.compiler.frontend.builtins.registry import builtin, items_of
from tracelang.compiler.frontend.interventions import indexing
from tracelang.compiler.frontend.interventions.adapters import model_for
from tracelang.compiler.frontend.interventions.boundaries import texts_in
from tracelang.compiler.frontend.interventions.prompts import (
    RESERVED_KEYWORDS,
    as_conversation,
    check_keywords,
    remedy_for_prompts,
)
from tracelang.compiler.frontend.tables.operators import fields_in, paired_table
from tracelang.compiler.inputs.checkpoints.chat import Conversation, Message
from tracelang.compiler.inputs.tables.reader import NAME_THE_ENCODING
from tracelang.compiler.inputs.text import assumed_encoding
from tracelang.errors import name_rows, refusal, suggest, warning
from tracelang.ir.program import FILTERED
from tracelang.ir.shapes import common_rows, row_count_mismatch
from tracelang.ir.types import missing_among


@builtin("Data")
def data(ctx: Context, ref: object, *, encoding: object = None) -> Table:
    """The table in a file. `"name#train"` keeps only the rows whose `split` column is `train`.

    `encoding` names the encoding of a text file.
    """
    named = None if encoding is None else require(encoding, str, "`encoding`")
    ref = require(ref, str, "A table's ref")
    name, has_split, split = ref.partition("#")

    def read() -> Table:
        file = ctx.inputs.table(name, ctx.folder, named)
        if file.is_encoding_assumed:
            ctx.warn(assumed_encoding(file.path.name, NAME_THE_ENCODING))
        ctx.notes.files[name] = (file.path, file.digest)
        return columns.make_table(name, file.records)

    whole = ctx.memo(("data", name, named), read)
    return ctx.memo(("split", ref, named), _split, ctx, whole, ref, split) if has_split else whole


def _split(ctx: Context, whole: Table, ref: str, split: str) -> Table:
    splits = convert(
        columns.field_of(ctx, whole, "split"), lambda c: as_text(c).strip(), "text", "Name one split a row."
    )
    if split not in splits:
        known = sorted(set(splits) - {None})
        raise refusal("unknown_column", f"`{whole.name}` has no split `{split}`.", suggest(split, known), known=known)
    alike = columns.folded(split).rstrip(".")
    near = sorted(own for own in set(splits) - {None, split} if columns.folded(own).rstrip(".") == alike)
    if near:
        raise refusal("bad_cell", f"`{whole.name}` has both the splits `{split}` and `{near[0]}`.", "Spell them alike.")
    return columns.make_table(ref, (row for row, own in zip(whole.records, splits) if own == split), whole.records)


@builtin("Data")
def take(ctx: Context, rows: object, n: object, *, seed: object = None) -> Table | Column:
    """The first `n` rows of a table, a column or a list. With `seed`, a random `n` rows, in their original order.

    Rows that a `where` left out count towards `n`, and stay ineligible.
    """
    column = as_column(ctx, rows, "What `take` takes") if isinstance(rows, Column) or is_list(rows) else None
    source = column.table if column else require(rows, Table, "What `take` takes")
    count, n = len(source.rows), at_least(n, 1, "`n`")
    if n > count:
        raise refusal("bad_value", f"`{source.name}` has {count} rows, not {n}.", f"Take at most {count}.")
    limits.count_visits(n if seed is None else 4 * count)
    chosen = tuple(range(n) if seed is None else sorted(_sample(count, as_seed(seed))[:n]))
    taken = ctx.memo(("take", source, chosen), subset, ctx, source, chosen)
    if left_out := sum(state == FILTERED for _, state in taken.missing):
        message = (
            f"`take` also counts the rows that a `where` left out, so only {n - left_out} of these {n} are eligible."
        )
        remedy = "To get a given number of matching rows, filter the file, or give it a `split` column."
        ctx.warn(warning("filtered_rows_taken", message, remedy, eligible=n - left_out))
    if column is None:
        return taken
    return ctx.memo(
        ("take", column, chosen), lambda: replace(column, table=taken, cells=tuple(column.cells[r] for r in chosen))
    )


@builtin("Data")
def shuffled(ctx: Context, rows: object, seed: object) -> Table:
    """A table with its rows in the order that Python's `random.Random(seed).shuffle` gives. A row may stay put."""
    source = require(rows, Table, "What `shuffled` takes")
    order = list(range(len(source.rows)))
    limits.count_visits(4 * len(order))
    random.Random(require(seed, int, "A seed")).shuffle(order)
    return ctx.memo(("take", source, tuple(order)), subset, ctx, source, tuple(order))


def _sample(count: int, seed: int) -> list[int]:
    # Python promises a stable sequence for `random()` alone, not for `sample` or `shuffle`.
    generator = random.Random(seed)
    return sorted(range(count), key=lambda _: generator.random())


def subset(ctx: Context, source: Table, chosen: tuple[int, ...]) -> Table:
    return replace(
        source,
        records=tuple(source.records[row] for row in chosen),
        rows=source.rows.subset(chosen),
        missing=missing_among(source.missing, chosen),
        included=source.included and indexing.take(ctx, source.included, "row", Picked(chosen, False)),
    )


def _derived(ctx: Context, name: str, given: object, make: Callable[[Column], Column]) -> Column:
    column = as_column(ctx, given, f"What `{name}` takes")
    return ctx.memo((name, column), make, column)


@builtin("Data")
def number(ctx: Context, column: object) -> Column:
    """A column read as numbers, one for each row."""
    return _derived(ctx, "number", column, lambda c: replace(c, cells=columns.numbers_of(c), kind="number"))


@builtin("Data")
def exact(ctx: Context, x: object) -> Column:
    """Answers that are scored exactly as typed, with no space put before them."""
    return _derived(ctx, "exact", x, lambda column: replace(column, exact=True))


@builtin("Data")
def spaced(ctx: Context, x: object) -> Column:
    """Answers that are scored after a space, even after a chat template."""
    return _derived(ctx, "spaced", x, lambda column: replace(column, exact=False, spaced=True))


@builtin("Data")
def bare(ctx: Context, x: object) -> Column:
    """Answers that are scored with no space before them, even if they are typed with one."""

    def make(source: Column) -> Column:
        cells = convert(source, lambda cell: as_text(cell).lstrip(" "), "answers", "Give one word in each cell.")
        return replace(source, cells=cells, exact=True)

    return _derived(ctx, "bare", x, make)


@builtin("Data")
def first_token(ctx: Context, x: object, *, model: object = None) -> Column:
    """The first token of each answer as it is typed. Two answers that begin with the same token are refused."""
    base = model_for(ctx, model).base

    def make(source: Column) -> Column:
        cells, encode = convert(source, texts_in, "answers", "Give text."), base.tokenizer.encode_continuation
        owners: dict[int, set[str]] = {}  # for each first token, the forms of the answer that begins with it
        firsts = tuple(forms and [encode(form)[0] for form in forms] for forms in cells)
        for forms, tokens in zip(filter(None, cells), filter(None, firsts)):
            for form, token in zip(forms, tokens):
                if owners.setdefault(token, set(forms)).isdisjoint(forms):
                    message = f"{form!r} and {min(owners[token])!r} begin with the same token."
                    raise refusal("not_one_token", message, "Choose answers that their first tokens tell apart.")
        return replace(source, cells=firsts, kind="ids", are_firsts=True, model=base)

    return ctx.memo(("first token", base, source := as_column(ctx, x, "What `first_token` takes")), make, source)


@builtin("Data")
def classes(ctx: Context, column: object) -> Column:
    """A column as class labels, to use as targets. They are numbered in sorted order over the whole table."""

    def label(cell: object) -> str:
        return str(cell).lower() if isinstance(cell, bool) else as_text(cell)

    def make(source: Column) -> Column:
        if source.kind == "classes":
            return source
        cells = convert(source, label, "class labels", "Give each row one word or number.")
        everywhere = columns.follow(source.table.whole, source.path) if source.path and source.kind == "cells" else None
        found = set(cells) - {None}
        for cell in everywhere or ():
            with suppress(ValueError):  # a cell that cannot be a label is harmless in a row that is not used
                found |= set() if columns.is_empty(cell) else {label(cell)}
        try:
            ordered = sorted(found, key=lambda each: (float(each), each))
        except ValueError:
            ordered = sorted(found)
        return replace(source, cells=cells, kind="classes", classes=tuple(ordered))

    return _derived(ctx, "classes", column, make)


@builtin("Data")
def ids(ctx: Context, column: object, *, model: object = None) -> Column:
    """Prompts as token ids, from lists of integers or from text, which gets no special tokens. `+` joins them."""
    base, texts = model_for(ctx, model).base, list[str]()

    def tokens(cell: object) -> list[int]:
        if isinstance(cell, list):
            found = cell
        elif not isinstance(cell, str):
            found = [cell]
        elif cell.strip().startswith("[") and not cell.strip("[], 0123456789"):  # a list in a CSV cell
            found = json.loads(cell)
        else:
            texts.append(cell)
            found = list(ctx.models.tokenizer(base).encode([cell], special_tokens=False, bos=None)[0].ids)
        if not all(type(token) is int and 0 <= token < base.facts.vocab for token in found):
            raise ValueError(cell)
        return found

    def make(source: Column) -> Column:
        remedy = f"Give text, or lists of integers from 0 to {base.facts.vocab - 1}."
        cells = convert(source, tokens, "token ids", remedy)
        return replace(source, cells=cells, kind="ids", model=base if texts else source.model)

    is_one_prompt = set(map(type, items_of(column))) == {int}  # as a single string, it then serves every row
    source = as_column(ctx, json.dumps(column) if is_one_prompt else column, "What `ids` takes")
    return ctx.memo(("ids", base, source), make, source)


@builtin("Data")
def random_tokens(ctx: Context, rows: object, n: object, seed: object, *, model: object = None) -> Column:
    """A column of `rows` prompts, each of `n` token ids drawn uniformly from the tokens that are not special."""
    count, length, base = at_least(rows, 1, "`rows`"), at_least(n, 1, "`n`"), model_for(ctx, model).base
    limits.RANDOM_TOKENS.check(count * length)
    limits.TABLE_ROWS.check(count)

    def make() -> Column:
        limits.check_memory(count * (300 + 8 * length))
        pool = [token for token in ctx.models.tokenizer(base).ordinary_ids if token < base.facts.vocab]
        generators = (random.Random(f"{seed} {row}") for row in range(count))
        cells = tuple([pool[int(each.random() * len(pool))] for _ in range(length)] for each in generators)
        made = columns.make_table("random_tokens", [{"random_tokens": cell} for cell in cells])
        return Column(made, ("random_tokens",), cells, "ids", model=base)

    return ctx.memo(("random_tokens", base, count, length, as_seed(seed)), make)


@builtin("Data")
def class_count(ctx: Context, column: object) -> int:
    """The number of different labels that `classes` finds in a column."""
    return len(classes(ctx, column).classes)


@builtin("Data")
def chat(
    ctx: Context, /, column: object, *, system: object = None, prefill: object = None, **keywords: object
) -> Column:
    """Prompts in the model's chat template. Each cell is a user's message, or a list of messages.

    `system` is a system message to put first, or a column of them. `prefill` is the start of the assistant's reply, or
    `true` to continue a conversation's own last turn. Any other keyword, such as `enable_thinking=false`, goes to the
    template.
    """
    source = as_column(ctx, column, "What `chat` takes")
    if isinstance(system, Column):
        source, system = ctx.memo(("with system", source, system), _with_system, ctx, source, system), None
    opening: list[Message] = [] if system is None else [{"role": "system", "content": require(system, str, "`system`")}]
    values = {name: _keyword(ctx, name, value) for name, value in keywords.items()}
    made = ctx.memo(("chat", source, system, repr(values)), _conversations, source, opening, values)
    if prefill is None or prefill is False:
        return made
    if prefill is True:
        return ctx.memo(("left open", made), _left_open, made)
    starts = as_column(ctx, prefill, "`prefill`")
    return ctx.memo(("prefilled", made, starts), _prefilled, ctx, made, starts)


def _with_system(ctx: Context, source: Column, system: Column) -> Column:
    """Puts each row's own system message first. A row that lacks one gets no prompt."""
    if len(system.cells) != len(source.cells):
        raise row_count_mismatch(len(source.cells), len(system.cells))
    pairs = zip(convert(system, as_text, "text", "Give a system message."), _conversations(source, [], {}).cells)
    cells = tuple(
        Conversation([{"role": "system", "content": text}, *own], own.is_open, own.keywords) if text and own else None
        for text, own in pairs
    )
    return replace(source, table=paired_table(ctx, source.table, system.table), cells=cells)


def _keyword(ctx: Context, name: str, value: object) -> object:
    if name in RESERVED_KEYWORDS:
        raise refusal("bad_call", f"`chat` has no argument `{name}`.", RESERVED_KEYWORDS[name])
    if not ctx.several_models:  # otherwise it is checked for each model that runs these prompts
        check_keywords(ctx, [name], ctx.model)
    if isinstance(value, str) and value.lower() in ("true", "false"):
        message = f'`{name}` is the text "{value}", and a template takes any text as true.'
        raise refusal("wrong_type", message, f"Write `{name}={value.lower()}`, without quotes.")
    return plain_cell(value, f"The keyword `{name}`")


def _conversations(source: Column, opening: list[Message], keywords: dict[str, object]) -> Column:
    def conversation(cell: object) -> Conversation:
        own = as_conversation(cell if isinstance(cell, list) else [{"role": "user", "content": as_text(cell)}])
        made = Conversation([*opening, *own], False, own.keywords | keywords)
        return _opened(made) if own.is_open else made

    cells = convert(source, conversation, "text or conversations", remedy_for_prompts(source))
    return replace(source, cells=cells, kind="cells")


def _opened(conversation: Conversation, *more: Message) -> Conversation:
    if conversation.keywords.get("add_generation_prompt"):
        message = "`prefill` leaves a turn open, and `add_generation_prompt=true` begins another."
        raise refusal("bad_call", message, "Leave one of them out.")
    return Conversation([*conversation, *more], True, conversation.keywords)


def _left_open(source: Column) -> Column:
    bad = [row for row, cell in enumerate(source.cells) if cell and cell[-1]["role"] != "assistant"]
    if bad:
        message = f"`prefill=true` leaves the assistant's last turn open, and on {name_rows(bad)} another role ends."
        remedy = 'End each conversation with an assistant turn, or give the start of one, as in `prefill="It is"`.'
        raise refusal("bad_cell", message, remedy, rows=bad)
    return replace(source, cells=tuple(cell and _opened(cell) for cell in source.cells))


def _prefilled(ctx: Context, source: Column, starts: Column) -> Column:
    """Adds the start of the assistant's reply to each row. A row that either column lacks gets no prompt."""
    texts = convert(starts, as_text, "text", "Give the start of the assistant's reply.")
    if starts.table.rows.broadcasts and starts.cells == ("",):  # `prefill=""` is deliberate, unlike an empty cell
        texts = ("",)
    rows = common_rows(source.table.rows, starts.table.rows)
    is_led_by_starts = rows is not source.table.rows and not starts.table.rows.broadcasts
    leader, other = (starts, source) if is_led_by_starts else (source, starts)
    count = len(leader.cells)
    cells = tuple(
        None if cell is None or text is None else _opened(cell, {"role": "assistant", "content": text})
        for cell, text in zip(source.cells * (count // len(source.cells)), texts * (count // len(texts)))
    )
    return Column(paired_table(ctx, leader.table, other.table), leader.path, cells, parts=fields_in(source, starts))
