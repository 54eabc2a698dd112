"""Says which of a commit's files the download cache lacks, and why a download failed.

A snapshot is the folder `snapshots/COMMIT` of a repository in the cache. Beside it, the hub's client lists the
commit's files in `trees/COMMIT.json`, and marks each file that the hub did not have in `.no_exist/COMMIT`.
"""

import contextlib
import errno
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tracelang.errors import TracelangError, refusal

_FULL = (errno.ENOSPC, errno.EDQUOT)
_STORAGE = (*_FULL, errno.EROFS, errno.EFBIG)
_LONGEST_QUOTE = 200


def not_fetched(snapshot: Path, names: Iterable[str]) -> list[str]:
    """Returns the names that the snapshot lacks, leaving out those that the commit is known to lack too."""
    lacking = [name for name in names if not any(map(os.path.isfile, (snapshot / name, _mark(snapshot, name))))]
    listed = listed_files(snapshot) if lacking else None
    return [name for name in lacking if listed is None or name in listed]


def listed_files(snapshot: Path) -> frozenset[str] | None:
    """Returns all the commit's files, if the cache has their list."""
    try:
        tree = json.loads((snapshot.parent.parent / "trees" / f"{snapshot.name}.json").read_bytes())
        return frozenset(tree["files"]) if tree["format_version"] == 1 else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def mark_as_absent(snapshot: Path, names: Iterable[str]) -> None:
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        for name in names:
            _mark(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
            _mark(snapshot, name).touch()


def _mark(snapshot: Path, name: str) -> Path:
    return snapshot.parent.parent / ".no_exist" / snapshot.name / name


def not_cached(key: str, revision: str, lacking: str | None = None) -> str:
    """Begins a refusal's message. `lacking` names the missing files, if the cache has others of the same commit."""
    named = f"`{key}`" if revision == "main" else f"`{key}` at revision `{revision}`"
    return f"The download cache lacks {lacking} of {named}" if lacking else f"{named} is not in the download cache"


def hub_refusal(error: Exception, key: str, revision: str, lacking: str | None = None) -> TracelangError:
    """Turns a failed download into a refusal. The client wraps most causes in one error, so this looks inside."""
    from huggingface_hub import errors

    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, errors.GatedRepoError):
            remedy = f"Accept its terms at https://huggingface.co/{key}, then run `hf auth login`."
            return refusal("model_unavailable", f"`{key}` is gated.", remedy)
        if isinstance(cause, errors.RevisionNotFoundError):
            remedy = "Name one of its branches, tags or commits, or leave `revision` out."
            return refusal("model_not_found", f"`{key}` has no revision `{revision}`.", remedy)
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            remedy = "Check the spelling. For a private model, run `hf auth login`."
            return refusal("model_not_found", f"There is no folder `{key}`, and the hub has no such model.", remedy)
        if fault := _storage_fault(cause):
            remedy = "Free some space, or point HF_HOME at another folder."
            return refusal("model_unavailable", f"Cannot store `{key}`: {fault}.", remedy)
    start = not_cached(key, revision, lacking)
    for cause in causes:
        if isinstance(cause, errors.OfflineModeIsEnabled):
            remedy = "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or name a local folder."
            return refusal("model_unavailable", f"{start}, and offline mode is on.", remedy)
        if isinstance(cause, errors.HfHubHTTPError):
            status, said = cause.response.status_code, _quoted(cause.server_message or "")
            meaning, remedy = _meaning(status, key)
            message = f"{start}, and the hub {meaning} (HTTP {status}{said and f': {said}'})."
            return refusal("model_unavailable", message, remedy, status=status)
    said = _quoted(str(causes[-1])) or type(causes[-1]).__name__
    remedy = "Check the key and the connection, or name a local folder."
    return refusal("model_unavailable", f"{start}, and the hub did not give it ({said}).", remedy)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _storage_fault(error: BaseException) -> str | None:
    """Returns the system's text for a storage error. A failed write names no file, and Xet gives only text."""
    if isinstance(error, OSError) and error.errno is not None and (error.filename or error.errno in _STORAGE):
        return error.strerror
    return next((os.strerror(code) for code in _FULL if os.strerror(code) in str(error)), None)


def _meaning(status: int, key: str) -> tuple[str, str]:
    if status == 401:
        return "does not accept the token", "Run `hf auth login` again, and correct or unset HF_TOKEN."
    if status == 403:
        remedy = f"Check https://huggingface.co/{key}, and that the token may read gated and private repositories."
        return "denies access", remedy
    if status == 429:
        return "is limiting requests", "Wait a few minutes. The limit is higher after `hf auth login`."
    if status >= 500:
        return "is out of service", "Try again later."
    return "refuses the request", "Check the key, the revision and HF_ENDPOINT, or name a local folder."


def _quoted(text: str) -> str:
    return (text.strip().splitlines() or [""])[0][:_LONGEST_QUOTE].rstrip(".")
