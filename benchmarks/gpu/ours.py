"""Runs the workloads in Tracelang, on a model that is treated as one that `tracelang run` has loaded."""

import shutil
import time
from pathlib import Path

import numpy as np
import torch
from gpu.clock import report, timed
from gpu.shapes import DTYPES
from torch.utils.flop_counter import FlopCounterMode

from tracelang.cli.process import own_process
from tracelang.driver.compilation import compile_document
from tracelang.driver.executors import RunOptions
from tracelang.driver.render import render_all
from tracelang.driver.running import run_document


def compile_workload(workload, model, folder):
    path = Path(shutil.copy(Path(__file__).with_name(f"{workload}.tl"), folder))
    dtype = next(name for name, each in DTYPES.items() if each == model.dtype)
    compilation = compile_document(path, overrides=[("model.dtype", f'"{dtype}"')])
    if not compilation.compiled or not compilation.compiled.program:
        raise SystemExit(render_all(compilation.errors, compilation.texts))
    return compilation.compiled


def values_of(compiled, model):
    finished = run_document(compiled, None, RunOptions(), model).finished
    points = finished.manifest.files[0].series[0].points
    return np.concatenate([finished.results[point.output].data.ravel() for point in points]).tolist()


def arithmetic(compiled, model):
    """Counts the operations in matrix products, under the model's own kernels."""
    model.loaded_by_tracelang = False
    with FlopCounterMode(display=False) as counter:
        values_of(compiled, model)
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(each, 0) for each in (torch.ops.aten.mm, torch.ops.aten.addmm))


def measure(model, folder, workloads, repeats):
    found = {}
    for workload in workloads:
        start = time.perf_counter()
        compiled = compile_workload(workload, model, folder)
        found[workload] = {"compiling": time.perf_counter() - start}
        model.loaded_by_tracelang = True
        found[workload] |= timed(lambda compiled=compiled: values_of(compiled, model), repeats)
        found[workload]["flops"] = arithmetic(compiled, model) if repeats else 0
    return found


if __name__ == "__main__":
    with own_process():
        report(measure)
