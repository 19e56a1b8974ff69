"""Threads that compile and call at once, forks, and processes that share a cache."""

import logging
import os
import resource
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from stress.children import LONG, finish, in_fork, linux, long, run, start

import stridewise as sw
from stridewise.dispatch.jitted import MAX_VARIANTS
from stridewise.runtime import kernels

SCALE = 10 if LONG else 1


def centre(x):
    return (x - x.mean(-1)[:, None]) * 2


def together(count, work):
    """Run `work(number)` on threads that start at once and take short turns."""
    sys.setswitchinterval(1e-5)
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda number: (barrier.wait(), work(number)), range(count)))


def compile_and_call(library):
    xp = __import__(library)
    shared, dynamic = sw.jit(centre, strict=True), sw.compile(centre, sw.TensorSpec((None, None), "float64"))
    functions = [shared, dynamic, lambda x: sw.jit(centre, strict=True)(x)]
    if library == "torch":
        functions.append(xp.compile(centre, backend="stridewise", dynamic=True))

    def work(number):
        draw, kept = np.random.default_rng(number), []
        for step in range(8 * SCALE):
            shape = [(3, 20), (300, 900), (400, 333)][draw.integers(3)]
            x = xp.asarray(draw.random(shape))
            kept.append((x, functions[(number + step) % len(functions)](x)))
        assert all(xp.allclose(found, centre(x)) for x, found in kept)

    together(8, work)


@pytest.mark.parametrize("library", ["numpy", pytest.param("torch", marks=long)])
def test_eight_threads_compile_and_call_at_once(library, tmp_path):
    run(compile_and_call, library, NUM_THREADS=3, CACHE_DIR=tmp_path)


def race_for_one_trace():
    function, x = sw.jit(centre, strict=True), np.ones((4, 50))
    together(2 * MAX_VARIANTS, lambda _: function(x))
    assert [len(entries) for entries in function._variants.values()] == [1]


def test_threads_that_race_for_one_trace_share_it():
    run(race_for_one_trace)


def fork_beside_other_threads(library):
    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads.
    xp, stop = __import__(library), threading.Event()
    values = np.random.default_rng(0).random((300, 900))
    shared, x, expected = sw.jit(centre, strict=True), xp.asarray(values), centre(values)

    def call():
        assert np.allclose(np.asarray(shared(x)), expected)

    def compile_anew():
        kernels.load.cache_clear()
        assert np.allclose(np.asarray(sw.jit(centre, strict=True)(x)), expected)

    def repeat(work):
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(2) as threads:
        call()
        busy = [threads.submit(repeat, work) for work in (call, compile_anew)]
        statuses = [in_fork(lambda: (call(), compile_anew())) for _ in range(SCALE * (6 if xp is np else 2))]
        stop.set()
    assert not any(statuses) and not any(each.exception() for each in busy)
    call()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_process_can_fork_while_other_threads_compile_and_run(library):
    run(fork_beside_other_threads, library, NUM_THREADS=3)


def check_a_few_kernels():
    x = np.random.default_rng(0).random((40, 50))
    for function in (centre, np.exp, lambda x: x.sum(0)):
        assert np.allclose(sw.jit(function, strict=True)(x), function(x))


def test_processes_can_race_on_one_cache(tmp_path):
    for child in [start(check_a_few_kernels, CACHE_DIR=tmp_path) for _ in range(3 * SCALE)]:
        finish(child)
    assert all(len(path.suffixes) == 1 for path in tmp_path.rglob("*.*"))


def write_little(limit, fatal):
    """No file can grow past the limit, as on a full disk. Trying either fails, or kills the process."""
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    check_a_few_kernels()


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_process_killed_while_it_writes_spoils_nothing(tmp_path):
    finish(start(write_little, 500, True, CACHE_DIR=tmp_path), -signal.SIGXFSZ)
    assert [path.stat().st_size for path in files(tmp_path)] == [500]
    run(check_a_few_kernels, CACHE_DIR=tmp_path)


def test_a_full_disk_costs_only_time(tmp_path):
    run(write_little, 500, False, CACHE_DIR=tmp_path)
    assert not files(tmp_path)


def trace_with_little_room():
    sys.dont_write_bytecode = True
    import torch

    def deep(x):
        for _ in range(40):  # Enough for PyTorch's graph to be cached.
            x = x.sin() + 1
        return x

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    torch._logging.set_logs(all=logging.ERROR)  # It warns that it can't save the graph.
    assert torch.allclose(torch.compile(deep, backend="stridewise")(torch.ones(9)), deep(torch.ones(9)))


@long
def test_a_full_disk_costs_the_pytorch_backend_only_time(tmp_path):
    for _ in range(2):
        run(trace_with_little_room, CACHE_DIR=tmp_path)


def thread_facts(field):
    lines = (
        line for path in Path("/proc/self/task").glob("*/status") for line in path.read_text().splitlines()
    )
    return [line.split()[1] for line in lines if line.startswith(field)]


def fall_idle():
    function, x = sw.jit(centre), np.ones((1000, 1000))
    before, allowed = len(thread_facts("State")), os.sched_getaffinity(0)
    for _ in range(50):
        function(x)
    assert len(thread_facts("State")) == before + 2 and os.sched_getaffinity(0) == allowed
    while thread_facts("State").count("R") > 1:  # Until every thread but this one sleeps.
        threading.Event().wait(0.01)


@linux
def test_workers_sleep_when_there_is_no_work():
    run(fall_idle, NUM_THREADS=3)
