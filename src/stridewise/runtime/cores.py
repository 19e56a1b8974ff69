"""Native routines that say where a thread may run. Threads are known by their pthread handles."""

from __future__ import annotations

import sys

from stridewise.ir.dtypes import I32, I64
from stridewise.ir.kernel import Builder, Function, Value
from stridewise.runtime.words import WORD, Words, clock, routine

CAN_STEER = sys.platform == "linux"
_SET_BYTES = 128


def current(b: Builder) -> Value:
    """The calling thread's core. On the very largest machines it may be wrong, which costs only time."""
    return b.call("sched_getcpu", result=I32).cast(I64) & 8 * _SET_BYTES - 1


def keep_off() -> Function:
    """keep_off(thread, core, other): let a thread run wherever another may, but for one core."""
    b = routine("keep_off", 3)
    (thread, core, other), cores = b.parameters, Words(b.stack(_SET_BYTES))
    with b.when(b.call("pthread_getaffinity_np", other, _SET_BYTES, cores.address, result=I32).eq(0)):
        cores[core >> 6] = cores[core >> 6] & ~(b.value(1) << (core & 63))
        b.call("pthread_setaffinity_np", thread, _SET_BYTES, cores.address)  # It refuses an empty set.
    return b.function


def pin() -> Function:
    """pin(thread, core): move a thread to a core."""
    b = routine("pin", 2)
    (thread, core), cores = b.parameters, Words(b.stack(_SET_BYTES))
    b.call("memset", cores.address, 0, _SET_BYTES)
    cores[core >> 6] = b.value(1) << (core & 63)
    b.call("pthread_setaffinity_np", thread, _SET_BYTES, cores.address)
    return b.function


def progress() -> Function:
    """progress(thread): the CPU time that a thread takes while we look, which is zero if it has no core."""
    b = routine("progress", 1)
    its_clock, timespec = b.stack(WORD), Words(b.stack(2 * WORD))
    b.call("pthread_getcpuclockid", b.parameters[0], its_clock)
    before = clock(b, timespec, b.load(I32, its_clock))
    b.leave(clock(b, timespec, b.load(I32, its_clock)) - before)
    return b.function
