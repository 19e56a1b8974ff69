"""Rearranging lanes: joining and splitting vectors, interleaving, and transposing tiles."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.ir.dtypes import I32, SIGNED
from stridewise.ir.kernel import Builder, Value
from stridewise.schedule.tree import TRANSPOSE_BLOCK, TRANSPOSE_PIECE

_AHEAD = 128  # Bytes.


def lane_numbers(builder: Builder, lanes: int) -> Value:
    return builder.vector(range(lanes), I32)


def first_lanes(count: Value, lanes: int) -> Value:
    """The mask of the lanes below `count`."""
    return lane_numbers(count.builder, lanes) < count.cast(I32)


def halves(vector: Value) -> tuple[Value, Value]:
    half = vector.lanes // 2
    return vector.shuffle(range(half)), vector.shuffle(range(half, vector.lanes))


def join(vectors: Sequence[Value]) -> Value:
    if len(vectors) == 1:
        return vectors[0]
    first, second = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def reverse(vector: Value) -> Value:
    return vector.shuffle(range(vector.lanes)[::-1])


def pick(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """Lanes of the vectors laid end to end, taking in one vector at a time."""
    lanes = vectors[0].lanes
    first, *others = sorted({choice // lanes for choice in picks})
    result, places = vectors[first], [choice % lanes if choice // lanes == first else -1 for choice in picks]
    for source in others:
        chosen = [
            lanes + c % lanes if c // lanes == source else p for c, p in zip(picks, places, strict=True)
        ]
        result = result.shuffle(chosen, vectors[source])
        places = [lane if choice >= 0 else -1 for lane, choice in enumerate(chosen)]
    return result if others else result.shuffle(places)


def deinterleave(vectors: Sequence[Value]) -> list[Value]:
    """From runs of n = len(vectors) elements laid end to end: for each place in a run, its elements."""
    run, lanes = len(vectors), vectors[0].lanes
    if run == 1:
        return [*vectors]
    if run % 2:
        return [pick(vectors, range(member, run * lanes, run)) for member in range(run)]
    pairs = [vectors[k : k + 2] for k in range(0, run, 2)]
    evens, odds = (deinterleave([pick(pair, range(side, 2 * lanes, 2)) for pair in pairs]) for side in (0, 1))
    return [member for pair in zip(evens, odds, strict=True) for member in pair]


def interleave(members: Sequence[Value]) -> list[Value]:
    """The inverse of `deinterleave`."""
    run, lanes = len(members), members[0].lanes
    if run == 1:
        return [*members]
    groups, ways = [members], run
    if run % 2 == 0:
        groups, ways = list(zip(interleave(members[::2]), interleave(members[1::2]), strict=True)), 2
    order = [place % ways * lanes + place // ways for place in range(ways * lanes)]
    return [pick(group, order[k * lanes : (k + 1) * lanes]) for group in groups for k in range(ways)]


def transpose_tile(
    size: int,
    block: int,
    rows: Value,
    columns: Value,
    source: Value,
    source_pitch: Value,
    scratch: Value,
    scratch_pitch: Value,
    prefetch: Value,
) -> None:
    """Carry out a `Transpose`. Loads put 16-byte pieces of several columns side by side, which leaves
    only shuffles within such pieces: the cheapest kind on every CPU."""
    builder, dtype, height = rows.builder, SIGNED[size], TRANSPOSE_PIECE // size
    width = min(TRANSPOSE_BLOCK, builder.target.vector_bytes // size)
    # These picks interleave the lower halves of two vectors' pieces, and then the upper halves.
    lower_halves = [k // height * height + k % height // 2 + k % 2 * width for k in range(width)]
    zips = lower_halves, [lane + height // 2 for lane in lower_halves]
    across = [source_pitch * builder.op("min", columns - 1, k) for k in range(width)]
    down = [scratch_pitch * k for k in range(height + 1)]
    with builder.count(0, rows, block) as row, builder.count(0, columns, width) as column:
        top = builder.op("min", row, rows - block)
        left = builder.op("max", builder.op("min", column, columns - width), 0)
        corner = source + top * size + left * source_pitch
        target = builder.variable(scratch + top * scratch_pitch + left * size)
        with builder.when(prefetch.ne(0)):
            for offset in across if prefetch.literal is None else ():
                builder.effect("prefetch", (corner + _AHEAD, offset))
        with builder.count(corner, corner + block * size, TRANSPOSE_PIECE) as position:
            start = builder.opaque(position)
            vectors = [builder.load(dtype, start, offset, height) for offset in across]
            vectors = [join(vectors[k::height]) for k in range(height)]
            for _ in range(height.bit_length() - 1):
                pairs = zip(vectors, vectors[height // 2 :], strict=False)
                vectors = [upper.shuffle(picks, lower) for upper, lower in pairs for picks in zips]
            for vector, offset in zip(vectors, down, strict=False):
                builder.store(vector, target.get(), offset)
            target.set(builder.opaque(target.get() + down[height]))
