"""Finds a checkpoint's files, in a local folder or on the hub. A cached one needs no network."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from tracelang.errors import TracelangError, refusal

# What describes a model without its weights.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_KEY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_may_download = ContextVar("may_download", default=True)


@dataclass(frozen=True)
class Checkpoint:
    key: str
    folder: Path
    commit: str | None  # None for a local folder

    def __post_init__(self) -> None:
        # transformers would apply it or not, according to whether peft is installed, and no digest would show it.
        if os.path.isfile(self.folder / "adapter_config.json"):
            remedy = "Save the merged model in a folder of its own, or pass the PEFT model to `tracelang.run`."
            raise refusal("bad_checkpoint", f"`{self.key}` holds a PEFT adapter beside its model.", remedy)

    def identity(self) -> str:
        """The hub's commit, or for a local folder, a digest of its files."""
        if self.commit is not None:
            return self.commit
        digest = hashlib.sha256()
        for path in self.files():
            with path.open("rb") as file:
                digest.update(
                    path.relative_to(self.folder).as_posix().encode() + hashlib.file_digest(file, "sha256").digest()
                )
        return digest.hexdigest()

    def files(self) -> list[Path]:
        """Those that describe the model, then its weights."""
        paths = (self.folder / name for name in (*DESCRIPTION_FILES, *self._weight_files()))
        return [path for path in paths if path.is_file()]

    def fetch_weights(self) -> None:
        if self.commit is not None and not self._has_weights():
            download(self.key, self.commit, [_WEIGHTS, WEIGHTS_INDEX])
            download(self.key, self.commit, self._weight_files())
        if not self._has_weights():
            raise refusal(
                "bad_checkpoint",
                f"`{self.key}` has no whole set of safetensors weights, and a pickle could run any code.",
                "Name a `revision=` that has them, or save the model to a folder with `save_pretrained`.",
            )

    def _has_weights(self) -> bool:
        return all((self.folder / name).is_file() for name in self._weight_files())

    def _weight_files(self) -> list[str]:
        try:
            if not (self.folder / _WEIGHTS).is_file():
                return sorted(set(json.loads((self.folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values()))
        except (OSError, ValueError, KeyError):
            pass  # `fetch_weights` reports the single file as missing
        return [_WEIGHTS]


def cache_home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    return Path(os.environ.get("HF_HOME", default)).expanduser()


def find_checkpoint(key: str, revision: str, beside: Path) -> Checkpoint:
    local = Path(os.path.expanduser(key))
    for folder in (beside / local, local):
        if key and os.path.isfile(folder / "config.json"):
            return Checkpoint(key, folder, None)
    if not _HUB_KEY.fullmatch(key) or ("/" in key and os.path.isdir(beside / local)):
        remedy = 'Name a hub model, such as "openai-community/gpt2", or a folder written by `save_pretrained`.'
        raise refusal("model_not_found", f"`{key}` is not a hub key, or a folder with a config.json.", remedy)
    folder = cached_snapshot(key, revision)
    if not _describes_a_model(folder):
        folder = download(key, revision, list(DESCRIPTION_FILES))
    return Checkpoint(key, folder, folder.name)


def cached_snapshot(key: str, revision: str) -> Path:
    """Where the cache would hold it. Reading the documented layout spares the hub client's import time."""
    cache = Path(os.environ.get("HF_HUB_CACHE", cache_home() / "hub")).expanduser()
    repository = cache / f"models--{key.replace('/', '--')}"
    reference = repository / "refs" / revision
    return repository / "snapshots" / (reference.read_text().strip() if os.path.isfile(reference) else revision)


def _describes_a_model(folder: Path) -> bool:
    whole = all(os.path.isfile(folder / name) for name in ("config.json", "tokenizer_config.json"))
    return whole and any(os.path.isfile(folder / name) for name in ("tokenizer.json", "tokenizer.model", "merges.txt"))


@contextlib.contextmanager
def without_downloads() -> Iterator[None]:
    """For a caller that cannot wait: whatever is not in the cache, a model or an SAE, is refused at once."""
    before = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(before)


def download(key: str, revision: str, names: list[str]) -> Path:
    if not _may_download.get():
        remedy = "Run `tracelang validate` on the document once, to download it."
        message = f"`{key}` is not in the download cache, so what needs it is not checked."
        raise refusal("model_unavailable", message, remedy, key=key)

    import huggingface_hub
    from huggingface_hub.utils import logging, tqdm

    class OnTerminalOnly(tqdm):  # type: ignore[misc]
        def __init__(self, *args: object, **options: object):
            super().__init__(*args, **(options | {"disable": not os.isatty(2)}))

    logging.set_verbosity_error()
    try:
        return Path(
            huggingface_hub.snapshot_download(key, revision=revision, allow_patterns=names, tqdm_class=OnTerminalOnly)
        )
    except Exception as error:  # the client raises its own errors, httpx's and the system's
        raise _hub_refusal(error, key, revision) from error


def _hub_refusal(error: Exception, key: str, revision: str) -> TracelangError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        remedy = f"Accept its terms at https://huggingface.co/{key}, then run `hf auth login`."
        return refusal("model_unavailable", f"`{key}` is gated.", remedy)
    if isinstance(error, errors.RevisionNotFoundError):
        remedy = "Name one of its branches, tags or commits, or leave `revision` out."
        return refusal("model_not_found", f"`{key}` has no revision `{revision}`.", remedy)
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        remedy = "Check the spelling. For a private model, run `hf auth login`."
        return refusal("model_not_found", f"There is no folder `{key}`, and the hub has no such model.", remedy)
    if isinstance(error, OSError) and error.errno is not None and error.filename:
        remedy = "Free some space, or point HF_HOME at another folder."
        return refusal("model_unavailable", f"Cannot store `{key}`: {error.strerror}.", remedy)
    return refusal(
        "model_unavailable",
        f"`{key}` is not in the download cache, and the hub did not give it.",
        "Check the key and the connection, unset HF_HUB_OFFLINE if it is set, or name a local folder.",
    )
