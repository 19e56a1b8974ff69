"""NVIDIA's instructions."""

from __future__ import annotations

from stridewise.codegen.gpu import GpuInstructions
from stridewise.codegen.text import type_of
from stridewise.ir.kernel import Function, Memory, Space, Value

_SPECIAL_REGISTERS = {"thread": "tid.x", "threads": "ntid.x", "block": "ctaid.x"}


class NvptxInstructions(GpuInstructions):
    def header(self, function: Function) -> str:
        if function not in self.module.exported:
            return super().header(function)
        by_value = [(f"[{max(function.words, 1)} x i64]", 8, "words")]
        by_value += [("[128 x i8]", 64, f"map{number}") for number in range(function.tensor_maps)]
        parameters = ", ".join(
            f'ptr byval({t}) align {n} "nvvm.grid_constant" %{name}' for t, n, name in by_value
        )
        # 128 registers for each of the widest team's 512 threads are all that a multiprocessor has.
        attributes = 'convergent nounwind "nvvm.maxnreg"="128"'
        return f"define ptx_kernel void {self.module.name(function)}({parameters}) {attributes}"

    def op_parameter(self, result: Value, number: int) -> str:
        return self.let(
            f"load {type_of(result)}, ptr {self.let(f'getelementptr i64, ptr %words, i32 {number}')}, align 8"
        )

    def op_special(self, result: Value, name: str) -> str:
        return self.let(
            f"zext i32 {self.intrinsic(f'nvvm.read.ptx.sreg.{_SPECIAL_REGISTERS[name]}', 'i32')} to i64"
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

    # Memory

    def _shared(self, offset: Value) -> str:
        return "i32 " + self.let(
            f"ptrtoint ptr addrspace(3) {self._base(offset, Memory(Space.SHARED))} to i32"
        )

    def _word(self, value: Value) -> str:
        return "i32 " + self.let(f"trunc {self.typed(value)} to i32")

    def _asm(self, text: str, *operands: str, result: tuple[str, str] | None = None) -> str:
        """Inline PTX that nothing is moved across. `result` is a type and its constraint."""
        inputs = ["r" if operand.startswith("i32") else "l" for operand in operands]
        constraints = ",".join([*([result[1]] if result else []), *inputs, "~{memory}"])
        call = f'asm sideeffect "{text}", "{constraints}"({", ".join(operands)}) convergent'
        if result:
            return self.let(f"call {result[0]} {call}")
        self.line(f"call void {call}")
        return ""

    # Teams

    def op_exchange(self, result: Value, attr: None, lanes: Value, x: Value, distance: Value) -> str:
        return self.intrinsic(
            "nvvm.shfl.sync.bfly.i32", "i32", *map(self.typed, (lanes, x, distance)), "i32 31"
        )

    def op_sync_lanes(self, attr: None, lanes: Value) -> None:
        self.intrinsic("nvvm.bar.warp.sync", "void", self.typed(lanes))

    def op_sync_block(self, attr: None) -> None:
        self.intrinsic("nvvm.barrier.cta.sync.all", "void", "i32 0")

    def op_sync_cluster(self, attr: None) -> None:
        self.intrinsic("nvvm.barrier.cluster.arrive", "void")
        self.intrinsic("nvvm.barrier.cluster.wait", "void")

    def op_load_remote(self, result: Value, attr: None, offset: Value, rank: Value) -> str:
        place = self._asm(
            "mapa.shared::cluster.u32 $0, $1, $2;",
            self._shared(offset),
            self._word(rank),
            result=("i32", "=r"),
        )
        return self._asm("ld.shared::cluster.b64 $0, [$1];", f"i32 {place}", result=("i64", "=l"))

    # Bulk copies

    def op_barrier_init(self, attr: None, barrier: Value) -> None:
        self._asm("mbarrier.init.shared::cta.b64 [$0], 1;", self._shared(barrier))

    def op_barrier_expect(self, attr: None, barrier: Value, size: Value) -> None:
        self._asm(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self._shared(barrier), self._word(size)
        )

    def op_barrier_passed(self, result: Value, attr: None, barrier: Value, parity: Value) -> str:
        text = "mbarrier.try_wait.parity.shared::cta.b64 $0, [$1], $2;"
        return self._asm(text, self._shared(barrier), self._word(parity), result=("i1", "=b"))

    def op_fence_async(self, attr: None) -> None:
        self._asm("fence.proxy.async.shared::cta;")

    def _box(self, number: int, coordinates: tuple[Value, ...], first: int) -> tuple[str, list[str]]:
        """A box, with its operands counted from `first`. PTX puts the fastest axis first."""
        operands = [
            "i64 " + self.let(f"ptrtoint ptr %map{number} to i64"),
            *map(self._word, coordinates[::-1]),
        ]
        places = ", ".join(f"${first + 1 + k}" for k in range(len(coordinates)))
        return f"[${first}, {{{places}}}]", operands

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
