"""AMD's instructions. None may be inline assembly, for which llvmlite has no parser.

An access with `Bounds` goes through a buffer descriptor, which gives zero for a load past its end and
drops a store there. So a masked-off lane needs no branch: it is pointed at the end.
"""

from __future__ import annotations

from stridewise.codegen.gpu import GpuInstructions
from stridewise.codegen.text import type_of, vector_type
from stridewise.codegen.verify import instructions
from stridewise.ir.dtypes import F16, I64, SIGNED
from stridewise.ir.kernel import Builder, Function, Memory, Space, Value
from stridewise.targets import BUFFER_WORD, MAX_BUFFER_BYTES

_WINDOW = 1 << 31  # A huge array has a descriptor at each multiple of this, which reaches well past the next.
_PIECES = {  # By size, the types that buffer instructions move, and their suffixes. LLVM aborts on others.
    **{size: (f"i{8 * size}",) * 2 for size in (1, 2, 4, 8)},
    16: ("<4 x i32>", "v4i32"),
}
_BLOCK_WIDTH = 12  # Its place among the arguments that the runtime adds to a version 5 code object's.
_VERSION_5 = '!llvm.module.flags = !{!2}\n!2 = !{i32 1, !"amdhsa_code_object_version", i32 500}'
# LLVM's optimiser would find that these go unused. Without it, the runtime would have to set up each one.
_UNUSED = (
    "completion-action default-queue dispatch-id dispatch-ptr heap-ptr hostcall-ptr lds-kernel-id "
    "multigrid-sync-arg queue-ptr workgroup-id-y workgroup-id-z workitem-id-y workitem-id-z"
)


class AmdgpuInstructions(GpuInstructions):
    tables = Space.READ_ONLY

    def header(self, function: Function) -> str:
        if function not in self.module.exported:
            # Unless it is told, LLVM marks the kernel as needing a stack, which HIP gives every thread.
            return f"{super().header(function)} norecurse"
        self.module.declarations[_VERSION_5] = None
        words = f"ptr addrspace(4) byref([{max(function.words, 1)} x i64]) align 8 %words"
        unused = " ".join(f'"amdgpu-no-{name}"' for name in _UNUSED.split())
        attributes = f'convergent nounwind "amdgpu-flat-work-group-size"="1,512" {unused}'
        return f"define amdgpu_kernel void {self.module.name(function)}({words}) {attributes}"

    def _constant(self, type_: str, base: str, offset: int) -> str:
        pointer = self.let(f"getelementptr i8, ptr addrspace(4) {base}, i32 {offset}")
        return self.let(f"load {type_}, ptr addrspace(4) {pointer}, !invariant.load !1")

    def op_parameter(self, result: Value, number: int) -> str:
        return self._constant(type_of(result), "%words", 8 * number)

    # Arithmetic that LLVM would get wrong

    def _hidden(self, x: Value) -> Value:
        """The same value, with its sign flipped if the block has 2**15 threads, which LLVM can't rule out.

        `llvm.arithmetic.fence` won't do. On a value that all threads share, it can end the process.
        """
        b = Builder("", (), self.target)
        sign = b.emit("special", (), I64, 1, "threads") >> 15 << x.dtype.bits - 1
        same = Value(b, x.dtype, x.lanes)
        self.names[same] = self.name(x)
        hidden = (same.bits() ^ sign.cast(SIGNED[x.dtype.size])).bitcast(x.dtype)
        for instruction in instructions(b.block):
            self.instruction(instruction)
        return hidden

    def op_cast(self, result: Value, attr: None, x: Value) -> str:
        """It would round a product to float16 by an FMA that adds 0, and so lose the sign of a zero."""
        return super().op_cast(result, attr, self._hidden(x) if result.dtype is F16 else x)

    def op_div(self, result: Value, attr: None, x: Value, y: Value) -> str:
        """It would divide integers that it knows to have 24 bits by a reciprocal, and may be off by one."""
        return self._lanewise("div", (x if x.dtype.is_float or x.dtype.size < 4 else self._hidden(x), y))

    # Teams

    def op_special(self, result: Value, name: str) -> str:
        if name == "threads":
            added = self.intrinsic("amdgcn.implicitarg.ptr", "ptr addrspace(4)")
            return self.let(f"zext i16 {self._constant('i16', added, _BLOCK_WIDTH)} to i64")
        unit = {"thread": "workitem", "block": "workgroup"}[name]
        return self.let(f"zext i32 {self.intrinsic(f'amdgcn.{unit}.id.x', 'i32')} to i64")

    def op_exchange(self, result: Value, attr: None, lanes: Value, x: Value, distance: Value) -> str:
        """A lane is named by the address of its word, of which the hardware takes the low bits."""
        other = self.let(f"xor i32 {self.intrinsic('amdgcn.workitem.id.x', 'i32')}, {self.name(distance)}")
        address = self.let(f"shl i32 {other}, 2")
        return self.intrinsic("amdgcn.ds.bpermute", "i32", f"i32 {address}", self.typed(x))

    def _barrier(self, name: str, scope: str) -> None:
        """A barrier by itself orders no memory."""
        self.line(f'fence syncscope("{scope}") release')
        self.intrinsic(f"amdgcn.{name}.barrier", "void")
        self.line(f'fence syncscope("{scope}") acquire')

    def op_sync_lanes(self, attr: None, lanes: Value) -> None:
        self._barrier("wave", "wavefront")

    def op_sync_block(self, attr: None) -> None:
        self._barrier("s", "workgroup")

    # Buffers

    def op_load(
        self, result: Value, memory: Memory, base: Value, offset: Value, mask: Value | None = None
    ) -> str:
        if not memory.bounds:
            return super().op_load(result, memory, base, offset, mask)
        size, places = self._pieces(result, memory, base, offset, mask)
        piece, kind = _PIECES[size]
        loaded = [self.intrinsic(f"amdgcn.raw.ptr.buffer.load.{kind}", piece, place) for place in places]
        if len(loaded) == 1:
            return self.let(f"bitcast {piece} {loaded[0]} to {type_of(result)}")
        vector, name = f"<{len(loaded)} x {piece}>", "poison"
        for k, each in enumerate(loaded):
            name = self.let(f"insertelement {vector} {name}, {piece} {each}, i32 {k}")
        return self.let(f"bitcast {vector} {name} to {type_of(result)}")

    def op_store(
        self, memory: Memory, base: Value, offset: Value, x: Value, mask: Value | None = None
    ) -> None:
        if not memory.bounds:
            return super().op_store(memory, base, offset, x, mask)
        size, places = self._pieces(x, memory, base, offset, mask)
        piece, kind = _PIECES[size]
        vector = vector_type(piece, len(places))
        bits = self.let(f"bitcast {self.typed(x)} to {vector}")
        for k, place in enumerate(places):
            data = self.let(f"extractelement {vector} {bits}, i32 {k}") if len(places) > 1 else bits
            self.intrinsic(f"amdgcn.raw.ptr.buffer.store.{kind}", "void", f"{piece} {data}", place)

    def _pieces(
        self, x: Value, memory: Memory, base: Value, offset: Value, mask: Value | None
    ) -> tuple[int, list[str]]:
        """The bytes that each instruction of an access moves, and the operands that say where.

        A word's address loses its two low bits, so an access that is aligned to less goes in smaller pieces.
        """
        assert memory.bounds
        runs = x.lanes if offset.lanes > 1 or mask is not None else 1
        length = x.lanes // runs * x.dtype.size
        size = length if memory.alignment >= BUFFER_WORD else min(length, memory.alignment)
        start, extent = (self._constant("i64", "%words", 8 * number) for number in memory.bounds[:2])
        origin, places = self.let(f"sub {self.typed(base)}, {start}"), []
        for run in range(runs):
            at = self.let(f"add i64 {origin}, {self.lane(offset, run)}")
            if run and offset.lanes == 1:
                at = self.let(f"add i64 {at}, {run * length}")
            if mask is not None:
                at = self.let(f"select i1 {self.lane(mask, run)}, i64 {at}, i64 {extent}")
            descriptor, first = self._describe(start, extent, at, memory.bounds.huge)
            offsets = [first, *(self.let(f"add i32 {first}, {k}") for k in range(size, length, size))]
            places += [f"ptr addrspace(8) {descriptor}, i32 {each}, i32 0, i32 0" for each in offsets]
        return size, places

    def _describe(self, start: str, extent: str, at: str, huge: bool) -> tuple[str, str]:
        """A descriptor that reaches byte `at` of an array, and that byte's offset in it.

        An offset outside the array becomes its end. Otherwise LLVM could split a good offset into a
        negative register and a positive immediate, which the hardware takes to be out of range.
        """
        if huge:  # LLVM loops over the descriptors that a warp's threads ask for, which are mostly one.
            at = self.intrinsic("umin.i64", "i64", f"i64 {at}", f"i64 {extent}")
            window = self.let(f"and i64 {at}, {-_WINDOW}")
            start, at, rest = (
                self.let(f"{op} i64 {x}, {window}")
                for op, x in (("add", start), ("sub", at), ("sub", extent))
            )
            extent = self.intrinsic("umin.i64", "i64", f"i64 {rest}", f"i64 {MAX_BUFFER_BYTES}")
        assert self.target.gpu
        pointer = self.let(f"inttoptr i64 {start} to ptr addrspace(1)")
        fields = (
            f"ptr addrspace(1) {pointer}",
            "i16 0",
            f"i64 {extent}",
            f"i32 {self.target.gpu.buffer_flags}",
        )
        descriptor = self.intrinsic("amdgcn.make.buffer.rsrc.p8.p1", "ptr addrspace(8)", *fields)
        words = (f"i32 {self.let(f'trunc i64 {x} to i32')}" for x in (at, extent))
        return descriptor, self.intrinsic("umin.i32", "i32", *words)
