"""A graph that cannot fit is refused from a sample. One that fits never is, however its points share their nodes."""

import random
from collections import Counter
from unittest import mock

import json_documents
import pytest
from conftest import ROOT

from tracelang import limits
from tracelang.compiler.forecast.census import Census
from tracelang.compiler.forecast.rehearsal import Rehearsal
from tracelang.compiler.frontend.base.observer import Observer
from tracelang.compiler.inputs.sources import Inputs
from tracelang.driver.compilation import compile_document
from tracelang.ir.digests import Digests
from tracelang.ir.nodes import Graph, Node

EXAMPLES = sorted((ROOT / "documents").glob("*.tl"))
X = "x = run(rows.clean).block_output[0] @ -1\n"
GRID = "sweep i in 0..60\nsweep j in 0..60\n"
SHARING = {
    "none": f"{GRID}y = x * (60 * i + j)",
    "a sum of axes": f"{GRID}y = x * (i + j)",
    "a remainder": f"{GRID}y = x * ((60 * i + j) % 900)",
    "shifted copies": f"{GRID}y = [x * (60 * i + j + k) for k in 0..5]",
    "few rounds pass": "sweep i in 0..300\ny = [x * (i + k / 64) for k in 0..64 if k < 3]",
    "few rounds take a branch": "sweep i in 0..300\ny = [exp(x * (i + k / 64)) if k == 3 else 0 for k in 0..64]",
    "few rounds pass an `and`": "sweep i in 0..300\ny = [k < 1 and norm(exp(x * (i + k / 32))) > 1 for k in 0..32]",
    "few rounds reach an `or`": "sweep i in 0..300\ny = [k or norm(exp(x * (i + k / 32))) > 1 for k in 0..32]",
    "few rounds go on comparing": "sweep i in 0..300\ny = [k < 2 < norm(exp(x * (i + k / 32))) for k in 0..32]",
    "few rounds call a function": "def f(v) = v\nsweep i in 0..300\ny = [(f if k else exp)(x * i) for k in 0..32]",
    "rounds that some points lack": "sweep i in 0..40\ny = [[exp(x * (i + m / 40)) for k in 0..(40 * (m < 2))] for m in 0..40]",
    "an axis that depends on another": "sweep i in 0..80\nsweep j in 0..i\ny = x * (100 * i + j)",
    "a trainable for each item": f"{GRID}y = norm(x via subspace(2, seed=i)) * (j % 2)",
    "prompts for each item": f'{GRID}y = entropy(run(["the cat", "the " * (i % 9 + 1)])) * (j % 3)',
    "a mean over a sweep": f"{GRID}y = exp(exp(mean(x * i, over=i) * j))",
    "a sweep of dimensions' names": 'sweep i in 0..300\nsweep d in ["row", "feature"]\ny = exp(mean(x * len(d), over=d) * i)',
    "one item of a sweep": "sweep feature in 0..9\nsweep j in 0..99\ny = (x via subspace(3, seed=feature)[feature=0]) * j",
}  # fmt: skip


def rehearsed(compiled, draws):
    census = Census(draws)
    Rehearsal(compiled.ctx, compiled.syntax[0], compiled.source, {}).sample(census)
    return census


def assert_only_real_nodes(compiled, census):
    real, met = list(compiled.ctx.graph._nodes.values()), list(census.met)
    digests = Digests([*real, *met], None)
    assert not Counter(digests[node] for node in met) - Counter(digests[node] for node in real)
    assert census.size().least <= len(real)


@pytest.mark.parametrize("name", SHARING)
def test_a_sample_meets_only_nodes_that_the_document_has(lab, name):
    compiled = lab.compiled(X + SHARING[name])
    for draws in (64, 2048):
        census = rehearsed(compiled, draws)
        assert_only_real_nodes(compiled, census)
    if name == "none":
        assert census.size().least > 0.7 * len(compiled.ctx.graph)


def test_a_sample_of_each_example_meets_only_nodes_that_it_has():
    met = 0
    for path in EXAMPLES:
        compiled = compile_document(path).compiled
        census = rehearsed(compiled, 64)
        assert_only_real_nodes(compiled, census)
        met += len(census.met)
    assert met > 2000


@pytest.mark.parametrize("weight", [lambda _: 1, lambda at: 1 / (at + 1), lambda at: 100 if at < 50 else 1])
@pytest.mark.parametrize("bunch", [1, 5])
def test_the_least_size_is_never_above_the_true_one(weight, bunch):
    bunches = [[Node((), None) for _ in range(bunch)] for _ in range(2000)]
    weights, found = list(map(weight, range(2000))), []
    for seed in range(60):
        census = Census(64 << seed % 6)
        for draw, nodes in enumerate(random.Random(seed).choices(bunches, weights, k=census.draws)):
            census.count(draw, (), nodes)
        found.append(census.size().least / (2000 * bunch))
    assert 0.4 < max(found) <= 1


@pytest.fixture
def eager(monkeypatch):
    """Every document gets a forecast."""
    monkeypatch.setattr("tracelang.compiler.forecast.rehearsal._LARGE", 10)
    monkeypatch.setattr("tracelang.compiler.json_frontend.document.LARGE_GRAPH", 50)

    def allow(nodes):
        monkeypatch.setattr(limits, "GRAPH_NODES", limits.GRAPH_NODES._replace(most=nodes))

    return allow


@pytest.mark.parametrize("name", ["none", "shifted copies", "a trainable for each item"])
def test_a_document_that_just_fits_compiles_as_without_a_forecast(lab, eager, name):
    document = f'{X}{SHARING[name]}\nsave z={"y[0]" if "copies" in name else "y"} to "z.safetensors"'
    plain = lab.compiled(document, observer=Observer())
    eager(len(plain.ctx.graph))
    compiled = lab.compiled(document)
    assert len(compiled.ctx.graph) == len(plain.ctx.graph)
    eager(10**7)
    assert compiled.program == plain.program and compiled.warnings == plain.warnings


def test_a_sample_reads_no_file_that_the_document_does_not(lab, eager):
    with mock.patch.object(Inputs, "table", autospec=True, side_effect=Inputs.table) as read:
        lab.compiled('sweep i in 0..100\nt = i + 1\nx = [data("rows" + "x" * k) for k in 0..32 if k < 1]')
    assert [call.args[1] for call in read.call_args_list] == ["rows", "rows"]


@pytest.fixture
def nodes_made(monkeypatch):
    made, add = [], Graph.add
    monkeypatch.setattr(Graph, "add", lambda graph, node: made.append(None) or add(graph, node))
    return made


@pytest.mark.parametrize(
    "lines",
    [
        "sweep i in 0..1000\nsweep j in 0..300\nz = x * (1000 * j + i)",
        "sweep i in 0..10\nrounds = 30000\nz = [x * (i + k / rounds) for k in 0..rounds if k]",
        "def scaled(by) = exp(x * by)\nsweep i in 0..200000\nz = scaled(i)",
    ],
)
def test_a_graph_that_cannot_fit_is_refused_before_it_is_built(lab, eager, nodes_made, lines):
    eager(200_000)
    (error,) = lab.compile(f"{X}{lines}\nlater = x * 2").errors
    assert error.code == "limit_exceeded" and "200,000 nodes in the graph" in error.message
    assert error.span.line == 5 and len(nodes_made) < 100_000


def swept(lab, scales):
    changes = {"put.mechanism": "add_scaled", "put.params": {"scale": {"sweep": {"range": [0, scales]}}}}
    return json_documents.write(lab, changes | {"put.pos": {"sweep": [-1, -2]}})


def test_a_json_sweep_that_cannot_fit_is_refused_before_it_is_built(lab, eager, nodes_made):
    eager(100_000)
    (error,) = compile_document(swept(lab, 50_000)).errors
    assert error.code == "limit_exceeded" and "A sample shows" in error.message and len(nodes_made) < 20_000


def test_a_json_sweep_that_just_fits_compiles_as_without_a_forecast(lab, eager):
    plain = compile_document(swept(lab, 300)).compiled
    eager(len(plain.ctx.graph))
    compiled = compile_document(swept(lab, 300)).compiled
    eager(10**7)
    assert (compiled.program, compiled.manifest) == (plain.program, plain.manifest)
