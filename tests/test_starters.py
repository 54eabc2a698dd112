"""`tracelang new`, and the tutorial that begins with it."""

import csv

import pytest

from tracelang.cli.authoring import FOLDER


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_with_no_name_it_lists_them(cli, tmp_path):
    assert list(cli("new", "--json").json["starters"]) == ["lens", "patching", "probe", "steering"]
    assert "Did you mean `lens`?" in cli("new", "lense").err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("*.tl"))])
def test_a_starter_runs_without_warnings(cli, name):
    assert cli("new", name).out.split() == [f"{name}.tl", f"{name}.csv"]
    done = cli("run", f"{name}.tl", "--out", "out")
    assert (done.status, done.err) == (0, "")
    if name == "patching":  # the tutorial's finding
        with open("out/recovered.csv") as table:
            found = {(int(row["layer"]), row["position"]): float(row["value"]) for row in csv.DictReader(table)}
        assert all(found[layer, "country"] > 0.9 > 0.1 > found[layer, "last"] for layer in range(8))
        assert [round(found[layer, "country"], 2) for layer in (8, 9, 10)] == [0.85, 0.35, 0.08]
        assert [round(found[layer, "last"], 2) for layer in (8, 9, 10)] == [0.15, 0.64, 0.9]


def test_no_file_is_replaced(cli, tmp_path):
    (tmp_path / "lens.csv").write_text("mine")
    assert cli("new", "lens").status == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"lens.csv": "mine"}
