"""NVIDIA's instructions, apart from those of the tensor cores."""

from __future__ import annotations

from stridewise.codegen.nvptx_matrix import MatrixInstructions
from stridewise.codegen.ptx import places
from stridewise.codegen.text import type_of, vector_type
from stridewise.ir.dtypes import BF16
from stridewise.ir.kernel import Function, Value

_SPECIAL_REGISTERS = {"thread": "tid.x", "threads": "ntid.x", "block": "ctaid.x", "blocks": "nctaid.x"}


class NvptxInstructions(MatrixInstructions):
    def header(self, function: Function) -> str:
        if function not in self.module.exported:
            return super().header(function)
        by_value = [(f"[{max(function.words, 1)} x i64]", 8, "words")]
        by_value += [("[128 x i8]", 64, f"map{number}") for number in range(function.tensor_maps)]
        parameters = ", ".join(
            f'ptr byval({t}) align {n} "nvvm.grid_constant" %{name}' for t, n, name in by_value
        )
        attributes = f'convergent nounwind "nvvm.maxnreg"="{function.registers}"'
        return f"define ptx_kernel void {self.module.name(function)}({parameters}) {attributes}"

    def op_parameter(self, result: Value, number: int) -> str:
        return self.let(
            f"load {type_of(result)}, ptr {self.let(f'getelementptr i64, ptr %words, i32 {number}')}, align 8"
        )

    def op_special(self, result: Value, name: str) -> str:
        return self.let(
            f"zext i32 {self.intrinsic(f'nvvm.read.ptx.sreg.{_SPECIAL_REGISTERS[name]}', 'i32')} to i64"
        )

    def op_cast(self, result: Value, attr: None, x: Value) -> str:
        if result.dtype is not BF16:
            return super().op_cast(result, attr, x)
        rounded = vector_type("bfloat", x.lanes)
        return self.let(
            f"bitcast {rounded} {self.let(f'fptrunc {self.typed(x)} to {rounded}')} to {type_of(result)}"
        )

    def op_bswap(self, result: Value, attr: None, x: Value) -> str:
        """Lane by lane: from sm_100 on, LLVM packs 32-bit lanes in pairs, and aborts on swapping those."""
        if x.lanes == 1 or x.dtype.bits != 32:
            return self._lanewise("bswap", (x,))
        name = "poison"
        for lane in range(x.lanes):
            word = self.let(f"extractelement {self.typed(x)}, i32 {lane}")
            swapped = self.intrinsic("bswap.i32", "i32", f"i32 {word}")
            name = self.let(f"insertelement {type_of(x)} {name}, i32 {swapped}, i32 {lane}")
        return name

    # Teams

    def op_exchange(self, result: Value, attr: None, lanes: Value, x: Value, distance: Value) -> str:
        return self.intrinsic(
            "nvvm.shfl.sync.bfly.i32", "i32", *map(self.typed, (lanes, x, distance)), "i32 31"
        )

    def op_uniform(self, result: Value, attr: None, x: Value) -> str:
        """The first lane's value, which the assembler then knows to be the same in the whole warp."""
        return self.intrinsic("nvvm.shfl.sync.idx.i32", "i32", "i32 -1", self.typed(x), "i32 0", "i32 31")

    def op_sync_lanes(self, attr: None, lanes: Value) -> None:
        self.intrinsic("nvvm.bar.warp.sync", "void", self.typed(lanes))

    def op_sync_block(self, attr: None) -> None:
        self.intrinsic("nvvm.barrier.cta.sync.all", "void", "i32 0")

    def op_sync_named(self, threads: int, barrier: Value) -> None:
        self._asm(f"bar.sync $0, {threads};", self._word(barrier))

    def op_arrive_named(self, threads: int, barrier: Value) -> None:
        self._asm(f"bar.arrive $0, {threads};", self._word(barrier))

    def op_sync_cluster(self, attr: None) -> None:
        self.intrinsic("nvvm.barrier.cluster.arrive", "void")
        self.intrinsic("nvvm.barrier.cluster.wait", "void")

    def op_load_remote(self, result: Value, attr: None, offset: Value, rank: Value) -> str:
        place = self._asm(
            "mapa.shared::cluster.u32 $0, $1, $2;",
            self._shared(offset),
            self._word(rank),
            results=["i32"],
        )
        return self._asm("ld.shared::cluster.b64 $0, [$1];", f"i32 {place}", results=["i64"])

    # Bulk copies

    def op_barrier_init(self, arrivals: int, barrier: Value) -> None:
        self._asm(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", self._shared(barrier))

    def op_barrier_arrive(self, attr: None, barrier: Value) -> None:
        self._asm("mbarrier.arrive.shared::cta.b64 _, [$0];", self._shared(barrier))

    def op_barrier_expect(self, attr: None, barrier: Value, size: Value) -> None:
        self._asm(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self._shared(barrier), self._word(size)
        )

    def op_barrier_passed(self, result: Value, attr: None, barrier: Value, parity: Value) -> str:
        text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
        return self._asm(text, self._shared(barrier), self._word(parity), results=["i1"])

    def op_fence_async(self, attr: None) -> None:
        self._asm("fence.proxy.async.shared::cta;")

    def _map(self, number: int) -> str:
        return "i64 " + self.let(f"ptrtoint ptr %map{number} to i64")

    def op_prefetch_map(self, number: int) -> None:
        self._asm("prefetch.tensormap [$0];", self._map(number))

    def _box(self, number: int, coordinates: tuple[Value, ...], first: int) -> tuple[str, list[str]]:
        """A box, with its operands counted from `first`. PTX puts the fastest axis first."""
        operands = [self._map(number), *map(self._word, coordinates[::-1])]
        return f"[${first}, {places(first + 1, len(coordinates))}]", operands

    def op_bulk_load(self, number: int, shared: Value, barrier: Value, *coordinates: Value) -> None:
        box, operands = self._box(number, coordinates, 2)
        name = (
            f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
        )
        self._asm(f"{name} [$0], {box}, [$1];", self._shared(shared), self._shared(barrier), *operands)

    def op_bulk_store(self, number: int, shared: Value, *coordinates: Value) -> None:
        box, operands = self._box(number, coordinates, 1)
        name = f"cp.async.bulk.tensor.{len(coordinates)}d.global.shared::cta.tile.bulk_group"
        self._asm(f"{name} {box}, [$0];", self._shared(shared), *operands)

    def op_bulk_commit(self, attr: None) -> None:
        self._asm("cp.async.bulk.commit_group;")

    def op_bulk_wait(self, pending: int) -> None:
        """Until all but the latest `pending` groups have read their sources."""
        self._asm(f"cp.async.bulk.wait_group.read {pending};")
