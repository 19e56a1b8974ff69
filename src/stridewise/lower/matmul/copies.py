"""Copies between a matrix and a tile of shared memory. All use the tile's ordinary map, and all fill what
lies outside the matrix with zeros, so that nothing which reads the tile needs a bounds check."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from stridewise.ir.dtypes import I16, I64, U32
from stridewise.ir.kernel import Memory, Operand, Space, Value
from stridewise.ir.linear import LinearMap, bits
from stridewise.lower.matmul.task import Task, clamp
from stridewise.lower.shuffles import first_lanes, lane_numbers
from stridewise.schedule.matmul.tree import Copying, Matrix
from stridewise.targets.fragments import ELEMENT, PIECE

_SHARED = Memory(Space.SHARED, PIECE * ELEMENT)
_IN_FLIGHT = 4  # Pieces in a thread's registers.

Coordinates = Mapping[str, Value]


def boxes(matrix: Matrix, task: Task, tile: Value, origin: Coordinates) -> Iterator[tuple[Value, ...]]:
    """For each bulk copy of a tile at `origin` from the task's corner: its address, then its coordinates."""
    shape = matrix.tile
    slow, fast = (_sum(task.starts.get(name), origin.get(name)) for name in shape[:2])
    for first in range(0, shape.width, shape.box[1]):
        yield tile + shape.offset(**{shape.fast: first}), *task.batch, slow, fast + first


def _sum(*parts: Value | None) -> Value:
    first, *rest = (part.cast(I64) for part in parts if part is not None)
    return sum(rest, first)


def load_bulk(matrix: Matrix, task: Task, tile: Value, origin: Coordinates, barrier: Value) -> None:
    for address, *coordinates in boxes(matrix, task, tile, origin):
        task.builder.effect("bulk_load", (address, barrier, *coordinates), matrix.map)


class ThreadCopy:
    """A copy that threads share out by pieces of 16 bytes. Neighbouring threads take neighbouring pieces.

    The tile is at `origin` from the task's corner, and the matrix ends at `limits` from there.
    """

    def __init__(
        self,
        matrix: Matrix,
        task: Task,
        thread: Value,
        threads: int,
        origin: Coordinates,
        limits: Coordinates,
    ) -> None:
        assert matrix.corner
        self.matrix, self.builder, self.thread, shape = matrix, task.builder, thread, matrix.tile
        order = bits(shape.fast, PIECE, shape.width) + bits(shape.slow, 1, shape.height)
        shared_out = threads.bit_length() - 1
        self.pieces = LinearMap.of(thread=order[:shared_out], piece=order[shared_out:])
        self.strides = dict(zip(shape[:2], map(task, matrix.strides), strict=True))
        mine = self.pieces(thread=thread)
        self.corner = task(matrix.corner)
        self.offset = self._distance(mine) + self._distance(origin)
        self.limits = {name: limits[name] - mine[name] for name in self.strides}
        self._fetched: list[tuple[Value, Value, Value, Value]] = []

    def _distance(self, to: Mapping[str, Operand]) -> Value:
        steps = [(self.builder.value(to.get(name, 0)), stride) for name, stride in self.strides.items()]
        return _sum(*(count.cast(I64) * stride for count, stride in steps))

    def start(self, tile: Value, pieces: Iterable[Operand] | None = None) -> None:
        """Issue the loads. Those that go through registers reach the tile only with `finish`."""
        builder, (slow, fast, *_) = self.builder, self.matrix.tile
        for piece in range(self.pieces.size("piece")) if pieces is None else pieces:
            at = self.pieces(piece=piece)
            count = (self.limits[slow] > at[slow]).select(clamp(self.limits[fast] - at[fast], PIECE), 0)
            offset = self.offset + self._distance(at)
            place = (self.matrix.tile.layout @ self.pieces)(thread=self.thread, piece=piece)["byte"]
            if self.matrix.copying is Copying.PIECES:
                builder.effect("copy_async", (tile, place, self.corner + offset, count * ELEMENT))
                continue
            # An element that does not exist reads one that does, which is cheaper than a branch.
            first, last = self.corner + (count > 0).select(offset, 0), builder.op("max", count - 1, 0)
            steps = builder.op("min", lane_numbers(builder, PIECE), last).cast(U32).cast(I64)
            loaded = builder.load(I16, first, steps * self.strides[fast], memory=self.matrix.memory)
            self._fetched.append((tile, place, first_lanes(count, PIECE), loaded))

    def finish(self) -> None:
        for tile, place, live, loaded in self._fetched:
            self.builder.store(live.select(loaded, 0), tile, place, memory=_SHARED)
        self._fetched = []

    def run(self, tile: Value) -> None:
        """Both at once, with few registers."""
        count = self.pieces.size("piece")
        if self.matrix.copying is Copying.PIECES or count <= _IN_FLIGHT:
            self.start(tile)
            return self.finish()
        with self.builder.count(self.builder.value(0, self.thread.dtype), count, _IN_FLIGHT) as first:
            self.start(tile, [first + k for k in range(_IN_FLIGHT)])
            self.finish()


def laid_out(factors: Sequence[Matrix], stage: Value) -> list[Value]:
    """The address of each factor's tile in a stage of the ring."""
    return [stage + sum(earlier.tile.size for earlier in factors[:k]) for k in range(len(factors))]
