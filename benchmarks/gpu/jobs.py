"""What a worker of the GPU suite does. A race's job is named after its dtype."""

import functools
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import stridewise as sw
from benchmarks.functions import in_torch
from benchmarks.gpu import cases
from benchmarks.harness import worker
from benchmarks.harness.records import Figures, Record
from stridewise.targets import for_compute_capability

_DEVICE = torch.device("cpu" if os.environ.get(cases.REHEARSAL_VARIABLE) else "cuda")
_BATCHES, _BATCH_SECONDS = 7, 0.02
_QUEUED_CALLS = 50  # Few enough for the driver's queue, so that the host never waits for the device.
_COPY_BYTES = 1 << 30 if _DEVICE.type == "cuda" else 1 << 20
_TOLERANCES = {"float32": 1e-4, "bfloat16": 5e-2}
_BACKENDS = {"inductor": "inductor", cases.OUR_BACKEND: "stridewise"}
_TMA = {cases.OURS: "auto", cases.WITH_TMA: "always", cases.WITHOUT_TMA: "never"}


def softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def function_of(workload: str, contender: str) -> Callable[..., Any]:
    function = softmax if workload == "softmax" else getattr(in_torch, workload)
    if contender in _BACKENDS:
        torch.compiler.reset()
        return torch.compile(function, backend=_BACKENDS[contender], dynamic=False, fullgraph=True)
    return sw.jit(function, tma=_TMA[contender]) if contender in _TMA else function


@functools.lru_cache(maxsize=1)
def _inputs(workload: str, size: str, dtype: str) -> list[torch.Tensor]:
    tensors = [torch.from_numpy(x).to(_DEVICE) for x in cases.WORKLOADS[workload].inputs(cases.SIZES[size])]
    # On a GPU, autograd saves a norm's statistics in float32.
    statistics_at = (2, 3) if workload == "layer_norm_backward" and _DEVICE.type == "cuda" else ()
    narrowed = [x.dtype is torch.float32 and k not in statistics_at for k, x in enumerate(tensors)]
    return [x.to(getattr(torch, dtype)) if narrow else x for x, narrow in zip(tensors, narrowed, strict=True)]


def _results(function: Callable[..., Any], workload: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    returned = function(*inputs)
    updated = inputs[: cases.WORKLOADS[workload].updates]
    return updated or (list(returned) if isinstance(returned, tuple | list) else [returned])


def _check(request: Record, inputs: list[torch.Tensor], found: list[torch.Tensor]) -> None:
    """Against eager PyTorch in float32 or wider."""
    wide = [x.float() if x.dtype is torch.bfloat16 else x.clone() for x in inputs]
    expected = _results(function_of(request.workload, "eager"), request.workload, wide)
    _compare(found, expected, _TOLERANCES[request.job])


def _compare(found: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float) -> None:
    """By the norm of the error, or the share of wrong integers."""
    for number, (x, y) in enumerate(zip(found, expected, strict=True)):
        error = (x - y).norm() / y.norm() if y.is_floating_point() else (x != y).float().mean()
        if x.shape != y.shape or not error <= tolerance:
            raise AssertionError(f"result {number} of shape {tuple(x.shape)} is off by {error:.2g}")


def _batch(call: Callable[[], object], count: int) -> tuple[float, float]:
    """Seconds per call until the last has been queued, and until it has finished."""
    wait = torch.get_device_module(_DEVICE).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    queued = time.perf_counter()
    wait()
    return (queued - start) / count, (time.perf_counter() - start) / count


def _wall_seconds(call: Callable[[], object]) -> float:
    _batch(call, 3)
    count = math.ceil(_BATCH_SECONDS / _batch(call, 3)[1])
    return statistics.median(_batch(call, count)[1] for _ in range(_BATCHES))


def _race(request: Record) -> Figures:
    """Check the results, then time the call. Its traffic is each input and each result, once."""
    shared = _inputs(request.workload, request.size, request.job)
    inputs, function = [x.clone() for x in shared], function_of(request.workload, request.contender)
    results = _results(function, request.workload, inputs)
    _check(request, shared, results)
    call = functools.partial(function, *inputs)
    figures = {"seconds": _wall_seconds(call), "traffic": sum(x.nbytes for x in (*inputs, *results))}
    if request.size == "small":
        figures["host"] = statistics.median(_batch(call, _QUEUED_CALLS)[0] for _ in range(_BATCHES))
    if request.contender == cases.WITH_TMA:
        loads = [how for kernel in sw.compile(function, *inputs).kernels for how in kernel.loads.values()]
        figures["tma operands"] = loads.count("tma")
    return figures


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return F.gelu(F.linear(x, weight, bias)) + residual


def square(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b.T


def _product(request: Record) -> Figures:
    """Eager PyTorch is cuBLAS. Ours is the generated kernel, which a rehearsal emulates at a small size."""
    on_gpu, plain = _DEVICE.type == "cuda", square if request.workload == cases.SQUARE else linear
    rows, depth, columns = (n if on_gpu else min(n, 64) for n in cases.PRODUCTS[request.workload])
    shapes = [(rows, depth), (columns, depth), (columns,), (rows, columns)][: 2 if plain is square else 4]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=_DEVICE, dtype=torch.bfloat16) for shape in shapes]
    inputs[1] /= math.sqrt(depth)
    function: Callable[..., Any] = plain
    if request.contender == "inductor":
        function = torch.compile(plain, dynamic=False, fullgraph=True)
    elif request.contender == cases.OURS:
        target = for_compute_capability(*torch.cuda.get_device_capability() if on_gpu else (9, 0))
        function = sw.compile(plain, *inputs, target=target, emulate=not on_gpu)
        if (templates := [kernel.template for kernel in function.kernels]) != ["matmul"]:
            raise AssertionError(f"expected one generated product, found {templates}")
    _compare([function(*inputs)], [plain(*(x.float() for x in inputs))], _TOLERANCES["bfloat16"])
    seconds = _wall_seconds(functools.partial(function, *inputs))
    return {"seconds": seconds, "flop/s": 2 * rows * depth * columns / seconds}


def _first(request: Record) -> Figures:
    """The driver gives this worker empty caches."""
    inputs = [x.clone() for x in _inputs(request.workload, "small", "float32")]
    function = function_of(request.workload, request.contender)
    return {"seconds": _batch(lambda: function(*inputs), 1)[1]}


def _copy(_: Record) -> Figures:
    source = torch.rand(_COPY_BYTES // 4, device=_DEVICE)
    target = torch.empty_like(source)
    return {"bandwidth": 2 * _COPY_BYTES / _wall_seconds(lambda: target.copy_(source))}


JOBS: dict[str, worker.Job] = {
    "first": _first,
    "copy": _copy,
    "product": _product,
    **dict.fromkeys(cases.DTYPES, _race),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    warnings.simplefilter("error", sw.FallbackWarning)  # An uncompiled run would time eager instead.
    worker.serve(JOBS)
