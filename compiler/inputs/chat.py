"""Renders conversations through the tokenizer's chat template, in the process of `chat_worker.py`."""

import atexit
import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tracelang.compiler.inputs.tokenizer import Tokenizer
from tracelang.errors import refusal
from tracelang.grammar import limits

_CONVERSATIONS_AT_ONCE = 64


class Turn(NamedTuple):
    role: str
    start: int
    end: int


def render_chats(
    conversations: list[list[dict[str, Any]]], tokenizer: Tokenizer
) -> Iterator[tuple[str, tuple[Turn, ...]]]:
    """Each one's prompt, and where each turn's content is in it."""
    if conversations and tokenizer.chat_template is None:
        remedy = "Use an instruction-tuned checkpoint, or plain text."
        raise refusal("bad_tokenizer", "This model's tokenizer has no chat template.", remedy)
    limits.spend(sum(200 + 2 * len(message["content"]) for messages in conversations for message in messages))
    for start in range(0, len(conversations), _CONVERSATIONS_AT_ONCE):
        some = conversations[start : start + _CONVERSATIONS_AT_ONCE]
        reply = _WORKER.ask(tokenizer.chat_template, tokenizer.special_tokens, some)
        if "failed" in reply:
            remedy = "Give the conversation the roles, and the order of turns, that this model expects."
            raise refusal("bad_tokenizer", f"The chat template failed: {reply['failed']}", remedy)
        if "exceeded" in reply:
            remedy = "Mend the checkpoint's template, or write the prompts as plain text."
            raise refusal("limit_exceeded", f"The chat template {reply['exceeded']}.", remedy)
        for text, turns in reply["rendered"]:
            limits.spend(len(text))
            yield text, tuple(Turn(*turn) for turn in turns)


class _Worker:
    """Started when it is first needed, and kept, since a sweep may ask at every point."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by parent, so that a fork starts its own
        atexit.register(self._stop)

    def ask(self, *request: Any) -> dict[str, Any]:
        with self._lock:
            line = b""
            try:
                process: Any = self._running()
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
