"""The thread pool. Each thread claims tasks from its own share of a job, then from the others'.

The caller works too, and waits only for workers that have joined the job, so a worker that is asleep
or has no core delays nobody. Workers spin briefly after a job and then sleep. A caller that finds the
pool busy runs its tasks itself.

A job may borrow another library's OpenMP threads instead. Their barrier waits for every one of them,
which takes milliseconds if one has no core, so they are passed over while such stalls are frequent.
"""

from __future__ import annotations

import os

from stridewise.errors import StridewiseError
from stridewise.ir.dtypes import I32, I64
from stridewise.ir.kernel import Builder, Function, Operand, Value
from stridewise.runtime import cgroups, cores
from stridewise.runtime.words import WORD, Words, clock, routine
from stridewise.schedule.tree import LINE

SYMBOL = "stridewise_threads"
MAX_THREADS = 1024
_STRIDE = 2 * LINE // WORD  # Words between things that different threads write.
_OWNED, _STARTED, _PASSED_OVER, _CALLER_WORKED, _STALLS_PAID = range(5)
_JOB, _KERNEL, _PARAMETERS, _THREADS, _CALLER, _CALLERS_CORE = range(_STRIDE, _STRIDE + 6)
_NEXT, _END, _WORKING = range(3)  # The words of each thread's record.
_ASLEEP, _LOCK, _HANDLE, _AVOIDED_CORE = range(_STRIDE, _STRIDE + 4)
_PARALLEL, _THREAD_NUMBER, _TEAM_SIZE = range(3)  # The words of `openmp`.
STATE_WORDS = 2 * _STRIDE * (MAX_THREADS + 1)
_OPEN, _GENERATION = 1 << 31, 1 << 32  # The job word. Below these it counts the workers that have joined.
_SPINS = 4000  # Around 100 microseconds.
_WAKE_EVERY = 8
# In nanoseconds: the shortest wait that is a stall, and how many stalls in a row are put down to chance.
_STALL, _STALLS_FORGIVEN = 500_000, 8_000_000
_STALL_SHARE = 16  # Beyond those, stalls may take one part in this many of the time.


def thread_count(borrowed: bool = False) -> int:
    """The most threads that a kernel uses. If they are `borrowed` from OpenMP, that has the last word."""
    if setting := os.environ.get("STRIDEWISE_NUM_THREADS"):
        if not setting.strip().isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
            raise StridewiseError(
                f"expected STRIDEWISE_NUM_THREADS from 1 to {MAX_THREADS}, found {setting!r}"
            )
        return int(setting)
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A list has a count for each level of nesting. Like OpenMP, ignore a setting that makes no sense.
    openmp = "" if borrowed else os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(usable, MAX_THREADS, *cgroups.quotas(), (openmp.isdecimal() and int(openmp)) or usable)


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
    state, first = Words(b.symbol(SYMBOL)), b.parameters[0] * 2 + 1
    with b.count(first, b.op("min", first + 2, state[_THREADS])) as child:
        record = _record(b, child)
        with (
            b.when(b.atomic("load", record.at(_ASLEEP)).ne(0)),
            b.when(b.atomic("xchg", record.at(_ASLEEP), 0).ne(0)),
        ):
            if cores.CAN_STEER:
                with b.when(record[_AVOIDED_CORE].ne(state[_CALLERS_CORE])):
                    _steer(b, record)
            b.call("PyThread_release_lock", record[_LOCK])
    return b.function


def _steer(b: Builder, record: Words) -> None:
    """Keep a worker off the caller's core. Linux would often wake it just there, above all while BLAS's idle
    threads spin on the others."""
    state = Words(b.symbol(SYMBOL))
    record[_AVOIDED_CORE] = state[_CALLERS_CORE]
    b.call(cores.keep_off(), record[_HANDLE], state[_CALLERS_CORE], state[_CALLER])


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
                record[_WORKING] = 1
                b.call(wake, thread)
                b.call(work, thread)
                record[_WORKING] = 0
                spins.set(0)
            b.atomic("add", state.at(_JOB), -1)
        b.effect("pause")
        spins.set(spins.get() + 1)
        with b.when(spins.get() > _SPINS):
            b.atomic("xchg", record.at(_ASLEEP), 1)
            sleep = b.variable(1)
            with b.when(is_new(b.atomic("load", state.at(_JOB)))):
                # If a waker got in first, take its release.
                sleep.set(1 - b.atomic("xchg", record.at(_ASLEEP), 0))
            with b.when(sleep.get().ne(0)):
                b.call("PyThread_acquire_lock", record[_LOCK], 1)
            spins.set(0)
    return b.function


def _team_member(work: Function) -> Function:
    """member(openmp): what each thread of an OpenMP team runs."""
    b = routine("team_member", 1)
    state, timespec = Words(b.symbol(SYMBOL)), Words(b.stack(2 * WORD))
    thread = b.call(Words(b.parameters[0])[_THREAD_NUMBER], result=I32).cast(I64)
    with b.when(thread.eq(0)):
        start = clock(b, timespec)
        b.call(work, 0)
        state[_CALLER_WORKED] = clock(b, timespec) - start
    with b.otherwise(), b.when(thread < state[_THREADS]):
        b.call(work, thread)
    return b.function


def _borrow(work: Function) -> Function:
    """borrow(openmp): run the job on an OpenMP team, unless that has stalled too much. Returns whether."""
    b = routine("borrow", 1)
    state, openmp, timespec = Words(b.symbol(SYMBOL)), Words(b.parameters[0]), Words(b.stack(2 * WORD))
    start = clock(b, timespec)
    with b.when(state[_STALLS_PAID] - start > _STALLS_FORGIVEN * _STALL_SHARE):
        b.leave(0)
    b.call(openmp[_PARALLEL], b.symbol(_team_member(work)), openmp.address, 0, 0)
    waited = clock(b, timespec) - start - state[_CALLER_WORKED]
    with b.when(waited > b.op("max", state[_CALLER_WORKED], _STALL)):
        debt = b.op("min", waited, 2 * _STALLS_FORGIVEN) * _STALL_SHARE  # The process may have been stopped.
        state[_STALLS_PAID] = b.op("max", state[_STALLS_PAID], start) + debt
    b.leave(1)
    return b.function


def build_run() -> Function:
    """run(kernel, parameters, first task, end, threads, urgent, openmp). Only an urgent job is always worth
    waking threads for. `openmp` points to functions (see `entry`) that lend another library's threads."""
    work, b = _work(), routine("run", 7)
    state, (kernel, parameters, first, end, wanted, urgent, openmp) = Words(b.symbol(SYMBOL)), b.parameters
    team, lends = b.variable(wanted), Words(openmp)[_PARALLEL].ne(0)
    with b.when(lends & (wanted > 1)):
        team.set(b.op("min", wanted, b.call(Words(openmp)[_TEAM_SIZE], result=I32).cast(I64)))
    threads, tasks = team.get(), end - first
    with b.when(threads > 1), b.when(b.atomic("xchg", state.at(_OWNED), 1).eq(0)):
        state[_KERNEL], state[_PARAMETERS], state[_THREADS] = kernel, parameters, threads
        with b.count(0, threads) as thread:
            share = _record(b, thread)
            share[_NEXT] = first + tasks * thread // threads
            share[_END] = first + tasks * (thread + 1) // threads
        borrowed = b.variable(0)
        with b.when(lends):
            borrowed.set(b.call(_borrow(work), openmp))
        with b.when(borrowed.get().eq(0)):
            _run_on_workers(b, state, work, urgent)
        b.atomic("xchg", state.at(_OWNED), 0)
        b.leave()
    with b.count(first, end) as task:
        b.call(kernel, parameters, task, 0)
    return b.function


def _run_on_workers(b: Builder, state: Words, work: Function, urgent: Value) -> None:
    wake = _wake()
    if cores.CAN_STEER:
        state[_CALLER], state[_CALLERS_CORE] = b.call("pthread_self"), cores.current(b)
    _start_workers(b, state, state[_THREADS], _worker(work, wake))
    b.atomic("add", state.at(_JOB), _GENERATION + _OPEN)
    state[_PASSED_OVER] = state[_PASSED_OVER] + 1
    with b.when(urgent.ne(0) | (state[_PASSED_OVER] >= _WAKE_EVERY)):
        state[_PASSED_OVER] = 0
        b.call(wake, 0)
    b.call(work, 0)
    _close_job(b, state)


def _start_workers(b: Builder, state: Words, threads: Value, worker: Function) -> None:
    """A worker that fails to start never joins a job, which is all that comes of it."""
    with b.count(state[_STARTED] + 1, threads) as thread:
        state[_STARTED] = thread
        record = _record(b, thread)
        lock = record[_LOCK] = b.call("PyThread_allocate_lock")
        with b.when(lock.ne(0)):
            b.call("PyThread_acquire_lock", lock, 1)
            record[_AVOIDED_CORE] = -1
            record[_HANDLE] = b.call("PyThread_start_new_thread", b.symbol(worker), thread)


def _close_job(b: Builder, state: Words) -> None:
    b.atomic("and", state.at(_JOB), ~_OPEN)
    spins = b.variable(0)
    with b.loop():
        b.stay((b.atomic("load", state.at(_JOB)) & _OPEN - 1).ne(0))
        b.effect("pause")
        spins.set(spins.get() + 1)
        with b.when(spins.get() > _SPINS):
            spins.set(0)
            if cores.CAN_STEER:
                _rescue(b, state)
            else:
                b.call("sched_yield")  # The worker may be waiting for this very core.


def _rescue(b: Builder, state: Words) -> None:
    """Lend the caller's core to each worker that has lost its own in the midst of a task."""
    state[_CALLERS_CORE] = cores.current(b)
    with b.count(1, state[_THREADS]) as thread:
        record = _record(b, thread)
        with b.when(record[_WORKING].ne(0)), b.when(b.call(cores.progress(), record[_HANDLE]).eq(0)):
            b.call(cores.pin(), record[_HANDLE], state[_CALLERS_CORE])
            with b.loop():
                b.stay(b.atomic("load", record.at(_WORKING)).ne(0))
                b.call("sched_yield")
            _steer(b, record)
