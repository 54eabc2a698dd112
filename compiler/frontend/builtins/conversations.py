"""`chat`, which makes conversations of a column."""

from dataclasses import replace

from tracelang.compiler.frontend.base.columns import as_column, as_text, convert, plain_cell
from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.shapes import masked
from tracelang.compiler.frontend.base.values import Column, require
from tracelang.compiler.frontend.builtins.registry import builtin
from tracelang.compiler.frontend.interventions.prompts import as_conversation, remedy_for_prompts
from tracelang.compiler.inputs.checkpoints.chat import Conversation, Message, template_variables
from tracelang.errors import name_rows, refusal, suggest
from tracelang.ir.shapes import common_rows
from tracelang.ir.types import merge_missing

_REMEDIES = {
    "messages": "Pass the conversations as the first argument.",
    "continue_final_message": "Write `prefill=true`.",
}


@builtin("Data")
def chat(
    ctx: Context, /, column: object, *, system: object = None, prefill: object = None, **keywords: object
) -> Column:
    """Texts as a user's turns, or lists of messages, to run through the model's chat template.

    `prefill` is the start of the assistant's reply, or `true` to leave a conversation's own last turn open. Any other
    keyword, such as `enable_thinking=false`, goes to the template.
    """
    source = as_column(ctx, column, "What `chat` takes")
    opening: list[Message] = [] if system is None else [{"role": "system", "content": require(system, str, "`system`")}]
    values = {name: _keyword(ctx, name, value) for name, value in keywords.items()}
    made = ctx.memo(("chat", source, system, repr(values)), _conversations, source, opening, values)
    if prefill is None or prefill is False:
        return made
    if prefill is True:
        return ctx.memo(("left open", made), _left_open, made)
    starts = as_column(ctx, prefill, "`prefill`")
    return ctx.memo(("prefilled", made, starts), _prefilled, ctx, made, starts)


def _keyword(ctx: Context, name: str, value: object) -> object:
    if name in _REMEDIES:
        raise refusal("bad_call", f"`chat` has no argument `{name}`.", _REMEDIES[name])
    read = ctx.memo(("template variables",), template_variables, ctx.tokenizer)
    if name not in read:
        known = ["system", "prefill", *(each for each in read if each not in _REMEDIES)]
        message = f"`chat` has no argument `{name}`, and this model's chat template never reads it."
        raise refusal("bad_call", message, suggest(name, known, "Leave it out, or use a model whose template has it."))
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
    """The two columns pair by row. A row that either of them lacks or leaves out has no prompt."""
    texts = convert(starts, as_text, "text", "Give the start of the assistant's reply.")
    if starts.table.rows.broadcasts and starts.cells == ("",):  # one that is typed in the document is meant
        texts = ("",)
    rows = common_rows(source.table.rows, starts.table.rows)
    is_led_by_starts = rows is not source.table.rows and not starts.table.rows.broadcasts
    leader, other = (starts, source) if is_led_by_starts else (source, starts)
    count = len(leader.cells)
    cells = tuple(
        None if cell is None or text is None else _opened(cell, {"role": "assistant", "content": text})
        for cell, text in zip(source.cells * (count // len(source.cells)), texts * (count // len(texts)))
    )
    included = leader.table.included
    if other.table.included is not None and other.table.included is not included:
        included = masked(ctx, other.table.included, included)
    table = replace(leader.table, missing=merge_missing(leader.table.missing, other.table.missing), included=included)
    fields = {part: None for each in (source, starts) for part in each.parts or (each,) if part.path}
    return Column(table, leader.path, cells, parts=tuple(fields))
