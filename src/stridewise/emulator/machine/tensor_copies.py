"""The device's half of TMA: copies of boxes between global and shared memory, and their bulk groups."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.emulator.faults import Array, Fault, Kind, require
from stridewise.emulator.machine.commits import CommitGroups
from stridewise.emulator.machine.launch import Batch, Statistics
from stridewise.emulator.machine.mbarriers import MBarriers
from stridewise.emulator.machine.memory import UNITS, GlobalMemory, check_alignment, units
from stridewise.emulator.machine.shared import SharedMemory, swizzled
from stridewise.emulator.machine.tensor_maps import SIZE, Descriptor, decode_tensor_map


class _Boxes(NamedTuple):
    """The copies that use one descriptor, with their boxes' elements laid end to end."""

    descriptor: Descriptor
    chosen: Array  # Which of the issuing threads use it.
    inside: Array  # Whether each element lies in the tensor.
    threads: Array  # The issuer, the global address and the shared place of each element that does.
    addresses: Array
    places: Array
    chunk_threads: Array  # The issuer and the place of every 16 bytes.
    chunks: Array


class TensorCopies:
    def __init__(
        self,
        batch: Batch,
        memory: GlobalMemory,
        shared: SharedMemory,
        mbarriers: MBarriers,
        statistics: Statistics,
    ) -> None:
        self._memory, self._shared, self._mbarriers, self._statistics = memory, shared, mbarriers, statistics
        self.groups = CommitGroups[None](batch)

    def load(
        self, threads: Array, maps: Array, corner: Sequence[Array], targets: Array, barriers: Array
    ) -> None:
        for boxes in self._boxes(threads, maps, corner, targets):
            width, signalled = boxes.descriptor.width, barriers[boxes.chosen]
            chunks = len(boxes.chunks) // len(signalled)
            blocks = boxes.chunks[::chunks] // self._shared.pitch
            beside = blocks == self._mbarriers.blocks(signalled)
            require(beside, threads[boxes.chosen], Kind.BARRIER, "the mbarrier is not in the receiving block")
            self._shared.check_async_access(boxes.chunk_threads, boxes.chunks)
            agents = self._mbarriers.agents(signalled).repeat(chunks)
            self._shared.claim(boxes.chunk_threads, boxes.chunks, 16, agents)
            if not boxes.inside.all():
                fill = np.full(16, 0xFF * boxes.descriptor.fills_nan, np.uint8).view(UNITS[16])
                self._shared.bytes.view(UNITS[16])[units(boxes.chunks, 16)] = fill
            if len(boxes.addresses):
                data = self._memory.load(boxes.threads, boxes.addresses, width)
                self._shared.bytes.view(data.dtype)[units(boxes.places, width)] = data
            self._mbarriers.complete(threads[boxes.chosen], signalled, 16 * chunks)
        self._statistics.tensor_loads += len(threads)

    def store(self, threads: Array, maps: Array, corner: Sequence[Array], sources: Array) -> None:
        for coordinates in corner:
            require(
                coordinates >= 0, threads, Kind.OUT_OF_BOUNDS, "a stored box starts at a negative coordinate"
            )
        for boxes in self._boxes(threads, maps, corner, sources, clipped_to=16):
            width = boxes.descriptor.width
            self._shared.check_async_access(boxes.chunk_threads, boxes.chunks)
            self._shared.check_readable(boxes.threads, boxes.places, width)
            self._shared.lend(boxes.chunks)
            self.groups.start(boxes.chunk_threads, boxes.chunks, None)
            if len(boxes.addresses):
                data = self._shared.bytes.view(UNITS[width])[units(boxes.places, width)]
                self._memory.store(boxes.threads, boxes.addresses, data)
        self._statistics.tensor_stores += len(threads)

    def wait(self, threads: Array, allowed: int) -> None:
        for store in self.groups.finish(threads, allowed):
            self._shared.take_back(store.threads, store.places)

    def check_exit(self) -> None:
        self.groups.check_exit("a bulk store may still be reading its shared memory")

    def _boxes(
        self, threads: Array, maps: Array, corner: Sequence[Array], buffers: Array, clipped_to: int = 1
    ) -> Iterator[_Boxes]:
        """A row of the tensor is taken to end at a multiple of `clipped_to` bytes."""
        check_alignment(threads, maps, 64, "tensor map")
        for address in np.unique(maps):
            chosen = np.flatnonzero(maps == address)
            issuers, starts = threads[chosen], [coordinates[chosen] for coordinates in corner]
            descriptor = self._descriptor(issuers[0], address, len(corner))
            width, count = descriptor.width, math.prod(descriptor.box)
            check_alignment(issuers, descriptor.address + starts[0] * width, 16, "the box's global")
            columns, *others = descriptor.dims
            columns += -columns * width % clipped_to // width
            addresses, inside = _global_elements(descriptor._replace(dims=[columns, *others]), starts)
            chunk_threads = issuers.repeat(count * width // 16)
            chunks = self._shared_chunks(descriptor, issuers, buffers[chosen])
            places = (chunks[:, None] + np.arange(0, 16, width)).reshape(-1)
            kept = slice(None) if inside.all() else inside
            elements = issuers.repeat(count)[kept], addresses[kept], places[kept]
            yield _Boxes(descriptor, chosen, inside, *elements, chunk_threads, chunks)

    def _descriptor(self, thread: int, address: int, rank: int) -> Descriptor:
        words = address + np.arange(0, SIZE, 16)
        descriptor = decode_tensor_map(self._memory.load(np.full(len(words), thread), words, 16).tobytes())
        if descriptor is None:
            raise Fault(Kind.TENSOR_MAP, f"the bytes at {address:#x} are not an encoded tensor map", thread)
        if len(descriptor.dims) != rank:
            raise Fault(
                Kind.TENSOR_MAP, f"{rank} coordinates for a map of rank {len(descriptor.dims)}", thread
            )
        if descriptor.box[0] * descriptor.width < descriptor.swizzle:
            detail = "the manual gives no layout for rows shorter than the swizzle span, so none is emulated"
            raise Fault(Kind.TENSOR_MAP, detail, thread)
        return descriptor

    def _shared_chunks(self, descriptor: Descriptor, threads: Array, buffers: Array) -> Array:
        """The place of every 16 bytes of the boxes."""
        check_alignment(threads, buffers, 128, "the box's shared")
        offsets = np.arange(0, math.prod(descriptor.box) * descriptor.width, 16)
        addresses = (buffers[:, None] + offsets).reshape(-1)
        addresses = swizzled(addresses, descriptor.swizzle or 16)
        return self._shared.locate(threads.repeat(len(offsets)), addresses, 16, cluster_wide=True)


def _global_elements(descriptor: Descriptor, starts: Sequence[Array]) -> tuple[Array, Array]:
    """The address of every element of the boxes, and whether it lies in the tensor."""
    count = len(starts[0])
    addresses, inside = np.full((count, 1), descriptor.address), np.ones((count, 1), bool)
    for axis in reversed(range(len(starts))):
        coordinates = starts[axis][:, None, None] + np.arange(descriptor.box[axis])
        within = (coordinates >= 0) & (coordinates < descriptor.dims[axis])
        addresses = (addresses[:, :, None] + coordinates * descriptor.strides[axis]).reshape(count, -1)
        inside = (inside[:, :, None] & within).reshape(count, -1)
    return addresses.reshape(-1), inside.reshape(-1)
