"""Finding and reading tables and documents, as people save them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tracelang.compiler.compilation import compile_document
from tracelang.compiler.inputs.tables import find_table, read_table, search_folders
from tracelang.errors import DataError

RECORDS = [{"prompt": " café, “x”; y", "answer": "007"}, {"prompt": 'a "b"\nc', "answer": ""}]
CSV = 'prompt,answer\n" café, “x”; y",007\n"a ""b""\nc",\n'
LINES = "\n".join(json.dumps(record) for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV.encode()),
        ("t.csv", CSV.encode("utf-8-sig")),
        ("t.csv", CSV.encode("utf-16")),
        ("t.csv", CSV.encode("cp1252")),
        ("t.csv", b"Final results\n\n" + CSV.encode() + b",\n\n"),
        ("t.csv", 'prompt;answer\r\n" café, “x”; y";007\r\n"a ""b""\nc";\r\n'.encode()),
        ("t.tsv", ' prompt \tanswer\n café, “x”; y\t007\n"a ""b""\nc"\t\n'.encode()),
        ("t.json", json.dumps(RECORDS).encode("utf-16")),
        ("t.json", LINES.encode()),
        ("t.jsonl", (LINES + "\r\n\r\n").encode()),
    ],
)
def test_text_stays_as_typed(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_table(tmp_path / name).records) == RECORDS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "t.parquet")
    assert list(read_table(tmp_path / "t.parquet").records) == RECORDS


def test_one_column_may_hold_other_delimiters(tmp_path):
    (tmp_path / "t.csv").write_text("prompt\na; b\nc; d\n")
    assert [record["prompt"] for record in read_table(tmp_path / "t.csv").records] == ["a; b", "c; d"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "a,b\n1,2\n1,2,3\n", "line 3 has 3 cells"),
        ("t.csv", "prompt\nHello, world\n", "line 2 has 2 cells"),
        ("t.csv", 'a,b\n"1,2\n', "quote"),
        ("t.csv", "a,a\n1,2\n", "`a` twice"),
        ("t.csv", "a,b\n", "no rows"),
        ("t.json", '[{"a": 1},]', "trailing comma"),
        ("t.json", '[{"a": 1} // note\n]', "comments"),
        ("t.json", '[{"a": 1, "a": 2}]', "`a` twice"),
        ("t.json", "[1]", "not an object"),
        ("t.parquet", "a,b", "Parquet"),
    ],
)
def test_a_damaged_table_names_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=cause):
        read_table(tmp_path / name)


def test_the_nearest_table_wins(tmp_path):
    deep = tmp_path / "a" / "b"
    for folder in (tmp_path / "data", deep / "data", deep):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "t.csv").write_text("a\n1\n")
        assert find_table("t", search_folders(deep, None)) == folder / "t.csv"
    assert find_table("t", search_folders(deep, tmp_path / "data")) == tmp_path / "data" / "t.csv"


def test_fields_numbers_and_ids(lab):
    (lab.folder / "t.json").write_text('[{"example_id": "q7", "Odd Name": {"list": [7.0]}}]')
    got = lab.run('save x=data("t")["odd name"].list[0] to "x.json"')
    assert [(row["example_id"], row["value"]) for row in got.table()] == [("q7", "7")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_documents_in_other_encodings(lab, encoding):
    path = lab.write('save x=entropy(run("café")) to "x.json"')
    digest = compile_document(path).checked.produced_by
    path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    assert compile_document(path).checked.produced_by == digest
