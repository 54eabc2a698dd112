"""Conversations: the prompt, the answer's tokens and the numbers are those of transformers."""

import json
import random
import shutil

import oracle
import pytest
import torch
from conformance import agree, run_on
from conftest import close
from json_documents import PLAN

import tracelang
from tracelang.driver.compilation import compile_document

THINK = "{% if enable_thinking is defined and not enable_thinking %}()\n{% endif %}"
TEMPLATES = {
    # A reply follows a line end, and the BOS token opens every turn.
    "tags": "{% for m in messages %}<s>{{ m.role[0] }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a\n" + THINK + "{% endif %}",
    # A reply follows a space, and each user's turn has a BOS token.
    "inst": "{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content | trim }}</s>"
    "{% else %}{{ bos_token }}[ {{ m.content }} ]{% endif %}{% endfor %}",
    # A finished reply has an empty thought before it.
    "thinks": "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:\n{% if m.role == 'assistant' %}()\n{% endif %}"
    "{{ m.content.split(')')[-1] }}\n{% endfor %}{% if add_generation_prompt %}a:\n" + THINK + "{% endif %}",
    # The space before a reply is one that only some tokenizers add, after a special token.
    "bare": "{% for m in messages %}{{ m.content }}</s>{% endfor %}",
    "reasons": "{% for m in messages %}({{ m.reasoning_content }}|{{ m.thinking }}){{ m.content }}{% endfor %}",
    "trailing": "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}a: {% endif %}",
}
ASKED = [{"role": "user", "content": "the cat"}]
BEGUN = [*ASKED, {"role": "assistant", "content": "the dog saw"}]


@pytest.fixture
def templated(lab):
    def on(template, family="llama"):
        folder = lab.models.root / f"{family}-{template}"
        if not folder.exists():
            shutil.copytree(lab.models.folder(family), folder)
            (folder / "chat_template.jinja").write_text(TEMPLATES[template.partition(",")[0]])
        return lab.on(folder.name)

    return on


def ids_of(tokenizer, messages, **options):
    options.setdefault("add_generation_prompt", messages[-1]["role"] != "assistant")
    return tokenizer.apply_chat_template(messages, **options).input_ids


def saved_ids(got, name):
    return [[int(token) for token in row[row.isfinite()]] for row in got[name]]


def codes(got):
    return [each.code for each in got.compiled.warnings]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("template", ["tags", "inst", "thinks"])
def test_a_prefill_is_continued(templated, template, family):
    lab = templated(template, family)
    model, tokenizer = lab.reference()
    (lab.folder / "t.json").write_text(json.dumps([{"turns": BEGUN}]))
    ids, word = ids_of(tokenizer, BEGUN, continue_final_message=True), tokenizer("the Ann").input_ids[-1]
    given = torch.tensor([ids])
    new = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=2, do_sample=False)[0, len(ids) :]
    for prompts in ('chat("the cat", prefill="the dog saw")', 'chat(data("t").turns, prefill=true)'):
        got = lab.both(f"""
            p = {prompts}
            save forced=answer_logprob(run(p, answer="Ann")), one=log(token_prob(run(p), "Ann")), mass=log(prob_mass(run(p), ["Ann"])) to "x.json"
            save ids=run(p).input_ids, turn=run(p).input_ids @ segment("assistant"), new=run(p, generate=2).tokens to "x.safetensors"
        """)
        assert (saved_ids(got, "ids"), saved_ids(got, "new"), codes(got)) == ([ids], [new.tolist()], [])
        assert tokenizer.decode(saved_ids(got, "turn")[0]).strip() == "the dog saw"
        for name in ("forced", "one", "mass"):
            close(got[name][0], oracle.logits(model, ids)[-1].log_softmax(-1)[word])


@pytest.mark.parametrize("seed", range(12))
def test_random_conversations(templated, seed):
    draw = random.Random(seed)
    template = draw.choice(["tags", "inst", "thinks"])
    lab = templated(template, draw.choice(["gpt2", "llama"]))
    model, tokenizer = lab.reference()

    def words():
        return " ".join(draw.choices(["the", "cat", "é", "Ann"], k=draw.randint(1, 2))) + draw.choice(["", "", " "])

    prefill, system = draw.choice(["false", "true", "t.start", '"the dog"']), draw.choice([None, "yes"])
    keywords = {} if template == "inst" else draw.choice([{}, {"enable_thinking": False}, {"enable_thinking": True}])
    rows = []
    for _ in range(3):
        count = 2 if prefill == "true" else draw.choice([1, 2, 3] if prefill == "false" else [1, 3])
        turns = [{"role": ("user", "assistant")[at % 2], "content": words()} for at in range(count)]
        rows.append({"turns": turns[0]["content"] if count == 1 else turns, "start": words(), "all": turns})
    (lab.folder / "t.json").write_text(json.dumps(rows))
    options = "".join(f", {k}={json.dumps(v)}" for k, v in (keywords | {"system": system}).items() if v is not None)
    wrapped = draw.choice(["{}", "table(p={}).p", "take({}, 3)", "chat({})"])
    got = lab.both(f"""
        t = data("t")
        r = run({wrapped.format(f"chat(t.turns, prefill={prefill}{options})")})
        save ids=r.input_ids, logits=r.logits @ -1 to "x.safetensors"
    """)
    for row, found, logits in zip(rows, saved_ids(got, "ids"), got["logits"], strict=True):
        start = {"t.start": row["start"], '"the dog"': "the dog"}.get(prefill)
        messages = [{"role": "system", "content": system}] * bool(system) + row["all"]
        messages += [{"role": "assistant", "content": start}] * bool(start)
        assert found == ids_of(tokenizer, messages, continue_final_message=prefill != "false", **keywords)
        close(logits, oracle.logits(model, found)[-1])


def test_reasoning_reaches_the_template_under_any_of_its_names(templated):
    lab = templated("reasons")
    rows = [[*ASKED, BEGUN[1] | {name: "yes"}] for name in ("reasoning_content", "thinking", "reasoning")]
    (lab.folder / "t.json").write_text(json.dumps([{"turns": turns} for turns in rows]))
    got, (_, tokenizer) = lab.run('save x=run(data("t").turns).input_ids to "x.json"'), lab.reference()
    assert saved_ids(got, "x") == [ids_of(tokenizer, turns) for turns in rows]


def test_a_prefill_pairs_with_rows(templated):
    lab = templated("tags")
    got = lab.both("""
        t = table(q=["the cat"] * 3, start=["a Ann saw", "", "a Bob"], start_who=["Ann", "", "Bob"], keep=[1, 1, 0])
        save one=run(chat("the cat", prefill=t.start)).input_ids @ var("who")[-1] to "a.json"
        save kept=entropy(run(chat(t.q, prefill=where(t, t.keep == 1).start))) to "b.json"
        save empty=run(chat("the cat", prefill="")).input_ids, plain=run(chat("the cat")).input_ids to "c.json"
    """)
    assert got.column("tokens", "one") == ["' Ann'", "", "' Bob'"]
    assert got.column("reason", "kept") == ["", "missing_value", "filtered"]
    assert saved_ids(got, "empty") == saved_ids(got, "plain")


@pytest.mark.parametrize(
    ("expression", "warns"),
    [
        ("run(p, generate=2).text", True),
        ('answer_logprob(run(p, answer="Ann"))', True),
        ("answer_logprob(run(p, answer=ids([9])))", True),
        ('token_prob(run(p), exact(" Ann"))', True),
        ('prob_mass(run(p), [" Ann"])', True),
        ('token_prob(run(p).logits @ segment("assistant")[-1], " Ann")', False),
        ("norm(run(p).ln_final @ -1)", False),
        ("run(chat(p, add_generation_prompt=true), generate=2).text", False),
    ],
)
def test_going_on_after_a_closed_turn_warns(templated, expression, warns):
    lab = templated("tags")
    (lab.folder / "t.json").write_text(json.dumps([{"turns": ASKED}, {"turns": BEGUN}]))
    found = lab.compiled(f'p = data("t").turns\nsave x={expression} to "x.json"').warnings
    assert [(each.code, each.fields["rows"], "prefill" in each.remedy) for each in found] == [
        ("closed_turn", [1], True)
    ] * warns


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        ('chat("a", enable_thinkng=false)', "bad_call", "`enable_thinking`"),
        ('chat("a", prefil="b")', "bad_call", "`prefill`"),
        ('chat("a", enable_thinking="false")', "wrong_type", "without quotes"),
        ('chat("a", m=1)', "bad_call", "never reads"),
        ('chat("a", ctx=1)', "bad_call", "never reads"),
        ('chat("a", messages=[])', "bad_call", "first argument"),
        ('chat("a", continue_final_message=true)', "bad_call", "prefill=true"),
        ('chat("a", prefill="b", add_generation_prompt=true)', "bad_call", "Leave one"),
        ('chat("a", enable_thinking=rows.kind)', "wrong_type", "keyword"),
        ('chat("a", prefill=true)', "bad_cell", "assistant turn"),
        ('chat(["a", "b"], prefill=rows.kind)', "row_count_mismatch", "equal length"),
        ('chat(ids("a"))', "bad_cell", "conversations"),
        ('run(chat("a", prefill="(b) c"))', "bad_tokenizer", "rewrites"),
        ('chat([named(role="user", content="a")])', "bad_cell", "list of its own"),
        ('run([{"role": "user", "content": "a"}])', "syntax_error", 'named(role="user"'),
        ('run("a", answer="b", generate=2)', "bad_call", "two runs"),
        ('run(run("a", answer="b"), generate=2)', "bad_call", "two runs"),
        ('run(run("a", generate=1), generate=2)', "bad_call", "innermost"),
    ],
)
def test_refusals_have_remedies_that_apply(templated, call, code, words):
    error = templated("thinks").refusal(f"x = {call}")
    assert error.code == code
    assert words in error.message + error.remedy


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("template", ["tags", "inst", "bare", "bare, adding spaces"])
def test_an_answer_is_the_token_that_the_template_gives_a_reply(templated, template, family):
    lab = templated(template, family)
    if "spaces" in template:
        path = lab.model_folder / "tokenizer.json"
        path.write_text(path.read_text().replace('"first"', '"always"'))
    model, tokenizer = lab.reference()
    ids = ids_of(tokenizer, ASKED)
    reply = ids_of(tokenizer, [*ASKED, {"role": "assistant", "content": "a"}])[len(ids)]
    is_spaced = template == "inst" or ("spaces" in template and family == "llama")
    assert tokenizer.convert_ids_to_tokens(reply)[0] in ("▁Ġ" if is_spaced else "a")
    wanted = oracle.logits(model, ids)[-1].log_softmax(-1)
    got = lab.both("""
        p = chat("the cat"); r = run(p)
        save forced=answer_logprob(run(p, answer="a")), one=-cross_entropy(r, "a"), mass=log(prob_mass(r, ["a"])) to "x.json"
        save pooled=-cross_entropy(mean(r.logits @ -1), "a"), typed=-cross_entropy(r, exact("a")) to "y.json"
    """)
    for name in ("forced", "one", "mass", "pooled"):
        close(got[name].sum(), wanted[reply])
    close(got["typed"][0], wanted[tokenizer.convert_tokens_to_ids("a")])
    assert codes(got) == []


def test_each_row_follows_its_own_rule(templated):
    lab = templated("tags")
    (lab.folder / "t.json").write_text(json.dumps([{"p": ASKED}, {"p": "the cat"}]))
    got = lab.both("""
        p = data("t").p; r = run(p)
        save one=token_prob(r, "a"), mass=prob_mass(r, ["a"]), forced=exp(answer_logprob(run(p, answer="a"))) to "x.json"
        save wanted=token_prob(r, exact(["a", " a"])) to "y.json"
    """)
    for name in ("one", "mass", "forced"):
        close(got[name].log(), got["wanted"].log())
    assert codes(got) == []


@pytest.mark.parametrize(
    ("template", "expression", "warns"),
    [
        ("thinks", 'token_prob(run(chat("a")), "a")', True),
        ("thinks", 'token_prob(run(chat("a", enable_thinking=false)), "a")', False),
        ("thinks", 'token_prob(run(chat("a")), exact("a"))', False),
        ("trailing", 'token_prob(run(chat("a")), "a")', True),
        ("tags", 'token_prob(run(chat("a", prefill="the ")), "a")', True),
        ("tags", 'token_prob(run(chat("a")).logits @ -1 - run("a").logits @ -1, "a")', True),
        ("tags", 'token_prob(run(chat("a")).logits @ -1 - run("a").logits @ -1, " a")', False),
        ("tags", 'dot(run(chat("a")).ln_final @ -1, unembedding("a"))', True),
        ("inst", 'dot(run(chat("a")).ln_final @ -1, unembedding("a"))', False),
    ],
)
def test_a_doubtful_start_of_a_reply_warns(templated, template, expression, warns):
    assert templated(template).warnings(f'save x={expression} to "x.json"') == ["answer_boundary"] * warns


def test_a_json_document_warns_of_its_space_after_a_template_that_has_none(templated):
    for template, wanted in (("tags", ["answer_boundary"]), ("inst", [])):
        lab = templated(template)
        (lab.folder / "rows.json").write_text(
            json.dumps([{"clean": ASKED, "corrupt": [*BEGUN, *ASKED], "answer": "a"}])
        )
        (lab.folder / "doc.json").write_text(json.dumps(PLAN | {"model": {"key": str(lab.model_folder)}}))
        assert [each.code for each in compile_document(lab.folder / "doc.json").compiled.warnings] == wanted


def test_bos_false_leaves_the_tag_of_a_turn(templated):
    turns = [*BEGUN, *ASKED]
    for template, cut in (("tags", 0), ("inst", 1)):
        lab = templated(template)
        (lab.folder / "t.json").write_text(json.dumps([{"turns": turns}]))
        _, tokenizer = lab.reference()
        ids, text = (
            ids_of(tokenizer, turns),
            tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False),
        )
        body = f'save a=run(data("t").turns).input_ids, b=run({json.dumps(text)}).input_ids, c=run(ids({ids})).input_ids, d=run("the").input_ids to "x.json"'
        without, having = lab.run(body, "bos=false"), lab.run(body, "bos=true")
        for name in "abc":
            assert (saved_ids(without, name), saved_ids(having, name)) == ([ids[cut:]], [ids])
        assert saved_ids(without, "d") == [tokenizer("the", add_special_tokens=False).input_ids]


SWEPT = """
    sweep thinks in [true, false]
    sweep start in [false, "the dog"]
    r = run(chat(rows.who, enable_thinking=thinks, prefill=start))
    save x=token_logit(r, "a") to "x.json"
"""


def test_from_python_with_a_cache_and_on_nnterp(templated):
    lab = templated("tags")
    wanted = lab.both(SWEPT)
    assert len(set(wanted["x"][..., 0].flatten().tolist())) == 3  # a prefill has no generation prompt to think in
    agree(run_on(lab, "nnterp", SWEPT), wanted)
    for _ in range(2):
        close(tracelang.run(lab.write(SWEPT), cache=lab.folder / "cache")["x"].tensor.cpu(), wanted["x"])
