"""Tables that are held in memory. Their libraries are never imported here: a caller who has one has done that."""

import hashlib
import itertools
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tracelang import limits
from tracelang.compiler.inputs.tables.reader import Record, TableFile
from tracelang.errors import TracelangError, refusal

_KINDS = "Give a DataFrame, a Hugging Face dataset, a list of dicts or a dict of lists."


def by_name(tables: Mapping[str, Any] | None) -> dict[str, Any]:
    """The refs `name#train` and `name#test` become one table with splits, as a `DatasetDict` is."""
    if not isinstance(tables, Mapping | None) or not all(isinstance(ref, str) for ref in tables or {}):
        raise refusal("wrong_type", "`tables` maps refs to tables.", 'Write `tables={"prompts": frame}`.')
    found = {ref: table for ref, table in (tables or {}).items() if "#" not in ref}
    splits: dict[str, _Splits] = {}
    for ref, table in (tables or {}).items():
        name, has_split, split = ref.partition("#")
        if has_split and name in found:
            raise refusal("bad_table", f"`tables` has both `{name}` and `{ref}`.", "Give the whole, or its splits.")
        if has_split:
            splits.setdefault(name, _Splits())[split] = table
    return found | splits


class _Splits(dict[str, Any]):
    pass


def table_file(name: str, table: Any) -> TableFile:
    records = _records(name, table)
    if not records:
        raise refusal("bad_table", f"The table `{name}` has no rows.", "Add at least one.")
    digest = hashlib.sha256()
    for record in records:
        digest.update(ascii(record).encode())
    return TableFile(Path(f"<{name}>"), digest.hexdigest(), tuple(records))


def _is(value: Any, module: str, *names: str) -> bool:
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def _records(name: str, table: Any) -> list[Record]:
    if isinstance(table, _Splits) or _is(table, "datasets", "DatasetDict", "IterableDatasetDict"):
        found = [_in_split(name, row, str(split)) for split, part in table.items() for row in _records(name, part)]
    else:
        rows = itertools.islice(_rows(name, table), limits.TABLE_ROWS.most + 1)
        found = [_record(name, at, row) for at, row in enumerate(rows)]
    limits.TABLE_ROWS.check(len(found))
    return found


def _in_split(name: str, row: Record, split: str) -> Record:
    if row.get("split") not in (None, split):
        message = f"A row of `{name}#{split}` has `{row['split']}` in its own `split` column."
        raise refusal("bad_table", message, "Rename that column, or give the table whole.")
    return row | {"split": split}


def _rows(name: str, table: Any) -> Iterable[Any]:
    if _is(table, "pandas", "DataFrame"):
        named = [each for each in table.index.names if each is not None and each not in table.columns]
        table = table.reset_index(named) if named else table
        if not table.columns.is_unique:
            twice = table.columns[table.columns.duplicated()][0]
            raise refusal("bad_table", f"The table `{name}` has the column `{twice}` twice.", "Rename one.")
        return list(table.to_dict("records"))
    if _is(table, "datasets", "Dataset", "IterableDataset"):
        # A transform is part of the data. Any other format only converts it, or hides some columns.
        transformed = getattr(table, "format", {}).get("type") == "custom"
        return (row for row in (table if transformed else table.with_format(None)))
    if _is(table, "pyarrow", "Table"):
        return list(table.to_pylist())
    if isinstance(table, Mapping):
        columns = _cell(table)
        if not all(isinstance(each, list) for each in columns.values()) or len(set(map(len, columns.values()))) > 1:
            raise _unreadable(name, "its columns are not lists of one length")
        return [dict(zip(columns, row)) for row in zip(*columns.values())]
    if not isinstance(table, Iterable):
        raise _unreadable(name, f"it is a `{type(table).__name__}`")
    return table


def _record(name: str, at: int, row: Any) -> Record:
    if not isinstance(row, Mapping):
        raise _unreadable(name, f"row {at} is a `{type(row).__name__}`, not a dict")
    return dict(_cell(row))


def _cell(value: Any) -> Any:
    """A copy in the types that a JSON table has, with None for each library's mark of an empty cell."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, Mapping):
        return {str(key): _cell(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [_cell(each) for each in value]
    if hasattr(value, "tolist"):
        return _cell(value.tolist())
    if "pandas" in sys.modules and any(value is getattr(sys.modules["pandas"], mark) for mark in ("NA", "NaT")):
        return None
    return None if isinstance(value, float) and math.isnan(value) else value


def _unreadable(name: str, cause: str) -> TracelangError:
    return refusal("bad_table", f"Cannot read the table `{name}`: {cause}.", _KINDS)
