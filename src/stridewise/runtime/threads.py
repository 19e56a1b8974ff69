"""The thread pool. Each thread claims tasks from its own share of a job, then from the others'.

The caller works too, and waits only for workers that have joined the job, so a worker that is asleep
or has no core delays nobody. Workers spin briefly after a job and then sleep. A caller that finds the
pool busy runs its tasks itself.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from stridewise.errors import StridewiseError
from stridewise.ir.dtypes import I32, I64
from stridewise.ir.kernel import Builder, Function, Operand, Value
from stridewise.ir.sizes import ceil_div
from stridewise.runtime.words import LINE, WORD, Words, routine

SYMBOL = "stridewise_threads"
MAX_THREADS = 1024
_STRIDE = 2 * LINE // WORD  # Words between things that different threads write.
_OWNED, _STARTED, _PASSED_OVER = range(3)
_JOB, _KERNEL, _PARAMETERS, _THREADS = range(_STRIDE, _STRIDE + 4)
_NEXT, _END, _ASLEEP, _LOCK = 0, 1, _STRIDE, _STRIDE + 1  # The words of each thread's record.
STATE_WORDS = 2 * _STRIDE * (MAX_THREADS + 1)
_OPEN, _GENERATION = (
    1 << 31,
    1 << 32,
)  # The job word. Below these bits it counts the workers that have joined.
_SPINS = 4000  # Around 100 microseconds.
_WAKE_EVERY = 8
_SYSTEM = Path("/")


def thread_count(borrowed: bool = False) -> int:
    """The most threads that a kernel uses. If they are `borrowed` from OpenMP, that has the last word."""
    if setting := os.environ.get("STRIDEWISE_NUM_THREADS"):
        if not setting.strip().isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            raise StridewiseError(
                f"expected STRIDEWISE_NUM_THREADS from 1 to {MAX_THREADS}, found {setting!r}"
            )
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A list has a count for each level of nesting. Like OpenMP, ignore a setting that makes no sense.
    openmp = "" if borrowed else os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, MAX_THREADS, *_quotas(), (openmp.isdecimal() and int(openmp)) or cores)


def _quotas() -> Iterator[int]:
    """The cores' worth of time that each of the process's control groups allows, and each above those."""
    for line in _text(_SYSTEM / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, names = (
            ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")) if controllers else ("", ("cpu.max",))
        )
        for group in (Path(path), *Path(path).parents):  # In a container, the mount may start part way down.
            folder = _SYSTEM / "sys/fs/cgroup" / mount / group.relative_to("/")
            match " ".join(_text(folder / name) for name in names).split():
                case [quota, period] if quota.isdecimal():  # With no limit, it is "max" or -1.
                    yield ceil_div(int(quota), int(period))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _record(b: Builder, thread: Operand) -> Words:
    return Words(Words(b.symbol(SYMBOL)).at((thread + 1) * (2 * _STRIDE)))


def _work() -> Function:
    """work(thread): run tasks until the job has none left."""
    b = routine("work", 1)
    state, (thread,) = Words(b.symbol(SYMBOL)), b.parameters
    kernel, parameters, threads = state[_KERNEL], state[_PARAMETERS], state[_THREADS]
    with b.count(0, threads) as step:
        share = _record(b, (thread + step) % threads)
        with b.loop():
            task = b.atomic("add", share.at(_NEXT), 1)
            b.stay(task < share[_END])
            b.call(kernel, parameters, task, thread)
    return b.function


def _wake() -> Function:
    """wake(thread): wake its two children in the tree of the job's threads."""
    b = routine("wake", 1)
    first = b.parameters[0] * 2 + 1
    with b.count(first, b.op("min", first + 2, Words(b.symbol(SYMBOL))[_THREADS])) as child:
        record = _record(b, child)
        with (
            b.when(b.atomic("load", record.at(_ASLEEP)).ne(0)),
            b.when(b.atomic("xchg", record.at(_ASLEEP), 0).ne(0)),
        ):
            b.call("PyThread_release_lock", record[_LOCK])
    return b.function


def _worker(work: Function, wake: Function) -> Function:
    b = routine("worker", 1)
    state, (thread,) = Words(b.symbol(SYMBOL)), b.parameters
    record, seen, spins = _record(b, thread), b.variable(0), b.variable(0)

    def is_new(job: Value) -> Value:
        return (job & _OPEN).ne(0) & (job & -_GENERATION).ne(seen.get())

    with b.loop():
        b.stay(thread.ne(0))
        job = b.atomic("load", state.at(_JOB))
        with b.when(is_new(job)), b.when(b.atomic("cmpxchg", state.at(_JOB), job, job + 1).eq(job)):
            seen.set(job & -_GENERATION)
            with b.when(thread < state[_THREADS]):
                b.call(wake, thread)
                b.call(work, thread)
                spins.set(0)
            b.atomic("add", state.at(_JOB), -1)
        b.effect("pause")
        spins.set(spins.get() + 1)
        with b.when(spins.get() > _SPINS):
            b.atomic("xchg", record.at(_ASLEEP), 1)
            sleep = b.variable(1)
            with b.when(is_new(b.atomic("load", state.at(_JOB)))):
                sleep.set(
                    1 - b.atomic("xchg", record.at(_ASLEEP), 0)
                )  # A waker got in first: take its release.
            with b.when(sleep.get().ne(0)):
                b.call("PyThread_acquire_lock", record[_LOCK], 1)
            spins.set(0)
    return b.function


def _team_member(work: Function) -> Function:
    """member(openmp): what each thread of an OpenMP team runs."""
    b = routine("team_member", 1)
    thread = b.call(Words(b.parameters[0])[1], result=I32).cast(I64)
    with b.when(thread < Words(b.symbol(SYMBOL))[_THREADS]):
        b.call(work, thread)
    return b.function


def build_run() -> Function:
    """run(kernel, parameters, tasks, threads, urgent, openmp). Only an urgent job is always worth waking
    threads for. `openmp` points to two functions (see `entry`) that lend another library's threads."""
    work, wake = _work(), _wake()
    b = routine("run", 6)
    state, (kernel, parameters, tasks, threads, urgent, openmp) = Words(b.symbol(SYMBOL)), b.parameters
    with b.when(threads > 1), b.when(b.atomic("xchg", state.at(_OWNED), 1).eq(0)):
        state[_KERNEL], state[_PARAMETERS], state[_THREADS] = kernel, parameters, threads
        with b.count(0, threads) as thread:
            share = _record(b, thread)
            share[_NEXT], share[_END] = tasks * thread // threads, tasks * (thread + 1) // threads
        with b.when(Words(openmp)[0].ne(0)):
            b.call(Words(openmp)[0], b.symbol(_team_member(work)), openmp, 0, 0)
        with b.otherwise():
            b.atomic("add", state.at(_JOB), _GENERATION + _OPEN)
            _start_workers(b, state, threads, _worker(work, wake))
            state[_PASSED_OVER] = state[_PASSED_OVER] + 1
            with b.when(urgent.ne(0) | (state[_PASSED_OVER] >= _WAKE_EVERY)):
                state[_PASSED_OVER] = 0
                b.call(wake, 0)
            b.call(work, 0)
            _close_job(b, state)
        b.atomic("xchg", state.at(_OWNED), 0)
        b.leave()
    with b.count(0, tasks) as task:
        b.call(kernel, parameters, task, 0)
    return b.function


def _start_workers(b: Builder, state: Words, threads: Value, worker: Function) -> None:
    """A worker that fails to start never joins a job, which is all that comes of it."""
    with b.count(state[_STARTED] + 1, threads) as thread:
        state[_STARTED] = thread
        lock = _record(b, thread)[_LOCK] = b.call("PyThread_allocate_lock")
        with b.when(lock.ne(0)):
            b.call("PyThread_acquire_lock", lock, 1)
            b.call("PyThread_start_new_thread", b.symbol(worker), thread)


def _close_job(b: Builder, state: Words) -> None:
    b.atomic("and", state.at(_JOB), ~_OPEN)
    spins = b.variable(0)
    with b.loop():
        b.stay((b.atomic("load", state.at(_JOB)) & _OPEN - 1).ne(0))
        b.effect("pause")
        spins.set(spins.get() + 1)
        with b.when(spins.get() > _SPINS):
            b.call("sched_yield")  # The worker may be waiting for this very core.
