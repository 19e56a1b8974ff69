"""The emulator as a driver. Its entries are callbacks with CUDA's C signatures, so the launcher packs
arguments and encodes tensor maps exactly as it does for hardware.

A real device faults only outside all allocations. The emulator is told, for each launch, just the bytes
that the graph says the kernel's operands span, and which of those hold nothing yet.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from stridewise import emulator
from stridewise.fusion.nest import Buffer
from stridewise.ir.graph import Graph, Node
from stridewise.ir.layout import Layout
from stridewise.runtime import entry
from stridewise.runtime.arrays import Arrays
from stridewise.runtime.gpu.driver import KERNEL_NAME, Driver, Entries, StatusWord
from stridewise.runtime.gpu.linker import GpuLinker
from stridewise.runtime.segments import Key, Places, Segment, is_scalar, keys_of, layout_of
from stridewise.runtime.words import WORD
from stridewise.schedule.operands import reach
from stridewise.targets import Target

_CLUSTER_DIMENSION = 4
_POISON = 0xFF  # A NaN in every float type, so that a missing store can't pass for an earlier result.


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_Launch = Callable[[list[emulator.Region]], object]
_Wide, _Narrow, _Pointers = POINTER(c_uint64), POINTER(c_uint), POINTER(c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "launch": (POINTER(LaunchConfig), ctypes.py_object, _Pointers, c_void_p),
    "encode_tensor_map": (c_void_p, c_int, c_uint, c_uint64, _Wide, _Wide, _Narrow, _Narrow, *[c_int] * 4),
    "get_context": (_Pointers,),
    "push_context": (c_void_p,),
    "pop_context": (_Pointers,),
}


class EmulatedDriver(Driver):
    """A launch has finished when it returns. A kernel's handle is the address of its module."""

    context = 1

    def __init__(self) -> None:
        self.thread = _ThreadState()
        self._callbacks = [
            ctypes.CFUNCTYPE(c_int, *_SIGNATURES[name])(functools.partial(self._enter, name))
            for name in Entries._fields
        ]
        self.entries = Entries(*(ctypes.cast(callback, c_void_p).value or 0 for callback in self._callbacks))

    def compile(self, text: str, target: Target) -> bytes:
        """An AMD kernel runs as LLVM IR, but LLVM must still be able to compile it."""
        assembly = super().compile(text, target)
        return text.encode() if _is_amd(target) else assembly

    def load(self, code: bytes, target: Target) -> tuple[int, emulator.LoadedModule]:
        text = code.decode()
        module = emulator.AmdModule(text, target.cpu) if _is_amd(target) else emulator.Module(text)
        return id(module), module

    def status_word(self) -> StatusWord:
        return StatusWord.on_host()

    def error(self, entry: str, code: int) -> BaseException:
        return self.thread.errors.pop()

    def _enter(self, name: str, *args: Any) -> int:
        """An exception can't pass through native code, so it waits here for `error`."""
        try:
            getattr(self, f"_{name}")(*args)
        except BaseException as error:
            self.thread.errors.append(error)
            return 1
        return 0

    def _launch(self, pointer: Any, module: emulator.LoadedModule, arguments: Any, _extra: None) -> None:
        config, cluster = pointer.contents, 1
        for attribute in config.attributes[: config.attribute_count]:
            assert attribute.id == _CLUSTER_DIMENSION and attribute.value[1:3] == [1, 1]
            cluster = attribute.value[0]
        assert config.grid[1:] == config.block[1:] == [1, 1] and self.thread.contexts[-1:] == [self.context]
        lengths = module.parameter_sizes(KERNEL_NAME)
        parameters = [ctypes.string_at(arguments[k], length) for k, length in enumerate(lengths)]
        shape = config.grid[0], config.block[0], config.shared_bytes, cluster
        self.thread.memory(lambda regions: module.launch(KERNEL_NAME, *shape, parameters, regions))

    def _encode_tensor_map(self, encoded: int, data_type: int, rank: int, address: int, *rest: Any) -> None:
        dims, strides, box, steps, *modes = rest
        axes = dims[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        descriptor = emulator.encode_tensor_map(data_type, address, *axes, *modes)
        ctypes.memmove(encoded, descriptor, len(descriptor))

    def _get_context(self, context: Any) -> None:
        context[0] = self.thread.contexts[-1] if self.thread.contexts else 0

    def _push_context(self, context: int) -> None:
        self.thread.contexts.append(context)

    def _pop_context(self, context: Any) -> None:
        context[0] = self.thread.contexts.pop()


def _is_amd(target: Target) -> bool:
    return target.architecture == "amdgcn"


class _ThreadState(threading.local):
    memory: Callable[[_Launch], None]  # Runs a launch on its regions.

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self.contexts: list[int] = []


driver = functools.cache(EmulatedDriver)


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

    def lend(self, launch: _Launch) -> None:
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
