"""`.html` saves, read without a browser, and odd text in pages and plots."""

import base64
import html.parser
import io
import json
import re
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import oracle
import pytest
import torch
from conftest import ROWS, close
from test_python import plan

import tracelang
from tracelang.runtime.saves.figures import pages
from tracelang.runtime.saves.figures.figure import PageLimits
from tracelang.runtime.saves.figures.templates import visible

ODD = [
    "</script><b>x</b>",
    "$\\frac{$ $x^$",
    "\"'><img src=x onerror=f()>",
    "\x1b[2J\x00\x7f\u202e",
    "é東\n{{7*7}}&lt;",
]
ODD_DOCUMENT = f"""
    # </pre><script>f()</script>
    odd = {json.dumps(ODD)}
    sweep text in odd
    r = run(table(p=odd, example_id=odd).p)
    each = norm(r.block_output[0])
    pattern = r.attention_probs[0, head=0]
    bars = len(text)
    grid = bars * mean(norm(r.attention_z[0] @ 0))
    save each, pattern, bars, grid, words=table(p=odd).p, one=odd[0], reply=run(odd, generate=3).text to "x.html" title={json.dumps("".join(ODD))}
"""


class _Tree(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, {name: value or "" for name, value in attributes})
        if tag in ("meta", "link", "img"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)


def page_of(lab, body, **options):
    tracelang.run(lab.write(body), lab.folder / "out", **options)
    return _Tree((lab.folder / "out/x.html").read_text(encoding="utf-8")).builder.close()


def having(tree, name):
    return [each for each in tree.iter() if name in each.get("class", "").split()]


def text_of(element):
    return "".join(element.itertext())


def numbers(cells, kind="values"):
    return np.frombuffer(base64.b64decode(cells.get(f"data-{kind}")), "<f4").copy()


def decoded(image):
    return base64.b64decode(image.get("src").partition(",")[2])


def test_a_heatmap_holds_the_mean_its_error_and_colours_that_follow_it(lab):
    page = page_of(lab, 'sweep l in layers\nsave x=run(rows.clean).attention_z[l, unit=0] @ -1 to "x.html"')
    direct = oracle.Direct(lab, ROWS)
    expected = torch.stack([torch.stack([z[-1, :, 0] for z in direct.read(direct.clean, "attention_z", l)]) for l in range(3)])  # fmt: skip
    (cells,) = having(page, "tl-cells")
    close(numbers(cells), expected.mean(1).ravel())
    close(numbers(cells, "errors"), expected.std(1).ravel() / 2)
    pixels = matplotlib.image.imread(io.BytesIO(decoded(cells.find("img"))))
    clear = expected.mean(1).abs().numpy() > 0.05 * expected.mean(1).abs().max().item()
    assert ((pixels[..., 0] > pixels[..., 2]) == (expected.mean(1) > 0).numpy())[clear].all()
    assert len(page.findall(".//tbody/tr")) == 3 * 4 * 4


def test_each_row_has_its_own_text_and_its_own_pattern(lab):
    body = 'r = run(rows.clean)\nsave size=norm(r.mlp_output[1] @ prompt[1:]), pattern=r.attention_probs[1] to "x.html"'
    page, direct = page_of(lab, body), oracle.Direct(lab, ROWS)
    passages = having(page, "tl-passage")
    assert [text_of(each) for each in passages] == [row["clean"] for row in ROWS]
    for passage, expected in zip(passages, direct.read(direct.clean, "mlp_output", 1)):
        close(
            [float(each.get("title").split("\n")[1]) for each in having(passage, "tl-token")], expected.norm(dim=1)[1:]
        )
    drawn = having(page, "tl-heatmaps")
    assert len(drawn) == len(ROWS)
    for own, ids, expected in zip(drawn, direct.clean, direct.read(direct.clean, "attention_probs", 1)):
        ticks = [f"{direct.tokenizer.decode([token]).strip()} ({at})" for at, token in enumerate(ids)]
        assert json.loads(own.get("data-rows")) == json.loads(own.get("data-columns")) == ticks
        close(np.stack([numbers(cells) for cells in having(own, "tl-cells")]), expected.transpose(0, 1).flatten(1))


def test_tokens_that_differ_by_point_are_never_mislabelled(lab):
    body = 'sweep p in ["the cat sat", "the dog"]\nr = run(p)\nsave x=r.attention_probs[0, head=0] to "x.html"\nsave y=norm(r.logits) to "y.png"'
    columns = [json.loads(each.get("data-columns")) for each in having(page_of(lab, body), "tl-heatmaps")]
    assert columns == [["the (0)", "cat (1)", "sat (2)"], ["the (0)", "dog (1)"]]
    axes = tracelang.run(lab.write(body))["y"].plot().axes[0]
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["the (0)", "(1)", "sat (2)"]


def test_generated_tokens_label_the_keys_too(lab):
    body = (
        'g = run("the cat", generate=3)\nsave x=g.attention_probs[0, head=0] @ generated[1], new=g.tokens to "x.html"'
    )
    new = tracelang.run(lab.write(body))["new"].tensor[0].int().tolist()
    shown = having(having(page_of(lab, body), "tl-passage")[0], "tl-token")
    assert [each.get("title").split("\n")[0][-3:] for each in shown][:4] == ["(0)", "(1)", "(2)", "(3)"]
    assert "".join(map(text_of, shown[:4])) == "the cat" + visible(lab.reference()[1].decode(new[:2]))


def test_the_document_and_its_provenance_are_there_and_the_bytes_repeat(lab):
    body = 'n = 1\nsave x=mean(logit_diff(run(rows.clean), rows.answer, rows.wrong)) * n to "x.html"'
    page, first = page_of(lab, body, set={"n": 2}), (lab.folder / "out/x.html").read_bytes()
    record = json.loads((lab.folder / "out/run.json").read_text())
    shown = dict(zip(*([text_of(each) for each in page.iter(tag)] for tag in ("dt", "dd"))))
    assert text_of(page.find(".//pre")) == (lab.folder / "doc.tl").read_text()
    assert (shown["produced_by"], shown["set n"], shown["tables rows"]) == (record["produced_by"], "2", record["tables"]["rows"])  # fmt: skip
    assert text_of(having(page, "tl-number")[0]) == f"{2 * oracle.Direct(lab, ROWS).differences().mean():.5g}"
    page_of(lab, body, set={"n": 2})
    assert (lab.folder / "out/x.html").read_bytes() == first


def test_each_point_of_a_json_sweep_gets_a_page(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    document = plan(lab, {"sweep": [0, 1]})
    document["steps"]["one"]["saves"][0]["file_path"] = "x.html"
    digests = tracelang.run(document, "out")["last"].to_pandas().groupby("layers").produced_by.first()
    assert all(digests[at] in (lab.folder / f"out/layers={at}/x.html").read_text(encoding="utf-8") for at in (0, 1))


def test_text_stays_text_in_a_page(lab):
    page = page_of(lab, ODD_DOCUMENT)
    source = (lab.folder / "out/x.html").read_text(encoding="utf-8")
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f\u202e]", source)
    assert (len(page.findall(".//script")), page.findall(".//b")) == (1, [])
    assert not any(name.startswith("on") for each in page.iter() for name in each.attrib)
    links = [each.get(name) for each in page.iter() for name in ("src", "href") if name in each.attrib]
    assert links and all(link.startswith(("data:", "#")) for link in links) and "url(" not in source
    expected = [*ODD[:3], "\\x1b[2J\\x00\\x7f\\u202e", ODD[4]]
    assert [text_of(each).replace("↵", "") for each in having(page, "tl-passage")] == expected
    assert set(expected) <= {text_of(cell) for cell in page.iter("td")}
    assert text_of(page.find(".//h1")) == "".join(expected)


def test_text_stays_text_in_a_plot(lab):
    body = ODD_DOCUMENT.partition("save")[0] + f"""
    save bars, _more=bars + 1 to "a.svg", "a.png" title={json.dumps("".join(ODD))}
    save grid to "b.svg"
    save last=run(text).attention_probs[0, head=0], tokens=norm(run(odd[1]).logits) to "c.svg"
    _ = [each, pattern]
    """  # fmt: skip
    with matplotlib.rc_context({"text.usetex": True}):
        results = tracelang.run(lab.write(body), lab.folder / "out")
    for name in "abc":
        drawn = ElementTree.parse(lab.folder / f"out/{name}.svg")
        assert not {"script", "b", "img"} & {each.tag.rpartition("}")[2] for each in drawn.iter()}
    assert "<!-- _more -->" in (lab.folder / "out/a.svg").read_text(encoding="utf-8")
    for name in ("bars", "grid", "last"):  # drawn under the user's own settings, where `$` starts mathematics
        results[name].plot(ODD[1]).savefig(io.BytesIO())
    ticks = [tick.get_text() for tick in results["bars"].plot().axes[0].get_xticklabels()]
    assert (ticks[1], ticks[3]) == (ODD[1], "\\x1b[2J\\x00\\x7f\\u202e")


def test_what_is_left_out_is_said(lab, monkeypatch):
    monkeypatch.setattr(pages, "ON_A_PAGE", PageLimits(lines=5, tokens=10, panels=6, cells=10_000))
    page = page_of(lab, 'r = run(rows.clean)\nsave a=norm(r.logits), b=r.attention_probs[0] to "x.html"')
    notes = [text_of(each) for each in having(page, "tl-note")]
    assert notes == [
        "Only the first 2 of 4 passages are shown.",
        "Heatmaps stop after 2 of 4 panels (row 1), for room.",
    ]
    count = sum(map(len, oracle.Direct(lab, ROWS).clean))
    assert text_of(having(page, "tl-table")[0].find("summary")) == f"Table · the first 5 of {count} lines"


SHAPES = [
    "1",
    "true",
    "rows.kind",
    "r.input_ids",
    "r.logits @ -1",
    "r.attention_scores[0]",
    "r.attention_scores[0:2] @ -1",
    'r.attention_probs[0, key=text("cat")]',
    "r.attention_probs[0, key=query - 1]",
    "r.attention_probs[0, head=0] @ [0]",
    'r.block_output[0] @ text("cat")',
    'norm(r.block_output[0] @ text("nowhere"))',
    'mean(norm(r.block_output[0] @ text("nowhere")[0]))',
    'norm(r.block_output[0] @ text("nowhere")[0])',
    "mean(norm(r.block_output[0:3] @ [0, -1]))",
    "mean(r.attention_probs[0] @ [1, 2], over=['row', 'key'])",
    "mean(entropy(r), by=rows.kind)",
    "where(entropy(r.logits), rows.kind == 'x')",
    "entropy(r.logits) / 0",
    "top_tokens(r.logits, 2)",
    "top_tokens(run('the cat').logits, 9)",
    "top_tokens(run('the cat'), 3)",
    "norm(r.mlp_output[0]) if l else r.attention_z[0] @ 0",
    "norm(r.attention_z[later] @ l)",
    "r.attention_z[l] @ [l + 1, 0]",
    "argmax(entropy(r) * l, over=l)",
    "entropy(g.logits @ generated)",
    "g.attention_probs[0, head=l]",
    "g.attention_probs[0] @ generated[-1]",
    "g.text",
]


@pytest.mark.filterwarnings("ignore::tracelang.errors.TracelangWarning")
@pytest.mark.parametrize("expression", SHAPES)
def test_any_value_gets_a_page_with_the_lines_of_its_table(lab, expression):
    before = "sweep l in 0..2\nsweep later in l..3\nr = run(rows.clean); g = run(rows.clean, generate=2)"
    page = page_of(lab, f'{before}\nsave x={expression} to "x.html", "x.json"'.replace("'", '"'))
    lines = json.loads((lab.folder / "out/x.json").read_text(encoding="utf-8"))
    assert len(page.findall(".//tbody/tr")) == min(len(lines), 1000)
    assert f" {len(lines):,} line" in text_of(having(page, "tl-table")[0].find("summary"))
    values = np.array([line["value"] for line in lines if isinstance(line["value"], int | float)], np.float32)
    if own := [cells for cells in having(page, "tl-cells") if not cells.get("data-errors")]:
        drawn = np.concatenate([numbers(cells) for cells in own])
        assert np.isin(values, drawn).all()
    if having(page, "tl-passage"):
        tips = [each.get("title").split()[-1] for each in having(page, "tl-token") if each.get("style")]
        close(sorted(float(tip) for tip in tips if "inf" not in tip), np.sort(values))
