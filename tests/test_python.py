"""`tracelang.run`, `validate` and `explain`, and the values that a run returns."""

import json
import pickle
import subprocess
import sys
import textwrap

import datasets
import numpy as np
import oracle
import pandas as pd
import pyarrow
import pytest
import safetensors.torch
import torch
import transformers
from conftest import ROOT, ROWS, close, padded

import tracelang
from tracelang.errors import TracelangError, TracelangWarning

pytestmark = pytest.mark.filterwarnings("error::tracelang.errors.TracelangWarning")
SCORE = 'rows = data("rows")\nsave score=logit_diff(run(rows.clean), rows.answer, rows.wrong) to "score.json"'


@pytest.fixture(autouse=True)
def _in_the_lab(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)


def source(lab, body):
    return lab.write(body).read_text(encoding="utf-8")


def refused(code, function, *arguments, **options):
    with pytest.raises(TracelangError) as caught:
        function(*arguments, **options)
    assert caught.value.fields["code"] == code, caught.value
    return caught.value


def plan(lab, layers=0):
    read = {"site": "stream", "pos": -1, "input": "base"}
    return {
        "model": {"key": str(lab.model_folder)},
        "roles": {"base": {"field": "clean"}},
        "sites": {"stream": {"component": "block_output", "layers": layers}},
        "interventions": {"look": {"reads": {"last": read}}},
        "steps": {
            "one": {"kind": "observe", "rows": {"base": "rows"}, "saves": [{"value": "last", "file_path": "last.json"}]}
        },
    }


def test_a_path_and_a_source_give_the_direct_numbers_and_write_nothing(lab):
    path, expected = lab.write(SCORE), oracle.Direct(lab, ROWS).differences()
    before = sorted(lab.folder.rglob("*"))
    for document in (path, str(path), textwrap.indent(path.read_text(), "   "), path.read_text().replace("\n", ";")):
        results = tracelang.run(document)
        close(results["score"].tensor, expected)
    assert (list(results), results.written, sorted(lab.folder.rglob("*"))) == (["score"], [], before)


def test_out_gets_what_the_command_writes(lab, cli):
    path = lab.write('sweep l in layers\nsave x=norm(run(rows.clean).mlp_output[l]) to "{l}/x.json", "x.safetensors"')
    cli("run", path, "--out", "theirs", "--set", "l=[2, 0]")
    results = tracelang.run(path, "ours", set={"l": [2, 0]})
    assert len(results.written) == 5
    for file in results.written:
        assert file.read_bytes() == (lab.folder / "theirs" / file.relative_to("ours")).read_bytes()
    value = results["x"]
    close(value.tensor, safetensors.torch.load_file("ours/x.safetensors")["x"])
    assert (value.dims, value.labels["l"], value.labels["row"]) == (("l", "row", "token"), [2, 0], list("0123"))
    lines = [line for layer in (2, 0) for line in json.loads((lab.folder / f"ours/{layer}/x.json").read_text())]
    assert value.to_pandas().to_dict("records") == lines


def test_a_dict_with_a_sweep_has_it_as_an_axis(lab):
    results = tracelang.run(plan(lab, {"sweep": [2, 0]}), "out")
    direct, value = oracle.Direct(lab, ROWS), results["last"]
    expected = [[row[-1] for row in direct.read(direct.clean, "block_output", layer)] for layer in (2, 0)]
    close(value.tensor.squeeze(), torch.stack([torch.stack(rows) for rows in expected]))
    assert value.labels["layers"] == [2, 0]
    saved = pd.read_json("out/layers=0/last.json")
    assert set(value.to_pandas().query("layers == 0").produced_by) == set(saved.produced_by)
    close(tracelang.run(json.dumps(plan(lab)), set={"sites.stream.layers": 2})["last"].tensor, value.tensor[0])


@pytest.mark.parametrize("given", ["0..2", range(2), (0, 1), np.arange(2), [np.int64(0), 1]], ids=repr)
def test_set_takes_expressions_and_values(lab, given):
    document = source(lab, 'sweep l in layers\nwords = ["a"]\nsave x=l * 2, w=words[0] to "x.json"')
    results = tracelang.run(document, set={"l": given, "words": ['say "é"\n']})
    assert (results["x"].tensor.tolist(), results["w"].item()) == ([0, 2], 'say "é"\n')


TABLES = {
    "list": lambda: ROWS,
    "iterator": lambda: iter(ROWS),
    "columns": lambda: {name: np.array([row[name] for row in ROWS]) for name in ROWS[0]},
    "frame": lambda: pd.DataFrame(ROWS[::-1]).iloc[::-1],
    "indexed frame": lambda: pd.DataFrame(ROWS).set_index("clean").astype("category"),
    "arrow": lambda: pyarrow.Table.from_pylist(ROWS),
    "dataset": lambda: datasets.Dataset.from_list(ROWS[::-1]).select([3, 2, 1, 0]).with_format("torch", ["kind"]),
    "transformed": lambda: datasets.Dataset.from_dict({"at": range(4)}).with_transform(
        lambda batch: {name: [ROWS[at][name] for at in batch["at"]] for name in ROWS[0]}
    ),
    "stream": lambda: datasets.Dataset.from_list(ROWS).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_tables_in_memory_win_over_files(lab, kind):
    (lab.folder / "rows.json").write_text(json.dumps(ROWS[:1]))
    results = tracelang.run(lab.write(SCORE), tables={"rows": TABLES[kind]()})
    close(results["score"].tensor, oracle.Direct(lab, ROWS).differences())


def test_splits_empty_cells_and_nested_ones(lab):
    frame = pd.DataFrame({"n": pd.array([7, None, 9], "Int64"), "t": ["a", np.nan, None], "example_id": list("pqr")})
    frame["pair"] = [np.array([1, 2]), np.array([3, 4]), np.array([5, 6])]
    document = source(lab, 'x = data("x#test")\nsave n=number(x.n), t=x.t, second=number(x.pair[1]) to "x.json"')
    results = tracelang.run(document, tables={"x#test": frame, "x#train": frame[:1]})
    close(results["n"].tensor, [7, np.nan, 9])
    assert results["t"].to_pandas().reason.tolist() == ["", "missing_value", "missing_value"]
    assert (results["second"].tensor.tolist(), results["second"].labels) == ([2, 4, 6], {"row": list("pqr")})
    both = datasets.DatasetDict({name: datasets.Dataset.from_pandas(part) for name, part in (("train", frame), ("test", frame[2:]))})  # fmt: skip
    other = tracelang.run(document.replace("t=x.t, ", ""), tables={"x": both})
    assert other["n"].item() == 9


def test_a_table_is_part_of_the_digest(lab):
    def digest(rows):
        return tracelang.run(lab.write(SCORE), tables={"rows": rows}).provenance["produced_by"]

    assert digest(ROWS) == digest(pd.DataFrame(ROWS)) != digest([*ROWS[:3], ROWS[3] | {"answer": "cat"}])


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("bad_table", {"tables": {"rows": []}}),
        ("bad_table", {"tables": {"rows": ["a prompt"]}}),
        ("bad_table", {"tables": {"rows": 3}}),
        ("bad_table", {"tables": {"rows": {"clean": ["a"], "answer": []}}}),
        ("bad_table", {"tables": {"rows": pd.DataFrame([[1, 2]], columns=["a", "a"])}}),
        ("bad_table", {"tables": {"rows": ROWS, "rows#test": ROWS}}),
        ("bad_table", {"tables": {"rows#test": [{"split": "train"}]}}),
        ("wrong_type", {"tables": ROWS}),
        ("wrong_type", {"set": ["rows=1"]}),
        ("wrong_type", {"set": {"rows": object()}}),
        ("wrong_type", {"out": 3}),
        ("bad_override", {"set": {"rose": 1}}),
        ("bad_value", {"engine": "hook"}),
        ("bad_value", {"batch_size": 0}),
        *(("bad_value", {"timeout": each}) for each in (0, -1, float("nan"), "60", True)),
        ("bad_device", {"device_map": "nowhere"}),
        ("wrong_type", {"model": "gpt2"}),
        ("bad_tokenizer", {"tokenizer": "gpt2"}),
    ],
)
def test_bad_arguments_are_refused(lab, code, options):
    assert refused(code, tracelang.run, lab.write(SCORE), **options).fields["remedy"]


def test_errors_are_raised_all_at_once(lab):
    document = source(lab, 'save a=run("a").mlp_output[9] to "a.json"\nsave b=nope to "b.json"')
    for verb in (tracelang.validate, tracelang.explain, tracelang.run):
        error = refused("bad_address", verb, document)
        assert [each.code for each in error.fields["diagnostics"]] == ["bad_address", "unknown_name"]
        assert "<source>:3:8" in error.__notes__[0]
    assert isinstance(refused("document_not_found", tracelang.run, "missing.tl"), FileNotFoundError)
    refused("wrong_type", tracelang.validate, 3)


def test_warnings_point_at_the_caller(lab):
    document = source(lab, f'{SCORE}\nidle = 1\nsave z=mean(norm(run("a").logits)) / 0 to "z.json"')
    with pytest.warns(TracelangWarning) as caught:
        results = tracelang.run(document, tables={"row": ROWS})
    assert [each.message.fields["code"] for each in caught] == ["unused_binding", "unused_binding", "non_finite"]
    assert {each.filename for each in caught} == {__file__}
    assert (results.warnings[1].remedy, results["z"].item()) == ("Did you mean `rows`?", None)


def test_a_false_expectation_raises_and_keeps_the_results(lab):
    with pytest.raises(tracelang.ExpectationFailed, match="left is 2") as caught:
        tracelang.run(
            source(lab, 'x = mean(run("the cat").input_ids @ 0 * 0) + 2\nsave x to "x.json"\nexpect x > 3'), "out"
        )
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.fields["code"], error.results["x"].item()) == ("expect_failed", 2)
    assert isinstance(error, AssertionError) and (lab.folder / "out/run.json").exists()


def test_importing_is_lazy_and_checking_needs_no_torch(lab, cli):
    script = """
        import sys, tracelang
        assert [name for name in sys.modules if name.startswith("tracelang.")] == []
        tables = {"rows": [{"clean": "the cat", "answer": "ran", "wrong": "sat"}]}
        print(tracelang.validate(sys.argv[1], tables=tables))
        print(tracelang.explain(sys.argv[1]))
        assert {"torch", "transformers", "pandas", "matplotlib"}.isdisjoint(sys.modules)
    """
    path = lab.write(SCORE)
    expected = f"ok: a valid tl document, 1 file to save\n{cli('explain', path).out}"
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script), path], capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", expected)
    assert all(hasattr(tracelang, name) for name in tracelang.__all__)


def test_names(lab):
    results = tracelang.run(
        source(lab, 'save x=1, y=named(a=2, b=3) to "a.json"\nsave x=1 to "b.json"\nsave z=4 to "c.json"\nsave z=5 to "d.json"')
    )  # fmt: skip
    assert {name: value.item() for name, value in results.items()} == {"x": 1, "y.a": 2, "y.b": 3, "c.json:z": 4, "d.json:z": 5}  # fmt: skip
    assert results["y"].to_pandas().value.tolist() == [2, 3]
    with pytest.raises(KeyError, match=r"c\.json:z, d\.json:z"):
        results["z"]
    assert "w" not in results and "<Value y.a: 2>" in repr(results)


def test_a_tensor_holds_labels_and_not_their_indices(lab):
    body = """
        sweep s in [10, 30, 20]
        sweep name in ["a", "b"]
        one = mean(run("the").input_ids * 0) + 1
        save best=argmax(one * s, over=s), word=argmax(one * len(name), over=name), big=16777217 to "x.json"
        save scores=run(rows.clean).attention_scores[0, head=0] to "x.safetensors"
    """
    results = tracelang.run(source(lab, body), "out")
    assert results["best"].tensor == 30
    close(results["scores"].tensor, safetensors.torch.load_file("out/x.safetensors")["scores"])
    for name in ("word", "big"):
        refused("wrong_type", getattr, results[name], "tensor")
    refused("bad_save", results["word"].plot)


def test_a_fit_runs_under_the_callers_modes_and_gives_its_weights(lab):
    body = """
        space = subspace(2)
        r = run(rows.clean) { block_output[1] @ -1 via space <- 1 }
        learned = fit(space, minimize=cross_entropy(r, rows.answer), epochs=2, lr=0.1)
        save learned to "w.safetensors", "again.safetensors"
        save curve=history(learned) to "curve.csv"
    """
    tracelang.run(lab.write(body), "out")
    transformers.logging.set_verbosity_warning()
    with torch.inference_mode(), torch.autocast("cpu"):
        results = tracelang.run(lab.write(body))
    close(results["learned"].tensor, safetensors.torch.load_file("out/w.safetensors")["weight"])
    assert (list(results["learned"].tensors), len(results["learned"].to_pandas())) == (["weight"], 64)
    assert results["curve"].plot().axes and "learned" in results._repr_html_()
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING


def test_plots(lab):
    body = 'sweep l in layers\nr = run(rows.clean)\nsave grid=norm(r.attention_z[l] @ -1), each=entropy(r.logits), wide=r.attention_z[l] to "x.safetensors"'
    results = tracelang.run(source(lab, body))
    figure = results["grid"].plot("$^$")
    close(figure.axes[0].images[0].get_array().data, results["grid"].tensor.mean(1))
    assert figure._repr_png_().startswith(b"\x89PNG")
    # Rows of unequal length have no mean, so each gets a line of the heatmap.
    direct = oracle.Direct(lab, ROWS)
    entropies = [torch.distributions.Categorical(logits=oracle.logits(direct.model, ids)).entropy() for ids in direct.clean]  # fmt: skip
    close(results["each"].plot().axes[0].images[0].get_array().filled(np.nan), padded(entropies))
    assert "l (3)" in refused("bad_save", results["wide"].plot).message


def test_the_manuals_examples_run(lab, monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = (ROOT / "docs/python.md").read_text(encoding="utf-8").split("```python\n")[1:]
    names = {}
    for block in blocks:
        exec(block.partition("```")[0], names)
    assert len(blocks) >= 3 and names["tuned"]["score"].tensor.shape == (2,)
