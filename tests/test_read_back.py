"""Seeded random sweeps. Every kind of save, read back from every format, holds what its point gives when run alone.

The files are opened with the formats' own libraries. What they must hold comes from the interpreter's arrays for an
unswept, unoptimized document, which pass through no writer. For a long run, set READ_BACK_CASES.
"""

import csv
import html
import itertools
import json
import os
import random
import re
from typing import NamedTuple
from unittest import mock
from xml.etree import ElementTree

import json_documents
import matplotlib.image
import numpy as np
import pyarrow.parquet
import pytest
import safetensors
from conftest import close
from json_documents import FIT, PLAN, PROTOCOL, WHO, saves, through

from tracelang.driver.compilation import compile_document
from tracelang.driver.executors import RunOptions
from tracelang.driver.render import render_all
from tracelang.driver.running import run_document
from tracelang.errors import EngineError
from tracelang.ir.program import ABSENT, ELIGIBLE, MASKED, REASONS
from tracelang.runtime.saves.figures import plots

SEEDS = range(int(os.environ.get("READ_BACK_CASES", "2")))
TABLES = ("json", "jsonl", "csv", "parquet")


class Alone(NamedTuple):
    """One value at one point."""

    dims: tuple[str, ...]
    data: np.ndarray
    state: np.ndarray
    words: tuple  # what the data indexes, if it is text or a label
    tokens: np.ndarray | None  # of `top_tokens`

    def mean(self):
        eligible = np.ma.masked_array(self.data, self.state != ELIGIBLE)
        return np.ma.filled(eligible.mean(0) if "row" in self.dims else eligible, np.nan)


def execute(lab, path, out=None):
    """The results, and the figure behind each plot file. Only a run that writes files is optimized."""
    compilation = compile_document(path, optimizing=out is not None)
    assert compilation.compiled, render_all(compilation.errors, compilation.texts)
    drawn, draw = {}, plots.draw

    def watched(file, finished):
        drawn[file.path] = draw(file, finished)
        return drawn[file.path]

    with mock.patch.object(plots, "draw", watched):
        report = run_document(compilation.compiled, out, RunOptions(), lab.models.loaded(lab.model_folder, "fp32"))
    return report.finished, drawn


def alone(lab, path):
    """The values and the featurizers' tensors of a document that has no sweep, by name."""
    finished, _ = execute(lab, path)
    values, bundles = {}, {}
    for file in finished.manifest.files:
        if file.bundle:
            bundles[file.bundle.name] = {key: finished.results[at].data for key, at in file.bundle.tensors.items()}
        for series in file.series:
            ((_, output, layout),) = series.points
            data, state, extras = finished.results[output]
            words = layout.categories if layout.kind in ("text", "label") else ()
            values[series.name] = Alone(layout.dims, data, state, words, extras.get("token"))
    return values, bundles


def lines_of(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return json.load(file) if path.suffix == ".json" else [json.loads(line) for line in file]


def lines_on_page(path):
    for name, table in re.findall(r"(?s)<h2>([\w./]+).*?<table>(.*?)</table>", path.read_text(encoding="utf-8")):
        header, *rows = (re.findall(r"(?s)<t[hd]\b[^>]*>(.*?)</t[hd]>", row) for row in table.split("<tr>")[1:])
        yield from ({"metric": name} | dict(zip(header, map(html.unescape, row), strict=True)) for row in rows)


def as_read(cell):
    """Each format has its own way to spell a number or a truth value."""
    try:
        return float({"true": 1, "false": 0}.get(cell, cell))
    except (TypeError, ValueError):
        return cell or None


def check_lines(lines, name, point, expected, has_all_text=True):
    def is_here(line):
        return all(as_read(line.get(axis)) in (None, as_read(item)) for axis, item in point.items())

    found = [line for line in lines if line["metric"] == name and is_here(line)]
    indices = [at for at in np.ndindex(expected.data.shape) if expected.state[at] != ABSENT]
    assert [line.get("reason") or "" for line in found] == [REASONS[expected.state[at]] for at in indices], name
    kept = [(line, at) for line, at in zip(found, indices) if expected.state[at] == ELIGIBLE]
    assert sum(line["value"] not in (None, "") for line in found) <= len(kept)
    if "row" in expected.dims:
        assert [line["example_id"] for line in found] == [str(at[0]) for at in indices]
    if not expected.words:
        close([as_read(line["value"]) for line, _ in kept], [expected.data[at] for _, at in kept])
    elif has_all_text:
        assert [as_read(line["value"]) for line, _ in kept] == [
            as_read(expected.words[int(expected.data[at])]) for _, at in kept
        ]


def check_tensor(path, name, point, expected):
    with safetensors.safe_open(path, "np") as file:
        stamp, tensors = json.loads(file.metadata()[f"value.{name}"]), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118  # fmt: skip
    axes = [dim for dim in stamp["dims"] if dim in point]
    assert stamp["dims"] == [*axes, *expected.dims]
    place = tuple(stamp["labels"][axis].index(point[axis]) for axis in axes)
    data, own = np.array(tensors[name][place]), tuple(map(slice, expected.data.shape))
    state = np.array(tensors[f"{name}.state"][place]) if stamp["ineligible"] else np.full(data.shape, ELIGIBLE)
    assert np.array_equal(state[own], expected.state), name
    eligible = expected.state == ELIGIBLE
    if expected.words:
        assert [stamp["categories"][int(at)] for at in data[own][eligible]] == [
            expected.words[int(at)] for at in expected.data[eligible]
        ]
    else:
        is_masked_score = (expected.state == MASKED) & (expected.data == -np.inf)
        close(data[own], np.where(eligible | is_masked_score, expected.data, np.nan))
        assert stamp["kind"] == "number" or (expected.data[eligible] % 1 == 0).all()
    if expected.tokens is not None:
        assert np.array_equal(tensors[f"{name}.token"][place][own][eligible], expected.tokens[eligible])
    data[own], state[own] = np.nan, ABSENT
    assert np.isnan(data).all() and (state == ABSENT).all()


def check_bundle(path, expected):
    with safetensors.safe_open(path, "np") as file:
        assert sorted(file.keys()) == sorted(expected)
        for key, tensor in expected.items():
            close(file.get_tensor(key), tensor)


def check_picture(path):
    if path.suffix == ".png":
        assert matplotlib.image.imread(path).std() > 0
    else:
        assert ElementTree.parse(path).getroot().tag.endswith("svg")


VALUES = {
    "metric": "logit_diff(r, rows.answer, rows.wrong)",
    "either": "entropy(r) if h else token_prob(r, rows.answer)",
    "reduced": "mean(entropy(r))",
    "grouped": "mean(entropy(r), by=rows.kind)",
    "ragged": "r.block_output[layer, unit=[3, 1]] @ prompt[at:]",
    "missed": "norm(r.mlp_output[layer] @ 4)",
    "filtered": 'where(entropy(r), rows.kind == "x")',
    "scores": "r.attention_scores[layer, head=h] @ -2",
    "guesses": "top_tokens(r, 2)",
    "token_ids": "r.input_ids @ at",
    "truth": "norm(r.mlp_output[layer] @ -1) > 0",
    "constant": "scale",
    "unswept": "entropy(run(rows.corrupt))",
    "label": "rows.who",
    "reply": "g.text",
    "written": "norm(g.block_output[2] @ generated)",
    "parts": "named(a=entropy(r), b=scale * layer)",
    "curve": "history(learned)",
}
EXPERIMENT = """
r = run(rows.clean) { attention_z[layer, head=h] @ at <- it * scale * 3 }
g = run(rows.clean, generate=2) { mlp_output[layer] @ -1 <- it * scale * 3 }
start = subspace(2, seed=0)
site = block_output[layer] @ -1 via start
swapped = run(rows.clean) { site <- run(rows.corrupt).site }
learned = fit(start, minimize=cross_entropy(swapped, rows.answer), epochs=1, pairs=4, lr=0.01)
"""


def random_sweeps(generator, seed):
    """The statements, and their points. `h` may depend on `layer`, which leaves gaps in the grid."""
    items = {"layer": generator.sample(range(3), 2), "h": [0, 1], "at": generator.sample([-1, -3, 1], 2)}
    items["scale"] = [2, 0.5] if seed % 2 else [0.5, 2]
    swept = ["layer", "h"] if seed % 2 == 0 else ["scale", generator.choice(["layer", "at", "h"])]
    swept += generator.sample([name for name in items if name not in swept], seed // 2 % 2)
    fixed = {name: own[0] for name, own in items.items() if name not in swept}
    points = [dict(zip(swept, own)) for own in itertools.product(*(items[name] for name in swept))]
    lists = {name: str(items[name]) for name in swept}
    if seed % 2 == 0:
        lists["h"] = f"[0, 1] if layer == {items['layer'][1]} else [0]"
        points = [point for point in points if point["layer"] == items["layer"][1] or point["h"] == 0]
    return "\n".join(f"sweep {name} in {own}" for name, own in lists.items()), fixed, points


def bindings(values):
    return "".join(f"{name} = {value}\n" for name, value in values.items())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_tl_sweep(lab, seed):
    generator, out = random.Random(seed), lab.folder / "out"
    sweeps, fixed, points = random_sweeps(generator, seed)
    everything = ", ".join(f"{name}={value}" for name, value in generator.sample(sorted(VALUES.items()), len(VALUES)))
    split, picture = generator.choice(list(points[0])), f"plot.{('png', 'svg')[seed % 2]}"
    paths = [f"all.{extension}" for extension in (*TABLES, "html", "safetensors")]
    paths += [f"{{{split}}}/part.{extension}" for extension in ("safetensors", generator.choice(TABLES))]
    weights = "{layer}/f.safetensors" if "layer" in points[0] else "f.safetensors"
    body = f"""{bindings(fixed)}{sweeps}{EXPERIMENT}
        save {everything} to {", ".join(map(json.dumps, paths))}
        save metric={VALUES["metric"]} to "{picture}"
        save learned to "{weights}"
    """
    _, drawn = execute(lab, lab.write(body), out)
    page, means = list(lines_on_page(out / "all.html")), []
    tables = [lines_of(out / f"all.{extension}") for extension in TABLES]
    for point in points:
        body = f'{bindings(fixed | point)}{EXPERIMENT}save {everything} to "x.json"\nsave learned to "f.safetensors"'
        values, bundles = alone(lab, lab.write(body))
        part = out / str(point[split])
        for name, expected in values.items():
            for lines in (*tables, lines_of(out / paths[-1].format(**point))):
                check_lines(lines, name, point, expected)
            check_lines(page, name, point, expected, has_all_text=name != "reply")  # a page escapes controls
            check_tensor(out / "all.safetensors", name, point, expected)
            check_tensor(part / "part.safetensors", name, point, expected)
        check_bundle(out / weights.format(**point), bundles["learned"])
        means.append(values["metric"].mean())
    check_picture(out / picture)
    cells = np.ma.concatenate([image.get_array().ravel() for axes in drawn[picture].axes for image in axes.images])
    close(cells.compressed(), np.array(means))


def sweep(generator, *items):
    return {"sweep": generator.sample(items, 2)}


def random_plan(generator, seed):
    """A JSON document in either format, which saves each thing that the format can save."""
    is_plan = seed % 2 == 0
    inside, top = ("interventions.i", "") if is_plan else ("method", "method.")
    choices = {
        f"{top}sites.mid.layers": sweep(generator, 0, 1, 2),
        f"{top}sites.mid.component": sweep(generator, "block_output", "mlp_output", "attention_output"),
        "put.pos": sweep(generator, -1, -2, WHO),
    }
    changes = dict(generator.sample(sorted(choices.items()), 1 + seed // 2 % 2))
    changes |= {(f"{top}{key}" if key == "featurizers" else key): own for key, own in through(kind="subspace", k=2).items()}  # fmt: skip
    changes[f"{inside}.reads.spread"] = {
        "site": "mid",
        "pos": generator.choice([{"all": True}, {"span": [1, 5]}]),
        "input": "base",
        "featurizer": "f",
    }

    def in_every_format(*names):
        return [save for extension in (*TABLES, "safetensors") for save in saves(*names, extension=extension)]

    picture = f"x.{generator.choice(['png', 'svg']) if seed > 1 else ('svg', 'png')[seed]}"
    observed = [*in_every_format("x", "other", "spread"), *saves("x", "spread", extension="html")]
    observed.append({"value": "x", "file_path": picture})
    weights = saves("f", extension="safetensors")
    if not is_plan:
        train = {name: FIT[name] for name in ("params", "objective", "optimizer")}
        changes["method.train"] = train | {"steps": {"epochs": 2}, "batch": {"pairs": 4}}
        return changes | {"method.save": observed + in_every_format("train/loss") + weights}, PROTOCOL, picture
    changes["interventions.g"] = {
        "decode": 2,
        "reads": {"late": {"site": "mid", "pos": {"all": True, "frame": "generated"}, "model": "m", "input": "base"}},
        "writes": {"w": {"site": "mid", "pos": -1, "mechanism": "swap", "operand": 1}},
        "models": {"m": {"input": "base", "writes": ["w"]}},
    }
    observe = PLAN["steps"]["score"]
    outputs = {"average": {"read": "other", "reduce": "mean"}, "basis": {"read": "spread", "reduce": "pca", "k": 1}}
    observed += in_every_format("average") + saves("basis", extension="safetensors")
    changes["steps"] = {
        "learn": FIT | {"intervention": "i", "epochs": 2, "pairs": 4, "saves": in_every_format("train/loss")},
        "score": observe | {"intervention": "i", "outputs": outputs, "saves": observed},
        "write": observe | {"intervention": "g", "saves": in_every_format("m.generated", "late")},
        "keep": {"kind": "weights", "names": ["f"], "saves": weights},
    }
    return changes, PLAN, picture


@pytest.mark.parametrize("seed", SEEDS)
def test_a_json_sweep(lab, seed):
    changes, base, picture = random_plan(random.Random(seed), seed)
    out = lab.folder / "out"
    _, drawn = execute(lab, json_documents.write(lab, changes, base), out)
    swept = [path for path, own in changes.items() if "sweep" in own]
    folders = {json.dumps(json.loads(path.read_text())): path.parent for path in out.glob("*/document.json")}
    for items in itertools.product(*(changes[path]["sweep"] for path in swept)):
        document = json_documents.write(lab, changes | dict(zip(swept, items)), base)
        folder = folders.pop(json.dumps(json.loads(document.read_text())))
        values, bundles = alone(lab, document)
        for name, expected in values.items():
            for extension in TABLES:
                check_lines(lines_of(folder / f"{name}.{extension}"), name, {}, expected)
            check_tensor(folder / f"{name}.safetensors", name, {}, expected)
        for name in ("x", "spread"):
            check_lines(list(lines_on_page(folder / f"{name}.html")), name, {}, values[name])
        for name, tensors in bundles.items():
            check_bundle(folder / f"{name}.safetensors", tensors)
        check_picture(folder / picture)
        close(drawn[f"{folder.name}/{picture}"].axes[0].patches[0].get_height(), values["x"].mean())
    assert not folders


def without_last_point(series):
    return series._replace(points=series.points[:-1])


def with_a_stray_index(series):
    return series._replace(points=tuple(point._replace(at=(point.output, *point.at)) for point in series.points))


def with_a_smaller_result(series):
    return series._replace(points=(series.points[0]._replace(output=0), *series.points[1:]))


@pytest.mark.parametrize("extension", ["safetensors", "png", "html", "csv"])
@pytest.mark.parametrize("damage", [without_last_point, with_a_stray_index, with_a_smaller_result])
def test_a_missing_result_is_an_internal_error_and_never_padding(lab, extension, damage):
    compiled = lab.compiled(f"""
        sweep a in [1, 2]; sweep b in [3, 4]
        save one=1 to "one.json"
        save x=number([1, 2]) * a * b to "x.{extension}"
    """)
    first, file = compiled.manifest.files
    damaged = compiled.manifest._replace(files=(first, file._replace(series=(damage(file.series[0]),))))
    object.__setattr__(compiled, "manifest", damaged)
    with pytest.raises(EngineError, match=r"`x`.* is missing") as caught:
        run_document(compiled, lab.folder / "out", RunOptions(), lab.models.loaded(lab.model_folder, "fp32"))
    assert caught.value.fields["code"] == "internal_error"
    assert not any((lab.folder / "out").glob("*"))


def test_points_of_different_kinds_and_units_are_not_stamped_as_the_first(lab):
    body = """
        sweep a in [1, 0.5]
        r = run("the cat")
        save n=a, m=(entropy(r) if a == 1 else token_prob(r, "dog")) to "x.safetensors"
    """
    execute(lab, lab.write(body), lab.folder / "out")
    assert lab.run('save x=tensor("out/x.safetensors", key="n") to "x.json"').column("value") == [1, 0.5]
    with safetensors.safe_open(lab.folder / "out/x.safetensors", "np") as file:
        assert json.loads(file.metadata()["value.m"])["unit"] is None
