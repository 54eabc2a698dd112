"""The process that runs chat templates. It is started as a script, and imports nothing of Tracelang's.

A template is a program from a stranger. Jinja's sandbox keeps it from Python, but not from looping for ever or filling
memory in one call. Only the operating system can stop that, and only by stopping the process.
"""

import datetime
import json
import pickle
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2
import jinja2.ext
import jinja2.sandbox

# Some templates print today's date. A fixed one keeps a document's results the same tomorrow.
_TODAY = datetime.datetime(2024, 7, 26)
_MARK = "\ue000"
_MEMORY = 1 << 30
_SECONDS, _SECONDS_PER_MESSAGE = 3.0, 0.002  # of processor time, for one request
_MOST_ADDED = 1_000_000  # characters, beyond ten times those of the messages

Messages = list[dict[str, Any]]


def _with_turns(source: str, variables: dict[str, Any], messages: Messages) -> tuple[str, list[tuple[str, int, int]]]:
    """The prompt, and where each turn's content is in it. A turn that the template changes is left empty."""

    def render(own: Messages) -> str:
        is_open = own[-1]["role"] != "assistant"
        return _template(source).render(
            messages=own, add_generation_prompt=is_open, tools=None, documents=None, **variables
        )

    text = render(messages)
    if len(text) > _MOST_ADDED + 10 * len(repr(messages)):
        raise MemoryError
    turns = []
    for index, message in enumerate(messages):
        # Searching for the content could find it in another turn, so swap it for a mark and see what moves.
        marked = [*messages[:index], message | {"content": _MARK}, *messages[index + 1 :]]
        before, found, after = render(marked).partition(_MARK)
        start, end = len(before), len(text) - len(after)
        whole = found and text.startswith(before) and text.endswith(after)
        turns.append((message["role"], start, end if whole and text[start:end] in message["content"] else start))
    text.encode()  # half of a surrogate pair is not text
    return text, turns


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


@lru_cache(maxsize=8)
def _template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_fail, strftime_now=_TODAY.strftime)
    return environment.from_string(source)


def _reply(source: str, variables: dict[str, Any], conversations: list[Messages]) -> str:
    if sys.platform != "win32":  # the signal's default action ends the process, even inside one long call
        rendered = sum(len(messages) * (len(messages) + 1) for messages in conversations)
        signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_PER_MESSAGE * rendered)
    try:
        return json.dumps({"rendered": [_with_turns(source, variables, messages) for messages in conversations]})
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
