"""The shapes of a block's tile, and the choice among them.

The tables hold the shapes that well-known kernels use. The model that ranks them has not been fitted to any
measurement: it only knows that large tiles load less, and that small ones keep more multiprocessors busy.
"""

from __future__ import annotations

from typing import NamedTuple

from stridewise.ir.linear import Image, LinearMap, bits
from stridewise.ir.sizes import ceil_div
from stridewise.targets import Gpu
from stridewise.targets.fragments import COLUMN, ELEMENT, ROW, SUMS, WARP, WARPGROUP

CHUNK_ROWS = 16
_BARRIER_BYTES = 256
_CHUNK_COLUMNS = 64
_MIN_STAGES = 3
_MAX_SUMS = 128  # In each thread's registers.
_MULTIPROCESSORS = 128
_PRODUCTS_PER_CYCLE, _ELEMENTS_PER_CYCLE, _INSTRUCTIONS_PER_CYCLE = 2048, 28, 128  # Of each of those.


class Tiling(NamedTuple):
    """A team of `down` by `across` warps computes a tile, `depth` at a step, from a ring of `stages`.

    Where a block has two `teams` they take turns, so that one's epilogue overlaps the other's products.
    """

    rows: int
    columns: int
    depth: int
    down: int
    across: int
    stages: int
    teams: int = 1

    @property
    def threads(self) -> int:
        return self.down * self.across * WARP

    @property
    def warp_columns(self) -> int:
        return self.columns // self.across

    @property
    def sums(self) -> int:
        """Of one product, in each thread."""
        return self.rows * self.columns // self.threads

    @property
    def warps(self) -> list[Image]:
        return bits(ROW, 16, 16 * self.down) + bits(COLUMN, self.warp_columns, self.columns)

    @property
    def repeats(self) -> list[Image]:
        """How a warp's 16x8 blocks of sums follow one another."""
        return bits(COLUMN, 8, self.warp_columns) + bits(ROW, 16 * self.down, self.rows)

    @property
    def chunk_columns(self) -> int:
        """The epilogue takes a warp's sums a chunk at a time."""
        return min(self.warp_columns, _CHUNK_COLUMNS)

    @property
    def chunks(self) -> int:
        return self.sums * WARP // (CHUNK_ROWS * self.chunk_columns)

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_ROWS * self.chunk_columns * ELEMENT

    @property
    def layout(self) -> LinearMap:
        """From an `element` of a `chunk` of a `lane` of a `warp`, to where that sum is in the tile."""
        within = len(bits(COLUMN, 8, self.chunk_columns))
        return SUMS.extended(element=self.repeats[:within], chunk=self.repeats[within:], warp=self.warps)


# Largest first, which wins a tie.
_FOR_WARPS = (
    Tiling(128, 256, 32, 2, 4, 4),
    Tiling(256, 128, 32, 4, 2, 4),
    Tiling(128, 128, 32, 2, 2, 3),  # Small enough for two blocks to share a multiprocessor.
    Tiling(128, 128, 32, 2, 4, 4),
    Tiling(128, 64, 32, 4, 2, 4),
    Tiling(64, 128, 32, 2, 2, 4),
    Tiling(64, 64, 64, 2, 2, 4),
    Tiling(32, 64, 64, 2, 2, 4),
    Tiling(32, 32, 64, 2, 2, 6),
)
_FOR_WARPGROUPS = (
    Tiling(128, 256, 64, 8, 1, 4),
    Tiling(256, 128, 64, 8, 1, 4),
    Tiling(128, 128, 64, 8, 1, 6),
    Tiling(128, 128, 64, 4, 1, 6, teams=2),
    Tiling(128, 64, 64, 4, 1, 8, teams=2),
    Tiling(64, 128, 64, 4, 1, 8, teams=2),
    Tiling(64, 64, 64, 4, 1, 8, teams=2),
    Tiling(64, 32, 64, 4, 1, 12, teams=2),
    Tiling(64, 16, 64, 4, 1, 12, teams=2),
)
CONSUMERS = 2 * WARPGROUP  # The threads of a block's teams, where another warpgroup loads for them.


class Demands(NamedTuple):
    """What a kernel needs of any tiling."""

    passes: tuple[int, ...]  # For each pass along a depth, how many right factors share its left one.
    inputs: int  # The epilogue's operands that go through shared memory,
    outputs: int  # and its results that do.
    gathers: bool  # Some factor passes through registers.

    def stage_bytes(self, tiling: Tiling) -> int:
        return (tiling.rows + max(self.passes) * tiling.columns) * tiling.depth * ELEMENT

    def slots(self, tiling: Tiling) -> int:
        """The chunks that a warp has room for. An operand arrives whole, while the products are computed."""
        return tiling.chunks if self.inputs else min(tiling.chunks, 2)

    def warp_bytes(self, tiling: Tiling) -> int:
        """A result takes the place of an operand."""
        return max(self.inputs, self.outputs) * self.slots(tiling) * tiling.chunk_bytes

    def starts(self, tiling: Tiling) -> tuple[int, int]:
        """In shared memory, of the warps' chunks, which follow the ring, and of the mbarriers after them."""
        chunks = tiling.stages * self.stage_bytes(tiling)
        return chunks, chunks + CONSUMERS // WARP * self.warp_bytes(tiling)

    def shared_bytes(self, tiling: Tiling, gpu: Gpu) -> int:
        chunks, barriers = self.starts(tiling)
        return barriers + _BARRIER_BYTES if gpu.has_warpgroups else chunks


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depths: tuple[int, ...]  # Of each pass.
    epilogue: int  # Roughly, instructions for each element.


def choose_tiling(problem: Problem, demands: Demands, gpu: Gpu) -> Tiling:
    """The fastest that fits. The smallest always fits shared memory, and spills if it must."""
    fitting, most_sums = [], _MAX_SUMS // 2 if demands.gathers else _MAX_SUMS
    for tiling in _FOR_WARPGROUPS if gpu.has_warpgroups else _FOR_WARPS:
        excess = demands.shared_bytes(tiling, gpu) - gpu.shared_bytes
        stages = tiling.stages - max(ceil_div(excess, demands.stage_bytes(tiling)), 0)
        if stages >= _MIN_STAGES:
            fitting.append(tiling._replace(stages=stages))
    roomy = [tiling for tiling in fitting if tiling.sums * sum(demands.passes) <= most_sums]
    return min(roomy or fitting[-1:], key=lambda tiling: _cycles(tiling, problem, demands))


def _cycles(tiling: Tiling, problem: Problem, demands: Demands) -> float:
    rows, columns = tiling.rows, tiling.columns
    tiles = problem.batch * ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)
    products = sum(
        depth * max(rows * columns * n / _PRODUCTS_PER_CYCLE, (rows + columns * n) / _ELEMENTS_PER_CYCLE)
        for depth, n in zip(problem.depths, demands.passes, strict=True)
    )
    epilogue = rows * columns * problem.epilogue / _INSTRUCTIONS_PER_CYCLE
    turns = ceil_div(tiles, _MULTIPROCESSORS)
    return turns * (products + epilogue) - (tiling.teams > 1) * (turns - 1) * min(products, epilogue)
