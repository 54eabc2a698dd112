"""A function of another language gets a remedy that does what it would have done."""

import pytest
import torch
from conftest import close


@pytest.mark.parametrize("name", ["sort", "sorted", "argsort", "topk"])
def test_sorting_points_to_top(lab, name):
    found = lab.refusal(f'save x={name}(entropy(run(rows.clean))) to "x.json"')
    assert found.code == "unknown_name"
    assert "`top(" in found.remedy and "sqrt" not in found.remedy


def test_a_name_that_is_not_called_is_still_taken_for_a_slip(lab):
    assert lab.refusal('counts = 1\nsave x=count to "x.json"').remedy == "Did you mean `counts`?"


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("argmin", torch.argmin),
        ("avg", torch.mean),
        ("pow", torch.square),
        ("log2", torch.log2),
        ("log10", torch.log10),
    ],
)
def test_the_remedy_gives_the_value(lab, name, meant):
    given = 'x = entropy(run(rows.clean)); y = 2; _ = y\nsave x, z={} to "x.json"'
    got = lab.run(given.format(lab.refusal(given.format(f"{name}(x)")).remedy.split("`")[1]))
    close(got["z"], meant(got["x"]))
