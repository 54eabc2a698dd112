"""What is bound to pass a limit is refused before the work, and what only comes close still compiles."""

import pytest

from tracelang import limits
from tracelang.compiler.frontend.base.observer import Observer
from tracelang.compiler.frontend.evaluator import Evaluator
from tracelang.grammar import syntax


class Counting(Observer):
    evaluations = spreads = 0

    def evaluated(self, node, value):
        self.evaluations += not isinstance(node, syntax.Name)

    def spreading(self, axes):
        self.spreads += 1


def calling(count, body):
    functions = "".join(f"def f{i + 1}(x) = {body.replace('$', f'f{i}')}\n" for i in range(count))
    return f"def f0(x) = x\n{functions}_y = f{count}(1)"


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ("_x = [len([i + j for j in 0..2000]) for i in 0..2000]", "expressions"),
        ("n = 1500\n_x = [i for i in range(n) for j in range(1, n + 1)]", "expressions"),
        ("def f(i) = [i for j in 0..2000]\n_x = [f(i) for i in 0..2000]", "expressions"),
        ('_r = run("the cat") { for i in 0..2000 { for j in 0..2000 { embeddings <- 0 } } }', "expressions"),
        (calling(40, "$(x) + $(x)"), "expressions"),
        ("sweep i in 0..2000\nsweep j in 0..1000\n_x = [i + j + k for k in 0..1000]", "bytes"),
        ("sweep i in 0..2000\nsweep j in 0..1000\n_x = [str(i * j) for k in 0..1000]", "bytes"),
        ("b = 0..1000000\n_x = [-1 in b for i in 0..1000]", "visits"),
    ],
)
def test_refused_before_the_work(lab, document, named):
    seen = Counting()
    (error,) = lab.compile(document, observer=seen).errors
    assert error.code == "limit_exceeded" and named in error.message
    assert seen.evaluations < 20 and not seen.spreads


NEAR_MISSES = [
    "_x = [[i + j for j in 0..20] for i in 0..20]",
    calling(6, "$(x) + $(x)"),
    "_x = [[j for j in 0..1000] for i in 0..20 if i == 3]",
    "_x = [[j for j in 0..1000] if i == 3 else 0 for i in 0..20]",
    "_x = [i == 3 and len([j for j in 0..1000]) for i in 0..20]",
    "_x = [0 > i > len([j for j in 0..1000]) for i in 0..20]",
    "n = 1000\n_x = [[j for j in 0..n] for n in 0..20]",
    "n = 1000\ndef f(n) = [j for j in 0..n]\n_x = [f(2) for i in 0..20]",
    "n = 1000\ndef f(a) {\n(n, _) = a\nreturn [j for j in 0..n]\n}\n_x = [f([1, 2]) for i in 0..20]",
    "def g(a) = [j for j in 0..1000]\ndef f(a) {\ndef g(b) = b\nreturn g(a)\n}\n_x = [f(i) for i in 0..20]",
    "def range(n) = [n]\n_x = [[j for j in range(1000)] for i in 0..20]",
    "_x = [[j for j in range(0, 1000, 500)] for i in 0..20]",
    "_x = [[[k for k in 0..1000] for j in 5..0] for i in 0..20]",
    '_r = run("the cat") { for i in 0..20 { if i == 3 { for l in layers { block_input[l] <- it * i } } } }',
    # The loop fails in its first round, at a point that the outer branch rules out.
    "sweep s in 0..3\n_x = (([1 / 0 for i in 0..100000] if s == 0 else 1) if s > 0 else 2)",
]


def steps_of(lab, document, monkeypatch):
    """With no looking ahead."""
    counted, value = [], Evaluator.value
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "_foresee", lambda *_: None)
        patch.setattr(Evaluator, "value", lambda *arguments: counted.append(1) or value(*arguments))
        lab.compiled(document)
    return len(counted)


@pytest.mark.parametrize("document", NEAR_MISSES)
def test_a_document_may_use_every_step(lab, monkeypatch, document):
    steps = steps_of(lab, document, monkeypatch)
    monkeypatch.setattr(limits, "STEPS", limits.STEPS._replace(most=steps))
    lab.compiled(document)
    monkeypatch.setattr(limits, "STEPS", limits.STEPS._replace(most=steps - 1))
    assert lab.refusal(document).code == "limit_exceeded"


@pytest.mark.parametrize("item", ["i + j + k", "-i", "str(i)", "i < j", "i / (j + 1)", "[i] + [j]", "len([i, j])"])
def test_no_more_bytes_are_foreseen_than_are_spent(lab, monkeypatch, item):
    foreseen, spent, spend = [], [], limits.spend
    monkeypatch.setattr(limits, "foresee", lambda size, *_: (foreseen.append(size), spent.clear()))
    monkeypatch.setattr(limits, "spend", lambda size=0, visits=0: (spent.append(size), spend(size, visits)))
    lab.compiled(f"sweep i in 0..20\nsweep j in 0..10\n_x = [{item} for k in 0..10]")
    (size,) = foreseen
    assert size <= sum(spent) and bool(size) == ("[" not in item)


def test_arithmetic_over_points_agrees_with_python_and_is_still_checked(lab):
    sweeps = "sweep i in [1, -2, 2.5]\nsweep j in [3, 4]\nsweep k in [5, 6, 7]\n"
    got = lab.run(f'{sweeps}save x=(k - i) * j + (i < j - 2) to "x.json"')["x"]
    assert got.flatten().tolist() == [
        (k - i) * j + (i < j - 2) for i in (1, -2, 2.5) for j in (3, 4) for k in (5, 6, 7)
    ]
    error = lab.refusal(f"sweep i in [1, {2**40}]\n_x = i * i")
    assert (error.code, error.fields["point"]) == ("limit_exceeded", {"i": 2**40})


def test_checking_stops_after_many_errors_and_says_so(lab, monkeypatch):
    monkeypatch.setattr(limits, "ERRORS", limits.ERRORS._replace(most=3))
    codes = [each.code for each in lab.compile("".join(f"x{i} = y{i}\n" for i in range(50))).errors]
    assert codes == ["unknown_name"] * 4 + ["limit_exceeded"]
    assert len(lab.compile("".join(f"x{i} = y{i}\n" for i in range(3)) + "_z = 1").errors) == 3
