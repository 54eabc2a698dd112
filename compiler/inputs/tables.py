"""Finds a table by its ref, and reads its rows. Text stays exactly as typed."""

import hashlib
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracelang.compiler.inputs.delimited import read_delimited
from tracelang.compiler.inputs.text import decode
from tracelang.errors import listing, refusal, suggest
from tracelang.grammar import limits

EXTENSIONS = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
Record = dict[str, Any]


@dataclass(frozen=True)
class TableFile:
    path: Path
    digest: str
    records: tuple[Record, ...]


def search_folders(document_folder: Path, data_root: Path | None) -> list[Path]:
    if data_root is not None:
        return [data_root]
    folder = document_folder.absolute()
    return [folder, *(above / "data" for above in (folder, *folder.parents)), Path("documents/data")]


def find_table(name: str, folders: list[Path]) -> Path:
    has_extension = Path(name).suffix.lower() in EXTENSIONS
    names = [name] if has_extension else [name + extension for extension in EXTENSIONS]
    for folder in folders:
        found = [folder / candidate for candidate in names if os.path.isfile(folder / candidate)]
        if len(found) > 1:
            message = f"The ref `{name}` could be {listing(path.name for path in found)}."
            raise refusal("bad_table", message, "Add the extension of the one that you mean.")
        if found:
            return found[0]
    nearby = [
        str(Path(name).with_name(path.stem))
        for folder in folders
        if Path(name).name and os.path.isdir((folder / name).parent)
        for path in (folder / name).parent.glob("*")
        if path.suffix in EXTENSIONS
    ]
    advice = f"Put a {'/'.join(EXTENSIONS)} file beside the document or in a data/ folder, or pass --data-root."
    raise refusal("data_not_found", f"There is no table `{name}`.", suggest(name, nearby, advice), ref=name)


def read_table(path: Path) -> TableFile:
    try:
        content = path.read_bytes()
        records = _records(content, path.suffix.lower())
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        remedy = "Mend the file. A table is a JSON array of objects, JSON Lines, CSV or TSV with a header, or Parquet."
        raise refusal("bad_table", f"Cannot read {path.name}: {cause}.", remedy) from None
    if not records:
        raise refusal("bad_table", f"{path.name} has no rows.", "Add at least one.")
    limits.TABLE_ROWS.check(len(records))
    return TableFile(path, hashlib.sha256(content).hexdigest(), tuple(records))


def _records(content: bytes, extension: str) -> list[Record]:
    if extension == ".parquet":
        return _parquet(content)
    text = decode(content)
    if extension in (".csv", ".tsv"):
        return read_delimited(text, "\t" if extension == ".tsv" else ",")
    values = _json_values(text)
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise ValueError(f"row {index} is not an object")
    return records


def _json_values(text: str) -> list[Any]:
    """Every JSON value in the text, so that an array and JSON Lines both open under either extension."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, parse_constant=_constant)
    values: list[Any] = []
    at = 0
    while True:
        while at < len(text) and text[at].isspace():
            at += 1
        if at == len(text):
            return values
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}, column {error.colno}: {_json_fault(error)}") from None
        values.append(value)


def _json_fault(error: json.JSONDecodeError) -> str:
    here, before = error.doc[error.pos : error.pos + 2], error.doc[: error.pos].rstrip()
    if here[:1] in ("]", "}") and before.endswith(","):
        return "JSON allows no trailing comma"
    if here in ("//", "/*") or here.startswith("#"):
        return "JSON allows no comments"
    if here[:1] in ("'", "“", "”"):
        return 'JSON strings take straight double quotes (")'
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)  # NaN is how pandas writes an empty cell


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"a row has the key `{next(key for key in keys if keys.count(key) > 1)}` twice")
    return record


def _parquet(content: bytes) -> list[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        records: list[Record] = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read().to_pylist()
    except pyarrow.ArrowException:
        raise ValueError("it is not a whole Parquet file") from None
    return records
