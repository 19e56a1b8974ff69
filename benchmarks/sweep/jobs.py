"""What a worker of the sweep does: bind a case for its contender, check it against NumPy, and race."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.contenders import BACKENDS, OURS, decorator
from benchmarks.harness import worker
from benchmarks.harness.records import Figures, Record
from benchmarks.sweep.cases import Case, draw

LOADED = "sw-loaded"  # a program that was saved and loaded again
ON_ARRAYS = ("numpy", OURS, LOADED)
_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1, "float32": 2e-3}
Call = Callable[[], Any]


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _views(case: Case, xp: Any, stored: list[Any]) -> list[Any]:
    return [case.view(argument, xp)(x) for argument, x in zip(case.arguments, stored, strict=True)]


def _on_arrays(case: Case, contender: str, stored: list[np.ndarray]) -> Call:
    function, arguments = case.function(np), _views(case, np, stored)
    if contender != LOADED:
        return partial(decorator(contender)(function), *arguments)
    import stridewise as sw

    with tempfile.TemporaryDirectory() as folder:
        sw.compile(function, *arguments).save(Path(folder, "program"))
        return partial(sw.load(Path(folder, "program")), *arguments)


@cache
def _torch_namespace() -> SimpleNamespace:
    """PyTorch, with NumPy's names for the few functions that it spells differently."""
    import torch

    spellings = {
        "astype": lambda x, dtype: x.to(dtype, copy=True),
        "max": lambda x, axis=(), keepdims=False: torch.amax(x, axis, keepdims),
        "min": lambda x, axis=(), keepdims=False: torch.amin(x, axis, keepdims),
        "var": lambda x, axis: torch.var(x, axis, correction=0),
        "std": lambda x, axis, keepdims=False: torch.std(x, axis, correction=0, keepdim=keepdims),
        "take": lambda x, indices, axis: torch.index_select(x, axis, indices),
        "repeat": lambda x, times, axis: torch.repeat_interleave(x, times, axis),
    }
    return SimpleNamespace(**vars(torch) | spellings)


def _on_tensors(case: Case, contender: str, stored: list[np.ndarray]) -> Call:
    import torch

    xp = _torch_namespace()
    # Cloning gives the tensors PyTorch's own alignment.
    tensors = [torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name)).clone() for x in stored]
    function, arguments = case.function(xp), _views(case, xp, tensors)
    if contender in BACKENDS:
        torch.compiler.reset()
        function = torch.compile(function, backend=BACKENDS[contender], dynamic=False, fullgraph=True)
    function = decorator(contender)(function)
    if not case.backward:
        return partial(function, *arguments)
    arguments[0].requires_grad_()
    upstream = [torch.ones_like(result) for result in _as_tuple(function(*arguments))]

    def step() -> Any:
        results = _as_tuple(function(*arguments))
        torch.autograd.grad(results, arguments[0], upstream)
        return results

    return step


def _on_jax(case: Case, contender: str, stored: list[np.ndarray]) -> Call:
    """JAX has no views, so it takes them inside the function."""
    import jax

    jax.config.update("jax_enable_x64", True)
    function, arrays = case.function(jax.numpy), [jax.device_put(x, may_alias=False) for x in stored]

    def forward(*arrays: Any) -> tuple[Any, ...]:
        return _as_tuple(function(*_views(case, jax.numpy, list(arrays))))

    def both(upstream: Any, first: Any, *rest: Any) -> tuple[Any, ...]:
        results, pull_back = jax.vjp(lambda x: forward(x, *rest), first)
        return *results, *pull_back(upstream)

    if case.backward:
        arrays.insert(0, tuple(map(jax.numpy.ones_like, forward(*arrays))))
    compiled = jax.jit(both if case.backward else forward)

    def call() -> Any:
        results = compiled(*arrays)
        results[0].block_until_ready()  # One executable's results become ready together.
        return results

    return call


def bind(case: Case, contender: str) -> Call:
    """A call whose results have been checked against NumPy's, with float32 and 16-bit sums in float64."""
    stored = [argument.array(number) for number, argument in enumerate(case.arguments)]
    on = _on_jax if contender == "jax" else _on_arrays if contender in ON_ARRAYS else _on_tensors
    call = on(case, contender, stored)
    if contender == "numpy":
        return call
    widens = case.family not in ("cast", "selection", "whole") and case.arguments[0].dtype in _TOLERANCES
    exact = [x.astype(float) if widens and x.dtype.kind not in "iu" else x for x in stored]
    for found, expected in zip(
        _as_tuple(call()), _as_tuple(_on_arrays(case, "numpy", exact)()), strict=False
    ):
        found = np.asarray(found.detach().double() if hasattr(found, "detach") else found, float)
        expected, tolerance = np.asarray(expected, float), _TOLERANCES.get(case.arguments[0].dtype, 1e-6)
        overflows = case.arguments[0].dtype == "float16" and np.abs(expected).max() > 6e4
        margin = tolerance * max(np.abs(expected).mean(), 1)
        if not overflows and not np.isclose(found, expected, tolerance, margin).mean() > 0.999:
            raise AssertionError("its result is not NumPy's")
    return call


def _race(request: Record) -> Figures:
    worker.enter(bind(draw(*map(int, request.workload.split(":"))), request.contender))
    return {}


if __name__ == "__main__":
    worker.serve({"race": _race})
