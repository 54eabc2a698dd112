"""Warnings about the point where a prompt ends and an answer, or generated text, begins."""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache

from tracelang.compiler.frontend.base.context import Context
from tracelang.compiler.frontend.base.spelling import gets_space, texts_in
from tracelang.compiler.frontend.base.values import Column
from tracelang.errors import name_rows, warning
from tracelang.ir.types import Ending, Prompts, TokenPositions

_TAIL = 80  # how many of a prompt's last characters are looked at
_TYPE_IT = "Wrap the answers in `exact(…)`, with the space if you mean it."
_WHITE_SPACE = "the prompt ends in white space"
_WITHIN_TEXT = "it is read in the middle of a text, where a word usually follows a space"

# Korean is not among them, since it has spaces between words.
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "IDEOGRAPHIC", "FULLWIDTH")
_OPENING = re.compile(
    r"""( [(\[{„¿¡] | <\w+> | ://
        | (^|[\s(\[{=:,]) (["'`“‘@<\#] | \*\*)  # these close, or stand alone, elsewhere
        | [^\W_] [-_/\\@—]
        | \b([cdjlmnt]|qu) ['’]  # French
        )$""",
    re.VERBOSE,
)
_IN_NUMBER = re.compile(r"\d\.?$")
_COUNTING = re.compile(r"\b\d+ \d+ \d+$")
_BEFORE_NUMBER = re.compile(r"(\d[-+*/×^=]|(^|\D)[$€£¥₹]|\b\d\d?:|\d,\d+,)$")
_CLINGING = re.compile(r"[.,;:!?%)\]}”…。、，！？]+(?!\w)|['’](s|t|d|m|re|ve|ll)\b|n['’]t\b|[^\S ]")


def warn_of_closed_turn(ctx: Context, prompts: Prompts, anchor: TokenPositions | None = None) -> None:
    """With an anchor, only of the rows where it has the prompt's last token."""
    rows = [
        row
        for row, ending in enumerate(prompts.endings)
        if ending.closed and prompts.ids[row] and (anchor is None or _is_at_end(anchor, prompts, row))
    ]
    if rows:
        message = f"On {name_rows(rows)} the last assistant turn is closed, so the model does not go on with it."
        remedy = "Leave it open with `chat(column, prefill=true)`, or end the conversation with a user's turn."
        ctx.warn(warning("closed_turn", message, remedy, rows=rows))


def warn_of_boundary(ctx: Context, column: Column, anchor: TokenPositions | None, ending: Ending) -> None:
    """Of answers that are scored at these positions. `ending` stands in where their prompts are no longer known."""
    prompts = anchor.prompts if anchor else None
    if prompts is not None:
        warn_of_closed_turn(ctx, prompts, anchor)
    if column.exact or column.kind == "ids":
        return
    doubts: dict[bool, dict[int, str]] = {True: {}, False: {}}  # by whether there is a space, and by row
    left_out = dict(column.table.missing)

    @cache
    def starts(at: int) -> list[str]:
        return list(dict.fromkeys(_start_of(ctx, text) for text in texts_in(column.cells[at]) if text.strip(" ")))

    for row in range(max(len(prompts.texts) if prompts else 1, len(column.cells))):
        own, at = row % len(prompts.texts) if prompts else 0, row % len(column.cells)
        if at in left_out or (prompts and not prompts.ids[own]):
            continue
        is_spaced = gets_space(column, prompts.endings[own] if prompts and len(prompts.spacings) > 1 else ending)
        for start in starts(at):
            if cause := next(_doubts(ctx, start, is_spaced, anchor, own), None):
                doubts[is_spaced].setdefault(row, cause)
    for is_spaced, found in doubts.items():
        if found:
            causes = list(dict.fromkeys(found.values()))
            how = (
                "with a space before it"
                if is_spaced
                else "as typed"
                if _WITHIN_TEXT in causes
                else "right after the prompt"
            )
            message = f"The answer is scored {how}, but on {name_rows(found)} {', or '.join(causes[:3])}."
            ctx.warn(warning("answer_boundary", message, _remedy(is_spaced, causes), rows=list(found)))


def warn_of_mixed_rules(ctx: Context) -> None:
    message = "The answer is scored as typed, but these logits also come from prompts after which it gets a space."
    ctx.warn(warning("answer_boundary", message, f"Score each kind of prompt apart. {_TYPE_IT}"))


def _remedy(is_spaced: bool, causes: list[str]) -> str:
    if _WITHIN_TEXT in causes:
        return "Type a space before the answer, or confirm it with `exact(…)`."
    if not is_spaced:
        return "Begin the reply with `prefill=` or the template's own keyword in `chat`, or confirm it with `exact(…)`."
    return (
        "Remove the space from the prompt, or wrap the answers in `exact(…)`." if causes == [_WHITE_SPACE] else _TYPE_IT
    )


def _is_at_end(anchor: TokenPositions, prompts: Prompts, row: int) -> bool:
    is_known = anchor.pending is None or anchor.pending.settled
    return is_known and len(prompts.offsets[row]) - 1 in anchor.positions.of_row(row)


def _start_of(ctx: Context, answer: str) -> str:
    """All that matters here of an answer."""
    if _CLINGING.match(answer):
        return "a line end, or punctuation that follows no space"
    if not answer[0].isalnum() and answer.startswith(ctx.tokenizer.markers):
        return "a special token"
    return "space" if answer[0] == " " else "digit" if answer[0].isdigit() else "word"


def _doubts(ctx: Context, start: str, is_spaced: bool, anchor: TokenPositions | None, row: int) -> Iterator[str]:
    if is_spaced and start not in ("space", "digit", "word"):
        yield f"the answer begins with {start}"
    if anchor is None or anchor.prompts is None:
        return
    prompts, scored = anchor.prompts, anchor.positions.of_row(row)
    if _is_at_end(anchor, prompts, row):
        tail, ending = prompts.texts[row][-_TAIL:], prompts.endings[row]
        yield from _after_prompt(ctx, tail, ending, start) if is_spaced else _after_header(tail, ending)
    elif is_spaced and anchor.pending is None and len(scored) == 1 and scored[0] < len(prompts.offsets[row]):
        end, text = prompts.offsets[row][scored[0]][1], prompts.texts[row]
        if start == "digit" and text[max(0, end - 1) : end + 1].isdigit():
            yield "that position ends in a digit that the answer may continue"
        if start != "space" and text[max(0, end - 1) : end].isspace():
            yield "that position ends in white space"
    if not is_spaced and start == "word" and _is_within_text(anchor, prompts, row):
        yield _WITHIN_TEXT


def _is_within_text(anchor: TokenPositions, prompts: Prompts, row: int) -> bool:
    """Whether some position is neither the prompt's last token nor, like a turn's header, the end of a line."""
    offsets, text = prompts.offsets[row], prompts.texts[row]
    if anchor.pending is not None and not anchor.pending.settled:
        return True
    others = (at for at in anchor.positions.of_row(row) if at != len(offsets) - 1)
    return any(at >= len(offsets) or not text[: offsets[at][1]].endswith("\n") for at in others)


def _after_header(tail: str, ending: Ending) -> Iterator[str]:
    """Why an answer as typed may not be how the template begins a reply."""
    if ending.skipped:
        yield f"the chat template writes {ending.skipped[:40]!r} before a reply"
    if tail.endswith(" ") and not ending.closed:
        yield "the chat template ends in a space, which the first token of a reply would hold"


def _after_prompt(ctx: Context, tail: str, ending: Ending, start: str) -> Iterator[str]:
    """Why a space may not belong between these two."""
    if tail[-1:].isspace():
        yield _WHITE_SPACE
    if start == "space" or not tail:  # a space that was typed is meant
        return
    if not ending.spaced:
        yield "the chat template gives a reply none"
    if start == "digit" and _IN_NUMBER.search(tail) and not _COUNTING.search(tail):
        yield "the prompt ends in a number that the answer may continue"
    if start == "digit" and _BEFORE_NUMBER.search(tail) and not _is_spaced_earlier(tail):
        yield "the prompt ends in a sign that a number follows directly"
    if _OPENING.search(tail):
        yield "the prompt ends in an opening bracket or quote, or inside a word"
    if unicodedata.name(tail[-1], "").startswith(_UNSPACED) or tail[-1] in "「」『』（）":
        yield "the prompt ends in a script that has no spaces between words"
    if not tail[-1].isalnum() and not ending.templated and tail.endswith(ctx.tokenizer.markers):
        yield "the prompt ends in a special token"


def _is_spaced_earlier(tail: str) -> bool:
    """Whether the prompt's own examples put a space after its last character."""
    return f"{tail[-1]} " in tail
