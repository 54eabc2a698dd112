"""The points of a JSON sweep share work, and each is still what it would be as a document of its own."""

import json

import json_documents
import pytest
from json_documents import PLAN, PROTOCOL

from tracelang.driver.compilation import compile_document
from tracelang.grammar.json_format import validation
from tracelang.ir.digests import Digests


def sweep(*values):
    return {"sweep": list(values)}


def digests(compiled, folder):
    files = [file for file in compiled.manifest.files if file.path.startswith(f"{folder}/" if folder else "")]
    named = Digests(compiled.roots, None)
    return [named[compiled.roots[file.series[0].points[0].output]] for file in files]


SITES = {"component": sweep("block_output", "mlp_output"), "layers": [sweep(0, 1.0)], "units": sweep(2, [3, 4])}


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (PLAN, {"sites.mid": SITES, "put.pos": sweep(-1, {"index": -2})}),
        (PROTOCOL, {"method.sites.mid": SITES, "put.pos": {"index": sweep(-1, -2)}}),
        (PLAN, {"x.target": sweep("answer", "wrong"), "roles.base.field": sweep("clean", "corrupt")}),
        (PLAN, {"x": {"kind": sweep("token_logit", "token_prob"), "of": "scores", "token": "answer"}}),
        (PROTOCOL, {"put.do": sweep({"swap": "other"}, {"swap": 2}), "method.sites.mid.layers": sweep(0, 1)}),
    ],
)
def test_each_point_is_its_own_document(lab, base, changes):
    whole = json_documents.compiled(lab, changes, base).compiled
    for point in whole.outline.points:
        (lab.folder / "one.json").write_text(json.dumps(point.document))
        alone = compile_document(lab.folder / "one.json").compiled
        assert alone.produced_by == whole.produced_at(point)
        assert digests(alone, "") == digests(whole, point.folder) != []


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"sites.mid.layers": sweep(0, 1, 9)}, "bad_address"),
        ({"sites.mid.component": sweep("block_output", "mlp_output"), "other.view": "logits", "put.operand": 0}, "bad_value"),
        ({"put.pos": {"span": [0, sweep(1, 0)]}}, "bad_position"),
    ],
)  # fmt: skip
def test_a_fault_at_the_last_point_alone_is_found(lab, changes, code):
    (error,) = json_documents.compiled(lab, changes).errors
    assert error.code == code and "point" in error.fields


def test_a_part_is_validated_once_for_each_of_its_values(lab, monkeypatch):
    paths, validate = [], validation._validated_field
    monkeypatch.setattr(validation, "_validated_field", lambda *given: paths.append(given[1]) or validate(*given))
    assert json_documents.compiled(lab, {"sites.mid.layers": sweep(0, 1, 2), "put.pos": sweep(-1, -2, -3)}).compiled
    assert len(paths) == 3 + 3
