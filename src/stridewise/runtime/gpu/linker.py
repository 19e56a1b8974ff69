"""Links a program whose kernels run on a GPU. Python makes each segment's arrays and arena, as the
caller's library would, and one native call queues its kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, NoReturn

from stridewise.fusion.nest import Buffer
from stridewise.ir import sizes
from stridewise.ir.graph import Graph
from stridewise.ir.layout import Layout
from stridewise.runtime.arrays import Arrays, GpuArrays
from stridewise.runtime.entry import InputKind
from stridewise.runtime.gpu import launcher
from stridewise.runtime.gpu.driver import Driver, Entries, StatusWord, kernel
from stridewise.runtime.linker import Linker
from stridewise.runtime.segments import Key, Places, Segment, input_kind, is_scalar
from stridewise.schedule.bulk import MapOperand
from stridewise.schedule.launch import Launch
from stridewise.targets import Target
from stridewise.targets.tensor_map import ALIGNMENT, SWIZZLES

_ARENA_ALIGNMENT = 256
_SMALL_ARRAY = 128 << 10  # Bytes. See `Driver.small_map_errors`.
_MAP_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # Copies move bits, so by size: CUtensorMapDataType's unsigned.


class GpuLinker(Linker):
    def __init__(self, target: Target, arrays: Arrays, graph: Graph, driver: Driver) -> None:
        super().__init__(target, arrays, graph.symbols)
        self._driver = driver
        can_fail = any(node.op == "check" for node in graph.effects)
        self._status = driver.status_word() if can_fail else _NEVER_SET

    def _define(self, parameters: str, results: str, boxed: bool) -> Callable[..., Any]:
        run = super()._define(parameters, results, boxed)
        return self._arrays.on_device(run) if isinstance(self._arrays, GpuArrays) else run

    def _run(self, segment: Segment) -> None:
        if segment.made:  # Arrays on the host, for the emulator.
            super()._run(Segment([], [], segment.made, []))
            segment.inputs, segment.fresh, segment.made = segment.inputs + segment.made, segment.made, []
        if not segment.launches:
            return
        places, size = segment.places(_ARENA_ALIGNMENT)
        arena = Buffer(segment.temporaries[0].node, size, temporary=True) if segment.temporaries else None
        if arena:
            self._segment([], [arena], set())
        self._lines.append(self._enqueue(segment, places, arena))
        if arena:  # The allocator lends it again only to work that the stream runs later.
            self._lines.append(f"del {self._spell(arena)}")

    def _enqueue(self, segment: Segment, places: Places, arena: Buffer | None) -> str:
        """The line that queues a segment's kernels."""
        arrays = self._arrays
        assert isinstance(arrays, GpuArrays)

        def operand(key: Key) -> str:
            return self._spell(key) if is_scalar(key) else arrays.operand.format(self._spell(key))

        enqueue, tables = self._launcher(segment, places, arrays.input_kind)
        first = *tables, self._apply(arrays.stream()), operand(arena) if arena else "0"
        return self._apply((enqueue, ()), *first, *map(operand, segment.inputs))

    def _launcher(self, segment: Segment, places: Places, kind: int) -> tuple[Callable[..., Any], list[str]]:
        """The builtin for a segment whose arrays are passed as `kind`, and its leading arguments."""
        driver, launches = self._driver, segment.launches

        def fail(error: int) -> NoReturn:
            number, code = divmod(error, 1 << launcher.FAILED_ENTRY_SHIFT)
            raise driver.error(Entries._fields[number], code)

        needs: list[Any] = [fail, self._status]
        words = [*driver.entries, driver.context, id(fail), self._status.host, self._status.device]
        words += [len(segment.inputs), kind if segment.temporaries else InputKind.INTEGER]
        words += [input_kind(key, kind) for key in segment.inputs]
        kernels = [each for launch in launches for each in (launch, launch.fallback) if each]
        most_parameters = max(len(each.parameters) for each in kernels)
        words += [len(launches), most_parameters, max(len(launch.maps) for launch in launches)]
        for launch in launches:
            checks = [*launch.aligned, *((each.base, ALIGNMENT) for each in launch.maps)]
            words += [len(checks), *(word for base, n in checks for word in (*places.word(base), n - 1))]
            words += [len(launch.maps), *(n for each in launch.maps for n in self._map_words(each, places))]
            words += self._kernel_words(launch, places, needs, needed=True)
            if checks:
                assert launch.fallback
                words += self._kernel_words(launch.fallback, places, needs, needed=False)
        words, tables = self._table(words)
        return launcher.builtin(words, needs), tables

    def _kernel_words(self, launch: Launch, places: Places, needs: list[Any], needed: bool) -> list[int]:
        """A kernel that may never be needed is compiled by the first launch that does need it."""
        block, loaded = launch.block, kernel(self._driver, launch.schedule, self._target)
        assert block
        needs.append(load := loaded.load)
        if needed:
            load()
        tasks = (
            sizes.minimum(launch.tasks, self._driver.multiprocessors) if launch.persistent else launch.tasks
        )
        shape = tasks * block.cluster, block.cluster, block.threads, block.shared_bytes
        return [ctypes.addressof(loaded.handle), id(load), *shape, *places.words(launch.parameters)]

    def _map_words(self, operand: MapOperand, places: Places) -> list[int]:
        span = Layout(operand.dtype, operand.shape, operand.strides).span
        cleared = self._driver.small_map_errors * sizes.call(_is_small, span)
        modes = _MAP_DATA_TYPES[operand.dtype.size], SWIZZLES.index(operand.swizzle)
        axes = *reversed(operand.shape), *reversed(operand.strides), *reversed(operand.box)
        return [*places.word(operand.base), cleared, *modes, len(operand.shape), *axes]


def _is_small(span: int) -> int:
    return int(span < _SMALL_ARRAY)


_NEVER_SET = StatusWord.on_host()
