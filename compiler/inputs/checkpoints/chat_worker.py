"""The process that runs chat templates. It is started as a script, and imports nothing of Tracelang's.

A template is a program from a stranger. Jinja's sandbox keeps it from Python, but not from looping for ever or filling
memory in one call. Only the operating system can stop that, and only by stopping the process.
"""

import datetime
import json
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox

# Some templates print today's date. A fixed one keeps a document's results the same tomorrow.
_TODAY = datetime.datetime(2024, 7, 26)
_MARK, _REPLY, _CUT = "\ue000", "\ue001", "\ue002"
_MEMORY = 1 << 30
_SECONDS, _SECONDS_PER_MESSAGE = 3.0, 0.002  # of processor time, for one request
_MOST_ADDED = 1_000_000  # characters, beyond ten times those of the messages

Messages = list[dict[str, object]]
Variables = dict[str, object]


class _NotContinued(Exception):
    pass


def _render(source: str, variables: Variables, messages: Messages) -> str:
    defaults = {"add_generation_prompt": messages[-1]["role"] != "assistant", "tools": None, "documents": None}
    return _template(source).render(defaults | variables | {"messages": list(map(_with_reasoning, messages))})


def _with_reasoning(message: dict[str, object]) -> dict[str, object]:
    """Copies a turn's reasoning, which has three possible names, to the two that transformers gives a template."""
    for name in ("reasoning_content", "thinking", "reasoning"):
        if message.get(name) is not None:
            return {"thinking": message[name]} | message | {"reasoning_content": message[name]}
    return message


def _render_open(source: str, variables: Variables, messages: Messages) -> str:
    """Renders up to the end of the last message's content, as `continue_final_message` does in transformers."""
    content = str(messages[-1]["content"])
    whole = _render(source, variables, [*messages[:-1], messages[-1] | {"content": f"{content}{_CUT} "}])
    before, found, after = whole.rpartition(_CUT)
    if not found or content.strip() not in before:
        raise _NotContinued
    is_trimmed = not after.startswith(" ") and content.strip()  # with no content, the spaces are the template's own
    return before.rstrip() if is_trimmed else before


def _prompt(source: str, variables: Variables, messages: Messages, is_open: bool) -> tuple[object, ...]:
    """Renders one conversation, and returns the fields of `chat.Rendered`.

    A turn's span is empty if the template changes its content.
    """
    render = _render_open if is_open else _render
    text = render(source, variables, messages)
    if len(text) > _MOST_ADDED + 10 * len(repr((messages, variables))):
        raise MemoryError
    turns, after = [], ""
    for index, message in enumerate(messages):
        # Searching for the content could find it in another turn, so swap it for a mark and see what moves.
        marked = [*messages[:index], message | {"content": _MARK}, *messages[index + 1 :]]
        before, found, after = render(source, variables, marked).partition(_MARK)
        start, end = len(before), len(text) - len(after)
        whole = found and text.startswith(before) and text.endswith(after)
        turns.append((message["role"], start, end if whole and text[start:end] in str(message["content"]) else start))
    text.encode()  # half of a surrogate pair is not text
    if is_open or not variables.get("add_generation_prompt", messages[-1]["role"] != "assistant"):
        return text, turns, "", ""
    between = _before_reply(source, variables, messages)
    return text, turns, after, between[len(after) :] if between.startswith(after) else ""


def _before_reply(source: str, variables: Variables, messages: Messages) -> str:
    """Returns what the template writes between the last message and a reply, or nothing if it takes no reply."""
    answered: Messages = [*messages[:-1], messages[-1] | {"content": _MARK}, {"role": "assistant", "content": _REPLY}]
    try:
        text = _render(source, variables | {"add_generation_prompt": False}, answered)
    except MemoryError:
        raise
    except Exception:  # the conversation that was asked for is not at fault
        return ""
    _, found, between = text.rpartition(_REPLY)[0].rpartition(_MARK)
    return between if found else ""


def _prompts(source: str, conversations: list[tuple[Variables, Messages, bool]]) -> object:
    _allow(sum((len(messages) + 1) ** 2 for _, messages, _ in conversations))
    return [_prompt(source, *each) for each in conversations]


def _variables(source: str) -> object:
    """Lists the variables that the template reads and does not set."""
    return sorted(jinja2.meta.find_undeclared_variables(_template(source).environment.parse(source)))


def _between_turns(source: str, variables: Variables) -> object:
    return _before_reply(source, variables, [{"role": "user"}])


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks training targets, and prints its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _fail(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_fail, strftime_now=_TODAY.strftime)
    return environment.from_string(source)


def _allow(messages: int) -> None:
    if sys.platform != "win32":  # the signal's default action ends the process, even inside one long call
        signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_PER_MESSAGE * messages)


_QUESTIONS: dict[str, Callable[..., object]] = {
    "prompts": _prompts,
    "variables": _variables,
    "between turns": _between_turns,
}


def _reply(question: str, *arguments: object) -> str:
    _allow(0)
    try:
        return json.dumps({"answer": _QUESTIONS[question](*arguments)})
    except _NotContinued:
        return json.dumps({"not continued": True})
    except MemoryError:
        return json.dumps({"exceeded": "makes too much text"})
    except Exception as error:  # a template is a program, and can fail in any way
        return json.dumps({"failed": str(error)[:1000]})


def _serve() -> None:
    if sys.platform != "win32":
        import resource

        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        with suppress(ValueError, OSError):  # there is a lower cap already
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        print(_reply(*pickle.load(sys.stdin.buffer)), flush=True)


if __name__ == "__main__":
    _serve()
