"""The rules that keep the parts apart, and keep the interpreter fit to send to a remote server."""

import ast
import sys

import pytest
from conftest import ROOT

PLAIN_DATA = (
    "tracelang.ir.program",
    "tracelang.ir.locating",
    "tracelang.models.components",
    "tracelang.models.families",
)
SHIPPED = [*sorted((ROOT / "runtime/core").glob("*.py")), *sorted((ROOT / "ops").glob("*.py"))]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        ("tracelang/errors.py", ()),
        ("tracelang/__init__.py", ()),
        ("grammar/*.py", ("tracelang.errors", "tracelang.grammar")),
        ("compiler/**/*.py", ("tracelang.errors", "tracelang.grammar", "tracelang.compiler")),
        ("runtime/**/*.py", ("tracelang.errors", "tracelang.runtime", *PLAIN_DATA)),
    ],
)
def test_imports_point_one_way(files, allowed):
    found = {name for path in ROOT.glob(files) for name in imports(ast.parse(path.read_text(encoding="utf-8")))}
    assert list(ROOT.glob(files))
    assert [name for name in found if name.startswith("tracelang") and not name.startswith(allowed)] == []
    assert files.startswith("runtime") or not any(name.split(".")[0] == "torch" for name in found)


def unshippable(source):
    """What nnsight cannot send by value, or a server would not have."""
    tree = ast.parse(source)
    for name in imports(tree):
        top = name.split(".")[0]
        ours = name.startswith(("tracelang.runtime.core", *PLAIN_DATA))
        if top == "dataclasses" or not (ours or top in sys.stdlib_module_names or top in ("torch", "transformers")):
            yield f"import {name}"
    for node in ast.walk(tree):
        if getattr(node, "decorator_list", None):
            yield "decorator"
        if isinstance(node, ast.Nonlocal | ast.Global):
            yield "nonlocal"
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "super" and not node.args:
            yield "super()"
        if isinstance(node, ast.FunctionDef) and any(imports(node)):
            yield "import in a function"


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_the_core_is_fit_to_ship(path):
    assert list(unshippable(path.read_text(encoding="utf-8"))) == []


@pytest.mark.parametrize(
    "source",
    [
        "import numpy",
        "from tracelang.errors import refusal",
        "from dataclasses import dataclass",
        "@torch.no_grad()\ndef f(): pass",
        "def f():\n x = 1\n def g():\n  nonlocal x",
        "class A(B):\n def f(self): super().f()",
        "def f():\n import torch",
    ],
)
def test_that_check_can_fail(source):
    assert list(unshippable(source))


def test_a_program_is_plain_data(lab):
    program = lab.compiled("""
        r = run(rows.clean) { attention_probs[1, key=query - 1] <- it * this.attention_scores[0, key=0]; ln_final <- gaussian(it, seed=0) }
        save x=mean(shuffle(entropy(r), seed=0), by=rows.kind) to "x.json"
    """).program
    pending, kinds = [program], set()
    while pending:
        item = pending.pop()
        kinds.add(type(item).__module__)
        pending += item if isinstance(item, tuple) else ()
    assert kinds == {"builtins", "tracelang.ir.program"}
    assert isinstance(hash(program), int)
