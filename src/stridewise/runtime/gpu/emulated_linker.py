"""Links a program whose kernels run in the emulator, on arrays in host memory.

A real device faults only outside all allocations. The emulator is told, for each launch, just the bytes
that the graph says the kernel's operands span, and which of those hold nothing yet.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise import emulator
from stridewise.fusion.nest import Buffer
from stridewise.ir.graph import Graph, Node
from stridewise.ir.layout import Layout
from stridewise.runtime import entry
from stridewise.runtime.arrays import Arrays
from stridewise.runtime.gpu.driver import StatusWord
from stridewise.runtime.gpu.emulated import Pending, driver
from stridewise.runtime.gpu.linker import GpuLinker
from stridewise.runtime.segments import Key, Places, Segment, is_scalar, keys_of, layout_of
from stridewise.runtime.words import WORD
from stridewise.schedule.operands import reach
from stridewise.targets import Target

_POISON = 0xFF  # A NaN in every float type, so that a missing store can't pass for an earlier result.


class _Extent(NamedTuple):
    """The bytes that kernels may touch of one array or temporary, from the address in a launcher's slot."""

    slot: int
    low: int
    high: int
    alignment: int  # Of that address, as kernels assume it: the size of the widest element.
    writeable: bool
    fresh: bool


class EmulatedLinker(GpuLinker):
    def __init__(self, target: Target, arrays: Arrays, graph: Graph) -> None:
        super().__init__(target, arrays, graph, driver())
        self._lock = threading.RLock()  # Callers share the status word, yet each must get its own error.
        self._accesses: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            if node.op in ("read", "write") and 0 not in node.shape:
                self._accesses.setdefault(node.args[-1], []).append(node)

    def _enqueue(self, segment: Segment, places: Places, arena: Buffer | None) -> str:
        enqueue, tables = self._launcher(segment, places, entry.InputKind.INTEGER)
        keys = [key for key in (*segment.inputs, *segment.temporaries) if not is_scalar(key)]
        extents = tuple(tuple(self._extent(key, segment, places)) for key in keys)
        launches = tuple(
            (launch.tasks, tuple(keys.index(key) for key in dict.fromkeys(keys_of(launch)) if key in keys))
            for launch in segment.launches
        )
        address, status, lock = self._arrays.address, self._status, self._lock

        def run(tables: list[Any], operands: list[Any], extents: Any, launches: Any) -> None:
            extents = [_Extent(*extent) for extent in extents]
            slots = dict(enumerate(operands, entry.ARENA_SLOT))
            slots |= {extent.slot: address(slots[extent.slot]) for extent in extents}
            memory = _Memory(slots, extents, [used for tasks, used in launches if tasks > 0], status)
            with lock:
                driver().thread.memory = memory.lend
                try:
                    enqueue(*tables, 0, *slots.values())
                finally:
                    del driver().thread.memory

        operands = [self._spell(arena) if arena else "0", *map(self._spell, segment.inputs)]
        return self._apply((run, (extents, launches)), f"[{', '.join(tables)}]", f"[{', '.join(operands)}]")

    def _extent(self, key: Key, segment: Segment, places: Places) -> _Extent:
        slot, offset = places[key]
        if isinstance(key, Buffer) or key.op == "buffer":
            fresh = key in segment.fresh or key in segment.temporaries
            return _Extent(slot, offset, offset + layout_of(key).span, 1, True, fresh)
        layouts: list[Layout] = [access.attr for access in self._accesses[key]]
        low, high = reach(layouts)
        written = any(access.op == "write" for access in self._accesses[key])
        return _Extent(slot, low, high, max(layout.dtype.size for layout in layouts), written, False)


class _Memory:
    """The memory of one call of a segment. A misaligned array's slot is redirected to an aligned copy."""

    def __init__(
        self, slots: dict[int, Any], extents: list[_Extent], uses: Iterable[Sequence[int]], status: StatusWord
    ) -> None:
        self._uses = iter(uses)  # For each launch, the extents that it names.
        self._copies: list[tuple[Any, Any]] = []
        self._status = emulator.Region(status.host, WORD, "the status word")
        self._regions = [self._region(slots, extent) for extent in extents]
        self._unused = {number for number, extent in enumerate(extents) if extent.fresh}

    def _region(self, slots: dict[int, Any], extent: _Extent) -> emulator.Region:
        slot, low, size = extent.slot, extent.low, extent.high - extent.low
        if slots[slot] % extent.alignment:
            copy = np.empty(size + WORD, np.uint8)
            copy = copy[(low - copy.ctypes.data) % WORD :][:size]
            self._copies.append((_bytes_at(slots[slot] + low, size), copy))
            slots[slot] = copy.ctypes.data - low
        name = "a temporary" if slot == entry.ARENA_SLOT else f"array {slot - entry.FIRST_SLOT}"
        written = np.zeros(size, bool) if extent.fresh else None
        return emulator.Region(slots[slot] + low, size, name, extent.writeable, written)

    def lend(self, launch: Pending) -> None:
        """Run the next launch. Copies are synchronised around each, since arguments may overlap."""
        used = next(self._uses)
        for number in self._unused.intersection(used):  # No sooner, since temporaries share the arena.
            self._unused.remove(number)
            ctypes.memset(self._regions[number].address, _POISON, self._regions[number].size)
        for original, copy in self._copies:
            copy[:] = original
        before = [copy.copy() for _, copy in self._copies]
        launch([self._status, *(self._regions[number] for number in used)])
        for (original, copy), old in zip(self._copies, before, strict=True):
            original[copy != old] = copy[copy != old]


def _bytes_at(address: int, size: int) -> Any:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
