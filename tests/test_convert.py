"""`tracelang convert`. The tests of the steps format and of protocol 4 convert their documents too."""

import pytest
from json_documents import PLAN, PROTOCOL, REMOVED, ROWS, WHO, converted, fitting, saves, through, write
from test_json_fields import WRITES, mechanism

ZERO = {"site": "mid", "pos": 0, "mechanism": "swap", "operand": 0}
HELD_OUT = {"eval": {"rows": ROWS, "saves": [{"value": "x", "file_path": "held.json"}]}, "early_stop": {"metric": "x"}}
WEIGHTS = {"steps.keep": {"kind": "weights", "names": ["f"], "saves": saves("f", extension="safetensors")}}


def sweep(*items, name=None):
    return {"sweep": list(items)} | ({"as": name} if name else {})


def test_a_document_reads_as_a_person_would_write_it(lab, cli):
    changes = {"header": {"title": "Where the answer is"}, "sites.mid.layers": {"sweep": {"range": [0, 3]}}}
    changes |= {"put.pos": sweep(-1, WHO, name="spot"), "other.pos": sweep(-1, WHO, name="spot")}
    assert converted(lab, cli, write(lab, changes)).replace(str(lab.model_folder), "m") == (
        """# Where the answer is
model "m"

sweep layer in 0..3
sweep spot in [-1, var("who")[-1]]
rows = data("rows")

out = lm_head
mid = block_output[layer]

counterfactual = run(rows.corrupt)
other   = counterfactual.mid @ spot
patched = run(rows.clean) { mid @ spot <- other }
scores  = patched.out @ -1

save x=cross_entropy(scores, rows.answer) to "x.json"
"""
    )


@pytest.mark.parametrize("case", WRITES)
def test_writes(lab, cli, case):
    assert "<-" in converted(lab.on("llama"), cli, write(lab.on("llama"), WRITES[case][0]))


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        (mechanism("add_scaled", scale=sweep(0, 1, 2.5)), "mid @ -1 <- it + scale * other"),
        ({"put.mechanism": sweep("swap", "add_scaled")}, 'other if mechanism == "swap" else it + other'),
        ({"put.operand": sweep("other", 0, 1)}, 'other if operand == "other" else 0 if operand == 0 else 1'),
        ({"sites.mid.component": sweep("mlp_output", "block_input")}, "sweep component in [mlp_output, block_input]"),
        ({"sites.mid.layers": sweep([0], [1, 2])}, "sweep layer in [0, [1, 2]]"),
        ({"put.pos": sweep(0, 1, name="at"), "other.pos": sweep(2, 1, name="at")}, "sweep (at, other) in [(0, 2), (1, 1)]"),
        ({"x.target": sweep("answer", "wrong")}, "rows[target]"),
        ({"interventions.i.writes.zero": ZERO, "patched.writes": sweep([], ["put"], ["zero", "put"])}, "} else if writes"),
        ({"steps.score.rows": sweep(ROWS, ROWS | {"base": "./rows"})}, "sweep rows in"),
        (through(kind="subspace", k=sweep(1, 2)) | fitting(**HELD_OUT) | WEIGHTS, 'to "k={k}/f.safetensors"'),
        (through(kind="gate") | fitting(objective=[[1, "x"], [sweep(0, 1), "f.mask"]], saves=saves("train/loss")), "history(trained_f).loss"),
        ({"interventions.i.decode": 2, "steps.score.saves": saves("x", "patched.generated")}, "generate=2"),
        ({"sites.for": PLAN["sites"]["mid"], "put.site": "for", "sites.logits": PLAN["sites"]["out"], "scores.site": "logits"}, "logits_site"),
    ],
)  # fmt: skip
def test_sweeps_fits_and_names(lab, cli, changes, line):
    assert line in converted(lab, cli, write(lab, changes))


def test_the_protocol_and_the_json_reply(lab, cli):
    path = write(lab, {}, PROTOCOL)
    assert cli("--json", "convert", path).json["document"] == converted(lab, cli, path)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"x.target": REMOVED}, "missing_field"),
        ({"steps.score.saves.0.file_path": sweep("a.json", "b.json")}, "unsupported"),
    ],
)
def test_refusals(lab, cli, changes, code):
    done = cli("--json", "convert", write(lab, changes))
    assert (done.status, [each["code"] for each in done.json["diagnostics"]]) == (1, [code])


def test_only_json_is_converted(lab, cli):
    done = cli("convert", lab.write('save x=1 to "x.json"'))
    assert (done.status, done.out, "not a JSON document" in done.err) == (1, "", True)


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({"revision": "fp32"}, ' revision="fp32"'),
        ({"revision": "main", "dtype": "fp32", "bos": False}, " bos=false"),
        ({"dtype": "bf16", "attn_implementation": "eager"}, ' dtype="bf16" attn="eager"'),
    ],
)
def test_the_model_line_leaves_out_only_each_options_own_default(lab, cli, options, written):
    done = cli("convert", write(lab, {f"model.{name}": value for name, value in options.items()}))
    assert done.out.splitlines()[0] == f'model "{lab.model_folder}"{written}'
