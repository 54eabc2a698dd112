"""`%%tl` in a real kernel."""

import json
import re
import sys

import oracle
import pytest
from conftest import ROWS, Lab, close
from jupyter_client.manager import KernelManager

SCORE = 'rows = data("prompts")\nsave score=logit_diff(run(rows.clean), rows.answer, rows.wrong) to "score.csv"'
SETUP = """
import gc, json, weakref, pandas, transformers
%load_ext tracelang
from tracelang.driver import executors
loads, load = [], executors.load_model
def noted(*arguments):
    model = load(*arguments)
    loads.append(weakref.ref(model))
    return model
executors.load_model = noted
"""


class Notebook:
    def __init__(self, client, lab):
        self.client, self.lab = client, lab

    def cell(self, code):
        """Whether it succeeded, and what it showed, by kind."""
        shown = {}

        def note(message):
            content = message["content"]
            found = content.get("data") or {content.get("name"): content.get("text")}
            found = {"error": "\n".join(content["traceback"])} if "traceback" in content else found
            shown.update({kind: shown.get(kind, "") + text for kind, text in found.items() if text})

        reply = self.client.execute_interactive(code, output_hook=note, timeout=600)
        return reply["content"]["status"] == "ok", shown

    def tl(self, line, body, family="gpt2"):
        return self.cell(f'%%tl {line}\nmodel "{self.lab.on(family).model_folder}"\n{body}')

    def value(self, expression):
        ok, shown = self.cell(f"print(json.dumps({expression}))")
        assert ok, shown
        return json.loads(shown["stdout"])


@pytest.fixture(scope="module")
def notebook(models, tmp_path_factory):
    folder, home = tmp_path_factory.mktemp("notebook"), tmp_path_factory.mktemp("ipython")
    manager = KernelManager(connection_file=str(home / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(home))
        manager.start_kernel(cwd=folder)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=600)
        opened = Notebook(client, Lab(models, folder))
        assert opened.cell(f"{SETUP}\nframe = pandas.DataFrame({ROWS!r})")[0]
        yield opened
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cell_shows_its_results_and_keeps_the_model(notebook):
    notebook.cell("%reload_ext tracelang\nloads.clear()")
    ok, shown = notebook.tl("first --table prompts=frame", SCORE)
    expected = oracle.Direct(notebook.lab, ROWS).differences()
    assert ok and set(shown) == {"text/plain", "text/html"}
    assert f"{expected.mean():.5g}" in shown["text/html"] and "row (4)" in shown["text/plain"]
    close(notebook.value('first["score"].tensor.tolist()'), expected)
    assert [path.name for path in notebook.lab.folder.iterdir()] == ["rows.json"]

    assert notebook.tl('--out "my out" --quiet --set "n=1 + 1"', 'n = 1\nsave n to "n.json"') == (True, {})
    assert json.loads((notebook.lab.folder / "my out/n.json").read_text())[0]["value"] == 2
    assert notebook.value("len(loads)") == 1
    assert notebook.value('first.provenance["model_key"]') == "…/gpt2"

    notebook.tl("other --table prompts=frame", SCORE, "llama")
    close(notebook.value('other["score"].tensor.tolist()'), oracle.Direct(notebook.lab.on("llama"), ROWS).differences())
    alive = "(gc.collect(), [each() is not None for each in loads])[1]"
    assert notebook.value(alive) == [False, True]
    notebook.cell("%unload_ext tracelang")
    assert notebook.value(alive) == [False, False]
    assert notebook.cell("%load_ext tracelang")[0]


def test_values_and_plots_show_themselves(notebook):
    notebook.tl("r", 'sweep l in layers\nsave x=norm(run("a $b$ <i>").mlp_output[l]) to "x.json"')
    page = notebook.cell('r["x"]')[1]["text/html"]
    assert "tl-token" in page and "mathjax_ignore" in page and "<i>" not in page
    assert "image/png" in notebook.cell('r["x"].plot()')[1]
    assert notebook.tl("--explain", 'save x=norm(run("a").logits) to "x.json"')[1]["text/plain"].startswith("model ")


def test_problems_are_shown_as_on_the_command_line(notebook):
    ok, shown = notebook.tl("", 'save x=run("a").mlp_output[9] to "x.json"')
    assert not ok and re.match(r"error\[bad_address\].*\n  --> <cell>:3:28", shown["error"])
    ok, shown = notebook.tl("kept", 'x = 1; idle = 2\nsave x to "x.json"\nexpect mean(norm(run("a").logits @ 0)) < 0')
    assert not ok and shown["error"].startswith("error[expect_failed]") and "text/html" in shown
    assert "`idle`" in shown["stderr"] and "<cell>:3:8" in shown["stderr"]
    assert notebook.value('kept["x"].item()') == 1
    for line in ("--table nowhere", "--what", "1x", "--set x", '--out "open'):
        ok, shown = notebook.tl(line, 'save x=1 to "x.json"')
        assert not ok and shown["stderr"].startswith("UsageError"), shown


def test_a_cell_whose_results_are_cached_loads_no_model(notebook):
    for expected in (1, 0):
        notebook.cell("%reload_ext tracelang\nloads.clear()")
        assert notebook.tl("--cache cache --table prompts=frame", SCORE)[0]
        assert notebook.value("len(loads)") == expected


def test_a_cell_takes_a_loaded_model(notebook):
    load = f'mine = transformers.AutoModelForCausalLM.from_pretrained("{notebook.lab.model_folder}")'
    notebook.cell(f"{load}\nmine.lm_head.weight = type(mine.lm_head.weight)(2 * mine.lm_head.weight.data)")
    assert notebook.cell(f"%%tl doubled --model mine --table prompts=frame\n{SCORE}")[0]
    close(notebook.value('doubled["score"].tensor.tolist()'), 2 * oracle.Direct(notebook.lab, ROWS).differences())
