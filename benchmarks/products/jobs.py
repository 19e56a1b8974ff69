"""What a worker of the product suite does: a call applies one layer of many, so its weights are cold."""

import itertools
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import worker
from benchmarks.harness.records import Figures, Record
from benchmarks.products.cases import DTYPES, OURS

_WEIGHT_BYTES = 512 << 20  # of all the layers: several times any last-level cache


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x, weight, bias)


@lru_cache(maxsize=1)
def _weights(layer: str, dtype: torch.dtype) -> list[Tensor]:
    inputs, outputs = map(int, layer.split("x"))
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    return [weight.clone() for _ in range(_WEIGHT_BYTES // weight.nbytes)]


def _race(request: Record) -> Figures:
    dtype = getattr(torch, request.job)
    weights = _weights(request.workload, dtype)
    outputs, inputs = weights[0].shape
    x, bias = torch.randn(int(request.size), inputs).to(dtype), torch.randn(outputs).to(dtype)
    function = linear
    if request.contender == OURS:
        import stridewise

        function = stridewise.jit(linear, strict=True)
    exact = linear(x.double(), weights[0].double(), bias.double())
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(function(x, weights[0], bias).double(), exact, rtol=tolerance, atol=tolerance)
    each = itertools.cycle(weights)
    worker.enter(lambda: function(x, next(each), bias))
    return {"bytes": weights[0].nbytes, "flops": 2 * x.numel() * outputs}


if __name__ == "__main__":
    worker.serve(dict.fromkeys(DTYPES, _race))
