"""Times the workloads on each model in the same way for every tool, and prints the results as JSON."""

import gc
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from gpu.shapes import SHAPES, build
from tools import DEVICE

ON_GPU = DEVICE.type != "cpu"
_MOST_REPEATS, _ENOUGH_SECONDS = 5, 2


def seconds_of(work):
    start = time.perf_counter()
    values = work()
    if ON_GPU:
        torch.accelerator.synchronize()
    return time.perf_counter() - start, values


def timed(work, repeats):
    """The first run also loads kernels and takes memory from the driver, so it is reported apart."""
    gc.collect()
    if ON_GPU:
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
    (first, values), later = seconds_of(work), []
    while len(later) < repeats and sum(later) < _ENOUGH_SECONDS:
        later.append(seconds_of(work)[0])
    memory = torch.accelerator.max_memory_allocated() if ON_GPU else 0
    return {"first": first, "seconds": statistics.median(later or [first]), "memory": memory, "values": values}


def report(measure):
    """`measure` takes a model, its folder, the workloads and the most repeats, and gives each workload's figures."""
    transformers.logging.set_verbosity_error()
    shapes, workloads = (each.split(",") for each in sys.argv[-2:])
    found = {}
    for name in shapes:
        repeats = _MOST_REPEATS if SHAPES[name].dtype == "bf16" else 0
        with tempfile.TemporaryDirectory() as folder:
            found[name] = measure(build(SHAPES[name], Path(folder)), Path(folder), workloads, repeats)
        gc.collect()
    print(json.dumps({"shapes": found}))
