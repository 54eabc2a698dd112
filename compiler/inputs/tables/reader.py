"""Finds a table by its ref, and reads its rows. Text stays exactly as typed."""

import hashlib
import io
import os
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tracelang import limits
from tracelang.compiler.inputs.tables.delimited import read_delimited
from tracelang.compiler.inputs.tables.json_rows import read_json_rows
from tracelang.compiler.inputs.tables.sheets import read_sheet
from tracelang.compiler.inputs.text import ASSUMED, EncodingError, check_encoding, decode, encoding_of
from tracelang.errors import TracelangError, listing, refusal, suggest

_FIRST_CHOICE = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
EXTENSIONS = (*_FIRST_CHOICE, ".xlsx")
_OTHER_SPREADSHEETS = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers")
_NOT_TEXT = (".parquet", ".xlsx")
NAME_THE_ENCODING = (
    'Save it as UTF-8, or name its encoding: `data(…, encoding="cp1251")`, or `tracelang data --encoding`.'
)
Record = dict[str, object]


@dataclass(frozen=True)
class TableFile:
    path: Path
    digest: str
    records: tuple[Record, ...]
    is_encoding_assumed: bool = False


def search_folders(document_folder: Path, data_root: Path | None) -> list[Path]:
    if data_root is not None:
        return [data_root]
    folder = document_folder.absolute()
    return [folder, *(above / "data" for above in (folder, *folder.parents)), Path("documents/data")]


def find_table(name: str, folders: list[Path]) -> Path:
    """Finds a table's file. A workbook is the last choice, since one often lies beside its own CSV export."""
    has_extension = Path(name).suffix.lower() in _FIRST_CHOICE
    names = [name] if has_extension else [name + extension for extension in _FIRST_CHOICE]
    for folder in folders:
        if found := [folder / candidate for candidate in names if os.path.isfile(folder / candidate)]:
            return _only(name, found)
    nearby = [_files_in((folder / name).parent) for folder in folders if Path(name).name]
    for extensions in (_FIRST_CHOICE, (".xlsx",), _OTHER_SPREADSHEETS):
        for files in nearby:
            if found := [path for path in files if path.suffix.lower() in extensions and _is_called(path, name)]:
                return _only(name, found)
    known = [
        str(Path(name).parent / path.stem) for files in nearby for path in files if path.suffix.lower() in EXTENSIONS
    ]
    advice = f"Put a {'/'.join(EXTENSIONS)} file beside the document or in a data/ folder, or pass --data-root."
    raise refusal("data_not_found", f"There is no table `{name}`.", suggest(name, known, advice), ref=name)


def _files_in(folder: Path) -> list[Path]:
    with suppress(OSError, ValueError):
        return sorted(path for path in folder.iterdir() if os.path.isfile(path))
    return []


def _is_called(path: Path, name: str) -> bool:
    """Compares names loosely: Windows may capitalize the extension, and macOS may split off an accent."""
    spellings = (path.stem, path.name, path.stem + path.suffix.lower())
    return unicodedata.normalize("NFC", Path(name).name) in (unicodedata.normalize("NFC", each) for each in spellings)


def _only(name: str, found: list[Path]) -> Path:
    if len(found) > 1:
        message = f"The ref `{name}` could be {listing(path.name for path in found)}."
        raise refusal("bad_table", message, "Add the extension of the one that you mean.")
    return found[0]


def read_table(path: Path, encoding: str | None = None) -> TableFile:
    extension = path.suffix.lower()
    if encoding is not None:
        check_encoding(encoding)
        if extension in _NOT_TEXT:
            raise refusal("bad_table", f"{path.name} is not a text file, so it takes no encoding.", "Name none.")
    try:
        with limits.enforced():
            limits.check_memory(4 * path.stat().st_size)  # as bytes, as text and as cells
            content = path.read_bytes()
            records = _records(content, extension, encoding)
            is_assumed = encoding is None and extension not in _NOT_TEXT and encoding_of(content) == ASSUMED
    except TracelangError:
        raise
    except MemoryError:  # the budget is only an estimate
        message = f"{path.name} does not fit in the memory that this process may use."
        raise refusal("limit_exceeded", message, "Save just the rows and columns that you need.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        remedy = "Mend the file. A table is a JSON array of objects, JSON Lines, CSV or TSV with a header, or Parquet."
        if isinstance(error, EncodingError):
            remedy = NAME_THE_ENCODING
        elif extension == ".xlsx":
            remedy = "Mend the workbook, or save the table's sheet as CSV."
        raise refusal("bad_table", f"Cannot read {path.name}: {cause}.", remedy) from None
    if not records:
        raise refusal("bad_table", f"{path.name} has no rows.", "Add at least one.")
    limits.TABLE_ROWS.check(len(records))
    return TableFile(path, hashlib.sha256(content).hexdigest(), tuple(records), is_assumed)


def _records(content: bytes, extension: str, encoding: str | None) -> list[Record]:
    if extension == ".parquet":
        return _parquet(content)
    if extension == ".xlsx":
        return read_sheet(content)
    if extension in _OTHER_SPREADSHEETS or content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is a spreadsheet program's own file; save it from there as .xlsx or CSV")
    text = decode(content, encoding)
    if text.startswith("```"):
        raise ValueError("line 1 is a Markdown code fence; keep only what is between the fences")
    if extension in (".csv", ".tsv"):
        return read_delimited(text, "\t" if extension == ".tsv" else ",")
    return read_json_rows(text)


def _parquet(content: bytes) -> list[Record]:
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own pool reserves 1 GiB of address space
    import pyarrow
    import pyarrow.parquet

    records: list[Record] = []
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        about = file.metadata
        limits.TABLE_ROWS.check(about.num_rows)
        groups = [about.row_group(at) for at in range(about.num_row_groups)]
        values = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
        limits.check_memory(200 * about.num_rows + 40 * values + sum(group.total_byte_size for group in groups))
        # A text that repeats is stored once, so the true size shows only as the rows are unpacked.
        for batch in file.iter_batches(batch_size=256, use_threads=False):
            limits.check_memory(2 * batch.nbytes)
            records += batch.to_pylist()
    except (TracelangError, MemoryError):
        raise
    except (pyarrow.ArrowException, OSError, OverflowError, KeyError):
        raise ValueError("it is not a whole Parquet file") from None
    return records
