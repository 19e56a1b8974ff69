"""Loads and stores for each way that lanes can walk memory. No masked-off lane leaves its array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.ir.dtypes import BOOL, I64, SIGNED, U8, DType
from stridewise.ir.kernel import ANY_MEMORY, Memory, Value
from stridewise.lower import masks, permutes
from stridewise.lower.shuffles import deinterleave, first_lanes, interleave, reverse
from stridewise.schedule.tree import Site, Walk


class Span(NamedTuple):
    """One step of a vector loop: its width, and in the tail how many lanes are live, and which."""

    lanes: int
    length: Value | None = None
    live: Value | None = None


class Place(NamedTuple):
    """A Site whose operands have been evaluated."""

    site: Site
    dtype: DType
    base: Value
    offset: Value
    step: Value
    span: Span

    @property
    def stored_as(self) -> DType:
        return U8 if self.dtype is BOOL else SIGNED[self.dtype.size] if self.site.swapped else self.dtype

    @property
    def memory(self) -> Memory:
        """Single elements are aligned as elements, whatever a vector of them may be."""
        memory = self.site.memory
        return memory._replace(alignment=min(memory.alignment, self.span.lanes * self.dtype.size))

    def offsets(self) -> Value:
        """Where a vector access begins, or where each lane is if they are scattered."""
        lanes = self.span.lanes
        if self.site.walk is Walk.INDEXED:
            return self.offset.splat(lanes)
        if self.site.walk is Walk.STRIDED:
            return self.offset + self.base.builder.vector(range(lanes), I64) * self.step
        return self.offset - (lanes - 1) * self.dtype.size if self.site.walk is Walk.BACKWARD else self.offset

    def in_memory_order(self, vector: Value) -> Value:
        return reverse(vector) if self.site.walk is Walk.BACKWARD else vector

    def pieces(self, wanted: Sequence[bool]) -> list[tuple[Value, Value | None]]:
        """The offset and mask of each vector of an interleaved access, which touches the `wanted` members."""
        builder, (lanes, count, _), run, used = self.base.builder, self.span, self.site.run, self.site.used
        pieces = []
        for start in range(0, run * lanes, lanes):
            touched = [wanted[k % run] and k < run * (lanes - 1) + used for k in range(start, start + lanes)]
            mask = None if all(touched) else builder.vector(touched, BOOL)
            if count is not None:
                mask = _both(mask, first_lanes((count - 1) * run + (used - start), lanes))
            pieces.append((self.offset + start * self.dtype.size, mask))
        return pieces


def _both(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a & b


def _may_start_early(place: Place, mask: Value | None) -> bool:
    """Whether consecutive lanes may begin with masked-off ones, before their array, and then enter it."""
    walk, varies = place.site.walk, mask is not None and mask.scalar is None
    if walk is Walk.BACKWARD:
        return varies or place.span.live is not None
    return walk is Walk.FORWARD and varies


def load(place: Place, mask: Value | None) -> list[Value]:
    """A vector for each member of the site's run."""
    site, lanes, dtype = place.site, place.span.lanes, place.stored_as
    if site.walk is Walk.INTERLEAVED and mask is not None:
        vectors = deinterleave(_masked_pieces(place, mask.splat(lanes)))
    elif site.walk is Walk.INTERLEAVED:
        vectors = deinterleave([_load_piece(place, *piece) for piece in place.pieces([True] * site.run)])
    elif site.rows:
        vectors = [permutes.load_rows(dtype, site.rows, place.base, place.offset, lanes, place.step)]
    elif site.walk is Walk.TABULATED:
        vectors = [permutes.load_table(dtype, site.used, place.base, place.offset.splat(lanes))]
    elif site.walk is Walk.FIXED:
        needed = None if mask is None else mask.any()
        vectors = [masks.load(dtype, place.base, place.offset, 1, needed, place.memory)]
    else:
        offsets = place.offsets()
        if site.memory.bounds and _may_start_early(place, mask):  # A buffer's offsets can't be negative.
            offsets += place.base.builder.vector(range(0, lanes * dtype.size, dtype.size), I64)
        mask = _both(mask, place.span.live)
        mask = None if mask is None else place.in_memory_order(mask.splat(lanes))
        vectors = [place.in_memory_order(masks.load(dtype, place.base, offsets, lanes, mask, place.memory))]
    return [_decode(vector, place) for vector in vectors]


def _load_piece(place: Place, offset: Value, mask: Value | None) -> Value:
    """Of an interleaved load. Rather than mask the unused end of the last run, a CPU loads from earlier."""
    (lanes, _, live), spare = place.span, place.site.run - place.site.used
    if mask is None or live is not None or spare >= lanes or place.site.memory != ANY_MEMORY:
        return masks.load(place.stored_as, place.base, offset, lanes, mask, place.memory)
    early = offset.builder.load(place.stored_as, place.base, offset - spare * place.dtype.size, lanes)
    return early.shuffle([*range(spare, lanes), *[-1] * spare])


def _masked_pieces(place: Place, mask: Value) -> list[Value]:
    """Of an interleaved load, in which each lane's mask covers the members that are used."""
    lanes, run, loaded = place.span.lanes, place.site.run, []
    for number, (offset, touched) in enumerate(place.pieces([k < place.site.used for k in range(run)])):
        spread = mask.shuffle([k // run for k in range(number * lanes, (number + 1) * lanes)])
        loaded.append(
            masks.load(place.stored_as, place.base, offset, lanes, _both(spread, touched), place.memory)
        )
    return loaded


def store(place: Place, members: Sequence[Value | None], stream: bool = False) -> None:
    """Streaming needs every lane live, and an aligned address."""
    lanes = 1 if place.site.walk is Walk.FIXED else place.span.lanes
    given = [None if member is None else _encode(member, place).splat(lanes) for member in members]
    first = next(member for member in given if member is not None)
    if place.site.walk is Walk.INTERLEAVED:
        vectors = interleave([first if member is None else member for member in given])
        pieces = place.pieces([member is not None for member in given])
    else:
        live = None if place.span.live is None or lanes == 1 else place.in_memory_order(place.span.live)
        vectors, pieces = [place.in_memory_order(first)], [(place.offsets(), live)]
    for vector, (offset, mask) in zip(vectors, pieces, strict=True):
        if stream:
            alignment = min(vector.builder.target.vector_bytes, lanes * place.dtype.size)
            vector.builder.store(vector, place.base, offset, memory=Memory(alignment=alignment, stream=True))
        else:
            masks.store(vector, place.base, offset, mask, place.memory)


def _decode(raw: Value, place: Place) -> Value:
    if place.dtype is BOOL:
        return raw.ne(0)
    swapped = place.site.swapped and raw.dtype.size > 1
    return raw.builder.op("bswap", raw).bitcast(place.dtype) if swapped else raw


def _encode(value: Value, place: Place) -> Value:
    if place.dtype is BOOL:
        return value.cast(U8)
    return value.builder.op("bswap", value.bits()) if place.site.swapped and value.dtype.size > 1 else value
