"""Text from tables, documents and checkpoints is never run: by a terminal, a spreadsheet or Jinja."""

import csv
import json
import re
from types import SimpleNamespace

import pytest

from tracelang.compiler.inputs.checkpoints.chat import Conversation, Turn, render_chats
from tracelang.errors import TracelangError

ESCAPES = "\x1b[2J\x9b31m\x07\r\u202e"


def test_the_terminal_gets_no_control_characters(lab, cli):
    (lab.folder / "t.json").write_text(json.dumps([{"p": f"a{ESCAPES}", f"k{ESCAPES}": 1, "split": f"s{ESCAPES}"}]))
    good = lab.write('save x=entropy(run(data("t").p)) to "a\\u009b.csv"', name="a\x1b[2J.tl")
    bad = lab.write(f'x = data("t").missing # {ESCAPES[:-2]}\ny = number(data("t").p)', name="bad.tl")
    commands = [
        ("data", lab.folder / "t"),
        ("tokens", lab.model_folder, ESCAPES),
        ("validate", good, bad),
        ("validate", good, "--json"),
        ("explain", good),
        ("run", good, "--out", lab.folder / "out"),
    ]
    for command in commands:
        done = cli(*command)
        assert re.search(r"\\(x|u00)(1b|9b)", done.out + done.err), command
        assert not set(done.out + done.err) & set("\x1b\x9b\x07\r\u202e"), command


def test_a_saved_csv_has_no_formula(lab, cli):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\0=1", "=a;=1", '=",']
    (lab.folder / "t.json").write_text(json.dumps([{"example_id": text, "p": text} for text in texts]))
    assert cli("run", lab.write('save p=data("t").p, n=-1.5 to "x.csv"'), "--out", lab.folder).status == 0
    with (lab.folder / "x.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["value"] for row in rows] == [*(f"'{text}" for text in texts), "-1.5"]
    assert [row["example_id"] for row in rows[:-1]] == [f"'{text}" for text in texts]
    assert ',"\'=a;=1",' in (lab.folder / "x.csv").read_text()


def rendered(template, content="hi"):
    tokenizer = SimpleNamespace(chat_template=template, special_tokens={"bos_token": "<s>"})
    return next(render_chats([Conversation([{"role": "user", "content": content}])], tokenizer))[:2]


@pytest.mark.parametrize(
    ("template", "code"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "bad_tokenizer"),
        ("{{ raise_exception.__globals__['sys'] }}", "bad_tokenizer"),
        ("{{ messages.append(1) }}", "bad_tokenizer"),
        ("{% include 'config.json' %}", "bad_tokenizer"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "bad_tokenizer"),
        ("{{ 'a' * 5000000 }}", "limit_exceeded"),
        ("{{ messages[0].content.ljust(10 ** 10) | length }}", "limit_exceeded"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit_exceeded"),
    ],
)
def test_a_chat_template_is_confined(template, code):
    with pytest.raises(TracelangError) as refused:
        rendered(template)
    assert refused.value.fields["code"] == code
    # The next one is unharmed, and a message is data, not a template.
    assert rendered("{{ bos_token }}{{ messages[0].content }}", "é{{ 1 }}") == ("<s>é{{ 1 }}", (Turn("user", 3, 11),))
