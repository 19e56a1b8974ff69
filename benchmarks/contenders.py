"""How each contender takes its inputs, wraps a workload and hands back results.

A library is imported only when its contender is loaded, so a process holds just one of them.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.functions import in_numpy
from benchmarks.workloads import Arrays, Workload

OURS = "stridewise"  # `sw.jit` on NumPy arrays
OUR_BACKEND = "sw-backend"  # `torch.compile(backend="stridewise")`
OUR_TENSORS = "sw-tensors"  # `sw.jit` on tensors
PEERS = ("numpy", "eager", "inductor", "jax")
CONTENDERS = (*PEERS, OURS, OUR_BACKEND, OUR_TENSORS)

BACKENDS = {"inductor": "inductor", OUR_BACKEND: "stridewise"}


@dataclass(frozen=True)
class Runner:
    """A workload bound to its inputs, which already lie where the library wants them."""

    call: Callable[[], Any]  # runs to completion
    updated: list[Any]  # the current values of the arguments that `call` updates
    on: Callable[[Arrays], "Runner"]  # the same wrapped function, bound to other inputs

    def results(self) -> Arrays:
        """Call once, and return the results as NumPy arrays."""
        returned = self.call()
        results = self.updated or (returned if isinstance(returned, tuple | list) else [returned])
        return tuple(np.asarray(result) for result in results)


Bind = Callable[[Workload, Arrays], Runner]


def load(contender: str) -> Bind:
    """Import a contender's library, and return the function that binds workloads for it."""
    if contender in ("eager", OUR_TENSORS, *BACKENDS):
        return _load_torch(contender)
    if contender == "jax":
        return _load_jax()
    wrap = decorator(contender)

    def bind(workload: Workload, inputs: Arrays) -> Runner:
        return _in_place(wrap(getattr(in_numpy, workload.name)), workload, np.asarray, inputs)

    return bind


def decorator(contender: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The decorator that a contender puts on a function: `sw.jit`, or none."""
    if contender in (OURS, OUR_TENSORS):
        import stridewise as sw

        warnings.simplefilter("error", sw.FallbackWarning)  # an uncompiled run would time the peer instead
        return sw.jit
    return lambda function: function


def _in_place(
    function: Callable[..., Any], workload: Workload, place: Callable[[np.ndarray], Any], inputs: Arrays
) -> Runner:
    arguments = [place(array) for array in inputs]
    again = partial(_in_place, function, workload, place)
    return Runner(partial(function, *arguments), arguments[: workload.updates], again)


def _load_torch(contender: str) -> Bind:
    import torch

    from benchmarks.functions import in_torch

    torch.set_grad_enabled(False)

    def bind(workload: Workload, inputs: Arrays) -> Runner:
        function = getattr(in_torch, workload.name)
        if contender in BACKENDS:
            torch.compiler.reset()
            function = torch.compile(function, backend=BACKENDS[contender], dynamic=False, fullgraph=True)
        elif contender == OUR_TENSORS:
            function = decorator(contender)(function)
        else:
            function = getattr(in_torch, f"{workload.name}_eager", function)
        # Cloning gives the tensors PyTorch's own 64-byte alignment.
        return _in_place(function, workload, lambda array: torch.from_numpy(array).clone(), inputs)

    return bind


def _load_jax() -> Bind:
    import jax

    from benchmarks.functions import in_jax

    def bind(workload: Workload, inputs: Arrays) -> Runner:
        jax.config.update("jax_enable_x64", workload.precision == "float64")
        function = jax.jit(getattr(in_jax, workload.name), donate_argnums=tuple(range(workload.updates)))
        return on_device(function, workload, inputs)

    def on_device(function: Callable[..., Any], workload: Workload, inputs: Arrays) -> Runner:
        # Unlike `jnp.array`, this compiles nothing, which would take set-up out of the first call.
        arguments = jax.block_until_ready([jax.device_put(array, may_alias=False) for array in inputs])
        state, rest = arguments[: workload.updates], arguments[workload.updates :]

        def call() -> Any:
            results = function(*state, *rest)
            if state:
                state[:] = results
            # One executable's results become ready together.
            (results[0] if type(results) is tuple else results).block_until_ready()
            return results

        return Runner(call, state, partial(on_device, function, workload))

    return bind
