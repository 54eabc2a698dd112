"""Any document or table gives a program or a coded refusal. `FUZZ_CASES=20000 pytest -s` makes it a long run."""

import os
import random
import signal
from collections import Counter
from functools import cache

import fuzzing
import huggingface_hub.constants
import pytest

from tracelang.compiler.sources import Inputs
from tracelang.driver.compilation import compile_document
from tracelang.driver.render import render_all

CASES, FIRST = int(os.environ.get("FUZZ_CASES", "150")), int(os.environ.get("FUZZ_FIRST", "0"))


@pytest.fixture
def outcome_of(lab, monkeypatch):
    """A document's first refusal, or "ok". Whatever model it names, it gets the tiny one."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    inputs = Inputs()
    checkpoint = inputs.checkpoint(str(lab.model_folder), "main", lab.folder)
    inputs.checkpoint, inputs.model = lambda *_: checkpoint, cache(inputs.model)

    def outcome(path):
        signal.setitimer(signal.ITIMER_PROF, 60)  # so that a hang fails, and shows where it was
        compilation = compile_document(path, inputs=inputs)
        assert all(each.remedy for each in compilation.diagnostics)
        render_all(compilation.diagnostics, compilation.texts).encode()
        if compilation.compiled is None:
            return compilation.errors[0].code
        assert compilation.compiled.program and compilation.compiled.produced_by
        return "ok"

    previous = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("It hangs."))
    yield outcome
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, previous)


@pytest.mark.parametrize("make", [fuzzing.tl_document, fuzzing.plan, fuzzing.protocol, fuzzing.table])
def test_a_program_or_a_refusal(lab, outcome_of, make):
    (lab.folder / "of_table.tl").write_text(fuzzing.TABLE_DOCUMENT)
    outcomes, faults = Counter(), {}
    for seed in range(FIRST, FIRST + CASES):
        name, content = make(random.Random(seed))
        path = lab.folder / name
        path.write_bytes(content)
        try:
            outcomes[outcome_of(path if path.stem == "doc" else lab.folder / "of_table.tl")] += 1
        except (Exception, pytest.fail.Exception):
            where = pytest.ExceptionInfo.from_current()
            faults.setdefault(
                f"{where.traceback[-1].path}:{where.traceback[-1].lineno + 1}", (seed, where.exconly()[:200])
            )
        path.unlink()
    print(make.__name__, dict(outcomes.most_common()))
    assert not faults, "\n".join(f"{where}: seed {seed}: {error}" for where, (seed, error) in faults.items())
    assert "internal_error" not in outcomes
    assert outcomes["ok"] > CASES // 50 and len(outcomes) > 3  # the damage is neither always nor never fatal
