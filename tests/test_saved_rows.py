"""A tensor from a file is paired with the rows that it was saved from, or there is a warning."""

import json

import pytest
from conftest import ROWS, close

from tracelang.ir.types import Rows

SAVED = 'tensor("out/x.safetensors")'
NAMED = [row | {"example_id": f"case {at}"} for at, row in enumerate(ROWS)]


def save_from(lab, cli, rows):
    (lab.folder / "rows.json").write_text(json.dumps(rows))
    document = lab.write('save x=run(rows.corrupt).block_output[2] @ -1 to "x.safetensors"')
    assert cli("run", document, "--out", lab.folder / "out").status == 0


def written(value=SAVED, prompts="rows.clean"):
    return f'save x=run({prompts}) {{ block_output[2] @ -1 <- {value} }}.logits @ -1 to "x.safetensors"'


@pytest.mark.parametrize("rows", [ROWS, NAMED])
def test_its_own_rows_one_prompt_and_a_mean_are_quiet(lab, cli, rows):
    save_from(lab, cli, rows)
    for body in (written(), written(prompts='"the cat"'), written(f"mean({SAVED})", '["a", "cat", "dog", "it"]')):
        assert lab.warnings(body) == []
    close(lab.both(written())["x"], lab.value("run(rows.corrupt).logits @ -1"))


def test_other_rows_or_another_order_are_a_warning(lab, cli):
    save_from(lab, cli, NAMED)
    (found,) = lab.compiled(written(prompts='["a", "cat", "dog", "it"]')).warnings
    assert (found.code, found.span.line) == ("doubtful_artifact", 2)
    assert "`case 0` there, and `0` here" in found.message
    (lab.folder / "rows.json").write_text(json.dumps(NAMED[::-1]))
    assert lab.warnings(written()) == lab.warnings(written(f"{SAVED} + it")) == ["doubtful_artifact"]
    assert lab.warnings(written(SAVED.replace(")", ', dims=["row", "feature"])'))) == []


@pytest.mark.parametrize(
    "body",
    [
        written(),
        written(f"it + 2 * {SAVED}"),
        f'save x=cosine(run(rows.clean).block_output[2] @ -1, {SAVED}) to "x.json"',
    ],
)
def test_rows_that_are_only_numbered_are_told_apart_by_their_contents(lab, cli, body):
    save_from(lab, cli, ROWS)
    assert lab.warnings(body) == []
    (lab.folder / "rows.json").write_text(json.dumps(ROWS[::-1]))
    assert lab.warnings(body) == ["doubtful_artifact"]


def test_the_digest_is_the_same_in_every_process():
    assert Rows.numbered(["a", "b"]).digest == "c14d2a792b5f5cc75b8b75f13e5fe2a6"


def test_a_tensor_that_is_saved_again_keeps_its_rows(lab, cli):
    save_from(lab, cli, ROWS)
    assert cli("run", lab.write(f'save x={SAVED} * 2 to "x.safetensors"'), "--out", lab.folder / "again").status == 0
    assert lab.warnings(written('tensor("again/x.safetensors")')) == []
