"""The instructions of NVIDIA's tensor cores, and those that feed them.

One that yields several registers has a result of that many lanes, which only `register` may read.
"""

from __future__ import annotations

from stridewise.codegen.ptx import InlinePtx, places
from stridewise.codegen.text import scalar_type
from stridewise.ir.dtypes import BF16, F16, DType
from stridewise.ir.kernel import Block, Instruction, Value
from stridewise.targets.fragments import DEPTH, RowMap, Tile

_TYPES = {F16: "f16", BF16: "bf16"}
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}
_UNIT = 16  # A descriptor counts in this many bytes.


class MatrixInstructions(InlinePtx):
    def op_register(self, result: Value, number: int, registers: Value) -> str:
        if registers.lanes == 1:
            return self.name(registers)
        structure = self._structure([scalar_type(result.dtype)] * registers.lanes)
        return self.let(f"extractvalue {structure} {self.name(registers)}, {number}")

    def _update(self, text: str, sums: tuple[Value, ...], *operands: str) -> str:
        return self._asm(text, *operands, *map(self.typed, sums), results=["float"] * len(sums), tied=True)

    # Asynchronous copies of 16 bytes

    def op_copy_async(self, attr: None, base: Value, offset: Value, source: Value, size: Value) -> None:
        """Copies `size` bytes, and fills the rest with zeros."""
        operands = self._shared(base, offset), self.typed(source), self._word(size)
        self._asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", *operands)

    def op_copy_commit(self, attr: None) -> None:
        self._asm("cp.async.commit_group;")

    def op_copy_wait(self, pending: int) -> None:
        self._asm(f"cp.async.wait_group {pending};")

    # Matrices between shared memory and registers

    def op_row_address(self, result: Value, rows: RowMap, lane: Value, warp: Value) -> str:
        """Expanded only now, so that the arithmetic is that of the map which the verifier walked."""
        steps: Block = []
        with result.builder.inside(steps):
            offset = rows.offset(lane, warp)
        for step in steps:
            assert isinstance(step, Instruction)
            self.instruction(step)
        return self.name(offset)

    def op_load_matrices(self, result: Value, transposed: bool, base: Value, row: Value) -> str:
        count = result.lanes
        text = f"ldmatrix{_shape(count, transposed)} {places(0, count)}, [${count}];"
        return self._asm(text, self._shared(base, row), results=["i32"] * count)

    def op_store_matrices(self, transposed: bool, base: Value, row: Value, *words: Value) -> None:
        text = f"stmatrix{_shape(len(words), transposed)} [$0], {places(1, len(words))};"
        self._asm(text, self._shared(base, row), *map(self.typed, words))

    # Products

    def op_multiply_fragments(self, result: Value, dtype: DType, *registers: Value) -> str:
        """Four registers of the left factor, two of the right, and four sums."""
        name, sums = (
            f"mma.sync.aligned.m16n8k16.row.col.f32.{_TYPES[dtype]}.{_TYPES[dtype]}.f32",
            places(0, 4),
        )
        text = f"{name} {sums}, {places(4, 4)}, {places(8, 2)}, {sums};"
        return self._update(text, registers[6:], *map(self.typed, registers[:6]))

    def op_multiply_tiles(
        self, result: Value, attr: tuple[DType, tuple[Tile, int], tuple[Tile, int]], *args: Value
    ) -> str:
        """Two addresses, and the sums. Each factor is part of a tile, some bytes past its address."""
        (dtype, *factors), count = attr, result.lanes
        descriptors = [self._descriptor(base, *factor) for base, factor in zip(args, factors, strict=False)]
        transposed = ", ".join(str(int(tile.slow == DEPTH)) for tile, _ in factors)
        name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{_TYPES[dtype]}.{_TYPES[dtype]}"
        text = f"{name} {places(0, count)}, ${count}, ${count + 1}, 1, 1, 1, {transposed};"
        return self._update(text, args[2:], *descriptors)

    def _descriptor(self, base: Value, tile: Tile, offset: int) -> str:
        """The two strides are those between boxes, and between groups of eight rows."""
        leading = tile.height * tile.span if tile.slow == DEPTH else _UNIT
        strides = leading // _UNIT << 16 | tile.offset(**{tile.slow: 8}) // _UNIT << 32
        # In a cluster, an address has the block's rank in its upper bits.
        start = self.let(f"and i32 {self.let(f'lshr {self._shared(base)}, 4')}, {(1 << 14) - 1}")
        wide = self.let(f"zext i32 {self.let(f'add i32 {start}, {offset // _UNIT}')} to i64")
        return "i64 " + self.let(f"or i64 {wide}, {strides | _SWIZZLE_MODES[tile.span] << 62}")

    # The sums pass through a fence or a wait, since nothing else would keep their uses on the right side.

    def op_tiles_fence(self, result: Value, attr: None, *sums: Value) -> str:
        return self._update("wgmma.fence.sync.aligned;", sums)

    def op_tiles_commit(self, attr: None) -> None:
        self._asm("wgmma.commit_group.sync.aligned;")

    def op_tiles_wait(self, result: Value, pending: int, *sums: Value) -> str:
        return self._update(f"wgmma.wait_group.sync.aligned {pending};", sums)

    def op_set_registers(self, count: int) -> None:
        """Gives up some of a warpgroup's registers, or takes those that another has given up."""
        direction = "inc" if count > self.function.registers else "dec"
        self._asm(f"setmaxnreg.{direction}.sync.aligned.u32 {count};")


def _shape(matrices: int, transposed: bool) -> str:
    return f".sync.aligned.m8n8.x{matrices}{'.trans' * transposed}.shared.b16"
