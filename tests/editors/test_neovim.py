"""The manual's lines for Neovim, in Neovim."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs/editors.md"
SESSION = """
local function codes() return vim.tbl_map(function(each) return each.code end, vim.diagnostic.get(0)) end
assert(vim.wait(120000, function() return #codes() > 0 end), "no diagnostics came")
local seen = { codes = codes(), column = vim.diagnostic.get(0)[1].col, syntax = vim.b.current_syntax }
vim.api.nvim_win_set_cursor(0, { 2, seen.column })
vim.lsp.buf.code_action({ apply = true })
assert(vim.wait(60000, function() return #codes() == 0 end), "the quick fix did not mend it")
vim.lsp.buf.format({ timeout_ms = 60000 })
seen.lines = vim.api.nvim_buf_get_lines(0, 1, -1, true)
vim.fn.writefile({ vim.json.encode(seen) }, "seen.json")
"""


def test_neovim_underlines_fixes_and_formats(lab):
    line = 'r=run("the cat 😀");x=norm(r.blok_output[0])'
    document = lab.write(f'{line}\nsave x to "x.csv"')
    (lab.folder / "init.lua").write_text(re.search(r"(?s)```lua\n(.*?)```", MANUAL.read_text(encoding="utf-8"))[1])
    (lab.folder / "session.lua").write_text(SESSION)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["nvim", "--headless", "--clean", "-n", "-u", "init.lua", document, "+luafile session.lua", "+qa!"],
        cwd=lab.folder, env=os.environ | {"PATH": path, "XDG_STATE_HOME": str(lab.folder)},
        stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300,
    )  # fmt: skip
    assert (lab.folder / "seen.json").exists(), done.stderr
    assert json.loads((lab.folder / "seen.json").read_text(encoding="utf-8")) == {
        "codes": ["unknown_name"],
        "column": line.encode().index(b"blok"),
        "syntax": "python",
        "lines": ['r = run("the cat 😀")', "x = norm(r.block_output[0])", 'save x to "x.csv"'],
    }
