"""`answer_boundary` warns where the space before an answer is probably not meant, and nowhere else."""

import json

import oracle
import pytest
from conftest import close

from tracelang.driver.compilation import compile_document

DOUBTFUL = [
    ("the cat ", "dog"),
    ("the cat\n", " dog"),
    ("to the year 17", "33"),
    ("pi is 3.", "14"),
    ("5+3=", "8"),
    ("at 12:", "30"),
    ("it costs $", "5"),
    ("the answer is (", "A"),
    ('he said "', "no"),
    ("x['", "a"),
    ("a well-", "known"),
    ("def get_", "name"),
    ("/usr/", "bin"),
    ("1,2,3,", "4"),
    ("see http://", "www"),
    ("c'est l'", "eau"),
    ("the tag #", "love"),
    ("Answer: <b>", "Yes"),
    ("he paused—", "and"),
    ("it is **", "Yes"),
    ("日本の首都は", "東京"),
    ("答案：", "A"),
    ("ภาษา", "ไทย"),
    ("the end", "."),
    ("the cat", "'s"),
    ("the end", "\n"),
    ("the end", "</s>"),
    ("the end</s>", "the"),
]
ORDINARY = [
    ("The capital of France is", "Paris"),
    ("Q: Why? A:", "No"),
    ("It ended.", "Then"),
    ("5 + 3 =", "8"),
    ("1, 2, 3,", "4"),
    ("1 2 3", "4"),
    ("1: 2\n3:", "4"),
    ("in 1732", "the"),
    ("to the year 17", " 33"),
    ('he said "no"', "and"),
    ("the boys'", "toys"),
    ("(the cat)", "sat"),
    ("cat ->", "dog"),
    ("cat -", "dog"),
    ("the ___", "sat"),
    ("it costs", "$5"),
    ("it uses", ".NET"),
    ("in Chinese:", "猫"),
    ("한국의 수도는", "서울"),
    ("un café", "noir"),
    ("er sagte „Hallo“", "und"),
    ("it is **so**", "and"),
    ("in C#", "it"),
    ("<b>so</b>", "and"),
    ("he paused —", "and"),
]


def warned_rows(lab, expression, before=""):
    found = lab.compiled(f'{before}\nsave x={expression} to "x.json"').warnings
    assert {each.code for each in found} <= {"answer_boundary"}
    return [row for each in found for row in each.fields["rows"]]


def test_doubtful_and_ordinary_prompts(lab):
    pairs = DOUBTFUL + ORDINARY
    (lab.folder / "t.json").write_text(json.dumps([{"p": prompt, "a": answer} for prompt, answer in pairs]))
    rows = warned_rows(lab, "answer_logprob(run(t.p, answer=t.a))", 't = data("t")')
    assert [pairs[row] for row in rows] == DOUBTFUL
    assert warned_rows(lab, "answer_logprob(run(t.p, answer=exact(t.a)))", 't = data("t")') == []


@pytest.mark.parametrize(
    ("expression", "rows"),
    [
        ('prob_mass(r, ["cat", "dog"])', [1]),
        ('prob_mass(r, [["cat"], [], ["dog"]])', []),
        ('prob_mass(r, exact(["the"]))', []),
        ('logit_diff(r, "cat", "dog")', [1]),
        ('rank(r.logits, "cat")', [1]),
        ('rank(r.logits @ 0, "cat")', []),
        ("rank(r, where(t, t.keep == 1).a)", []),
    ],
)
def test_every_metric_warns(lab, expression, rows):
    before = 't = table(p=["the cat", "the (", "a dog"], a="cat", keep=[1, 0, 1]); r = run(t.p)'
    assert warned_rows(lab, expression, before) == rows


def test_a_number_that_goes_on(lab):
    """On GPT-2's own tokenizer, which has a token for each of these years with a space and without."""
    path = lab.folder / "doc.tl"
    path.write_text("""model "openai-community/gpt2"
        save a=prob_mass(run("from the year 1732 to the year 17"), ["33", "34"]) to "a.json"
        save b=token_prob(run("to the year 1733").logits @ -2, "33") to "b.json"
        save c=prob_mass(run("to the year 17"), exact(["33", "34"])) to "c.json"
    """)
    found = compile_document(path).compiled.warnings
    assert [(each.code, each.span.line) for each in found] == [("answer_boundary", 2), ("answer_boundary", 3)]


@pytest.mark.parametrize(
    ("prompt", "position", "answer", "warns"),
    [
        ("chat(q)", "generated[0]", '"Paris"', False),
        ("chat(q)", "generated[5]", '"Paris"', True),
        ("chat(q)", "generated[-1]", '"Paris"', True),
        ("chat(q)", "generated[5]", '" Paris"', False),
        ("chat(q)", "generated[5]", 'exact("Paris")', False),
        ("chat(q)", 'segment("user")[-1]', '"Paris"', True),
        ('chat(q, prefill="It is")', "-1", '"Paris"', False),
        ('chat(q, prefill="It is")', '(segment("assistant")[0] - 1)', '"Paris"', True),
        ("q", "generated[5]", '"Paris"', False),
    ],
)
def test_a_position_inside_a_chat_has_no_rule_of_its_own(lab, prompt, position, answer, warns):
    (lab.folder / "doc.tl").write_text(f"""model "HuggingFaceTB/SmolLM2-135M-Instruct"
        q = "The capital of France is"
        save p=token_prob(run({prompt}, generate=8).logits @ {position}, {answer}) to "p.json"
    """)
    assert [each.code for each in compile_document(lab.folder / "doc.tl").compiled.warnings] == [
        "answer_boundary"
    ] * warns


def test_an_empty_set_has_no_probability(lab):
    model, tokenizer = lab.reference()
    cat = oracle.logits(model, tokenizer("the").input_ids)[-1].softmax(-1)[tokenizer(" cat").input_ids[0]]
    sets = [["cat", None, ""], [], None, []]
    (lab.folder / "t.json").write_text(json.dumps([{"p": "the", "s": own, "n": at} for at, own in enumerate(sets)]))
    got = lab.both("""
        t = data("t"); r = run(t.p)
        save each=prob_mass(r, where(t, t.n < 3).s), none=prob_mass(r, []), lists=prob_mass(r, [[]] * 4) to "x.json"
    """)
    close(got["each"][0].log(), cat.log())
    assert got.column("value", "each")[1:] == [0, None, None]
    assert got.column("reason", "each") == ["", "", "missing_value", "filtered"]
    assert got["none"].tolist() == got["lists"].tolist() == [0] * 4


def test_a_space_is_not_dropped_from_a_set(lab):
    assert lab.refusal('x = prob_mass(run("the"), ["cat", " "])').code == "bad_cell"
