"""What a run writes."""

import csv
import json
import re
from unittest import mock

import pyarrow.parquet
import pytest
import safetensors
import safetensors.torch
import torch
from conftest import close

from tracelang.runtime.saves.figures.plots import draw

EVERYTHING = """
    sweep layer in [0, 2]
    r = run(rows.clean) { mlp_output[layer] <- 0 }
    score = token_logit(r.logits @ 4, rows.answer)
    save score, average=mean(score) to "t.json", "t.jsonl", "t.csv", "t.parquet"
    save score to "layer={layer}/score.json", "plots/score.png", "plots/score.svg"
    save state=r.block_output[2] to "state.safetensors"
"""
FILES = ["t.json", "t.jsonl", "t.csv", "t.parquet", "layer=0/score.json", "layer=2/score.json"]
FILES = ["document.tl", *FILES, "plots/score.png", "plots/score.svg", "state.safetensors", "run.json"]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def out(lab):
    return lab.folder / "out"


def test_out_holds_exactly_what_is_declared(lab, cli, out):
    document = lab.write(EVERYTHING)
    done = cli("run", document, "--out", out)
    assert (done.status, done.err) == (0, "")
    assert done.out.splitlines() == [str(out / name) for name in FILES]
    assert sorted(contents(out)) == sorted(FILES)
    assert (out / "document.tl").read_bytes() == document.read_bytes()
    record = json.loads((out / "run.json").read_text())
    assert (record["engine"], record["remote"], record["served_dtype"]) == ("hooks", False, "torch.float32")
    assert (record["written"], list(record["tables"])) == (FILES, ["rows"])
    assert str(lab.folder.parent) not in (out / "run.json").read_text()


def test_two_runs_give_the_same_bytes_and_touch_nothing_else(lab, cli, out):
    cli("run", lab.write(EVERYTHING), "--out", out)
    first = contents(out)
    (out / "t.csv").write_text("stale")
    (out / "notes.txt").write_text("mine")
    cli("run", lab.write(EVERYTHING), "--out", out)
    assert contents(out) == first | {"notes.txt": b"mine"}


def test_the_four_table_formats_agree(lab, cli, out):
    cli("run", lab.write(EVERYTHING), "--out", out)
    rows = json.loads((out / "t.json").read_text())
    assert rows[2] == {
        "layer": 0,
        "example_id": "2",
        "metric": "score",
        "value": None,
        "eligible": False,
        "positions": [],
        "reason": "out_of_range",
        "tokens": "",
        "n": None,
        "excluded": None,
        "unit": "logit",
        "estimand_version": "token_logit/v1",
        "produced_by": json.loads((out / "run.json").read_text())["produced_by"],
    }
    assert (rows[0]["positions"], rows[0]["tokens"], rows[-1]["n"], rows[-1]["excluded"]) == ([4], "' and'", 3, 1)
    assert [json.loads(line) for line in (out / "t.jsonl").read_text().splitlines()] == rows
    assert pyarrow.parquet.read_table(out / "t.parquet").to_pylist() == rows
    with (out / "t.csv").open() as file:
        assert [float(row["value"]) if row["value"] else None for row in csv.DictReader(file)] == [
            row["value"] for row in rows
        ]
    assert [row["value"] for row in json.loads((out / "layer=2/score.json").read_text())] == [
        row["value"] for row in rows[4:8]
    ]


def test_a_saved_tensor_is_stamped_and_loads_as_it_was(lab, cli, out):
    cli("run", lab.write(EVERYTHING), "--out", out)
    with safetensors.safe_open(out / "state.safetensors", "pt") as file:
        stamp = json.loads(file.metadata()["value.state"])
        assert (stamp["dims"], stamp["labels"]) == (["layer", "row", "token", "feature"], {"layer": [0, 2]})
        assert file.get_tensor("state").shape == (2, 4, 9, 32)
    got = lab.both("""
        loaded = tensor("out/state.safetensors")[layer=2]
        save a=entropy(run(rows.corrupt) { block_output[2] <- loaded }), b=entropy(run(rows.clean) { mlp_output[2] <- 0 }) to "x.json"
    """)
    close(got["a"], got["b"])


def test_a_foreign_tensor(lab):
    tensors = {"v": torch.arange(32.0).bfloat16(), "m": torch.arange(6).reshape(3, 2)}
    safetensors.torch.save_file(tensors, lab.folder / "t.safetensors")
    close(lab.value('tensor("t.safetensors", key="v")'), torch.arange(32.0))
    close(lab.value('tensor("t.safetensors", key="m", dims=["feature", "side"])[side=1]'), [1, 3, 5])


def test_options(lab):
    got = lab.run('save x=run(rows.clean).input_ids @ 3 to "x.json" eligible_only=true context=1')
    assert got.column("context") == [" saw« Ann» and", " dog« met» Eve", " gave« Anna» a"]


def test_a_table_without_positions(lab):
    body = 'save x=run(rows.clean).input_ids @ 3 to "out.json" context=1'
    whole, short = (lab.both(f"{body} positions={own}").table() for own in ("true", "false"))
    left_out = ("positions", "tokens", "produced_by")
    assert [row | dict.fromkeys(left_out) for row in short] == [row | dict.fromkeys(left_out) for row in whole]
    assert whole[0].keys() - short[0].keys() == {"positions", "tokens"}
    assert lab.refusal(f"{body} positions=0").code == "wrong_type"


LONG = 'save x=mean(run(random_tokens(4, 60, 0)).block_output[0:3], over="token") to "x.json", "x.csv", "x.parquet"'


def test_a_large_table_that_is_mostly_its_prompts_gets_a_warning(lab, cli, out):
    def run(body):
        found = cli("run", lab.write(body), "--out", out, "--json").json["diagnostics"]
        with (out / "x.csv").open() as file:
            return found, [float(row["value"]) for row in csv.DictReader(file)], (out / "x.csv").stat().st_size

    wide = LONG.replace("(4,", "(8,")
    (found, values, size), (none, same, smaller) = run(wide), run(f"{wide} positions=false")
    assert [each["code"] for each in found] == ["large_table"] * 2 and "positions=false" in found[0]["remedy"]
    assert abs(int(re.search(r"(\d+)%", found[1]["message"])[1]) - 100 * (1 - smaller / size)) < 2
    assert (none, same) == ([], values)
    assert not {"positions", "tokens"} & set(pyarrow.parquet.read_schema(out / "x.parquet").names)
    assert run(LONG.replace("(4,", "(1,"))[0] == []  # it is small
    found, _, size = run('save x=run(random_tokens(2, 60, 0)).block_output[0] to "x.csv"')
    assert found == [] and size > 250_000  # each line has only its own token


def test_non_finite_values_are_null_with_a_warning(lab, cli, out):
    done = cli("run", lab.write('save x=1 / (entropy(run("a cat")) * 0) to "x.json", "x.png"'), "--out", out)
    row = json.loads((out / "x.json").read_text())[0]
    assert (done.status, row["value"], row["reason"]) == (0, None, "non_finite")
    assert "warning[non_finite]" in done.err


def test_text_stays_text(lab, cli, out):
    document = 'sweep s in ["=1+1", "../$x^$", "..", "東\\u001b"]\nsave x=-len(s) to "x.csv", "{s}/x.json", "x.svg"'
    assert cli("run", lab.write(document), "--out", out).status == 0
    assert (out / "x.csv").read_text().splitlines()[1].startswith("'=1+1,x,-4,")
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"=1+1", "..%2F%24x%5E%24", "%2E%2E", "東%1B"}


def test_produced_by_follows_the_experiment_and_not_its_spelling(lab):
    def digest(body='save x=entropy(run(rows.clean)) to "x.json"', options="", on=lab):
        return on.compiled(body, options).produced_by

    first = digest()
    assert digest('# a note\nsave   x = entropy( run((rows.clean)) )  to "x.json"\n') == first
    assert (
        len(
            {
                first,
                digest(options="bos=true"),
                digest(on=lab.on("opt")),
                digest('save x=entropy(run(rows.corrupt)) to "x.json"'),
            }
        )
        == 4
    )
    (lab.folder / "rows.json").write_text('[{"clean": "a cat"}]')
    assert digest() != first


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_the_old_files_and_no_record(lab, cli, out, fault):
    cli("run", lab.write(EVERYTHING), "--out", out)
    before = contents(out)
    with mock.patch("tracelang.runtime.saves.tensors.write_safetensors", side_effect=fault):
        done = cli("run", lab.write(EVERYTHING.replace("<- 0", "<- 1")), "--out", out)
    assert done.status == (1 if isinstance(fault, OSError) else 130)
    del before["run.json"]
    assert contents(out) == before | {".tracelang-unfinished": mock.ANY}
    assert cli("run", lab.write('save x=1 to "x.json"'), "--out", out).status == 0
    assert not list(out.glob(".*"))


@pytest.mark.parametrize(
    "path", ["../x.json", "/tmp/x.json", "a/../../x.json", "run.json", "document.json", "C:x.json"]
)
def test_a_save_cannot_leave_the_folder_or_take_a_reserved_name(lab, path):
    assert lab.refusal(f'save x=1 to "{path}"').code == "bad_save"


def test_a_save_cannot_follow_a_link_out_or_replace_an_input(lab, cli, out):
    out.mkdir()
    (out / "link").symlink_to(lab.folder)
    before = (lab.folder / "rows.json").read_bytes()
    for path, folder in (("link/x.json", out), ("rows.json", lab.folder)):
        done = cli("run", lab.write(f'save x=len(rows) to "{path}"'), "--out", folder, "--json")
        assert done.json["diagnostics"][0]["code"] == "bad_save"
    assert (lab.folder / "rows.json").read_bytes() == before


def figure(lab, body):
    got = lab.run(body)
    return draw(got.compiled.manifest.files[0], got.finished), got


def test_a_heatmap_is_labelled_with_tokens_and_centred_on_zero(lab):
    drawn, got = figure(
        lab, 'sweep layer in layers\nsweep at in indices("the cat")\nsave x=layer - at * 0.5 to "x.png" title="T"'
    )
    axes = drawn.axes[0]
    assert (axes.get_ylabel(), axes.get_xlabel(), drawn.get_suptitle()) == ("layer", "at", "T")
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["the (0)", "cat (1)"]
    assert (axes.images[0].norm.vmin, axes.images[0].norm.vmax, axes.images[0].cmap.name) == (-2, 2, "RdBu_r")
    close(axes.images[0].get_array().data, got["x"])


def test_bars_show_the_mean_and_standard_error_of_rows(lab):
    drawn, got = figure(lab, 'save x=norm(run(rows.clean).attention_z[0] @ -1) to "x.png"')
    close([bar.get_height() for bar in drawn.axes[0].patches], got["x"].mean(0))
    close(
        [(top - bottom) / 2 for (_, bottom), (_, top) in drawn.axes[0].collections[0].get_segments()],
        got["x"].std(0) / 2,
    )


def test_patterns_get_a_panel_for_each_head(lab):
    drawn, got = figure(lab, 'save x=run("the cat saw").attention_probs[0] to "x.png"')
    assert [axes.get_title() for axes in drawn.axes[:4]] == [f"head = {head}" for head in range(4)]
    close(drawn.axes[2].images[0].get_array().data, got["x"][0, :, 2])


def test_labels_that_differ_by_point_are_stamped_for_each(lab, cli, out):
    cli(
        "run",
        lab.write(
            'sweep h in [[0, 1], [2, 3]]\nsave x=mean(norm(run("a").attention_z[0, head=h] @ 0)) to "x.safetensors"'
        ),
        "--out",
        out,
    )
    with safetensors.safe_open(out / "x.safetensors", "pt") as file:
        assert json.loads(file.metadata()["value.x"])["by_point"] == [{"head": [0, 1]}, {"head": [2, 3]}]
    assert lab.run('save x=tensor("out/x.safetensors") to "x.json"').column("head") == ["#0", "#1"] * 2


def test_a_lens_plot_shows_its_tokens_and_a_geometric_sweep_gets_a_log_axis(lab):
    drawn, got = figure(
        lab, 'sweep l in layers\nsave x=top_tokens(unembed(run("the").block_output[l] @ 0), 2) to "x.png"'
    )
    assert len(drawn.axes[0].texts) == len(got.table()) == 6
    assert figure(lab, 'sweep a in [0.01, 0.1, 1, 10]\nsave a2=a * 2 to "x.png"')[0].axes[0].get_xscale() == "log"


@pytest.mark.parametrize(("value", "warned"), [("word", False), ('"a" if i < 2 else "b"', True), ("i", False)])
def test_a_sweep_of_labels_is_constant_only_if_they_read_the_same(lab, cli, value, warned):
    document = lab.write(f'sweep (i, word) in [(0, "a"), (1, "b")]\nsave x={value} to "x.json"')
    done = cli("run", document, "--out", lab.folder / "out")
    assert done.status == 0
    assert ("constant_sweep" in done.err) == warned


@pytest.mark.parametrize(
    ("values", "warned"),
    [
        ("6.022769, 6.02277", True),
        ("6.0227, 6.0229", False),
        ("1e-9, 2e-9", False),
        ("0.0, 1e-30", False),
        ("1000000, 1000001", False),
    ],
)
def test_rounding_does_not_hide_a_constant_sweep(lab, cli, values, warned):
    done = cli("run", lab.write(f'sweep a in [{values}]\nsave x=a to "x.json"'), "--out", lab.folder / "out")
    assert done.status == 0
    assert ("constant_sweep" in done.err) == warned


def test_a_swept_label_that_is_nan_is_saved_with_a_warning(lab, cli):
    document = lab.write("""
        sweep l in [0, 1]
        sweep w in ["a", "bb"]
        save v=argmax(entropy(run("the cat")) * l * len(w) / l, over=w) to "v.json"
    """)
    assert "non_finite" in cli("run", document, "--out", lab.folder / "out").err
    assert [row["value"] for row in json.loads((lab.folder / "out/v.json").read_text())] == [None, "bb"]
