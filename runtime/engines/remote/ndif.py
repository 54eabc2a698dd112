"""A client of an NDIF server: sends one job, waits for it, and turns each way that it can fail into a refusal.

It polls, so a job outlives a lost connection. nnsight's own client has no deadline, never tries again, and runs
whatever pickle comes back.
"""

import contextlib
import io
import json
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

import httpx
import torch
import zstandard

from tracelang.errors import TracelangError, refusal
from tracelang.runtime.engines.bridge import import_nnsight

DEFAULT_TIMEOUT = 3600
_PAUSES = (0.5, 1, 2, 4, 8, 15)  # seconds before each new try at a connection
_LONGEST_SILENCE = 60
_LONGEST_POLL = 2
# A job in the sandbox needs the whole attention mask, which transformers builds only for eager attention.
_ENVELOPE = {"compress": True, "env": {"attn_implementation": "eager"}}
_TURNED_AWAY = (429, 503)
_BUSY = (*_TURNED_AWAY, 502, 504)  # 502 and 504 come from a gateway, which may have passed the request on
_NOT_DELIVERED = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError, httpx.WriteTimeout)
_UNHOSTED = re.compile(r"Could not deploy this model")
_OWN_FAULT = re.compile(r"Error (provisioning|starting) model")
_MISMATCHED = re.compile(r"Your request payload could not be read|The model architecture on this server|ImportError")


class Job:
    """One request to the server. `show` is called with each status and the server's description of it."""

    def __init__(self, key: str, revision: str, timeout: float | None, show: Callable[[str], object]):
        self.nnsight = import_nnsight()
        self.host = (os.environ.get("NDIF_HOST") or self.nnsight.CONFIG.API.HOST).rstrip("/")
        self.secret = (os.environ.get("NDIF_API_KEY") or self.nnsight.CONFIG.API.APIKEY or "").strip()
        self.key, self.revision, self.show = key, revision, show
        self.timeout = timeout or DEFAULT_TIMEOUT
        self.deadline = time.monotonic() + self.timeout
        self.status = "not yet sent"

    def run(self, body: bytes) -> dict[str, Any]:
        """Sends the job, waits for it, and returns what it saved."""
        if not (self.secret.isascii() and self.secret.isprintable()):
            raise _bad_key("The NDIF API key holds characters that no key has.")
        with httpx.Client() as client:
            state = self._submit(client, body)
            address, pause = f"{self.host}/response/{state['id']}", 0.02
            while not self._has_ended(state):
                self._wait(pause)
                pause = min(pause * 1.3, _LONGEST_POLL)
                response = self._send(client, "GET", address, headers=self._headers())
                state = state if response.status_code == 404 else self._state(response)  # 404: none recorded yet
            # The store may be another host, so it is not sent the key.
            stored = self._send(client, "GET", str(state.get("data")))
        try:
            content = zstandard.ZstdDecompressor().decompress(stored.raise_for_status().content)
            return dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)["reply"])
        except Exception:  # damaged bytes can fail in any way
            raise self._failed(f"its result (HTTP {stored.status_code}) is not plain tensors and data.") from None

    def _headers(self) -> dict[str, str]:
        versions = {"nnsight-version": self.nnsight.__version__, "python-version": sys.version.split()[0]}
        return versions | ({"ndif-api-key": self.secret} if self.secret else {})

    def _submit(self, client: httpx.Client, body: bytes) -> dict[str, object]:
        data = {"data": json.dumps(_ENVELOPE | {"model_key": model_key(self.key, self.revision)})}
        files = {"blob": ("request", body, "application/octet-stream")}
        address = f"{self.host}/request"
        return self._state(self._send(client, "POST", address, data=data, files=files, headers=self._headers()))

    def _send(self, client: httpx.Client, method: str, address: str, **options: Any) -> httpx.Response:
        for pause in (*_PAUSES, None):
            try:
                patience = min(self._time_left(), _LONGEST_SILENCE)
                with client.stream(method, address, timeout=patience, **options) as response:
                    parts = [part for part in response.iter_bytes() if self._time_left()]
                if response.status_code not in _BUSY:
                    return httpx.Response(response.status_code, content=b"".join(parts), request=response.request)
                cause = f"it answers HTTP {response.status_code}"
                may_have_arrived = response.status_code not in _TURNED_AWAY
            except (httpx.InvalidURL, httpx.UnsupportedProtocol):
                cause = "that is not an http:// or https:// address"
                break
            except httpx.HTTPError as error:
                cause = str(error).rstrip(".") or type(error).__name__
                may_have_arrived = not isinstance(error, _NOT_DELIVERED)
            if method == "POST" and may_have_arrived:
                raise self._unconfirmed(cause)
            if pause is not None:
                self.show("no connection; trying again")
                self._wait(pause)
        message = self._hidden(f"Cannot reach the NDIF server at {self.host}: {cause}.")
        raise refusal("connection_failed", message, "Check NDIF_HOST and the connection, then run again.")

    def _unconfirmed(self, cause: str) -> TracelangError:
        """Refuses a job that may have arrived. The server cannot spot a duplicate, so a second try could run twice."""
        self.status = "not confirmed, though the server may have it"
        self._time_left()
        message = self._hidden(f"The NDIF server at {self.host} did not confirm the job: {cause}.")
        remedy = "It may be running, so it was not sent twice. Check the connection, then run again."
        return refusal("connection_failed", message, remedy)

    def _time_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            message = self._hidden(f"After {self.timeout:g} s, the job is still {self.status}.")
            raise refusal("timed_out", message, "Raise `--timeout`, or run when the server is less busy.")
        return left

    def _wait(self, seconds: float) -> None:
        time.sleep(min(seconds, self._time_left()))

    def _state(self, response: httpx.Response) -> dict[str, object]:
        said: dict[str, object] = {}
        with contextlib.suppress(ValueError, TypeError):
            said = dict(response.json())
        if response.is_success and {"id", "status"} <= said.keys():
            return said
        detail = self._hidden(str(said.get("detail") or "not an NDIF reply"))
        if response.status_code in (401, 403) or "API key" in detail:
            raise _bad_key(
                "The server does not accept this API key." if self.secret else "The server needs an API key."
            )
        if response.status_code == 400 and "version" in detail:
            raise _mismatch(detail)
        raise self._failed(f"HTTP {response.status_code}, {detail}")

    def _has_ended(self, state: dict[str, object]) -> bool:
        self.status, said = str(state["status"]).lower(), self._hidden(str(state.get("description", ""))).strip()
        if self.status != "error":
            self.show(f"{self.status}: {said}")
            return self.status == "completed"
        last = (said.splitlines() or ["it gave no reason."])[-1]
        if _OWN_FAULT.match(said):
            message = f"The server could not start the model, through a fault of its own. It says: {last}"
            remedy = "Run it again later. If it goes on failing, tell the server's operator."
            raise refusal("remote_failed", message, remedy, server_said=said)
        if _UNHOSTED.match(said):
            reason = " ".join(said.split())  # its first line is the cause, such as a family that it does not know
            message = f"The server does not host this model, at revision `{self.revision}`. It says: {reason}"
            remedy = "Give the full name of a model that it hosts, which `nnsight.status()` lists."
            raise refusal("model_unavailable", message, remedy, model=self.key)
        if _MISMATCHED.match(said) or _MISMATCHED.match(last):
            raise _mismatch(said.splitlines()[0] if _MISMATCHED.match(said) else last)
        raise self._failed(last, server_said=said)

    def _failed(self, cause: str, **facts: str) -> TracelangError:
        remedy = "Run it again. If it fails again, try a smaller document, or show this to the server's operator."
        return refusal("remote_failed", f"The job failed on the server: {cause}", remedy, None, **facts)

    def _hidden(self, text: str) -> str:
        """Removes the API key and any terminal control codes from the server's text."""
        text = text.replace(self.secret, "<key>") if self.secret else text
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def model_key(key: str, revision: str) -> str:
    """Spells a model's key as nnsight does. nnsight's own function would ask the hub first."""
    named = {"repo_id": key, "revision": None if revision == "main" else revision, "task": "text-generation"}
    return f"nnsight.modeling.transformers.TransformersModel:{json.dumps(named)}"


def _bad_key(message: str) -> TracelangError:
    return refusal("bad_api_key", message, "Set NDIF_API_KEY to a key from the server's operator.")


def _mismatch(said: str) -> TracelangError:
    remedy = "Install the versions of Python and nnsight that the server has, which `nnsight.compare()` lists."
    return refusal("version_mismatch", f"The server cannot run a job from this installation. It says: {said}", remedy)
