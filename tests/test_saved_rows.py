"""A tensor from a file is paired with the rows that it was saved from, or there is a warning."""

import json

import pytest
from conftest import ROWS, close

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
    (found,) = lab.checked(written(prompts='["a", "cat", "dog", "it"]')).warnings
    assert (found.code, found.span.line) == ("doubtful_artifact", 2)
    assert "`case 0` there, and `0` here" in found.message
    (lab.folder / "rows.json").write_text(json.dumps(NAMED[::-1]))
    assert lab.warnings(written()) == lab.warnings(written(f"{SAVED} + it")) == ["doubtful_artifact"]
    assert lab.warnings(written(SAVED.replace(")", ', dims=["row", "feature"])'))) == []
