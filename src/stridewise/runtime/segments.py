"""Consecutive kernels as one native call: what it takes, what it makes, and its table (see `entry`)."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np

from stridewise.fusion.nest import Buffer
from stridewise.ir import sizes
from stridewise.ir.dtypes import U8
from stridewise.ir.graph import Node
from stridewise.ir.layout import Layout
from stridewise.runtime import entry, kernels
from stridewise.runtime.arrays import Arrays
from stridewise.runtime.native import runtime
from stridewise.schedule.launch import Launch
from stridewise.schedule.operands import Parameter, Region
from stridewise.schedule.tree import LINE
from stridewise.targets import Target

# In the units of `Launch.work`, of which a core does around 100,000 in a microsecond.
_WORK_PER_THREAD = 120_000
_OPENMP_COST = 2  # Starting and joining a team costs about that many times what our own threads do.
_WORTH_WAKING = 4_000_000
_WORTH_RELEASING_THE_GIL = 1_000_000
_WORK_PER_BURST, _UNLIMITED = 2_000_000_000, 1 << 62
_SCRATCH_GAP = 64 << 10

Key = Buffer | Node
"""What a program's value is known by: a temporary by its buffer, and anything else by its node."""


def key_of(base: Any) -> Any:
    return base.node if isinstance(base, Buffer) and not base.temporary else base


def keys_of(launch: Launch) -> Iterator[Key]:
    yield from (key_of(base) for _, base in launch.parameters if isinstance(base, (Buffer, Node)))
    yield from (key_of(operand.buffer) for operand in launch.maps)
    yield from keys_of(launch.fallback) if launch.fallback else ()


def layout_of(key: Key) -> Layout:
    """Of an array that the program makes."""
    layout: Layout = key.attr if isinstance(key, Node) else Layout.dense(U8, (key.size,))
    return layout


class Places(dict[Any, tuple[int, int]]):
    """For whatever a parameter can be based on, a launcher's slot and an offset from it."""

    def word(self, parameter: Parameter) -> tuple[int, int]:
        slot, offset = self[key_of(parameter.base)]
        return slot, offset + parameter.number

    def words(self, parameters: Sequence[Parameter]) -> list[int]:
        return [len(parameters), *(word for parameter in parameters for word in self.word(parameter))]


@dataclass
class Segment:
    launches: Sequence[Launch]
    inputs: list[Key]
    made: list[Key]  # The arrays that the launcher makes and returns.
    temporaries: list[Buffer]  # These live in its arena.
    fresh: list[Key] = field(default_factory=list)  # The inputs that are new, and hold nothing yet.

    def places(self, alignment: int) -> tuple[Places, int]:
        """Where everything is, and the bytes that the temporaries take. Scratch memory follows those."""
        offsets, size = self._pack(alignment)
        places = Places({None: (entry.ZERO_SLOT, 0), Region.STATUS: (entry.STATUS_SLOT, 0)})
        places[Region.SCRATCH] = entry.ARENA_SLOT, size
        places.update((buffer, (entry.ARENA_SLOT, offset)) for buffer, offset in offsets.items())
        places.update((key, (entry.FIRST_SLOT + k, 0)) for k, key in enumerate([*self.inputs, *self.made]))
        return places, size

    def table(self, target: Target, arrays: Arrays, needs: list[Any]) -> list[int]:
        """The words for the CPU's launcher. Whatever they point to is added to `needs`."""
        places, scratch_offset = self.places(LINE)
        # One pitch keeps each thread's scratch in its own cache from kernel to kernel.
        needed = functools.reduce(sizes.maximum, (launch.scratch for launch in self.launches), 0)
        pitch = sizes.call(_scratch_pitch, needed)
        places[Region.SCRATCH_PITCH] = entry.ZERO_SLOT, pitch
        words, scratch = [input_kind(key, arrays.input_kind) for key in self.inputs], 0
        for layout in map(layout_of, self.made):
            needs.append(np.dtype(layout.numpy_dtype))
            words += [layout.span, id(needs[-1]), len(layout.shape), *layout.shape, *layout.strides]
        for launch in self.launches:
            address, code = kernels.load(launch.schedule, target)
            needs.append(code)
            threads, urgent, burst = sizes.call(_team, launch.work, launch.tasks, bool(arrays.openmp[0]))
            if launch.overwrites:  # Ctrl-C must not leave an argument half updated.
                burst = _UNLIMITED
            if launch.scratch:
                scratch = sizes.maximum(scratch, pitch * (threads - 1) + launch.scratch)
            words += [address, launch.tasks, threads, urgent, burst, *places.words(launch.parameters)]
        most = max([len(launch.parameters) for launch in self.launches], default=0)
        release = sum(launch.work for launch in self.launches) // _WORTH_RELEASING_THE_GIL
        arena = sizes.minimum(scratch_offset + scratch, _UNLIMITED)  # It must not wrap around.
        counts = [len(self.inputs), len(self.made), len(self.launches)]
        return [*counts, arena, most, release, *arrays.openmp, *words]

    def _pack(self, alignment: int) -> tuple[dict[Buffer, int], int]:
        """Offsets in the arena, and its size. Temporaries that are never alive together share a block."""
        if not self.temporaries:
            return {}, 0
        wanted = set(self.temporaries)
        used = [[key for key in dict.fromkeys(keys_of(launch)) if key in wanted] for launch in self.launches]
        last = {key: position for position, keys in enumerate(used) for key in keys}
        lengths: list[int] = []
        blocks: dict[Any, int] = {}
        free: list[int] = []
        for position, keys in enumerate(used):
            for key in (key for key in keys if key not in blocks):
                if not free:
                    free.append(len(lengths))
                    lengths.append(key.size)
                blocks[key] = block = min(free, key=lambda k: abs(sizes.hint(lengths[k] - key.size)))
                free.remove(block)
                lengths[block] = sizes.maximum(lengths[block], key.size)
            free += [blocks[key] for key in keys if last[key] == position]
        starts = [0]
        for length in lengths:
            starts.append(starts[-1] + sizes.ceil_div(length, alignment) * alignment)
        return {buffer: starts[block] for buffer, block in blocks.items()}, starts[-1]


def _scratch_pitch(needed: int) -> int:
    """A core prefetches several strides beyond its scratch. Without a gap it would take the lines that the
    next core is writing, which can halve the speed of both."""
    return needed + min(8 * needed, _SCRATCH_GAP)


def _team(work: int, tasks: int, borrowed: bool) -> tuple[int, int, int]:
    """How many threads a launch can keep busy, whether it is worth waking them for, and how many tasks they
    run before a signal may be handled."""
    most, work = (runtime().borrowed_threads, work // _OPENMP_COST) if borrowed else (runtime().threads, work)
    burst = most * max(tasks * _WORK_PER_BURST // max(work, _WORK_PER_BURST), 4)
    return min(most, tasks, max(work // _WORK_PER_THREAD, 1)), int(work > _WORTH_WAKING), burst


def is_scalar(key: Key) -> TypeGuard[Node]:
    return isinstance(key, Node) and key.op == "scalar"


def input_kind(key: Key, of_arrays: int) -> int:
    if is_scalar(key):
        return entry.InputKind.FLOAT if key.dtype.is_float else entry.InputKind.INTEGER
    return of_arrays
