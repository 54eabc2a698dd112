"""The JSON documents in documents/, on the real GPT-2, each beside a `.tl` twin."""

import json

import torch
from conftest import ROOT, close
from json_documents import table, values
from safetensors import safe_open
from safetensors.torch import load_file
from test_examples import expected, matches

OPENING = 'model "openai-community/gpt2"\nrows = data("weekdays#test")\nsource = run(rows.counterfactual_inputs[0])\n'
PATCHING = """
day = block_output[4] @ var("entity")[-1]
swapped = run(rows.input) { day <- source.day }
save iia=match(swapped, rows.cf_answer) to "iia.json"
save logit_diff=logit_diff(swapped, rows.cf_answer, rows.base_answer) to "logit_diff.json"
"""
POS_SWEEP = """
sweep pos in [-1, -2, -3]
swapped = run(rows.input) { block_output[10] @ pos <- source.block_output[10] @ -1 }
save logit_diff=logit_diff(swapped, rows.cf_answer, rows.base_answer) to "pos={pos}/logit_diff.json"
"""
DBM = """
model "openai-community/gpt2"
train = data("weekdays#train"); val = data("weekdays#val")
sweep penalty in [0.1, 3.0]
def swapped(rows, units) {
  day = block_output[4] @ var("entity")[-1] via units
  return run(rows.input) { day <- run(rows.counterfactual_inputs[0]).day }
}
def ce(rows, units) = cross_entropy(swapped(rows, units), rows.cf_answer)
start = gate()
loss = 1.0 * mean(ce(train, start)) + penalty * mean(start.mask, over="feature")
units = fit(start, minimize=loss, epochs=6, pairs=16, lr=0.1, anneal=(1.0, 0.1), watch=ce(val, start), patience=6)
save iia=match(swapped(val, units), val.cf_answer) to "penalty={penalty}/held_out_iia.json"
save units to "penalty={penalty}/units.safetensors"
"""


def with_twin(cli, folder, name, twin):
    """Runs both, and checks that their tables agree in all but the digest."""
    (folder / "twin.tl").write_text(twin)
    own = cli("run", ROOT / f"documents/{name}.json", "--out", folder / "json", "--json")
    other = cli("run", folder / "twin.tl", "--out", folder / "tl", "--data-root", ROOT / "documents/data", "--json")
    assert (own.status, own.json["diagnostics"], other.status) == (0, [], 0)
    assert own.json["work"]["block_tokens"] == other.json["work"]["block_tokens"]
    tables = [path.relative_to(folder / "tl") for path in (folder / "tl").rglob("*.json") if path.name != "run.json"]
    assert tables
    for path in tables:
        close(values(folder / "json" / path), values(folder / "tl" / path))
        for row, twin_row in zip(table(folder / "json" / path), table(folder / "tl" / path), strict=True):
            assert {key for key in row if row[key] != twin_row[key]} <= {"produced_by", "value"}
    return folder / "json"


def test_patching(cli, tmp_path):
    out = with_twin(cli, tmp_path, "patching", OPENING + PATCHING)
    for name, wanted in expected("patching").items():
        matches(values(out / f"{name}.json"), wanted)


def test_pos_sweep(cli, tmp_path):
    out = with_twin(cli, tmp_path, "pos_sweep", OPENING + POS_SWEEP)
    for folder, wanted in expected("pos_sweep").items():
        matches(values(out / folder / "logit_diff.json"), wanted)


def test_dbm_keeps_fewer_units_at_the_higher_penalty(cli, tmp_path):
    out, kept = with_twin(cli, tmp_path, "dbm", DBM), []
    for folder in ("penalty=0.1", "penalty=3.0"):
        own, twin = (load_file(root / folder / "units.safetensors")["weight"] for root in (out, tmp_path / "tl"))
        close(own, twin)
        kept.append(int(torch.sum(own > 0)))
        with safe_open(out / folder / "units.safetensors", "pt") as file:
            assert file.metadata()["site"] == "day"
            assert file.metadata()["produced_by"] == table(out / folder / "held_out_iia.json")[0]["produced_by"]
    assert 0 < kept[1] < kept[0] < 768
    assert json.loads((out / "penalty=3.0/document.json").read_text())["steps"]["learn"]["objective"][1][0] == 3.0
