"""The clock for compute, which is the same for every tool."""

import time
from contextlib import contextmanager

import torch


@contextmanager
def timing(model, found):
    # Weights are mapped from their file and read in on first use, which is part of loading.
    for weight in model.parameters():
        weight.detach().sum().item()
    start = time.perf_counter()
    yield
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    found["compute"] += time.perf_counter() - start
