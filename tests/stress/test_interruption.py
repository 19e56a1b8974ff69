"""Ctrl-C and timeouts reach the caller, wherever they strike, and leave everything usable."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stress.children import LONG, long, run

import stridewise as sw
from stridewise.runtime import kernels


def time_out(*_):
    raise TimeoutError


@contextlib.contextmanager
def signal_at_call(position, number, module=""):
    """Send a signal as the Python function of that position begins, counting those of some modules."""
    calls = itertools.count()

    def count(frame, event, _):
        is_counted = event == "call" and frame.f_globals.get("__name__", "").startswith(module)
        if is_counted and next(calls) == position:
            sys.setprofile(None)
            signal.getsignal(number)(number, frame)

    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def interrupt_compiles(library, module, points):
    xp = __import__(library)
    x = xp.ones((3, 50))

    def plain(x):
        return x / (x * x).sum(-1)[:, None]

    def compile_afresh(function):
        kernels.load.cache_clear()
        assert xp.allclose(function(x), plain(x))

    signal.signal(signal.SIGALRM, time_out)
    compile_afresh(sw.jit(plain, strict=True))
    with signal_at_call(-1, 0, module) as calls:
        compile_afresh(sw.jit(plain, strict=True))
    kinds = itertools.cycle([(signal.SIGINT, KeyboardInterrupt), (signal.SIGALRM, TimeoutError)])
    for position, (number, error) in zip(
        np.linspace(0, next(calls) * 0.95, points, dtype=int), kinds, strict=False
    ):
        function = sw.jit(plain, strict=True)
        with pytest.raises(error), signal_at_call(position, number, module):
            compile_afresh(function)
        assert gc.isenabled() and signal.getsignal(signal.SIGALRM) is time_out
        with ThreadPoolExecutor(1) as other:  # It would hang on a lock that was left held.
            other.submit(compile_afresh, function).result()
        compile_afresh(function)


@pytest.mark.parametrize(
    ("library", "module", "points"),
    [("numpy", "", 16), ("numpy", "llvmlite", 16), pytest.param("torch", "", 8, marks=long)],
)
def test_a_compile_can_be_interrupted_anywhere(library, module, points):
    run(interrupt_compiles, library, module, points * (20 if LONG else 1))


def interrupt_first_import():
    import torch

    function, x = sw.jit(lambda x: x + 1, strict=True), torch.zeros(3)
    with pytest.raises(KeyboardInterrupt), signal_at_call(500, signal.SIGINT, "torch._dynamo"):
        function(x)
    assert function(x).tolist() == [1, 1, 1]


@long
def test_an_import_that_a_compile_began_is_finished_first():
    run(interrupt_first_import)


def many_kernels(x):
    total = 0.0
    for _ in range(200):
        total = np.sin((x[:, None] + total) * x[:100_000]).mean()
    return total


def one_kernel(x):
    return np.sin(x[:, None] * x).sum(1)


def interrupt_endless_run(name):
    """The large call would take many minutes."""
    small = np.linspace(0, 1, 50)
    function = globals()[name]
    large = np.broadcast_to(small[7], 1 << 20)
    program, again = sw.compile(function, large), sw.jit(function, strict=True)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        program(large)
    assert np.allclose(again(small), function(small))


@pytest.mark.parametrize("name", ["many_kernels", "one_kernel"])
def test_ctrl_c_ends_a_long_run(name):
    run(interrupt_endless_run, name)


def time_out_updates(size, rounds):
    @sw.jit(strict=True)
    def step(x):
        x += 1

    def time_out_once(*_):
        fired.append(done)
        raise TimeoutError

    x, fired = np.zeros(size), []
    step(x)
    signal.signal(signal.SIGALRM, time_out_once)
    for _ in range(rounds):
        x[:], done, fired[:] = 0, 0, []
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while not fired:
                step(x)
                done += 1
        assert x.min() == x.max() and x[0] in (done, done + 1)


@pytest.mark.parametrize("size", [4, 1_000_000])
def test_a_timeout_is_not_taken_for_a_failed_call(size):
    run(time_out_updates, size, 100)


def interrupt_long_update():
    def update(x):
        y = x
        for _ in range(12):
            y = np.sin(y)
        x[:] = y

    x = np.ones(1 << 24)
    program = sw.compile(update, x)
    program(x)
    threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        while True:
            program(x)
    assert x.min() == x.max()


def test_ctrl_c_leaves_no_argument_half_updated():
    run(interrupt_long_update, NUM_THREADS=1)
