"""Tests the parsers: the grammar's cache, the limits, and that one mistake gives one error."""

import json
import os
import re
import subprocess
import sys

import platformdirs
import pytest
from conftest import ROOT

from tracelang import limits
from tracelang.errors import TracelangError
from tracelang.grammar import lalr, recovery
from tracelang.grammar.json_format.formatter import format_json
from tracelang.grammar.json_format.parser import parse_json
from tracelang.grammar.json_format.syntax import lex_json
from tracelang.grammar.json_format.validation import shape_errors
from tracelang.grammar.syntax import descendants

DOCUMENTS = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("[ds][ot]*/*.tl"))]
JSON_DOCUMENTS = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("documents/*.json"))]


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda *_, **__: tmp_path / "cache")
    return tmp_path / "cache"


def was_cached():
    """Loads the parser as a new process would, and checks that it works."""
    parser = lalr.lark_parser.__wrapped__()
    assert parser.parse("a+1", "lone_expression").children[0].children == ["a", "+", "1"]
    return parser.source_path == "<deserialized>"


def test_the_grammar_is_analysed_once_and_again_when_it_changes(cache_folder, tmp_path, monkeypatch):
    assert [was_cached(), was_cached()] == [False, True]
    (tmp_path / "tl.lark").write_bytes(lalr.GRAMMAR_FILE.read_bytes() + b"// changed\n")
    monkeypatch.setattr(lalr, "GRAMMAR_FILE", tmp_path / "tl.lark")
    assert not was_cached()


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-100], lambda old: old.replace(b"PLUS", b"PLUZ", 1)])  # fmt: skip
def test_a_damaged_cache_is_replaced(cache_folder, damage):
    was_cached()
    (file,) = cache_folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]


def test_a_cache_that_cannot_be_written_only_costs_time(cache_folder):
    cache_folder.touch()
    assert not was_cached()
    cache_folder.unlink()
    was_cached()
    (file,) = cache_folder.iterdir()
    file.unlink()
    file.mkdir()
    assert not was_cached()


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix permissions")
def test_a_cache_that_others_can_write_is_not_loaded(cache_folder, monkeypatch):
    was_cached()
    cache_folder.chmod(0o777)
    assert not was_cached()
    cache_folder.chmod(0o700)
    assert was_cached()
    monkeypatch.setattr(os, "getuid", lambda: cache_folder.stat().st_uid + 1)
    assert not was_cached()


def test_help_does_not_import_lark():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "tracelang", "--help"], capture_output=True)
    assert done.returncode == 0 and b" argparse\n" in done.stderr and b" lark\n" not in done.stderr


@pytest.mark.parametrize(
    ("before", "after"), [("(", ")"), ("-", ""), ("f(a=", ")"), ("1 if a else ", ""), ("", ".b"), ("", "(1)")]
)
def test_deep_nesting_is_refused_without_parsing_the_rest(before, after):
    (error,) = recovery.recover_document(f"x = {before * 50_000}a{after * 50_000} = = 1", "f").errors
    assert limits.NESTING.what in error.message and error.span.column < 30_000


def test_a_long_statement_is_not_deep():
    document, errors = recovery.recover_document(f"x = {'(' * 290}{' + '.join(['a.b'] * 6000)}{')' * 290}", "f")
    assert (len(document[0].value.rest), errors) == (5999, [])


def test_running_out_of_memory_ends_parsing(monkeypatch):
    monkeypatch.setattr(limits, "MEMORY", limits.MEMORY._replace(most=-(1 << 40)))
    monkeypatch.setattr(limits, "_SECONDS_BETWEEN_LOOKS", -1)
    with limits.enforced(), pytest.raises(TracelangError, match="bytes for compiling"):
        recovery.recover_document("not_yet_parsed = 1\nb = 2", "f")


def test_parsing_in_chunks_gives_the_same_tree_and_errors(monkeypatch):
    def recovered():
        document, errors = recovery.recover_document(text, "f")
        return document, [each.span for each in descendants(document)], [each.diagnostic for each in errors]

    text = "\n".join([DOCUMENTS[0], "a = = 1", DOCUMENTS[1], "b = f(1,\nc = '", DOCUMENTS[2]])
    at_once = recovered()
    monkeypatch.setattr(recovery, "_CHUNK_SIZE", 30)
    assert recovered() == at_once and len(at_once[2]) == 3


def json_errors(text):
    try:
        parse_json(text, "f")
    except TracelangError as error:
        return [error, *error.others]
    return []


@pytest.mark.parametrize("indent", [None, 1])
def test_one_missing_or_doubled_punctuation_mark_in_json_is_one_error(indent):
    text = json.dumps(json.loads(JSON_DOCUMENTS[-1]), indent=indent)
    for mark in re.finditer(r'[][{}:,"]', text):
        for new in ("", mark[0] * 2):
            damaged = text[: mark.start()] + new + text[mark.end() :]
            try:
                json.loads(damaged)
            except ValueError:
                assert len(json_errors(damaged)) == 1, damaged


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('{\n"a": 1\n"b": 2\n"c": [1,],\n"d": True,\n"e": "\\q" }', [3, 4, 4, 5, 6]),
        ('{\n"a": "x,\n"b": 2, # why\n"c": 01}', [2, 3, 4]),
        ('{\n/* of\ntwo lines */ "a": {"b", "c": 1},\n"d": [1: 2]}', [2, 3, 4]),
        ('{"a": [\n"b": 1,\n"c": 2,\n"d": 3]}', [2]),
        ('{"a": "one\ntwo, three #4", "b": 1}', [1]),
        ('{"a"{"b": [1, 2]}: 1,\n"c": [{"d": 1}\n{"d": 2}\n{"d": 3}]}', [1, 3, 4]),
        ('```json\n{"a": [1, 2]}\n```', [1]),
        ('{"a": [1,],\n"b": {"c": 1\n', [1, 2]),
        ("[\n" + "[1,],\n" * 50 + "1]", list(range(2, 22))),
    ],
)
def test_separate_mistakes_in_json_are_each_reported(text, lines):
    assert [error.span.line for error in json_errors(text)] == lines


@pytest.mark.parametrize("text", [*JSON_DOCUMENTS, json.dumps({"units": list(range(200)), "none": [[], {}]})])
def test_formatting_json_moves_only_white_space(text):
    formatted = format_json(text, "f")
    assert lex_json(formatted).texts == lex_json(text).texts
    assert format_json(formatted, "f") == formatted
    assert max(map(len, formatted.splitlines())) <= 120


def test_the_faults_of_a_long_list_are_found_and_bounded():
    def faults(units):
        document = json.loads(JSON_DOCUMENTS[0])
        document["sites"]["day"]["units"] = units
        parsed = parse_json(json.dumps(document), "f")
        return [each.message for each in shape_errors(parsed.value, "plan-shaped", parsed.span)]

    assert faults([0] * 5000 + ["x"]) == ["`sites.day.units[5000]` must be an integer, and is a string."]
    assert len(faults(["x"] * 5000)) == 1000
