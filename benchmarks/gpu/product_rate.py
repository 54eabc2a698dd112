"""Prints the device's name, and its best rate on a large matrix product in bf16."""

import json

import torch
from gpu.clock import ON_GPU, seconds_of
from tools import DEVICE

size = 8192 if ON_GPU else 256
x, weight = torch.randn(2, size, size, dtype=torch.bfloat16, device=DEVICE)
best = min(seconds_of(lambda: [x @ weight.T for _ in range(10)])[0] for _ in range(5)) / 10
name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE.type
print(json.dumps({"flops": 2 * size**3 / best, "device": f"{name}, torch {torch.__version__}"}))
