"""What a worker of the stress suite does. A request's contender is the library whose arrays it uses."""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import stridewise as sw
from benchmarks.harness import measure, worker
from benchmarks.harness.records import Figures, Record
from benchmarks.stress.loops import LOOPS

_CALLS, _SHAPES = 1_000_000, 10_000
_BLAS_SPINS = 0.05  # Seconds, at the least.


def _set_up(request: Record) -> tuple[Any, Any, Any]:
    """The library and two arrays, once a first compile has paid for imports."""
    xp = importlib.import_module(request.contender)
    x, y = (xp.asarray(values) for values in np.random.default_rng(0).random((2, 64, 64), np.float32))
    sw.jit(lambda x: x + 1)(x)
    return xp, x, y


def _compile(request: Record) -> Figures:
    (xp, x, y), loop, ops = _set_up(request), LOOPS[request.workload], int(request.size)
    function, before = sw.jit(lambda x, y: loop(xp, ops, x, y), strict=True), measure.resident()
    (found, seconds), peak = measure.peak_resident(lambda: measure.timed(lambda: function(x, y)))
    np.testing.assert_allclose(np.asarray(found), np.asarray(loop(xp, ops, x, y)), rtol=1e-3, atol=1e-3)
    return {"seconds": seconds, "bytes": peak - before}


def _refusal(request: Record) -> Figures:
    xp, x, y = _set_up(request)
    function = sw.jit(lambda x, y: LOOPS["pointwise"](xp, 10**9, x, y), strict=True)
    start = time.perf_counter()
    with contextlib.suppress(sw.StridewiseError):
        function(x, y)
    return {"seconds": time.perf_counter() - start}


def _mean_seconds(call: Callable[[], object], period: float) -> float:
    """The mean, since the harm of a stall does not show in a median."""
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < period:
        call()
        count += 1
    return elapsed / count


def _crowding(request: Record) -> Figures:
    xp, _, _ = _set_up(request)
    function, x = sw.jit(lambda x: xp.tanh(x * 2 + 1)), xp.ones(int(request.size), dtype=xp.float32)
    function(x)
    measure.wait_until_idle()
    alone, after_blas, matrix = _mean_seconds(lambda: function(x), 0.5), 0.0, np.ones((300, 300))
    for _ in range(10):
        matrix @ matrix
        after_blas += _mean_seconds(lambda: function(x), _BLAS_SPINS) / 10
    measure.wait_until_idle()
    with contextlib.ExitStack() as stack:
        for _ in range(measure.cores()):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        busy = _mean_seconds(lambda: function(x), 1)
    return {"seconds": alone, "after BLAS": after_blas / alone, "busy": busy / alone}


def _idleness(request: Record) -> Figures:
    xp, _, _ = _set_up(request)
    sw.jit(lambda x: x + 1)(xp.ones(1 << 22))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(1)
    return {"seconds": time.process_time() - before}


def _interruption(request: Record) -> Figures:
    xp, _, _ = _set_up(request)
    x = xp.ones(1 << 20)
    program = sw.compile(lambda x: xp.sin(x[:, None] * x).sum(1), x)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    delays = []
    for wait in (0.21, 0.24, 0.27, 0.3):
        threading.Timer(wait, os.kill, [os.getpid(), signal.SIGINT]).start()
        start = time.perf_counter()
        with contextlib.suppress(KeyboardInterrupt):
            program(x)
        delays.append(time.perf_counter() - start - wait)
    return {"seconds": max(delays)}


def _growth(request: Record) -> Figures:
    """How much more memory the last half of the calls leaves resident."""
    xp, _, _ = _set_up(request)
    x = xp.ones(1 << 16, dtype=xp.float64)

    def centre(x: Any) -> Any:
        return x - x.mean()

    route, _, life = request.workload.rpartition(" ")
    compilers: dict[str, Callable[[], Any]] = {
        "": lambda: sw.jit(centre),
        "dynamic": lambda: sw.compile(centre, sw.TensorSpec((None,), "float64")),
        "torch.compile": lambda: xp.compile(centre, backend="stridewise"),
    }
    function = compilers[route]()
    sizes = [5000] * _CALLS if life == "calls" else list(range(20_000, 20_000 + _SHAPES))
    marks = []
    for half in (sizes[::2], sizes[1::2]):
        for size in half:
            function(x[:size])
        marks.append(measure.resident())
    return {"bytes": marks[1] - marks[0]}


if __name__ == "__main__":
    worker.serve(
        {
            "compile": _compile,
            "refusal": _refusal,
            "crowding": _crowding,
            "idleness": _idleness,
            "interruption": _interruption,
            "growth": _growth,
        }
    )
