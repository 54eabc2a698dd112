"""The parsers: in step with the grammar, and one error for one mistake."""

import json
import random
import re

import lark
import pytest
from conftest import ROOT

from tracelang.errors import TracelangError
from tracelang.grammar import recovery
from tracelang.grammar.json_format.formatter import format_json
from tracelang.grammar.json_format.parser import parse_json
from tracelang.grammar.json_format.syntax import lex_json
from tracelang.grammar.json_format.validation import shape_errors
from tracelang.grammar.lexer import code_of, laid_out, lex
from tracelang.grammar.make_tables import tables_text
from tracelang.grammar.syntax import descendants
from tracelang.grammar.tables import TABLES_FILE, Unexpected, parse_tree, tables

DOCUMENTS = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("[ds][ot]*/*.tl"))]
JSON_DOCUMENTS = [path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("documents/*.json"))]


def test_the_tables_are_fresh():
    assert TABLES_FILE.read_text(encoding="utf-8") == tables_text(), "run `make docs`"


def test_the_tables_give_the_trees_and_errors_of_larks_own_parser():
    parser = lark.Lark((ROOT / "grammar/tl.lark").read_text(encoding="utf-8"), parser="lalr", start="document")
    names = {each.pattern.value: each.name for each in parser.terminals}

    def theirs(kinds):
        feeding = parser.parse_interactive("")
        for at, kind in enumerate([*kinds, "$END"]):
            try:
                tree = feeding.feed_token(lark.Token(names.get(kind, kind), str(at)))
            except lark.UnexpectedToken:
                return at
        return plain(tree)

    def plain(tree):
        if isinstance(tree, lark.Tree):
            return [tree.data, *map(plain, tree.children)]
        return [tree[0], *map(plain, tree[3:])] if isinstance(tree, tuple) else int(tree)

    def ours(kinds):
        try:
            return plain(parse_tree(kinds, "document"))
        except Unexpected as error:
            return error.at

    chance = random.Random(0)
    assert len(DOCUMENTS) > 20
    for text in DOCUMENTS:
        kinds = laid_out(code_of(lex(text)))[0].kinds
        at = chance.randrange(len(kinds))
        for each in (kinds, [*kinds[:at], chance.choice(tables().words), *kinds[at:]]):
            assert ours(each) == theirs(each)


def test_a_text_that_is_parsed_in_parts_gives_the_same(monkeypatch):
    def recovered():
        document, errors = recovery.recover_document(text, "f")
        return document, [each.span for each in descendants(document)], [each.diagnostic for each in errors]

    text = "\n".join([DOCUMENTS[0], "a = = 1", DOCUMENTS[1], "b = f(1,\nc = '", DOCUMENTS[2]])
    at_once = recovered()
    monkeypatch.setattr(recovery, "_AT_ONCE", 30)
    assert recovered() == at_once and len(at_once[2]) == 3


def json_errors(text):
    try:
        parse_json(text, "f")
    except TracelangError as error:
        return [error, *error.others]
    return []


@pytest.mark.parametrize("indent", [None, 1])
def test_one_lost_or_doubled_mark_of_json_is_one_error(indent):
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
