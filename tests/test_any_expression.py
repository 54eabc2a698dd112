"""Seeded random expressions over every built-in: each gives the same elements optimized or not, or a coded refusal."""

import os
import random

import pytest

from tracelang.compiler.frontend.builtins import BUILTINS
from tracelang.compiler.frontend.calls import signature_of
from tracelang.errors import TracelangError

PRELUDE = """
sweep l in [0, 2]
r = run(rows.clean); c = run(rows.corrupt); g = run(rows.clean, generate=3); one = run("the cat")
x = r.block_output[l] @ -1; z = c.attention_z[1]; e = entropy(r); s = subspace(2)
"""
MEASURED = ["x", "z", "e", "mean(x)", "r.attention_probs[0]", "r.logits @ 4", "g.ln_final @ generated", "g.tokens"]
MEASURED += ["one.ln_final", 'where(e, rows.kind == "x")', "r.input_ids", "g.logits @ generated[-1]", "param(32)"]
MEASURED += ["identity(32)", "outer(x, mean(x))", 'rename(z, head="input")', 'top_indices(x, 2, over="feature")']
MEASURED += ['rename(z, token="other")', 'argmax(norm(z), over="head")']
OTHERS = ["r", "g", "one", "g.text", "s", "gate()", "span(mean(x))", "rows", "rows.answer", "rows.clean", "layers", "l"]
OTHERS += ["0", "1", "2", "-1", "0.5", "true", "[]", "[1, 2]", '"cat"', '""', '["row", "token"]', '"token"', '"head"']
OTHERS += [
    '"feature"',
    'var("who")',
    "query",
    "generated",
    "mlp_output[1]",
    "attention_z[l]",
    "mean",
    "named(a=e, b=1)",
]
OPERATORS = ["+", "-", "*", "/", "**", "==", "<", "and", "in", "@", "via", "|", ".."]


def expression(generator, depth):
    def part():
        return expression(generator, depth - 1)

    choice = generator.random()
    if depth == 0 or choice < 0.15:
        return f"({generator.choice(MEASURED if generator.random() < 0.55 else OTHERS)})"
    if choice < 0.3:
        return f"({part()} {generator.choice(OPERATORS)} {part()})"
    if choice < 0.4:
        return f"{part()}[{generator.choice(['', 'head=', 'token=', 'row=', 'feature=', 'key=', 'l='])}{generator.choice(['0', '-1', '[0, 1]', '1:', part()])}]"
    if choice < 0.5:
        place = generator.choice(
            ["mlp_output[1]", "ln_final @ -1", "attention_z[l] via s", "attention_probs[0]", part()]
        )
        return f"entropy(run({generator.choice(['r', 'g', 'one'])}) {{ {place} <- {generator.choice(['', 'it + '])}{part()} }})"
    name = generator.choice(sorted(set(BUILTINS) - {"sae"}))  # a path that is not there would be sought on the hub
    signature = signature_of(BUILTINS[name])
    given = [own for own in signature.names if own in signature.required or generator.random() < 0.25]
    return f"{name}({', '.join(f'{own}={part()}' for own in given) or part()})"


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "4"))))
def test_a_result_or_a_refusal(lab, seed):
    generator, ran = random.Random(seed), 0
    for _ in range(150):
        document = f'{PRELUDE}save v={expression(generator, generator.choice([1, 1, 2, 3]))} to "v.json"'
        print(document.splitlines()[-1])
        if lab.compile(document).compiled is None:
            continue
        outcomes = []
        for optimizing in (True, False):
            try:
                outcomes.append(lab.run(document, optimizing=optimizing))
            except TracelangError as error:
                outcomes.append(error.fields["code"])
        if isinstance(outcomes[0], str) or isinstance(outcomes[1], str):
            assert outcomes[0] == outcomes[1] != "internal_error"
            continue
        ran += 1
        # Values may differ here: a comparison or a quotient can make much of a rounding error.
        fast, plain = (
            [row | {"value": None, "reason": None, "eligible": None, "text": None} for row in each.table()]
            for each in outcomes
        )
        assert fast == plain
    assert ran > 10
