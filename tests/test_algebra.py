"""Linear algebra and measured indices, against NumPy and plain PyTorch."""

import itertools
from unittest import mock

import numpy as np
import oracle
import pytest
import torch
from conftest import ROWS, close
from safetensors.torch import save_file
from test_windows import cramped, stages  # noqa: F401

from tracelang.ir.nodes import Op, of_kind
from tracelang.ir.program import REASONS
from tracelang.ops.pointwise import Binary

GENERATOR = torch.Generator().manual_seed(0)
SHAPES = {
    "A": {"input": 6, "feature": 6},
    "U": {"input": 40, "feature": 6},
    "V": {"head": 4, "input": 6, "feature": 3},
    "O": {"head": 4, "input": 3, "feature": 6},
    "D": {"input": 6, "feature": 40},
    "K": {"kv_head": 2, "input": 6, "feature": 3},
    "v": {"feature": 6},
}
T = {name: torch.randn(*shape.values(), generator=GENERATOR) for name, shape in SHAPES.items()}
A, U, V, O, D, K, v = T.values()
STATES = {reason: at for at, reason in enumerate(REASONS)}


@pytest.fixture
def given(lab):
    save_file(T, lab.folder / "t.safetensors")
    lines = []
    for name, shape in SHAPES.items():
        dims = str(list(shape)).replace("'", '"').replace('"input"', '"i"')
        loaded = f'tensor("t.safetensors", key="{name}", dims={dims})'
        lines.append(f"{name} = " + (f'rename({loaded}, i="input")' if "input" in shape else loaded))
    return "\n".join([*lines, "r = run(rows.clean); x = r.block_output[1]; y = r.mlp_output[2]", ""])


@pytest.fixture
def direct(lab):
    return oracle.Direct(lab, ROWS)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("matmul(v, A)", v @ A),
        ("matmul(v, V, O)", torch.einsum("i,hij,hjk->hk", v, V, O)),
        ("matmul(U, matmul(V, O), D)", U @ V @ O @ D),
        ('matmul(U, rename(v, feature="input"))', U @ v),
        ("transpose(V)", V.mT),
        ("transpose(matmul(U, V))", (U @ V).mT),
        ("outer(v, U[input=2])", torch.outer(v, U[2])),
        ("diagonal(matmul(V, O))", (V @ O).diagonal(0, 1, 2)),
        ("A + 2 * identity(6)", A + 2 * torch.eye(6)),
        ("solve(A, v)", np.linalg.solve(A.T, v)),
        ("solve(A, U)", np.linalg.solve(A.T, U.T).T),
        ("solve(matmul(O, V), V[input=0])", np.linalg.solve((O @ V).mT, V[:, 0, :, None])[..., 0]),
        ('dot(V, rename(V, feature="other"), over=["head", "input", "row"])', torch.einsum("hif,hio->of", V, V)),
        ('sum(U * rename(U, feature="other"), over="input")', U.T @ U),
        ('rename(V, head="feature", feature="head")', V.permute(2, 1, 0)),
        ("stop_gradient(A)", A),
    ],
)
def test_a_value(lab, given, expression, expected):
    close(lab.value(expression, given), expected, 1e-4)


def test_each_query_head_gets_its_groups_keys(lab, given):
    close(lab.on("llama").value("matmul(K, O)", given), K.repeat_interleave(2, 0) @ O, 1e-4)
    close(lab.on("llama").value("matmul(K[kv_head=[1]], O[head=[3, 2]])", given), K[1] @ O[[3, 2]], 1e-4)
    refusal = lab.on("llama").refusal(f'{given}save x=matmul(K[kv_head=[1]], O) to "x.json"')
    assert refusal.code == "shape_mismatch" and "Query head 0" in refusal.message


def widest(got):
    return max(node.type.size for node in of_kind(got.compiled.nodes, Op))


@pytest.mark.parametrize(("chain", "matrix", "count"), [("A", A, 6), ("matmul(U, V, O, D)", U @ V @ O @ D, 3)])
def test_eigenvalues(lab, given, chain, matrix, count):
    got = lab.both(f'{given}save e=eigenvalues({chain}) to "e.safetensors"')
    expected = np.linalg.eigvals(matrix.double().numpy())
    order = np.lexsort((-expected.imag, -abs(expected).round(3)))[..., :count]
    expected = np.take_along_axis(expected, order, -1)
    assert abs(expected.imag).max() > 0.1
    for name, part in (("real", expected.real), ("imag", expected.imag), ("abs", abs(expected))):
        close(got[f"e.{name}"], part, 1e-3)
    assert widest(got) < 40 * 40


@pytest.mark.parametrize(
    ("chain", "matrix", "count"),
    [
        ("U", U, 6),
        ("D, k=2", D, 2),
        ("matmul(U, V, O, D)", U @ V @ O @ D, 3),
        ("transpose(matmul(U, V, O))", (U @ V @ O).mT, 3),
    ],
)
def test_svd(lab, given, chain, matrix, count):
    got = lab.both(f'{given}save s=svd({chain}) to "s.safetensors"')
    left, values, right = np.linalg.svd(matrix.double().numpy())
    left, right = left[..., :count], right.swapaxes(-1, -2)[..., :count]
    signs = np.sign(np.take_along_axis(left, abs(left).argmax(-2, keepdims=True), -2))
    close(got["s.values"], values[..., :count], 1e-4)
    close(got["s.left"], left * signs, 1e-4)
    close(got["s.right"], right * signs, 1e-4)
    assert widest(got) < 40 * 40


def test_a_chain_is_multiplied_in_its_cheapest_order_however_it_is_written(lab, given):
    got = lab.both(f'{given}save x=matmul(v, matmul(D, matmul(U, D))) to "x.json"')
    assert {node.type.names for node in of_kind(got.compiled.nodes, Op) if node.op.name == "product"} == {("feature",)}


def test_a_chain_that_doubles_stays_small(lab):
    steps = "".join(f"m{at + 1} = matmul(m{at}, m{at})\n" for at in range(40))
    close(lab.value("m40", f"m0 = identity(3)\n{steps}"), torch.eye(3))


@pytest.mark.parametrize("matrix", ["matmul(V, O)[head=0]", "outer(v, v)", "0 * A", "A * (identity(6)[input=0] == 0)"])
def test_a_singular_matrix_is_a_reason(lab, given, matrix):
    got = lab.both(f'{given}save x=solve(stack([A, {matrix}], "which"), v) to "x.json"')
    close(got["x"][0], np.linalg.solve(A.T, v), 1e-4)
    assert got.column("reason")[6:] == ["singular"] * 6


@pytest.mark.parametrize(
    "function", ["solve({}, v)", "svd({}).values", "svd({}).left[feature=0]", "eigenvalues({}).abs"]
)
def test_one_bad_matrix_spoils_only_its_own_result(lab, given, function):
    matrices = 'stack([A, A / 0, where(A, A > 0)], "which")'
    got = lab.both(f'{given}save x={function.format(matrices)}, y={function.format("A")} to "x.json"')
    close(got["x"][0], got["y"])
    assert got.column("reason", "x")[6::6] == ["non_finite", "filtered"]


SOME = 'where(x, rows.kind == "x")'
SUMS = [
    ('rename(x, feature="input")', "y", '["row", "token"]'),
    (f'rename({SOME}, feature="input")', 'log((rows.kind == "x") * abs(y)) / 10', '["row", "token"]'),
    (f'rename({SOME} @ [0, 3], feature="input")', "y @ [0, 3]", '"row"'),
    ('rename(where(x, x > 0), feature="input")', "where(y, y > 0)", '"token"'),
    ('rename(where(x, x > 0), feature="input")', "log(relu(y))", '["row", "token"]'),
    ('rename(r.attention_probs[1] @ -1, key="other")', 'rename(y, token="other")', '"other"'),
    ('rename(where(x, norm(x) < 0) @ -1, feature="input")', "y @ -1", '"row"'),
    ('rename(run("the cat").ln_final @ -1, feature="input")', f"{SOME} @ -1", '"row"'),
]


def check_sum(lab, given, a, b, over):
    """Without the optimizer, `sum` makes the product and reduces it."""
    body = f'{given}save fused=dot({a}, {b}, over={over}), plain=sum(({a}) * ({b}), over={over}) to "x.json"'
    got, plain = lab.run(body), lab.run(body, optimizing=False)
    for name in ("fused", "plain"):
        close(got[name], plain["plain"])
        assert got.column("reason", name) == plain.column("reason", "plain")
    for result, name in itertools.product(got.finished.results, ("n", "excluded")):
        assert np.array_equal(result.extras[name], plain.finished.results[-1].extras[name])
    return got


@pytest.mark.parametrize(("a", "b", "over"), SUMS)
def test_a_sum_of_products_skips_and_counts_as_a_sum_does(lab, given, a, b, over):
    check_sum(lab, given, a, b, over)


@pytest.mark.parametrize(("a", "b", "over"), SUMS)
def test_a_sum_of_products_in_windows(lab, given, cramped, a, b, over):  # noqa: F811
    got = check_sum(lab, given, a, b, over)
    is_streamed = any(each.op.name == "contract" for stage in stages(got) for each in stage.streamed)
    assert is_streamed == ("row" in over and "[0, 3]" not in a)


@pytest.mark.parametrize(("a", "b", "over"), [SUMS[0], SUMS[3], SUMS[5]])
def test_the_product_is_never_made(lab, given, a, b, over):
    with mock.patch.object(Binary, "run", autospec=True, side_effect=Binary.run) as run:
        lab.run(f'{given}save x=sum({a} * {b}, over={over}) to "x.safetensors"')
    assert "*" not in [call.args[0].operator for call in run.call_args_list]


def test_a_covariance_and_a_gram_matrix(lab, given, direct):
    x = direct.read(direct.clean, "block_output", 1)
    tokens, last = torch.cat(x), torch.stack([row[-1] for row in x])
    close(lab.value('dot(rename(x, feature="input"), x, over=["row", "token"])', given), tokens.T @ tokens, 1e-4)
    close(lab.value('dot(x @ -1, rename(x @ -1, row="other"))', given), last @ last.T, 1e-4)
    by_token = lab.value('dot(x, rename(x, token="other"))', given)
    close(by_token[: len(x[2]), 2, : len(x[2])], x[2] @ x[2].T, 1e-4)
    assert by_token[len(x[2]) :, 2].isnan().all()


@pytest.mark.parametrize(
    "function", ["norm(w)[input=0]", "svd(w, k=1).values", "matmul(w, transpose(w))[input=0, feature=0]"]
)
def test_a_short_row_never_vanishes_from_a_renamed_dimension(lab, given, function):
    before = f'{given}w = rename(rename(x[unit=0..4], token="t"), t="feature", feature="input")\n'
    got = lab.both(f'{before}save x={function}, m=mean({function}) to "x.json"')
    assert got.column("reason", "x") == ["out_of_range", "", "out_of_range", "out_of_range"]
    assert (got.column("n", "m"), got.column("excluded", "m")) == ([1], [3])


@pytest.mark.parametrize("pairs", ['row="other"', 'token="other"'])
def test_a_missing_row_keeps_its_reason_in_a_renamed_dimension(lab, given, pairs):
    got = lab.both(f'{given}save x=rename(norm(x @ (text("cat") | 0)), {pairs}) to "x.json"')
    assert sorted(got.column("reason")) == [""] * 2 + ["alignment_missing"] * 6


def test_attention_mixes_values_in_rows_of_any_length(lab, given):
    mixed = 'dot(rename(r.attention_probs[1] @ -1, key="t"), rename(r.attention_value[1], token="t", kv_head="head"), over="t")'
    close(lab.value(mixed, given), lab.value("r.attention_z[1] @ -1", given))


def test_identity_takes_the_labels_of_the_other_operand(lab, given):
    before = f'{given}u = stack([1, 3], "feature", labels=[9, 5]); w = outer(u, u)\n'
    for ridge in ("w + identity(2)", "2 * identity(2) + w"):
        assert lab.value(f'argmax(diagonal({ridge}), over="feature")', before) == 5


def test_a_negative_measured_index_counts_from_the_end(lab, given):
    close(lab.value("V[head=argmax(-g * norm(v), over=g)]", f"{given}sweep g in [-1, -2]"), V[-2])


def test_a_dimension_that_stack_calls_input_still_comes_first(lab, given):
    got = lab.run(f'{given}save old=stack([x, y], "input") @ -1 * 2, new=outer(x @ -1, v) to "x.safetensors"')
    assert (got["old"].shape, got["new"].shape) == ((2, 4, 32), (4, 32, 6))


def test_gradients(lab, given, direct):
    metric = "sum(svd(m).values, over='rank') + norm(solve(m, v)) + eigenvalues(m).abs[rank=0] + norm(stop_gradient(h))"
    before = f"{given}h = r.ln_final[unit=0..6] @ -1\nm = A + outer(h, v) / 9".replace("'", '"')
    got = lab.value(f"grad({metric}, h)".replace("'", '"'), before)
    for row, hidden in enumerate(direct.read(direct.clean, "ln_final", 0)):
        h = hidden[-1, :6].double().requires_grad_()
        m = A + torch.outer(h, v.double()) / 9
        (
            torch.linalg.svdvals(m).sum()
            + torch.linalg.solve(m.T, v.double()).norm()
            + torch.linalg.eigvals(m).abs().max()
        ).backward()
        close(got[row], h.grad, 1e-3)


def test_a_fit_learns_a_matrix(lab, given):
    body = f"""{given}
w = param(6, 6, dims=["input", "feature"])
learned = fit(w, minimize=mean((matmul(U, w) - matmul(U, A)) ** 2, over=["input", "feature"]), epochs=300, lr=0.1)
save learned to "w.safetensors\""""
    close(lab.run(body)["learned"], A, 1e-3)


def test_top_indices(lab, given, direct):
    x = direct.read(direct.clean, "block_output", 1)
    close(
        lab.value('top_indices(x @ -1, 3, over="feature")', given), torch.stack([row[-1].topk(3).indices for row in x])
    )
    chosen = torch.tensor([9, 2, 20])
    expected = torch.stack([chosen[row[-1, chosen].topk(2).indices] for row in x])
    close(lab.value('top_indices(x[unit=[9, 2, 20]] @ -1, 2, over="feature")', given), expected)
    got = lab.both(f'{given}save x=top_indices(norm(x), 4, over="token") to "x.json"')
    assert len(x[2]) == 3 and got.states["x"][2].tolist() == [0, 0, 0, STATES["out_of_range"]]
    close(got["x"][1], x[1].norm(dim=-1).topk(4).indices)
    close(lab.value("top_indices(-abs(s - 4) * norm(v), 2, over=s)", f"{given}sweep s in [1, 5, 4]"), [4, 5])


LOUDEST = 'best = top_indices(r.mlp_activation[1] @ -1, 3, over="feature")\n'


def test_a_measured_index_reads_and_scores(lab, given, direct):
    neurons, z = (direct.read(direct.clean, name, 1) for name in ("mlp_activation", "attention_z"))
    best = [row[-1].topk(3).indices for row in neurons]
    close(
        lab.value("r.mlp_activation[1, unit=best] @ 0", given + LOUDEST),
        torch.stack([n[0, at] for n, at in zip(neurons, best)]),
    )
    head = 'argmax(norm(r.attention_z[1]), over="head")'
    got = lab.value(f"r.attention_z[1, head={head}]", given)
    close(got[1], z[1][torch.arange(len(z[1])), z[1].norm(dim=-1).argmax(-1)])
    logits = torch.stack([oracle.logits(direct.model, ids)[-1] for ids in direct.clean])
    close(lab.value('token_logit(r, top_indices(r.logits @ -1, 2, over="feature"))', given), logits.topk(2).values)


@pytest.mark.parametrize("index", ["best", 'top_indices(this.mlp_activation[1] @ -1, 3, over="feature")'])
def test_a_measured_index_writes(lab, given, index):
    model, tokenizer = lab.reference()
    write = f'mlp_activation[1, unit={index}] @ -1 <- it * stack([0, 2, -1], "rank")'
    got = lab.value(f"run(r) {{ {write} }}.logits @ -1", given + LOUDEST)

    def scale(module, inputs, output):
        output[0, -1, output[0, -1].topk(3).indices] *= torch.tensor([0, 2, -1])

    with model.transformer.h[1].mlp.act.register_forward_hook(scale):
        close(got, torch.stack([model(torch.tensor([tokenizer.encode(row["clean"])])).logits[0, -1] for row in ROWS]))


def test_a_measured_head_of_a_sweep_is_the_head_that_a_constant_names(family):
    before = """
        sweep h in heads
        def score(at) = mean(entropy(run(rows.clean) { attention_z[1, head=at] <- 0 }))
    """
    close(family.value("score(argmax(score(h), over=h))", before), family.value("max(score(h), over=h)", before))


def test_a_measured_index_chooses_latents_and_steers_generation(lab, given):
    before = f'{given}f = pca(x, 4); at = argmax(stack([0, 0, 1, 0], "feature"), over="feature")\n'
    for template in (
        "run(r) {{ block_output[1] via f[{}] <- 3 }}.logits",
        "run(r, generate=3) {{ mlp_output[layers, unit={}] <- 9 }}.tokens",
    ):
        close(lab.value(template.format("at"), before), lab.value(template.format(2), before))


def test_an_index_that_is_not_among_the_labels(lab, given):
    before = f'{given}at = argmax(stack([0, 0, 1, 0], "head"), over="head")\n'
    got = lab.both(f'{before}save x=norm(r.attention_z[1, head=[0, 1]][head=at] @ -1) to "x.json"')
    assert set(got.column("reason")) == {"out_of_range"}
    with pytest.raises(Exception, match="out_of_range") as raised:
        lab.run(f'{before}save x=entropy(run(r) {{ attention_z[1, head=[0, 1]][head=at] <- 0 }}) to "x.json"')
    assert raised.value.fields["code"] == "unresolved_write"


@pytest.mark.parametrize(
    ("expression", "code", "words"),
    [
        ("matmul(U, U)", "shape_mismatch", "has 6 features, and operand 2 takes 40"),
        ("matmul(v, v)", "unknown_dimension", 'Operand 2 of `matmul` needs a dimension "input"'),
        ("matmul(V, O[head=[0, 1]])", "shape_mismatch", 'Along "head", one side has 4'),
        ("solve(U, v)", "shape_mismatch", "40 inputs and 6 features"),
        ("solve(A, x)", "shape_mismatch", "has 32 features, and `w` has 6"),
        ("svd(matmul(V, O), k=4).values", "bad_value", "3 singular values"),
        ("eigenvalues(v).abs", "unknown_dimension", "takes a matrix"),
        ("outer(A, v)", "shape_mismatch", "takes vectors"),
        ('rename(A, input="feature")', "shape_mismatch", '"feature" twice'),
        ('rename(A, input="token")', "bad_value", "cannot be a new name"),
        ('rename(x, token="input")', "shape_mismatch", "these rows differ"),
        ("A @ A", "wrong_type", "must be a position"),
        ("dot(A, A, over=1)", "wrong_type", "sums over dimensions"),
        ('rename(A, head="a")', "unknown_dimension", '"head"'),
        ('rename(run(r, generate=2).tokens, token="a")', "unsupported", "Generation decides"),
        ('dot(x, v, over="token")', "unknown_dimension", '"token"'),
        ("identity(100000)", "limit_exceeded", "`identity`"),
        ('top_indices(v, 7, over="feature")', "bad_value", "6 to choose from"),
        ('top_indices(V, 2, over=["head", "input"])', "bad_call", "one dimension"),
        ("V[head=norm(v)]", "not_constant", "must be an integer"),
        ('r.mlp_output[argmax(v, over="feature")]', "not_constant", "compile time"),
        ("entropy(run(r) { mlp_output[1, unit=best] @ -1 <- y @ -1 })", "shape_mismatch", "what the index chooses"),
        ("entropy(run(r) { attention_z[1, head=best, unit=best] @ -1 <- 0 })", "unsupported", "only one"),
        (
            'entropy(run(r) { mlp_output[1, unit=argmax(y, over="feature")] @ -1 <- 0 })',
            "shape_mismatch",
            'index has a dimension "token"',
        ),
        ("pca(x, 2)[best]", "bad_save", "measured index"),
    ],
)
def test_a_refusal(lab, given, expression, code, words):
    refusal = lab.refusal(f'{given}{LOUDEST}save z={expression} to "z.safetensors"')
    assert refusal.code == code and words in refusal.message


def test_a_value_that_no_memory_could_hold_is_refused_unless_it_is_never_made(lab):
    body = 'w = identity(10000)\nproduct = w * rename(w, feature="other")\nsave x={}(product, over="input") to "x.safetensors"'
    refusal = lab.refusal(body.format("max"))
    assert (refusal.code, refusal.span.line) == ("limit_exceeded", 3)
    assert "1,000,000,000,000 numbers (4.0 TB)" in refusal.message
    assert lab.compile(body.format("sum")).compiled
    assert not lab.compile(body.format("sum"), optimizing=False).compiled
