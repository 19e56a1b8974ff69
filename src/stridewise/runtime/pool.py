"""The buffer pool: a NumPy data allocator (NEP 49) that keeps freed blocks, so results skip page faults.

Only NumPy's own release of an array's data returns a block, so nothing that is still referenced is
reused. NumPy and the launcher call in with the GIL held, which is the pool's lock.
"""

from __future__ import annotations

import mmap
import os

from numpy.lib import tracemalloc_domain

from stridewise.ir.kernel import Builder, Function, Value
from stridewise.runtime.words import WORD, Words, routine
from stridewise.schedule.tree import LINE

SYMBOL = "stridewise_pool"
MAX_BLOCKS = 64
COUNT, BYTES, LIMIT, SERIAL, BLOCKS = range(5)  # The words of the pool. Blocks lie oldest first.
STATE_WORDS = BLOCKS + MAX_BLOCKS
_START, _CAPACITY = -2, -1  # The words before a block's data.
_SMALLEST = 32 << 10  # malloc keeps smaller blocks well enough.
_ALWAYS_KEPT = 64 << 20
_PAGE, _HUGE = 4096, 4 << 20


def limit() -> int:
    """The most bytes that the pool keeps."""
    return min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 16, 1 << 30)


class Pool:
    """The routines, with the signatures of a `PyDataMemAllocator`'s."""

    def __init__(self) -> None:
        self._remove = _remove()
        self._trim = self._build_trim()
        self.malloc = _traced(self._build_take())
        self.free = self._build_free()
        self.calloc = self._build_calloc()
        self.realloc = self._build_realloc()

    def _build_trim(self) -> Function:
        """trim(bytes, blocks): free the oldest blocks until no more than that is kept."""
        b = routine("trim", 2)
        pool = Words(b.symbol(SYMBOL))
        with b.loop():
            b.stay((pool[BYTES] > b.parameters[0]) | (pool[COUNT] > b.parameters[1]))
            b.call("free", Words(b.call(self._remove, 0))[_START])
        return b.function

    def _build_take(self) -> Function:
        """take(bytes): the data of a kept block or a new one, or null."""
        b = routine("take", 1)
        pool, size = Words(b.symbol(SYMBOL)), b.parameters[0]
        with b.when(size < _SMALLEST):
            b.leave(_carve(b, size, b.call("malloc", size + 2 * LINE), LINE, b.value(0)))
        with b.count(0, pool[COUNT]) as age:
            position = pool[COUNT] - 1 - age
            spare = Words(pool[position + BLOCKS])[_CAPACITY] - size
            with b.when((spare >= 0) & (spare <= size >> 3)):
                b.leave(b.call(self._remove, position))
        # Blocks that fit nothing lately must not add much to the peak.
        b.call(self._trim, b.op("max", size * 2, _ALWAYS_KEPT), MAX_BLOCKS)
        start = b.variable(b.call("malloc", size + 2 * _PAGE))
        with b.when(start.get().eq(0)):
            b.call(self._trim, 0, 0)
            start.set(b.call("malloc", size + 2 * _PAGE))
        if advice := getattr(mmap, "MADV_HUGEPAGE", None):
            with b.when((size >= _HUGE) & start.get().ne(0)):
                b.call("madvise", start.get() + _PAGE & -_PAGE, size, advice)
        # A store and a load at nearly the same place in two pages stall; large inputs begin a page.
        pool[SERIAL] = pool[SERIAL] + 1
        b.leave(_carve(b, size, start.get(), _PAGE, (pool[SERIAL] & 3) * 640 + 1024))
        return b.function

    def _build_free(self) -> Function:
        b = routine("pool_free", 3)
        pool, data = Words(b.symbol(SYMBOL)), b.parameters[1]
        with b.when(data.eq(0)):
            b.leave()
        b.call("PyTraceMalloc_Untrack", tracemalloc_domain, data)
        size = Words(data)[_CAPACITY]
        with b.when((size < _SMALLEST) | (size > pool[LIMIT])):
            b.leave(b.call("free", Words(data)[_START]))
        b.call(self._trim, pool[LIMIT] - size, MAX_BLOCKS - 1)
        pool[pool[COUNT] + BLOCKS] = data
        pool[COUNT], pool[BYTES] = pool[COUNT] + 1, pool[BYTES] + size
        return b.function

    def _build_calloc(self) -> Function:
        b = routine("pool_calloc", 3)
        size = b.parameters[1] * b.parameters[2]
        data = b.call(self.malloc, 0, size)
        with b.when(data.ne(0)):
            b.call("memset", data, 0, size)
        b.leave(data)
        return b.function

    def _build_realloc(self) -> Function:
        b = routine("pool_realloc", 3)
        _, old, size = b.parameters
        data = b.call(self.malloc, 0, size)
        with b.when(data.ne(0) & old.ne(0)):
            b.call("memcpy", data, old, b.op("min", size, Words(old)[_CAPACITY]))
            b.call(self.free, 0, old, 0)
        b.leave(data)
        return b.function


def _traced(take: Function) -> Function:
    """NumPy tells tracemalloc of the data that it allocates, but the launcher goes around NumPy."""
    b = routine("pool_malloc", 2)
    data = b.call(take, b.parameters[1])
    with b.when(data.ne(0)):
        b.call("PyTraceMalloc_Track", tracemalloc_domain, data, b.parameters[1])
    b.leave(data)
    return b.function


def _remove() -> Function:
    """remove(position): take a block out of the pool, and return it."""
    b = routine("remove", 1)
    pool, position = Words(b.symbol(SYMBOL)), b.parameters[0] + BLOCKS
    data = pool[position]
    pool[COUNT], pool[BYTES] = pool[COUNT] - 1, pool[BYTES] - Words(data)[_CAPACITY]
    b.call("memmove", pool.at(position), pool.at(position + 1), (pool[COUNT] + BLOCKS - position) * WORD)
    b.leave(data)
    return b.function


def _carve(b: Builder, size: Value, start: Value, alignment: int, skew: Value) -> Value:
    """The data address within a new block, after writing its header. Returns null for a null block."""
    with b.when(start.eq(0)):
        b.leave(0)
    data = (start + (2 * WORD + alignment - 1) & -alignment) + skew
    Words(data)[_START], Words(data)[_CAPACITY] = start, size
    return data
