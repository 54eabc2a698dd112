"""What a run records about itself. None of it names a host, a time or an absolute path."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from tracelang import compiler, grammar, ir, models, ops, runtime, stdlib
from tracelang.driver.compiled import CompiledDocument
from tracelang.driver.options import RunOptions
from tracelang.errors import Diagnostic, warning

# What an executor reports: its "dtype", "versions", "devices", and "differences" from what the document asks for.
Served = dict[str, Any]

_LIBRARIES = ("torch", "transformers", "tokenizers", "nnsight", "nnterp")
_VERSIONS = ("tracelang", "torch", "transformers", "tokenizers", "safetensors", "pydantic")


def differences(served: Sequence[Served]) -> list[Diagnostic]:
    """Warns of each way that a server differed from the document. The cache keeps these, so later runs warn too."""
    found = dict.fromkeys((message, remedy) for each in served for message, remedy in each["differences"])
    return [warning("served_differently", message, remedy).diagnostic for message, remedy in found]


def stamp(compiled: CompiledDocument, options: RunOptions) -> dict[str, str]:
    """Gives the provenance that is written into each saved file."""
    return {
        "produced_by": compiled.produced_by,
        "model_key": _portable(compiled.checkpoint.key),
        "model_revision": compiled.ctx.model_identity(),
        "model_dtype": compiled.ctx.options.dtype,
        "engine": options.engine,
    }


def cache_context(compiled: CompiledDocument, options: RunOptions) -> tuple[object, ...]:
    """Lists what a cached result depends on besides its graph. The device and batch size change only rounding."""
    model = (compiled.ctx.model_identity(), compiled.ctx.options.dtype, compiled.ctx.options.attn)
    return *model, options.engine, compiled.optimizing, code_digest(), library_versions()


@cache
def library_versions() -> tuple[str, ...]:
    return tuple(metadata.version(name).partition("+")[0] for name in _LIBRARIES)


def _portable(path: str) -> str:
    """Shortens an absolute path to its last part, so that a record is the same on every machine."""
    bare = path.strip('"')
    return f"…/{Path(bare).name}" if Path(bare).is_absolute() else path


def record(compiled: CompiledDocument, options: RunOptions, served: Sequence[Served]) -> dict[str, object]:
    """Gives the contents of `run.json`."""
    return {
        "engine": options.engine,
        "remote": options.engine == "ndif",
        "batch_size": options.batch_size,
        "optimized": compiled.optimizing,
        "versions": {name: metadata.version(name) for name in _VERSIONS}
        | {name: version for each in served for name, version in each["versions"].items()},
        "tracelang": code_digest(),
        "served_dtype": ", ".join(sorted({each["dtype"] for each in served})) or None,
        "devices": sorted({name for each in served for name in each.get("devices", ())}),
        "model": {
            "key": _portable(compiled.checkpoint.key),
            "revision": compiled.ctx.options.revision,
            "commit": compiled.ctx.model_identity(),
        },
        "tables": {_portable(ref): digest for ref, (_, digest) in sorted(compiled.ctx.notes.files.items())},
        "set": {name: _portable(text) for name, text in compiled.overrides.items()},
        "produced_by": compiled.produced_by,
    }


@cache  # a long-lived process goes on running the code that it imported, whatever happens to the files
def code_digest() -> str:
    """Hashes Tracelang's own source. A checkout and an installed wheel give the same digest."""
    roots = {
        f"{package.__name__.rpartition('.')[2]}/": Path(package.__path__[0])
        for package in (compiler, grammar, ir, models, ops, runtime, stdlib)
    }
    files = {
        prefix + path.relative_to(root).as_posix(): path
        for prefix, root in (roots | {"": Path(__file__).parents[1]}).items()
        for path in root.rglob("*")
        if path.suffix in (".py", ".lark", ".tl", ".json", ".jinja", ".css", ".js")
    }
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + hashlib.sha256(files[name].read_bytes()).digest())
    return digest.hexdigest()
