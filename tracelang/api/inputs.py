"""A compilation's inputs, some of which the caller holds in memory."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracelang.api.documents import UNNAMED_MODEL
from tracelang.api.tables import table_file
from tracelang.compiler.inputs.checkpoints.ask_transformers import describe, tokenizer_fields
from tracelang.compiler.inputs.checkpoints.files import Checkpoint, find_checkpoint
from tracelang.compiler.inputs.checkpoints.tokenizer import Tokenizer
from tracelang.compiler.inputs.documents import Source
from tracelang.compiler.inputs.tables.reader import TableFile, read_table
from tracelang.compiler.sources import Inputs
from tracelang.errors import TracelangError, refusal, suggest
from tracelang.models.facts import ModelFacts

if TYPE_CHECKING:
    from tracelang.api.given_model import GivenModel


@dataclass(frozen=True)
class _Altered(Checkpoint):
    """Its files alone do not say what runs."""

    digest: Callable[[], str]

    def identity(self) -> str:
        return self.digest()


class GivenInputs(Inputs):
    def __init__(
        self,
        document: Source,
        tables: dict[str, Any],
        model: GivenModel | None,
        tokenizer: Any,
        data_root: Path | None,
        engine: str,
    ):
        super().__init__(data_root, engine)
        self.document, self.tables, self.given = document, tables, model
        self._tokenizer = None if tokenizer is None else describe_tokenizer(tokenizer)
        self._read: dict[str, TableFile] = {}

    @property
    def unread_tables(self) -> list[str]:
        return [name for name in self.tables if name not in self._read]

    def source(self, path: Path) -> Source:
        return self.document if path == self.document.path else super().source(path)

    def table(self, name: str, beside: Path, encoding: str | None = None) -> TableFile:
        if name in self.tables:
            if isinstance(self.tables[name], str | os.PathLike):
                self._read[name] = read_table(Path(self.tables[name]), encoding)
            elif name not in self._read:  # an iterator can be read only once
                self._read[name] = table_file(name, self.tables[name])
            return self._read[name]
        try:
            return super().table(name, beside, encoding)
        except TracelangError as error:
            if error.fields["code"] == "data_not_found":
                otherwise = f"{error.fields['remedy']} From Python, `tables` can also hold it."
                error.fields["remedy"] = suggest(name, self.tables, otherwise)
            raise

    def checkpoint(self, key: str, revision: str, beside: Path) -> Checkpoint:
        if self.given is not None:
            self._tokenizer = self._tokenizer or _tokenizer_for(self.given, key, revision, beside)
            return _Altered(self.given.key, Path(), None, lambda: self._given_identity)
        stored = super().checkpoint(key, revision, beside)
        if self._tokenizer is None or _essence(self._tokenizer) == _essence(describe(stored)):
            return stored
        return _Altered(stored.key, stored.folder, stored.commit, lambda: self._with_tokenizer(stored.identity()))

    def model(self, checkpoint: Checkpoint) -> tuple[ModelFacts, Tokenizer]:
        if self._tokenizer is None:
            return super().model(checkpoint)
        if self.given is None:
            return super().model(checkpoint)[0], Tokenizer(describe(checkpoint) | self._tokenizer)
        return self.given.facts, Tokenizer(self._tokenizer | self.given.description)

    @cached_property
    def _given_identity(self) -> str:
        return self._with_tokenizer(self.given.digest() if self.given else "")

    def _with_tokenizer(self, model_identity: str) -> str:
        return hashlib.sha256((model_identity + _essence(self._tokenizer or {})).encode()).hexdigest()


_TOKENIZER_KEYS = ("tokenizer", "split_special_tokens", "special_tokens", "chat_template")
_SAMPLE = "The  Cat's 12 naïve dogs,\n東京 and <b>."


def describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """As it is now, with any tokens, template or settings that were changed since it was loaded."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        message = f"`tokenizer` is a `{type(tokenizer).__name__}`, not one of transformers' fast tokenizers."
        raise refusal("bad_tokenizer", message, "Pass what `AutoTokenizer.from_pretrained` returns.")
    description = tokenizer_fields(tokenizer)
    ours = Tokenizer(description | {"generation": {}, "config": {}}).encode([_SAMPLE], special_tokens=True, bos=None)
    if list(ours[0].ids) != tokenizer(_SAMPLE)["input_ids"]:
        message = f"`{type(tokenizer).__name__}` changes text or tokens in Python code of its own, which is not run."
        raise refusal("bad_tokenizer", message, "Tokenize the prompts yourself, and pass them through `ids(…)`.")
    return description


def _essence(description: dict[str, Any]) -> str:
    """Padding and truncation are left over from the last call, and are never applied."""
    backend = json.loads(description["tokenizer"]) | {"padding": None, "truncation": None}
    if merges := backend["model"].get("merges"):  # a checkpoint's answer has each as "a b"
        backend["model"]["merges"] = [each.split(" ") if isinstance(each, str) else each for each in merges]
    return json.dumps({key: description[key] for key in _TOKENIZER_KEYS} | {"tokenizer": backend}, sort_keys=True)


def _tokenizer_for(given: GivenModel, key: str, revision: str, beside: Path) -> dict[str, Any]:
    """That of the checkpoint which the model was loaded from, or else of the one that the document names."""
    from tracelang.api.origin import possible_revisions  # it imports torch

    cause = "it was not loaded from a checkpoint that has one"
    places = (given.origin, possible_revisions(given, key, revision), Path()), (key, [revision], beside)
    for name, revisions, folder in (place for place in places if place[0] not in ("", UNNAMED_MODEL)):
        try:
            stored, *others = (describe(find_checkpoint(name, each, folder)) for each in revisions)
        except TracelangError as error:
            if error.fields["code"] == "model_unavailable":  # it may well have one, and another would be a guess
                cause = f"the files of `{name}` are not to be had"
                break
            continue
        theirs, ours = (
            f"{config['model_type']} with {config['vocab_size']:,} tokens"
            for config in (stored["config"], given.description["config"])
        )
        if any(_essence(each) != _essence(stored) for each in others):
            cause = f"the download cache has revisions of `{name}` with different tokenizers, and it may be any of them"
        elif theirs != ours:
            cause = f"it is a {ours}, and `{name}` is a {theirs}"
        else:
            return {field: stored[field] for field in _TOKENIZER_KEYS}
        break
    raise refusal("bad_tokenizer", f"Cannot tell which tokenizer `model` needs: {cause}.", "Pass `tokenizer=` too.")
