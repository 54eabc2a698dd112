"""Renders a conversation through the tokenizer's chat template, in Jinja's sandbox."""

import datetime
import json
from functools import cache
from typing import Any, NamedTuple

import jinja2
import jinja2.ext
import jinja2.sandbox

from tracelang.compiler.inputs.tokenizer import Tokenizer
from tracelang.errors import refusal

# Some templates print today's date. A fixed one keeps a document's results the same tomorrow.
_TODAY = datetime.datetime(2024, 7, 26)
_MARK = "\ue000"


class Turn(NamedTuple):
    role: str
    start: int
    end: int


def render_chat(messages: list[dict[str, Any]], tokenizer: Tokenizer) -> tuple[str, tuple[Turn, ...]]:
    """The prompt, and where each turn's content is in it. A turn that the template changes is left out."""
    text = _render(messages, tokenizer)
    turns = []
    for index, message in enumerate(messages):
        # Searching for the content could find it in another turn, so swap it for a mark and see what moves.
        content = message["content"]
        marked = [*messages[:index], message | {"content": _MARK}, *messages[index + 1 :]]
        before, found, after = _render(marked, tokenizer).partition(_MARK)
        start, end = len(before), len(text) - len(after)
        whole = found and text.startswith(before) and text.endswith(after)
        turns.append(Turn(message["role"], start, end if whole and text[start:end] in content else start))
    return text, tuple(turns)


def _render(messages: list[dict[str, Any]], tokenizer: Tokenizer) -> str:
    if tokenizer.chat_template is None:
        remedy = "Use an instruction-tuned checkpoint, or plain text."
        raise refusal("bad_tokenizer", "This model's tokenizer has no chat template.", remedy)
    try:
        return _template(tokenizer.chat_template).render(
            messages=messages,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            tools=None,
            documents=None,
            **tokenizer.special_tokens,
        )
    except Exception as error:  # a template is a program, and can fail in any way
        remedy = "Give the conversation the roles, and the order of turns, that this model expects."
        raise refusal("bad_tokenizer", f"The chat template failed: {error}", remedy) from None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks training targets, and prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _fail(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_fail, strftime_now=_TODAY.strftime)
    return environment.from_string(source)
