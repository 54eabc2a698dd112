"""Small JSON documents on the tiny models' rows, and ways to vary and run them."""

import copy
import json

import torch

from tracelang.driver.compilation import compile_document

ROWS = {"base": "rows", "counterfactual": "rows"}
WHO = {"index": -1, "scope": {"variable": "who"}}
REMOVED = object()


def saves(*names, extension="json"):
    return [{"value": name, "file_path": f"{name}.{extension}"} for name in names]


PLAN = {
    "model": {"key": "model"},
    "roles": {"base": {"field": "clean"}, "counterfactual": {"field": "corrupt"}},
    "sites": {"mid": {"component": "block_output", "layers": [1]}, "out": {"component": "lm_head"}},
    "interventions": {
        "i": {
            "reads": {
                "other": {"site": "mid", "pos": -1, "input": "counterfactual"},
                "scores": {"site": "out", "pos": -1, "model": "patched", "input": "base"},
            },
            "writes": {"put": {"site": "mid", "pos": -1, "mechanism": "swap", "operand": "other"}},
            "models": {"patched": {"input": "base", "writes": ["put"]}},
            "metrics": {"x": {"kind": "cross_entropy", "of": "scores", "target": "answer"}},
        }
    },
    "steps": {"score": {"kind": "observe", "rows": ROWS, "saves": saves("x")}},
}
PROTOCOL = {
    "header": {"protocol_version": "3"},
    "model": PLAN["model"],
    "data": {role: {"dataset": "rows", **own} for role, own in PLAN["roles"].items()},
    "method": {
        "sites": PLAN["sites"],
        "reads": PLAN["interventions"]["i"]["reads"],
        "writes": {"put": {"site": "mid", "pos": -1, "do": {"swap": "other"}}},
        "intervened_models": PLAN["interventions"]["i"]["models"],
        "metrics": PLAN["interventions"]["i"]["metrics"],
        "save": saves("x"),
    },
}
FIT = {
    "kind": "fit",
    "rows": ROWS,
    "params": ["f"],
    "objective": [[1, "x"]],
    "epochs": 3,
    "pairs": 2,
    "optimizer": {"lr": 0.1},
}
_SHORT = {
    "put": "writes.put",
    "other": "reads.other",
    "scores": "reads.scores",
    "patched": "models.patched",
    "x": "metrics.x",
}


def through(**featurizer):
    """The changes that send the swap through a featurizer called `f`."""
    return {"featurizers": {"f": featurizer}, "other.featurizer": "f", "put.featurizer": "f"}


def fitting(**changes):
    return {"steps": {"learn": FIT | changes, "score": PLAN["steps"]["score"]}}


def changed(document, changes):
    """Each key is a dotted path. One that starts with `put`, `other` and so on is inside the one intervention."""
    document = json.loads(json.dumps(document))
    inside = "method" if "method" in document else "interventions.i"
    for path, value in changes.items():
        first, dot, rest = path.partition(".")
        *parents, last = (f"{inside}.{_SHORT[first]}{dot}{rest}" if first in _SHORT else path).split(".")
        owner = document
        for step in parents:
            owner = owner[int(step) if isinstance(owner, list) else step]
        if value is REMOVED:
            del owner[last]
        else:
            owner[last] = copy.deepcopy(value)
    return document


def write(lab, changes=(), base=PLAN, name="doc.json"):
    document = changed(base, {"model.key": str(lab.model_folder)} | dict(changes))
    (lab.folder / name).write_text(json.dumps(document, indent=1))
    return lab.folder / name


def compiled(lab, changes=(), base=PLAN):
    return compile_document(write(lab, changes, base))


def run(lab, cli, changes=(), base=PLAN, *arguments, out="out"):
    done = cli("run", write(lab, changes, base), "--out", lab.folder / out, *arguments)
    assert (done.status, done.err) == (0, "")
    return lab.folder / out


def table(path):
    return json.loads(path.read_text(encoding="utf-8"))


def values(path):
    return torch.tensor([torch.nan if row["value"] is None else row["value"] for row in table(path)])


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
