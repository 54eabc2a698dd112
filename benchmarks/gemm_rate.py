"""Prints the best rate of a large fp32 matrix product on this machine's CPU, by either of torch's kernels."""

import json
import timeit

import torch

x, weight = torch.randn(2048, 768), torch.randn(3072, 768)
kernels = [lambda: torch.nn.functional.linear(x, weight)]
if torch.backends.mkldnn.is_available():
    kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
best = min(min(timeit.repeat(kernel, number=1, repeat=30)) for kernel in kernels)
print(json.dumps({"flops": 2 * len(x) * weight.numel() / best}))
