"""Renders conversations through the tokenizer's chat template, in the process of `chat_worker.py`."""

import atexit
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

from tracelang import limits
from tracelang.compiler.inputs.checkpoints.tokenizer import Tokenizer
from tracelang.errors import refusal

_CONVERSATIONS_AT_ONCE = 64

Message = dict[str, object]
_Prompt = tuple[str, list[tuple[str, int, int]], str, str]


class Turn(NamedTuple):
    role: str
    start: int
    end: int


class Conversation(list[Message]):
    """A table cell that `chat` made. It carries its own settings for rendering, so that they follow it around."""

    def __init__(self, messages: Iterable[Message], is_open: bool = False, keywords: dict[str, object] | None = None):
        super().__init__(messages)
        self.is_open = is_open  # the model goes on with the last turn
        self.keywords = keywords or {}

    @property
    def is_closed(self) -> bool:
        """Whether the assistant has had the last word, and no new turn is begun."""
        return self[-1]["role"] == "assistant" and not self.is_open and not self.keywords.get("add_generation_prompt")


class Rendered(NamedTuple):
    text: str
    turns: tuple[Turn, ...]  # where each turn's content is
    header: str  # the text after the last turn's content, if a reply is due
    gap: str  # any further text that the template would write before that reply


def render_chats(conversations: list[Conversation], tokenizer: Tokenizer) -> Iterator[Rendered]:
    limits.check_memory(
        sum(200 + 2 * len(str(message["content"])) for messages in conversations for message in messages)
    )
    for start in range(0, len(conversations), _CONVERSATIONS_AT_ONCE):
        some = conversations[start : start + _CONVERSATIONS_AT_ONCE]
        plain = [(tokenizer.special_tokens | each.keywords, list(each), each.is_open) for each in some]
        for text, turns, header, gap in cast(list[_Prompt], _ask(tokenizer, "prompts", plain)):
            limits.check_memory(len(text))
            yield Rendered(text, tuple(Turn(*turn) for turn in turns), header, gap)


def ends_before_reply(cells: tuple[object, ...], tokenizer: Tokenizer) -> list[int]:
    """Gives the length of each conversation's text without the template's opening of a reply. Other cells get 0."""
    given = [each if isinstance(each, Conversation) else Conversation(each) for each in cells if isinstance(each, list)]
    shorter = [Conversation(each, each.is_open, each.keywords | {"add_generation_prompt": False}) for each in given]
    rendered = render_chats(shorter, tokenizer)
    return [len(next(rendered).text) if isinstance(cell, list) else 0 for cell in cells]


def template_variables(tokenizer: Tokenizer) -> list[str]:
    return cast(list[str], _ask(tokenizer, "variables"))


def bos_opens_turns(tokenizer: Tokenizer) -> bool:
    """Whether the BOS token is also the template's tag for the start of a turn, as SmolLM2's `<|im_start|>` is."""
    bos = tokenizer.special_tokens.get("bos_token")
    if tokenizer.chat_template is None or bos in (None, tokenizer.special_tokens.get("eos_token")):
        return False
    return str(bos) in cast(str, _ask(tokenizer, "between turns", tokenizer.special_tokens))


def _ask(tokenizer: Tokenizer, question: str, *arguments: object) -> object:
    if tokenizer.chat_template is None:
        remedy = "Use an instruction-tuned checkpoint, or plain text."
        raise refusal("bad_tokenizer", "This model's tokenizer has no chat template.", remedy)
    reply = _WORKER.ask(question, tokenizer.chat_template, *arguments)
    if "failed" in reply:
        remedy = "Give the conversation the roles, and the order of turns, that this model expects."
        raise refusal("bad_tokenizer", f"The chat template failed: {reply['failed']}", remedy)
    if "not continued" in reply:
        message = "The chat template drops or rewrites the last assistant turn, so that turn cannot be left open."
        raise refusal("bad_tokenizer", message, "Change the prefill, or write the whole prompt as plain text.")
    if "exceeded" in reply:
        remedy = "Mend the checkpoint's template, or write the prompts as plain text."
        raise refusal("limit_exceeded", f"The chat template {reply['exceeded']}.", remedy)
    return reply["answer"]


class _Worker:
    """The process that renders templates. It starts on first use and stays, since a sweep may ask at every point."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by parent, so that a fork starts its own
        atexit.register(self._stop)

    def ask(self, *request: object) -> dict[str, object]:
        with self._lock:
            line = b""
            try:
                process = self._running()
                assert process.stdin and process.stdout  # both are pipes
                process.stdin.write(pickle.dumps(request))
                process.stdin.flush()
                line = process.stdout.readline()
            except BrokenPipeError:
                pass
            finally:
                if not line.endswith(b"\n"):  # also after Ctrl-C, or its reply would answer the next request
                    self._stop()
            return json.loads(line) if line.endswith(b"\n") else {"exceeded": "was stopped, for running too long"}

    def _running(self) -> subprocess.Popen[bytes]:
        if os.getpid() not in self._processes or self._processes[os.getpid()].poll() is not None:
            self._stop()
            self._processes[os.getpid()] = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("chat_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        return self._processes[os.getpid()]

    def _stop(self) -> None:
        if process := self._processes.pop(os.getpid(), None):
            with suppress(BrokenPipeError), process:
                process.kill()


_WORKER = _Worker()
