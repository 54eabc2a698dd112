"""NDIF's model actor, for a machine with no GPU. The server imports it; the tests do not."""

from functools import partial

import ray
import torch
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel


@ray.remote(num_cpus=1, max_restarts=-1)
class CpuActor(SandboxModelDeployment):
    def load_from_disk(self):
        torch.cuda.synchronize = lambda *_: None  # the server calls it after each job
        host.spawn = partial(host.spawn, timeout=600)  # a small machine starts a sandbox slowly
        model = HuggingFaceModel.from_model_key(self.model_key, dispatch=True, dtype=self.dtype_name, device="cpu")
        model._module.requires_grad_(False)
        return model
