"""Statements, expressions, functions, imports and sweeps."""

import pytest
from conftest import close

from tracelang.driver.compilation import compile_document


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1 + 2 * 3 - 4 / 8", 6.5),
        ("-2 ** 2", -4),
        ("2 ** -1 + 2 ** 3 ** 2", 512.5),
        ("-7 // 2 * 10 + -7 % 2", -39),
        ("sum(1..2 + 2)", 6),
        ("1 < 2 <= 2 != 3", 1),
        ("3 > 2 > 2", 0),
        ("not 1 == 2 and 2 in [1, 2] and 3 not in 0..3", 1),
        ("false and [][0] or 7", 7),
        ("1 if false else 2 if true else [][0]", 2),
        ("sum([a * b for (a, b) in zip([1, 2], [3, 4]) if a > 1])", 8),
        ("sum([i * c for i, (c, _) in enumerate([(5, 0), (6, 0)]) for _ in 0..2])", 12),
        ("(0..10)[::-3][1] + [1, 2, 3][-1] + len(range(0, 10, 4))", 12),
        ('len("a\\n\\u00e9" + "b") + named(p=1, q=2).q', 6),
        ("max(1, 5, 2) + min([4, 3]) + abs(-1) + sqrt(16) + clamp(9, hi=2) + lerp(0, 10, 0.5)", 20),
        ("len(layers) * 100 + len(heads) * 10 + d_model // d_head + d_mlp", 392),
        ("1_000 + .5 + 1e1 + 2.", 1012.5),
        ("(1 +\n  2)", 3),
        ("1 if false\n  else 2", 2),
        ('len(table(to=[1, 2], model="m").to)', 2),
    ],
)
def test_constant_expressions_are_pythons(lab, expression, expected):
    assert lab.value(expression) == expected


def test_functions(lab):
    definitions = """
        scale = 2
        def times(x, by=scale) = x * by
        def twice(f, x) { (once, _) = (f(x), 0); return f(once) }
        def adder(n) {
          def add(x) = x + n
          return add
        }
        def early(x) = abs(x)
        abs = 100
    """
    assert lab.value("twice(times, 3) + times(by=5, x=1) + adder(10)(1) + early(-1) + abs", definitions) == 129


def test_imports(lab):
    (lab.folder / "lib").mkdir()
    (lab.folder / "lib" / "base.tl").write_text("unit = 3\n")
    (lab.folder / "lib" / "tools.tl").write_text('from "base.tl" import unit\ndef triple(x) = x * unit\n')
    assert lab.value("triple(4)", 'from "lib/tools.tl" import triple') == 12


def test_a_value_carries_only_the_axes_that_it_uses(lab):
    got = lab.run("""
        sweep a in [1, 2]
        sweep b in [10, 20, 30]
        (first, both) = (a, a + b)
        save first, both, picked=both[a=2], each=both[a=a][b=10], best=max(both, over=b) to "x.json"
        save total=sum(both, over=[a, b]), item=argmax(-abs(both - 21), over=b), marks=top(both, 2, over=[a, b]) to "y.json"
    """)
    assert {name: value.tolist() for name, value in got.items()} == {
        "first": [1, 2],
        "both": [[11, 21, 31], [12, 22, 32]],
        "picked": [12, 22, 32],
        "each": [11, 12],
        "best": [31, 32],
        "total": 129,
        "item": [20, 20],
        "marks": [[0, 0, 1], [0, 0, 1]],
    }


def test_one_axis_can_bind_several_variables(lab):
    got = lab.run('sweep (a, b) in [(9, 9), (9, 6)]\nsave x=a * b to "x.json"\nsave y=(a * b)[a=9, b=6] to "y.json"')
    assert [(row["a"], row["b"], row["value"]) for row in got.table("x")] == [(9, 9, 81), (9, 6, 54)]
    assert got["y"] == 54


def test_a_sweep_can_depend_on_another(lab):
    got = lab.run(
        'sweep a in 0..3\nsweep b in 0..a\nsave x=10 * a + b to "x.json"\nsave n=sum(b + 1, over=b) to "n.json"'
    )
    assert got.column("value", "x") == [10, 20, 21]
    assert [(row["a"], row["value"]) for row in got.table("n")] == [(1, 1), (2, 3)]


def test_a_branch_is_only_checked_at_the_points_that_take_it(lab):
    got = lab.run("""
        sweep i in 0..4
        xs = [5, 6]
        def inner() = xs[i] if xs[i] > 5 else -1
        save a=inner() if i < 2 else 0, b=i < 2 and xs[i] == 5, c=sum([j for j in 0..i if j != 1]) to "x.json"
    """)
    assert [got[name].tolist() for name in "abc"] == [[-1, 6, 0, 0], [1, 0, 0, 0], [0, 0, 0, 2]]
    error = lab.refusal('sweep i in 0..4\nsave x=[5, 6][i] if i < 3 else 0 to "x.json"')
    assert (error.code, error.fields["point"]) == ("bad_value", {"i": 2})


def test_a_reduction_inside_a_branch_sees_the_whole_axis(lab):
    assert lab.value("peak(i * 2) if i == 1 else 0", "sweep i in 0..3\ndef peak(v) = max(v, over=i)").tolist() == [
        0,
        4,
        0,
    ]


def test_sweeps_of_functions_places_and_runs_are_labelled(lab):
    got = lab.both("""
        sweep layer in [1]
        sweep f in [sum, max]
        sweep site in [attention_output[layer], mlp_output[layer]]
        clean = run("the cat"); other = run("a dog")
        sweep r in [clean, other]
        save x=f(r.site @ -1, over="feature") to "x.json"
        save y=max(other.mlp_output[1] @ -1, over="feature") to "y.json"
    """)
    last = got.table("x")[-1]
    assert (last["f"], last["site"], last["r"]) == ("max", "mlp_output", "other")
    close(last["value"], got["y"][0])


def test_argmax_over_a_named_axis_is_its_label(lab):
    assert lab.run('sweep v in named(low=1, high=5)\nsave x=argmax(v, over=v) to "x.json"').column("value") == ["high"]


def test_blocks_of_writes(lab):
    got = lab.both("""
        sweep depth in 0..3
        looped = run(rows.clean) {
          for l in 0..depth { half = 0.5; if l == 0 { mlp_output[l] <- it * half }
                              else { mlp_output[l] <- 0 } }
        }
        first = run(rows.clean) { mlp_output[0] <- it * 0.5 }
        composed = run(first) { mlp_output[1] <- 0 }
        save looped=entropy(looped), steps=stack([entropy(run(rows.clean)), entropy(first), entropy(composed)], "s") to "x.json"
    """)
    close(got["looped"], got["steps"])
    assert len(set(got["steps"][:, 0].tolist())) == 3


def test_writes_at_one_site_apply_in_order_and_this_is_before_them(lab):
    got = lab.both("""
        s = block_output[0] @ -1
        save x=run("the cat") { s <- 3; s <- it * 2 + this.s }.s - run("the cat").s to "x.safetensors"
    """)
    close(got["x"], [[6.0] * 32])


def test_a_band_of_layers(lab):
    got = lab.both("""
        source = run(rows.clean)
        band = run(rows.corrupt) { mlp_output[1:] <- source.mlp_output[1..3] * 0.5 + it }
        each = run(rows.corrupt) { for l in -2..0 { mlp_output[l] <- source.mlp_output[l] * 0.5 + it } }
        save a=entropy(band), b=entropy(each) to "x.json"
        save c=source.mlp_output[layers][layer=2], d=(source.mlp_output[1:] * 1)[layer=2] to "y.safetensors"
    """)
    close(got["a"], got["b"])
    close(got["c"], got["d"])


def test_one_string_serves_every_row(lab):
    got = lab.both("""
        s = block_output[-1] @ -1
        save into=entropy(run("a dog") { s <- run(rows.clean).s }), own=entropy(run(rows.clean)) to "a.json"
        save out=entropy(run(rows.clean) { s <- run("a dog").s }), one=entropy(run("a dog")) to "b.json"
    """)
    close(got["into"], got["own"])
    close(got["out"], got["one"].expand(4))
    assert (
        lab.refusal('save x=entropy(run(["a dog"])) + entropy(run(rows.clean)) to "x.json"').code
        == "row_count_mismatch"
    )


def test_an_attribute_is_the_nearest_place(lab):
    document = """
        site = block_output[0]
        def outer(r, site) = r.site
        r = run("the cat")
        save a=outer(r, 3), b=r.block_output[0], c=outer(r, mlp_output[1]), d=r.mlp_output[1] to "x.safetensors"
    """
    got = lab.run(document)
    close(got["a"], got["b"])
    close(got["c"], got["d"])


def test_set_replaces_a_binding_a_sweep_and_the_model(lab):
    body = 'k = 1\nsweep i in 0..2\nsave x=k * i + len(kv_heads) to "x.json"'
    overrides = [
        ("k", "5 + 5"),
        ("i", "[3]"),
        ("model.key", str(lab.on("llama").model_folder)),
        ("model.dtype", "bf16"),
    ]
    compiled = lab.compiled(body, overrides=overrides)
    edited = lab.on("llama").compiled(
        'k = 5 + 5\nsweep i in [3]\nsave x=k * i + len(kv_heads) to "x.json"', 'dtype="bf16"'
    )
    assert compiled.produced_by == edited.produced_by != lab.compiled(body).produced_by


def test_every_problem_is_reported_once(lab):
    errors = lab.compile("""
        a = run(rows.clen)
        b = entropy(a)
        c = block_output[7]
        def never(x) = y
        save b to "b.txt"
        save d=1 to "d.txt"
    """).errors
    assert [(error.code, error.span.line) for error in errors] == [
        ("unknown_column", 2),
        ("bad_address", 4),
        ("unknown_name", 5),
        ("bad_save", 7),
    ]


def test_names_are_still_checked_when_the_model_is_missing(tmp_path):
    (tmp_path / "doc.tl").write_text('model "./no/such/folder"\nx = y\n')
    assert [error.code for error in compile_document(tmp_path / "doc.tl").errors] == ["model_not_found", "unknown_name"]


def test_a_run_on_one_string_can_be_extended_with_rows(lab):
    first, second = "block_output[0] @ -1 <- it * 2", "block_output[1] @ 0 <- run(rows.clean).block_output[1] @ -1"
    got = lab.both(
        f'save a=entropy(run(run("the cat") {{ {first} }}) {{ {second} }}), b=entropy(run(["the cat"] * 4) {{ {first}; {second} }}) to "x.json"'
    )
    close(got["a"], got["b"])
