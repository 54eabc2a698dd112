"""A sweep over heads or units stays symbolic where it can, and gives what its points would have given."""

from unittest import mock

import pytest
import torch
from conftest import ROWS, close
from safetensors.torch import load_file
from test_passes import matches_snapshot

from tracelang import limits
from tracelang.compiler.frontend.base.observer import Observer
from tracelang.compiler.lower import window_rows
from tracelang.driver.explain import explain
from tracelang.ir.digests import Digests
from tracelang.ir.nodes import EachPoint, of_kind
from tracelang.ir.printer import print_graph
from tracelang.ir.program import Sweep
from tracelang.runtime.core import schedule
from tracelang.runtime.core.schedule import Budget, planned_work

START = """
sweep layer in layers
sweep h in [2, 0, 3]
clean = run(rows.clean)
site = attention_z[layer, head=h]
def score(r) = logit_diff(r, rows.answer, rows.wrong)
def ablated(place) = score(run(clean) { place <- 0 })
effect = ablated(site)
"""
# What is saved, and how far its sweep stays symbolic: into the "program", into the "graph", or "not" at all.
CASES = [
    ("effect", "program"),
    ("mean(effect) / 2", "program"),
    ("score(run(rows.corrupt) { site @ -1 <- clean.site @ -1 })", "program"),
    ("score(run(clean) { site <- it * layer + norm(this.site @ 0) })", "program"),
    ('score(run(clean) { site <- mean(clean.attention_z[layer], over=["row", "token"])[head=h] })', "program"),
    ("score(run(clean) { attention_z[0, head=h] <- 0; mlp_output[layer] @ -1 <- 0 })", "program"),
    ("score(run(clean) { site <- clean.site })", "program"),  # no write is left, and so nothing varies
    ("ablated(mlp_activation[layer, unit=5 * h] @ -1)", "program"),
    ('ablated(attention_z[layers, head=h] @ 0) if layer else ablated(site @ text("the"))', "program"),
    ("clean.attention_z[layer, head=h, unit=h]", "program"),
    ("clean.attention_scores[layer, head=h] @ 1", "program"),
    ("norm(clean.site @ 4)", "program"),  # two rows are too short
    ("effect > 0", "program"),
    ("argmax(effect, over=h)", "program"),
    ("top(mean(effect), 2, over=[layer, h])", "program"),
    ("effect[h=0]", "graph"),  # the other points are not needed
    ("effect - mean(effect, over=h)", "graph"),
    ("effect * h", "not"),
    ("effect if h else 0 * effect", "not"),
    ("effect * (site == attention_z[layer, head=3])", "not"),
    ("effect * (site in [attention_z[1, head=0]])", "not"),
    ("ablated(attention_z[layer, head=h - 1])", "not"),
    ("ablated(attention_z[layer, head=h // 2])", "not"),
    ("ablated(attention_z[layer, head=[h, 1]])", "not"),
    ("ablated(site via span(clean.attention_z[0, head=0] @ -1))", "not"),
    ("clean.logits[unit=h] @ -1", "not"),
    ("mean(where(effect, effect > 0))", "not"),
    ("norm(grad(score(clean), clean.site))", "not"),
    ("run(clean, generate=2) { site <- 0 }.tokens", "not"),
    ("score(run(clean) { site <- 0 }[h=3])", "not"),
]


def how_far(compiled):
    if Sweep in map(type, compiled.program.instructions):
        return "program"
    return "graph" if of_kind(compiled.nodes, EachPoint) else "not"


@pytest.mark.parametrize(("expression", "kept"), CASES)
def test_the_values_are_those_of_the_points(lab, expression, kept):
    body = f'{START}save x={expression} to "x.json"'
    got = lab.both(body)
    assert how_far(got.compiled) == kept
    assert got.work == planned_work(got.compiled.program, Budget())
    by_points = lab.compiled(body, observer=Observer())
    assert not of_kind(by_points.nodes, EachPoint)
    assert got.compiled.warnings == by_points.warnings
    assert got.work["block_tokens"] <= planned_work(by_points.program, Budget())["block_tokens"]


def test_a_neuron_sweep_in_many_chunks_equals_plain_hooks(lab):
    body = """
        sweep u in 0..24
        sweep layer in [0, 2]
        r = run(rows.clean) { mlp_activation[layer, unit=u] @ -1 <- it * 3 + run(rows.corrupt).mlp_activation[layer, unit=u] @ -1 }
        save x=r.logits @ -1, n=mean(entropy(r)) to "x.json"
    """
    with mock.patch.object(schedule, "_SWEEP_INSTRUCTIONS", 25):
        got = lab.both(body)
        assert got.work == planned_work(got.compiled.program, Budget())
    assert how_far(got.compiled) == "program" and got.work["model_calls"] > 8
    assert set(got.column("n", "n")) == {len(ROWS)}
    model, tokenizer = lab.reference()
    for at, layer in enumerate([0, 2]):
        for unit in range(24):
            seen = []

            def patch(module, inputs, output, seen=seen, unit=unit):
                seen.append(output[0, -1, unit].clone())
                if len(seen) == 2:
                    output[0, -1, unit] = seen[1] * 3 + seen[0]

            with model.transformer.h[layer].mlp.act.register_forward_hook(patch):
                for column in ("corrupt", "clean"):
                    logits = model(torch.tensor([tokenizer.encode(ROWS[1][column])])).logits
            close(got["x"][unit, at, 1], logits[0, -1])


def test_the_graph_and_the_program_do_not_grow_with_the_points(lab):
    def sizes(count):
        compiled = lab.compiled(f'{START}sweep u in 0..{count}\nsave x=ablated(mlp_output[layer, unit=u]) to "x.json"')
        return len(compiled.ctx.graph), len(compiled.program.instructions)

    assert sizes(2) == sizes(32)


def test_expanding_gives_the_graph_that_the_points_make(lab):
    body = (
        f'{START}save x=score(run(rows.corrupt) {{ site <- clean.site }}), y=effect - mean(effect, over=h) to "x.json"'
    )

    def names(compiled):
        digests = Digests(compiled.roots, None)
        series = compiled.manifest.files[0].series
        return {
            (each.name, point.at): digests[compiled.roots[point.output]] for each in series for point in each.points
        }

    assert names(lab.compiled(body).expanded) == names(lab.compiled(body, observer=Observer()))


def test_the_ir_before_and_after_expanding(lab):
    compiled = lab.compiled('sweep h in [2, 3]\nsave x=run("a") { attention_z[0, head=h] <- 0 }.ln_final to "x.json"')
    matches_snapshot("expand_symbolic", f"{print_graph(compiled.roots)}\n\n{print_graph(compiled.expanded.roots)}")


def test_explain_counts_every_point(lab):
    body = f'{START}save x=score(run(rows.corrupt) {{ site <- clean.site }}) to "x.json"'
    symbolic, by_points = lab.compile(body), lab.compile(body, observer=Observer())
    assert explain(symbolic.compiled, symbolic.texts) == explain(by_points.compiled, by_points.texts)


def test_a_table_that_needs_windows_gets_them(lab):
    with mock.patch.object(window_rows, "MOST_WHOLE", 100):
        got = lab.both(f'{START}save x=mean(effect) to "x.json"')
    assert how_far(got.compiled) == "graph"
    assert "Windows" in {type(each).__name__ for each in got.compiled.program.instructions}


def test_of_two_sweeps_that_meet_the_longer_stays_symbolic(lab):
    got = lab.both(f'{START}sweep u in 0..5\nsave x=ablated(attention_z[layer, head=h, unit=u]) to "x.json"')
    assert {each.points for each in got.compiled.program.instructions if isinstance(each, Sweep)} == {5}


def test_a_sweep_with_gaps_keeps_them(lab):
    body = f'{START}sweep later in (layer + 1)..3\nsave x=ablated(attention_z[later, head=h]) to "x.json"'
    got = lab.both(body)
    assert how_far(got.compiled) == "program"
    assert len(got.table()) == 3 * 3 * len(ROWS)


@pytest.mark.parametrize(
    "expression",
    [
        "ablated(attention_z[layer, head=h + 1])",
        "ablated(site @ 4)",
        "ablated(site[head=h])",
        "effect[head=h]",
        "[1][unit=h]",
    ],
)
def test_a_refusal_is_that_of_its_first_point(lab, expression):
    body = f'{START}save x={expression} to "x.json"'
    errors = lab.compile(body).errors
    assert errors and errors == lab.compile(body, observer=Observer()).errors


def test_a_second_evaluation_keeps_the_warnings_of_the_model_line(lab):
    compiled = lab.compiled(f'{START}save x=effect * h to "x.json"', 'revision="v2"')
    assert how_far(compiled) == "not"
    assert [each.span.line for each in compiled.warnings] == [1]


def test_a_cache_holds_each_point_so_a_longer_sweep_computes_only_the_new_ones(lab, cli):
    document = lab.write(f'{START}save x=effect to "x.safetensors"')

    def run(*flags):
        reply = cli("run", document, "--out", lab.folder / "out", "--json", *flags).json
        return reply["work"]["block_tokens"], load_file(lab.folder / "out/x.safetensors")["x"]

    cache = ("--cache", lab.folder / "cache")
    (plain, expected), _, (rest, found) = run(), run(*cache, "--set", "h=[2, 0]"), run(*cache)
    assert 0 < rest < plain and run(*cache)[0] == 0
    close(found, expected)


def test_a_sweep_that_is_too_large_to_expand_is_refused(lab, cli, monkeypatch):
    monkeypatch.setattr(limits, "GRAPH_NODES", limits.Limit(100, "nodes in the graph"))
    body = 'sweep u in 0..32\nx = entropy(run("a") { mlp_output[0, unit=u] <- 0; mlp_output[1, unit=u] <- 0 })'
    document = lab.write(f'{body}\nsave y=x - mean(x, over=u) to "x.json"')
    assert cli("validate", document).status == 0
    assert [each["code"] for each in cli("explain", document, "--json").json["diagnostics"]] == ["limit_exceeded"]


def test_explain_names_no_head_if_one_read_takes_them_all(lab):
    compilation = lab.compile(f'{START}save x=norm(clean.site), y=norm(clean.attention_z[0]) to "x.json"')
    assert "read  attention_z (layer 0 to 2)" in explain(compilation.compiled, compilation.texts).text
