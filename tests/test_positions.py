"""Every position form, and what happens to a row where one does not resolve."""

import pytest
from conftest import close

#          0   1   2   3   4   5   6   7
TEXT = "the cat saw Ann and Ann saw Bob"
TABLE = f't = table(p="{TEXT}", q="the dog met Eve and Bob fed Eve", who="Bob", twice="Ann", pair="cat saw", q_who="dog", gone="An")\n'


def hit(lab, position, prompts="t.p"):
    rows = lab.run(f'{TABLE}save x=run({prompts}).input_ids @ {position} to "x.json"').table()
    return [at for row in rows for at in row["positions"]] or rows[0]["reason"]


@pytest.mark.parametrize(
    ("position", "expected"),
    [
        ("0", [0]),
        ("-1", [7]),
        ("[3, 1]", [3, 1]),
        ("(-2..0)", [6, 7]),
        ("prompt[1:6:2]", [1, 3, 5]),
        ("prompt[[0, -1]]", [0, 7]),
        ('var("who")', [7]),
        ('var("pair")', [1, 2]),
        ('var("pair")[-1]', [2]),
        ('var("twice", nth=-1)', [5]),
        ('var("twice", within=before(4))', [3]),
        ('var("who", on=t.q)', [1]),
        ('text(" and")', [4]),
        ('(var("pair") + 1)', [2, 3]),
        ('(var("who") - 2 | 0 | var("pair"))', [0, 1, 2, 5]),
        ('before(var("pair"))', [0]),
        ('after(text("and"))', [5, 6, 7]),
        ('after(text("and")) @ 1', [6]),
        ('prompt[2:] @ var("pair")', [2]),
        ('var("twice")', "alignment_ambiguous"),
        ('var("gone")', "alignment_missing"),
        ('var("twice", nth=2)', "out_of_range"),
        ('(var("who") + 1)', "out_of_range"),
        ("(prompt[0] - 1)", "out_of_range"),
        ("8", "out_of_range"),
        ("prompt[3:3]", "out_of_range"),
        ('after(var("who"))', "out_of_range"),
    ],
)
def test_position_forms(lab, position, expected):
    assert hit(lab, position) == expected


def test_segments_are_the_turns_content(lab):
    turns = '[[named(role="user", content="user"), named(role="assistant", content=" the dog "), named(role="user", content="the cat")]]'

    def text(position):
        rows = lab.run(f'save x=sum(run({turns}).input_ids @ {position}, over="token") to "x.json"').table()
        return rows[0]["tokens"] or rows[0]["reason"]

    assert text('segment("user", nth=0)') == "'user'"
    assert hit(lab, 'segment("user", nth=0)', turns)[0] > 2  # not the role's own name, which comes first
    assert text('segment("assistant")') == "' the dog'"
    assert text('text("the", within=segment("user", nth=-1))') == "' the'"
    assert text('segment("user")') == "alignment_ambiguous"
    assert text('segment("system")') == "alignment_missing"


def test_variables_come_from_the_prompts_own_field_first(lab):
    (lab.folder / "nested.json").write_text(
        '[{"input": "the cat saw Ann", "others": ["the cat saw Ann"], "others_variables": [{"v": "saw"}],'
        ' "flat": "the cat saw Ann", "flat_v": "cat", "v": "Ann"}]'
    )
    prompts = ('data("nested").input', 'data("nested").others[0]', 'data("nested").flat')
    assert [hit(lab, 'var("v")', each) for each in prompts] == [[3], [2], [1]]


def test_picking_from_a_derived_value_equals_reading_there(lab):
    got = lab.both("""
        r = run(rows.clean)
        whole = r.block_output[0] * 1
        save a=whole @ var("who") @ 0, b=r.block_output[0] @ var("who")[0], c=(whole @ prompt[1:])[token=4], d=r.block_output[0] @ 4 to "x.safetensors"
        save e=(r.attention_probs[1] * 1)[key=var("who")][head=2], f=r.attention_probs[1, head=2, key=var("who")] to "y.safetensors"
    """)
    for derived, read in ("ab", "cd", "ef"):
        close(got[derived], got[read])
        assert (got.states[derived] == got.states[read]).all()


def test_keys_that_move_with_the_query(lab):
    got = lab.both("""
        r = run(rows.clean)
        save all=r.attention_probs[1, head=0] to "a.safetensors"
        save previous=r.attention_probs[1, head=0, key=query - 1] to "b.json"
        save earlier=sum(r.attention_probs[1, head=0, key=before(query)], over="key") to "c.safetensors"
    """)
    close(got["previous"][1, 1:], got["all"][1].diagonal(-1))
    close(got["earlier"][1, 1:], 1 - got["all"][1].diagonal()[1:])
    assert [row["reason"] for row in got.table("previous") if row["example_id"] == "2"] == ["out_of_range", "", ""]


def test_an_unresolved_write_is_refused_unless_skipped(lab):
    document = 'r = run(rows.clean{}) {{ block_output[0] @ 4 <- 0 }}\nsave x=entropy(r), m=mean(entropy(r)) to "x.json"'
    error = lab.refusal(document.format(""))
    assert (error.code, error.fields["reasons"]) == ("unresolved_write", {"2": "out_of_range"})
    got = lab.both(document.format(', unresolved="skip"'))
    assert got.column("reason", "x") == ["", "", "out_of_range", ""]
    assert (got.column("n", "m"), got.column("excluded", "m")) == ([3], [1])
    close(got["m"], got["x"].nanmean())


def test_a_value_that_a_write_needs_must_resolve_too(lab):
    error = lab.refusal(
        'save x=entropy(run(rows.clean) { ln_final @ -1 <- run(rows.corrupt).ln_final @ 5 }) to "x.json"'
    )
    assert (error.code, error.fields["rows"]) == ("unresolved_write", [2])


def test_indices_are_labelled_with_tokens(lab):
    got = lab.run('sweep at in indices("the cat saw")\nsave x=at to "x.json"')
    assert [(row["at"], row["at_label"]) for row in got.table()] == [(0, "the"), (1, " cat"), (2, " saw")]


def test_a_joined_prompt_keeps_its_fields_variables(lab):
    table = 'u = table(pre="the", p=" Ann met Bob", p_who="Bob", who="Ann")\n'
    assert lab.run(table + 'save x=run(u.pre + u.p).input_ids @ var("who") to "x.json"').column("tokens") == ["' Bob'"]


def test_a_key_that_is_not_found_makes_its_element_ineligible(lab):
    got = lab.both(
        'save x=sum(run(rows.clean).attention_probs[0, head=0, key=text("cat", within=before(query))] @ -1, over="key") to "x.json"'
    )
    assert got.column("reason") == ["", *["alignment_missing"] * 3]


def test_keys_are_picked_by_their_own_index(lab):
    got = lab.both(
        'p = attention_probs[0] @ -1\nr = run(rows.clean)\nsave a=r.p[key=prompt[1:3]][key=1], b=r.p[key=1] to "x.json"'
    )
    close(got["a"], got["b"])


def test_skip_and_keys_that_move_with_the_query(lab):
    got = lab.both("""
        p = attention_probs[0, key=query - 1]
        def patched(unresolved) = entropy(run(rows.clean, unresolved=unresolved) { p <- run(rows.corrupt).p })
        save a=patched("skip"), b=patched("refuse") to "x.json"
        save c=run(rows.clean, unresolved="skip") { embeddings @ text("cat") <- 0 }.p[head=0] to "y.json"
    """)
    close(got["a"], got["b"])
    assert got["c"].isfinite().sum(1).tolist() == [5, 0, 0, 0]
