"""Load a pretrained model for a contender, run it, and check its results."""

import gc
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.models.workloads import FROZEN, Workload

Results = dict[str, Tensor]

_TOLERANCE = 1e-3  # a share of a result's norm
_FLOOR = 1e-6  # a share of the largest norm: an attention key's bias has only rounding for a gradient


class Model:
    """A float32 model bound to inputs that are the same in every process."""

    def __init__(self, workload: Workload, contender: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        module = getattr(transformers, workload.loader).from_pretrained(
            workload.checkpoint, dtype=torch.float32
        )
        module.config.use_cache = bool(workload.decoded)
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.clone()  # resident and aligned, which a mapped file need not be
        torch.manual_seed(0)
        torch.set_grad_enabled(workload.training)
        if module.main_input_name == "pixel_values":
            self._input = torch.randn(workload.shape)
        else:
            self._input = torch.randint(module.config.vocab_size, workload.shape)
        self._upstream = (
            torch.randn(*workload.shape, module.config.hidden_size) if workload.training else None
        )
        self._module = module.train(workload.training)
        self._contender = contender
        self._tokens = torch.randint(1000, (workload.decoded, workload.shape[0], 1))
        self._cache = module(self._input)[1] if workload.decoded else None
        gc.collect()

    @cached_property
    def _forward(self) -> Callable[..., Any]:
        """Made by the first step, so that importing a backend counts towards its time and memory."""
        if self._contender == "eager":
            return self._module
        return torch.compile(
            self._module, backend="inductor" if self._contender == FROZEN else self._contender
        )

    def step(self) -> Tensor:
        """A forward pass, one for each decoded token, or forward and backward. Returns the main output."""
        if self._cache is not None:
            logits = [self._forward(token, cache=self._cache)[0] for token in self._tokens]
            self._cache.crop(-len(self._tokens))
            return torch.cat(logits, 1)
        if self._upstream is None:
            return self._forward(self._input)[0]
        self._module.zero_grad()
        output = self._forward(self._input)[0]
        output.backward(self._upstream)
        return output.detach()

    def results(self) -> Results:
        """The output and every gradient of one step with dropout off."""
        training = self._module.training
        self._module.eval()
        output = self.step()
        self._module.train(training)
        gradients = {name: p.grad for name, p in self._module.named_parameters() if p.grad is not None}
        return {"output": output, **gradients}


def check(found: Results, expected: Results) -> None:
    """Raise `AssertionError` unless the results are eager's."""
    floor = _FLOOR * max(result.norm() for result in expected.values())
    if missing := expected.keys() - found.keys():
        raise AssertionError(f"no gradient for {', '.join(sorted(missing))}")
    for name, result in found.items():
        wanted = expected.get(name, torch.zeros_like(result))  # an unused parameter may get zeros
        if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
            raise AssertionError(
                f"{name}: expected {wanted.dtype} {wanted.shape}, found {result.dtype} {result.shape}"
            )
        if not (error := (result - wanted).norm()) <= _TOLERANCE * wanted.norm() + floor:
            raise AssertionError(f"{name} is {error:.3g} away from eager's, of norm {wanted.norm():.3g}")
