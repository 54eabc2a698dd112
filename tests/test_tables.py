"""Finding and reading tables and documents, as people save them."""

import datetime
import json
import re
import zipfile

import json_documents
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import tracelang
from tracelang.compiler.inputs.tables.reader import find_table, read_table, search_folders
from tracelang.driver.compilation import compile_document
from tracelang.errors import DataError, TracelangError
from tracelang.lsp.project import EditorInputs, Project
from tracelang.lsp.text import Text

RECORDS = [{"prompt": " café, “x”; y", "answer": "007"}, {"prompt": 'a "b"\nc', "answer": ""}]
CSV = 'prompt,answer\n" café, “x”; y",007\n"a ""b""\nc",\n'
LINES = "\n".join(json.dumps(record) for record in RECORDS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV.encode()),
        ("t.csv", CSV.encode("utf-8-sig")),
        ("t.csv", CSV.encode("utf-16")),
        ("t.csv", CSV.encode("utf-16-le")),
        ("t.csv", CSV.encode("utf-16-be")),
        ("t.csv", CSV.encode("utf-32")),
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
    digest = compile_document(path).compiled.produced_by
    path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    compiled = compile_document(path).compiled
    assert compiled.produced_by == digest
    assert [(each.code, each.span[1:3]) for each in compiled.warnings] == [("assumed_encoding", (2, 24))] * (
        encoding == "cp1252"
    )


HEADER, BODY = "prompt,answer,n\n", "the cat, Ann,1.5\na dog,Bob,2\n"
CLEAN = [{"prompt": "the cat", "answer": " Ann", "n": "1.5"}, {"prompt": "a dog", "answer": "Bob", "n": "2"}]


def rows_of(folder, text, name="t.csv"):
    (folder / name).write_text(text, encoding="utf-8")
    return list(read_table(folder / name).records)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + BODY + "Total,,3.5\n",
        HEADER + BODY + "\n,Grand total:,3.50\n",
        "Results, May 2024\n\n" + HEADER + BODY,
        "# exported today, by a script\n" + HEADER + BODY,
        'prompt, answer, n\nthe cat,  Ann, 1.5\n"a dog", "Bob", 2\n',
    ],
)
def test_what_surrounds_the_data_is_not_data(tmp_path, text):
    assert rows_of(tmp_path, text) == CLEAN


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("word,label\nred,1\nbig,1\ntotal,0\n", {"word": "total", "label": "0"}),
        (HEADER + BODY + "Total,Eve,3.5\n", {"prompt": "Total", "answer": "Eve", "n": "3.5"}),
        ("word,,n\nred,,1\nbig,,2\n", {"word": "big", "n": "2"}),
        (",,word,n\na,0,red,1\na,1,big,2\n", {"word": "big", "n": "2"}),
        ('p,a\n"b, c\nd",e\n', {"p": "b, c\nd", "a": "e"}),
        ('p\ta\n"if b:\n\tc"\td\n', {"p": "if b:\n\tc", "a": "d"}),
        ('p\ta\n"I am\tAnn\nshe said "no"\tyes\n', {"p": 'she said "no"', "a": "yes"}),
        ('p\ta\n"""I am"\tAnn\n"she said """\tyes\n', {"p": 'she said "', "a": "yes"}),
        (",word\n0,red\n1,big\n", {"word": "big"}),
        ("My words\r\r\nred\r\r\nbig\r\r\n", {"My words": "big"}),
        ("word\nred\nsum\n", {"word": "sum"}),
        ("prompt, answer\nthe cat, Ann\n", {"prompt": "the cat", "answer": " Ann"}),
        ("clean,corrupt\nthe cat, the dog\n", {"clean": "the cat", "corrupt": " the dog"}),
        ("My prompts\n\nprompt\nthe cat\n", {"prompt": "the cat"}),
        ("prompt\n\na b; c d\ne; f\n", {"prompt": "e; f"}),
        (
            "My table,,\nExample ID,Clean prompt,n\n1,the cat,2\n",
            {"Example ID": "1", "Clean prompt": "the cat", "n": "2"},
        ),
    ],
)
def test_data_that_only_looks_like_that_is_kept(tmp_path, text, last):
    assert rows_of(tmp_path, text)[-1] == last


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", HEADER + BODY + "Average,,1.75\n", "line 4 looks like a row of totals"),
        ("t.csv", HEADER + BODY + "Subtotal,,3.5\n" + BODY, "line 4 looks like a row of totals"),
        ("t.csv", "word,label\nred,1\nbig,1\ntotal,2\n", "line 4 looks like a row of totals"),
        ("t.csv", HEADER + ",,kg\n" + BODY, "line 2 looks like a row of units"),
        ("t.csv", "Text,Scores,\n" + HEADER + BODY, "only groups the columns"),
        ("t.csv", "Details,,Values\n" + HEADER + BODY, "line 2 has a cell in a column that line 1 does not name"),
        ("t.csv", ",Text,,Values\n,prompt,answer,n\n0,the cat,Ann,1\n", "line 2 has a cell in a column that line 1"),
        ("t.tsv", 'p\ta\n"I am\tAnn\nthe sky\tblue\nshe said "\tyes\nthe cat\tsat\n', "lines 2 to 4 could be rows"),
        ("t.tsv", 'Title\t\r\n\r\np\ta\r\nb\t"c\r\nd\te"\r\n', "lines 4 to 5 could be rows"),
        ("t.csv", 'p\ta\t\nb\t"c\nd\te"\n', "lines 2 to 3 could be rows"),
        ("t.tsv", 'p\ta\tn\n"I go\tx\nb\ty\tn\nhi"\tz\tn\n', "lines 2 to 4 could be rows"),
        ("t.tsv", 'prompt\n"I am\nthe sky\nshe said "\n', "lines 2 to 4 could be rows"),
        ("t.csv", "```csv\n" + HEADER + BODY + "```\n", "code fence"),
        ("t.csv", HEADER + "a\0,b,1\n", "line 2 has a NUL"),
        ("t.csv", "PK\3\4", "spreadsheet program"),
        ("t.ods", "anything", "as .xlsx or CSV"),
        ("t.xlsx", HEADER + BODY, "not a whole .xlsx"),
        ("t.jsonl", '{"a": 1},\n{"a": 2}', "no commas between"),
        ("t.jsonl", '{"a": None}', "`null`"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, text, cause):
    with pytest.raises(DataError, match=cause):
        rows_of(tmp_path, text, name)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def rewrite_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["xl/worksheets/sheet1.xml"], count = re.subn(old, new, parts["xl/worksheets/sheet1.xml"])
    assert count == 1
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)


GRID = [["prompt", "answer", "n"], [" café\nb", "007", 1.5], ["a dog", None, 2]]
SHEET = [{"prompt": " café\nb", "answer": "007", "n": 1.5}, {"prompt": "a dog", "answer": "", "n": 2}]


@pytest.mark.parametrize(
    "sheets",
    [
        {"only": GRID},
        {"offset": [["Report"], [], *([None, *row] for row in GRID)]},
        {"notes": [["Exported"], ["today"]], "data": GRID, "empty": [], "hidden": GRID[:2]},
    ],
)
def test_a_workbook(tmp_path, sheets):
    workbook(tmp_path / "t.xlsx", **sheets)
    assert list(read_table(tmp_path / "t.xlsx").records) == SHEET


def test_merged_group_names_above_a_sheets_header_are_refused(tmp_path):
    workbook(tmp_path / "t.xlsx", only=[["Text", None, "Values"], *GRID])
    with pytest.raises(DataError, match="only groups the columns"):
        read_table(tmp_path / "t.xlsx")


def test_two_sheets_are_ambiguous(tmp_path):
    workbook(tmp_path / "t.xlsx", train=GRID, test=GRID)
    with pytest.raises(DataError, match="`train`, `test` each hold a table"):
        read_table(tmp_path / "t.xlsx")


def test_a_sheet_gives_saved_results_and_every_row(tmp_path):
    workbook(tmp_path / "t.xlsx", only=[*GRID[:2], ["a dog", None, "=1+1"]])
    rewrite_sheet(tmp_path / "t.xlsx", rb"<v\s*/>|<v></v>", b"<v>2</v>")
    rewrite_sheet(tmp_path / "t.xlsx", b"A1:C3", b"A1:A1")
    assert list(read_table(tmp_path / "t.xlsx").records) == SHEET


@pytest.mark.parametrize(
    ("cell", "cause"),
    [(datetime.date(2024, 5, 1), "date"), ("#NAME?", "error #NAME?"), ("=1+1", "no saved result"), (0.5, "format 0%")],
)
def test_a_cell_that_lost_its_text_is_refused_where_it_is_used(lab, cell, cause):
    book = workbook(lab.folder / "t.xlsx", only=[["prompt", "odd", "n"], ["the cat", cell, 0.25]])
    book.active["B2"].number_format = "0%" if cell == 0.5 else book.active["B2"].number_format
    book.active["C2"].number_format = "0%"
    book.save(lab.folder / "t.xlsx")
    assert lab.value('number(data("t").n)').tolist() == [0.25]
    error = lab.refusal('x = run(data("t").odd)')
    assert error.code == "bad_cell" and cause in error.message


def test_a_workbook_is_the_last_resort(tmp_path):
    (tmp_path / "data").mkdir()
    folders = search_folders(tmp_path, None)
    for name in ("t.xlsx", "data/t.CSV", "data/t.json", "t.csv"):
        (tmp_path / name).touch()
        assert find_table("t", folders) == tmp_path / name
        assert find_table("t.xlsx", folders) == tmp_path / "t.xlsx"


def test_names_as_they_are_retyped(lab):
    folder = lab.folder / "mes données (2)"
    folder.mkdir()
    rows_of(folder, "Example ID,Re\u0301ponse,split\nq7,3,a\nq8,4,b\nq9,5,ｂ.\n", "cafe\u0301.csv")
    got = lab.run('save x=number(data("mes données (2)/café#a")["réponse"]) to "x.json"')
    assert [(row["example_id"], row["value"]) for row in got.table()] == [("q7", 3)]
    assert "both the splits" in lab.refusal('x = data("mes données (2)/café#b")').message


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Столица Франции"), ("mac_roman", "Un café à"), ("shift_jis", "東京は"), ("utf-8", "é")],
)
def test_a_named_encoding(lab, cli, encoding, text):
    (lab.folder / "t.csv").write_bytes(f"prompt,split\n{text},a\n".encode(encoding))
    body = f'save x=data("t#a", encoding="{encoding}").prompt to "x.json"'
    assert (lab.run(body).column("value"), lab.warnings(body)) == ([text], [])
    done = cli("data", lab.folder / "t", "--encoding", encoding, "--json").json
    assert (done["sample"]["prompt"], done["diagnostics"]) == (text, [])
    for given in (lab.folder / "t.csv", [{"prompt": text, "split": "a"}]):
        assert tracelang.run(lab.write(body.replace("t#a", "u#a")), tables={"u": given})["x"].item() == text


def test_a_file_that_is_not_unicode_gets_a_warning_that_names_the_encoding_used(lab, cli):
    (lab.folder / "t.csv").write_bytes("prompt\nПариж\n".encode("cp1251"))
    got = lab.run('save a=data("t").prompt, b=data("t", encoding="cp1251").prompt to "x.json"')
    assert got.column("value") == ["Ïàðèæ", "Париж"]
    (doubt,) = got.compiled.warnings
    assert doubt.code == "assumed_encoding" and "read as Windows-1252" in doubt.message
    done = cli("data", lab.folder / "t")
    assert done.status == 0 and "warning[assumed_encoding]" in done.err
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        (lab.folder / "t.csv").write_bytes("prompt\nПариж\n".encode(encoding))
        assert lab.warnings('save a=data("t").prompt to "x.json"') == []


def test_a_json_document_warns_of_its_own_encoding_and_of_its_tables(lab):
    rows = lab.folder / "rows.json"
    rows.write_bytes(rows.read_text().replace('"kind"', '"é"').encode("cp1252"))
    path = json_documents.write(lab, {"header": {"description": "?"}})
    path.write_bytes(path.read_text().replace("?", "é").encode("cp1252"))
    found = [(each.code, each.message.split()[0], each.remedy) for each in compile_document(path).diagnostics]
    assert found == [
        ("assumed_encoding", "rows.json", "Save the file as UTF-8."),
        ("assumed_encoding", "doc.json", "Save it as UTF-8."),
    ]


@pytest.mark.parametrize(
    ("name", "content", "encoding", "cause"),
    [
        ("t.csv", b"a\nb\n", "klingon", "no text encoding"),
        ("t.csv", b"a\nb\n", "hex", "no text encoding"),
        ("t.csv", b"a\nb\n", "", "no text encoding"),
        ("t.csv", b"a\n\xe9\n", "utf-8", "line 2 is not valid utf-8"),
        ("t.csv", "a\né\n".encode("utf-8-sig"), "cp1251", "byte-order mark"),
        ("t.csv", "a\né\n".encode() + b"\xe9\n", None, "line 3 is not valid utf-8"),
        ("t.csv", b"a\n\x81\n", None, "line 2 is not valid Windows-1252"),
        ("t.parquet", b"", "cp1251", "not a text file"),
    ],
)
def test_an_encoding_that_does_not_fit_is_refused(tmp_path, name, content, encoding, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TracelangError, match=cause):
        read_table(tmp_path / name, encoding)


@pytest.mark.parametrize(
    ("value", "count"),
    [
        ('entropy(run(where(rows, rows.kind == "X").clean))', 1),
        ('entropy(run(where(rows.clean, "X" in rows.kind)))', 1),
        ('where(entropy(run(rows.clean)), rows.kind in ["X", "Y"])', 1),
        ('where(where(rows, rows.kind == "x"), rows.kind == "y").who', 1),
        ('where(where(rows, rows.kind == "X"), rows.kind == "y").who', 1),
        ("where(rows, rows.kind == kind).who", 1),
        ('where(rows, rows.kind == "X").who if kind == "x" else rows.who', 1),
        ('rows.who if kind == "all" else where(rows, rows.kind == kind).who', 0),
        ('where(rows, rows.kind == "x").who', 0),
        ("where(rows, entropy(run(rows.clean)) < 0).who", 0),
    ],
)
def test_a_filter_that_keeps_no_row_gets_one_warning(lab, value, count):
    assert lab.warnings(f'sweep kind in ["x", "all"]\nsave x={value} to "x.json"').count("no_rows_match") == count


def test_that_warning_shows_the_point_and_what_the_column_holds(lab):
    (doubt,) = lab.compiled('sweep k in ["x", "Y"]\nsave x=where(rows, rows.kind == k).who to "x.json"').warnings
    assert doubt.message == "This condition keeps none of the 4 rows, at k=Y."
    assert doubt.remedy.endswith("`kind` holds: 'x', 'y'.")


def test_take_from_a_list(lab):
    prompts = '["the cat", "a dog", "the big fish"]'
    got = lab.both(f"""
        save a=entropy(run(take({prompts}, 2))), b=entropy(run(["the cat", "a dog"])) to "x.json"
        save c=take({prompts}, 2, seed=1), d=take(table(p={prompts}), 2, seed=1).p to "y.json"
    """)
    assert got.column("value", "a") == pytest.approx(got.column("value", "b")) and len(got["a"]) == 2
    assert got.column("value", "c") == got.column("value", "d") == ["the cat", "the big fish"]
    assert lab.refusal(f"x = take({prompts}, 4)").code == "bad_value"


def test_the_editor_reads_a_table_in_the_encoding_that_is_named_now(tmp_path):
    (tmp_path / "t.csv").write_bytes("prompt\nПариж\n".encode("cp1251"))
    project, path = Project(), tmp_path / "doc.tl"
    inputs = EditorInputs(project, Text(path, path.as_uri(), "", project.codec))
    files = [inputs.table("t", tmp_path, encoding) for encoding in (None, "cp1251")]
    assert [(each.records[0]["prompt"], each.is_encoding_assumed) for each in files] == [
        ("Ïàðèæ", True),
        ("Париж", False),
    ]


def test_indented_code_in_a_tsv_cell_is_one_row(tmp_path):
    (tmp_path / "t.tsv").write_text('answer\tprompt\nx\t"def f():\n\treturn"\ny\tpass\n')
    assert [row["prompt"] for row in read_table(tmp_path / "t.tsv").records] == ["def f():\n\treturn", "pass"]
