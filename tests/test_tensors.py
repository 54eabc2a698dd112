"""Named dimensions, eligibility, reductions, mechanisms and metrics, against PyTorch written directly."""

from types import SimpleNamespace

import oracle
import pytest
import torch
import torch.nn.functional as F
from conftest import ROWS, close, padded

from tracelang.errors import PlanError

SETUP = """
    r = run(rows.clean); other = run(rows.corrupt)
    x = r.attention_z[1] @ -1; y = other.attention_z[1] @ -1
    v = number(table(v=[3, -1, 3, 2]).v)
"""


@pytest.fixture
def direct(lab):
    model, tokenizer = lab.reference()

    ids = [tokenizer(row["clean"]).input_ids for row in ROWS]
    others = [tokenizer(row["corrupt"]).input_ids for row in ROWS]
    x, y = (torch.stack([oracle.read(model, row, "attention_z", 1)[-1] for row in each]) for each in (ids, others))
    p, q = (torch.stack([oracle.logits(model, row)[-1] for row in each]) for each in (ids, others))
    answer, wrong = (
        torch.tensor([tokenizer(" " + row[name].strip()).input_ids for row in ROWS]) for name in ("answer", "wrong")
    )

    return SimpleNamespace(
        ids=ids,
        x=x,
        y=y,
        p=p,
        q=q,
        answer=answer,
        wrong=wrong,
        head=model.lm_head.weight,
        all_logits=[oracle.logits(model, row) for row in ids],
    )


def js(p, q):
    middle = ((p.softmax(-1) + q.softmax(-1)) / 2).log()
    return sum(F.kl_div(middle, each.softmax(-1), reduction="none").sum(-1) for each in (p, q)) / 2


CASES = {
    "mean(x)": lambda d: d.x.mean(0),
    'sum(x, over=["head", "token", "feature"])': lambda d: d.x.sum((1, 2)),
    'std(x, over=["row", "head"])': lambda d: d.x.flatten(0, 1).std(0),
    "stderr(x)": lambda d: d.x.std(0) / 2,
    'min(x, over="head") + max(y, over="head")': lambda d: d.x.amin(1) + d.y.amax(1),
    'argmax(x[head=[3, 1]], over="head")': lambda d: torch.tensor([3, 1])[d.x[:, [3, 1]].argmax(1)],
    "argmax(v) + 10 * argmax(-v)": lambda d: 10,
    "top(v, 1) + 2 * top(v, 3)": lambda d: [3, 0, 2, 2],
    "mean(x, by=rows.kind)": lambda d: (d.x + d.x.roll(2, 0)) / 2,
    "x * v - mean(y)": lambda d: d.x * torch.tensor([3, -1, 3, 2])[:, None, None] - d.y.mean(0),
    'stack([x, y, 1], "side", labels=["a", "b", "c"])[side="b"]': lambda d: d.y,
    "(x + 0)[row=2][feature=1:3]": lambda d: d.x[2, :, 1:3],
    "norm(x) + dot(x, y) + cosine(x, y)": lambda d: (
        d.x.norm(dim=-1) + (d.x * d.y).sum(-1) + F.cosine_similarity(d.x, d.y, dim=-1)
    ),
    "normalize(x) + softmax(x) + log_softmax(y)": lambda d: (
        F.normalize(d.x, dim=-1) + d.x.softmax(-1) + d.y.log_softmax(-1)
    ),
    "sqrt(abs(x)) + exp(x) + log(sigmoid(y)) + relu(-x) ** 2": lambda d: (
        d.x.abs().sqrt() + d.x.exp() + F.logsigmoid(d.y) + (-d.x).relu() ** 2
    ),
    "0 < x < 0.3 or not y >= -0.2": lambda d: (((d.x > 0) & (d.x < 0.3)) | (d.y < -0.2)).float(),
    "lerp(x, y, 0.25) + clamp(x, lo=-0.1, hi=y)": lambda d: d.x.lerp(d.y, 0.25) + d.x.clamp(min=-0.1).minimum(d.y),
    "renormalize(x, y)": lambda d: F.normalize(d.x, dim=-1) * d.y.norm(dim=-1, keepdim=True),
    "logit_diff(r, rows.answer, rows.wrong)": lambda d: (d.p.gather(1, d.answer) - d.p.gather(1, d.wrong))[:, 0],
    "cross_entropy(r, rows.answer)": lambda d: F.cross_entropy(d.p, d.answer[:, 0], reduction="none"),
    "100 * token_prob(r, rows.answer)": lambda d: 100 * d.p.softmax(-1).gather(1, d.answer)[:, 0],
    "rank(r, rows.answer)": lambda d: (d.p.argsort(descending=True) == d.answer).nonzero()[:, 1],
    'match(r, argmax(other.logits @ -1, over="feature"))': lambda d: (d.p.argmax(-1) == d.q.argmax(-1)).float(),
    '100 * prob_mass(r, ["cat", "dog", " cat"])': lambda d: 100 * d.p.softmax(-1)[:, d.answer[:2, 0]].sum(-1),
    '100 * prob_mass(r, [["cat"], ["dog"], ["bird"], ["fish", "fish"]])': lambda d: (
        100 * d.p.softmax(-1).gather(1, d.answer)[:, 0]
    ),
    "entropy(r)": lambda d: torch.distributions.Categorical(logits=d.p).entropy(),
    "kl(r, other)": lambda d: F.kl_div(d.q.log_softmax(-1), d.p.softmax(-1), reduction="none").sum(-1),
    "js(r, other)": lambda d: js(d.p, d.q),
    "100 * top_tokens(r, 3)": lambda d: 100 * d.p.softmax(-1).topk(3).values,
    "next_token_loss(r)": lambda d: padded(
        [
            F.pad(F.cross_entropy(l[:-1], torch.tensor(ids[1:]), reduction="none"), (0, 1), value=torch.nan)
            for l, ids in zip(d.all_logits, d.ids)
        ]
    ),
    'token_logit(r.logits, "cat")': lambda d: padded([l[:, d.answer[0, 0]] for l in d.all_logits]),
    'mean(r.logits, over=["row", "token"])': lambda d: torch.cat(d.all_logits).mean(0),
    'argmax(token_logit(r.logits @ prompt[1:], "cat"), over="token")': lambda d: [
        1 + l[1:, d.answer[0, 0]].argmax() for l in d.all_logits
    ],
    'unembedding(rows.answer) - unembedding("red")': lambda d: d.head[d.answer[:, 0]] - d.head[d.wrong[0, 0]],
    "cross_entropy(r.logits[unit=[7, 9]] @ -1, classes(rows.kind))": lambda d: F.cross_entropy(
        d.p[:, [7, 9]], torch.tensor([0, 1, 0, 1]), reduction="none"
    ),
}


@pytest.mark.parametrize("expression", CASES)
def test_against_pytorch(lab, direct, expression):
    close(lab.value(expression, SETUP), CASES[expression](direct))


def test_eligibility_follows_a_value_and_reductions_report_it(lab):
    got = lab.both("""
        t = table(p=["the cat", "a dog", "", "the big cat"], a=["cat", "", "dog", "dog"], keep=[1, 1, 1, 0])
        score = where(token_logit(run(t.p), t.a), number(t.keep) > 0) * 2
        save score, average=mean(score), none=mean(where(score, score > 1e9)) to "x.json"
    """)
    assert got.column("reason", "score") == ["", "missing_value", "missing_value", "filtered"]
    assert got.column("positions", "score") == [[1], [1], [], [2]]
    assert [(row["n"], row["excluded"], row["eligible"]) for row in got.table()[4:]] == [(1, 3, True), (0, 4, False)]
    close(got["average"], got["score"][0])


def test_a_missing_row_is_excluded_at_every_token(lab):
    got = lab.both('save x=mean(norm(run(rows.clean).ln_final @ [2, 3])) to "x.json"')
    assert [(row["token"], row["n"], row["excluded"]) for row in got.table()] == [(2, 3, 1), (3, 3, 1)]


def test_filtering_a_table_excuses_its_rows_from_writes(lab):
    got = lab.both("""
        long = where(rows, rows.who != "Bob" and rows.kind in ["x", "y"])
        save x=entropy(run(long.clean) { ln_final @ 4 <- 0 }) to "x.json"
    """)
    assert got.column("reason") == ["", "", "filtered", ""]


MEASURED = """
    score = entropy(run(rows.clean))
    high = score > mean(score)
    value = where(run(rows.corrupt).ln_final @ -1, high)
    save high, x=entropy({} {{ ln_final @ -1 <- value }}), y=entropy(run(rows.corrupt)) to "x.json"
"""


@pytest.mark.parametrize("run", ["run(where(rows, high).clean)", 'run(rows.clean, unresolved="skip")'])
def test_a_measured_filter_leaves_rows_out(lab, run):
    got = lab.both(MEASURED.format(run))
    assert 0 < got["high"].sum() < 4
    close(got["x"], got["y"].where(got["high"] == 1, torch.nan))


def test_a_value_that_turns_out_ineligible_is_not_written_silently(lab):
    for optimizing in (True, False):
        with pytest.raises(PlanError, match="filtered"):
            lab.run(MEASURED.format("run(rows.clean)"), optimizing=optimizing)


def test_group_means_allow_each_group_its_own_length(lab):
    got = lab.both("""
        t = table(p=["the cat", "the big cat", "a dog", "a red dog"], g=[0, 1, 0, 1])
        z = run(t.p).mlp_output[0]
        save z, written=run(t.p) { mlp_output[0] <- mean(z, by=t.g) }.mlp_output[0] to "x.safetensors"
    """)
    close(got["written"], (got["z"] + got["z"].roll(2, 0)) / 2)


@pytest.mark.parametrize("seed", range(5))
def test_shuffle_leaves_no_row_in_place(lab, seed):
    got = lab.both(f"""
        t = table(v=0..8, g=[0, 0, 0, 0, 1, 1, 2, 0])
        save x=shuffle(where(number(t.v), number(t.v) != 7), seed={seed}, by=t.g) to "x.json"
    """)
    values = got.column("value")
    assert sorted(values[:4]) == [0, 1, 2, 3]
    assert all(value != row for row, value in enumerate(values))
    assert values[4:] == [5, 4, None, None]


def test_slices_keep_their_indices_as_labels(lab):
    got = lab.run('save x=norm(run("the cat").attention_z[0, head=[3, 1]] @ [1]) to "x.json"')
    assert [(row["token"], row["head"]) for row in got.table()] == [(1, 3), (1, 1)]


def test_units(lab):
    got = lab.run('m = token_prob(run("the cat"), "dog")\nsave m, average=mean(m), derived=m * 2 to "x.json"')
    assert [(row["unit"], row["estimand_version"]) for row in got.table()] == [("probability", "token_prob/v1")] * 2 + [
        (None, None)
    ]


def test_token_ids_join_without_tokenizing_again(lab):
    got = lab.run(
        't = random_tokens(rows=3, n=4, seed=1)\nsave x=run(t + t + ids(" cat")).input_ids to "x.json"', "bos=true"
    )["x"]
    assert got.shape == (3, 10)
    assert got[:, 0].eq(0).all()
    assert got[:, 1:5].equal(got[:, 5:9])
    assert not got[0].equal(got[1])
    assert got[:, 1:].min() > 1


def test_take_and_splits(lab):
    (lab.folder / "t.csv").write_text("v,split,c\n" + "".join(f"{n},{'ab'[n % 2]},{'zyx'[n % 3]}\n" for n in range(20)))
    got = lab.run("""
        save first=number(take(data("t#b"), 2).v), sample=number(take(data("t"), 5, seed=1).v) to "x.json"
        save label=token_logit(stack([0, 1, 2], "feature"), classes(take(data("t#b"), 2).c)) to "z.json"
    """)
    assert got["first"].tolist() == [1, 3]
    assert got.column("example_id", "sample") == [str(int(value)) for value in got["sample"]]
    assert got["sample"].tolist() != [0, 1, 2, 3, 4]
    assert got["label"].tolist() == [1, 2]


@pytest.mark.parametrize("expression", ["max(v, 0)", "sum([v, 1])", "mean([1, v])", "std([v, 1, 2])", "argmax([v, 1])"])
def test_a_function_of_several_values_needs_them_all(lab, expression):
    assert (
        lab.value(expression, 'v = where(number([1, 2, 3, 4]), rows.kind == "x")').isnan().tolist() == [False, True] * 2
    )


def test_a_reduction_with_nothing_to_reduce_changes_nothing(lab):
    assert lab.value('mean(mean(number([1, 3])), over=["row", "token"])') == 2


def test_columns_of_numbers_are_not_treated_as_text(lab):
    (lab.folder / "t.csv").write_text("a,b\n9,10\n10,9\n")
    for table in ('data("t")', "table(a=[9, 10], b=[10, 9])"):
        assert lab.value("t.a < t.b", f"t = {table}").tolist() == [1, 0]
        assert lab.refusal(f"t = {table}\nx = t.a + t.b").code == "wrong_type"


def test_how_an_answer_is_spelt_follows_the_value(lab):
    got = lab.both("""
        k = run(chat(rows.clean)); r = run(rows.clean)
        save a=token_logit(mean(k.logits @ -1), "yes"), b=mean(token_logit(k, exact(" yes"))) to "x.json"
        save c=token_logit(r, table(a=exact(["the"] * 4)).a), d=token_logit(r, "" + exact("the")), e=token_logit(r, exact("the")) to "y.json"
    """)
    close(got["a"], got["b"])
    close(got["c"], got["e"])
    close(got["d"], got["e"])
    assert got.column("n", "a") == [4]


def test_the_same_labels_in_another_order_are_refused(lab):
    assert lab.refusal('x = stack(named(a=1, b=2), "s") - stack(named(b=2, a=1), "s")').code == "shape_mismatch"
    assert lab.refusal('x = run("a") { mlp_output[[0, 2]] <- run("a").mlp_output[[2, 0]] }').code == "shape_mismatch"


def test_argmax_over_an_axis_is_the_item_itself(lab):
    got = lab.run("""
        sweep a in [0.1, 0.7]
        sweep b in named(low=1, high=2)
        save x=argmax(-a, over=a), same=argmax(-a, over=a) == 0.1, named=argmax(b, over=b) == "high", big=20000001 to "x.json"
    """)
    assert got.column("value") == [0.1, 1, 1, 20000001]


def test_skip_covers_a_value_that_uses_it(lab):
    got = lab.both(MEASURED.format('run(rows.clean, unresolved="skip")').replace("<- value", "<- lerp(it, value, 1)"))
    close(got["x"], got["y"].where(got["high"] == 1, torch.nan))


def test_an_ineligible_value_is_refused_even_if_its_write_is_never_seen(lab):
    with pytest.raises(PlanError, match="filtered"):
        lab.run(MEASURED.format("run(rows.clean)").replace("value })", "value }.block_input[0] @ -1)"))
