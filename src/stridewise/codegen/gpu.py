"""What the instructions of all GPUs share. Addresses in shared memory are offsets into the block's one
dynamic array."""

from __future__ import annotations

from stridewise.codegen.instructions import Instructions
from stridewise.codegen.text import scalar_type, type_of
from stridewise.ir.kernel import Function, Memory, Space, Value

_SHARED = "@shared = external addrspace(3) global [0 x i8], align 1024"  # The period of the widest swizzle.


class GpuInstructions(Instructions):
    attributes = "convergent"

    def leave(self, result: str) -> None:
        super().leave("void" if self.function in self.module.exported else result)

    def op_opaque(self, result: Value, attr: None, x: Value) -> str:
        return self.name(x)

    def op_patch(self, result: Value, routine: Function, needed: Value, usual: Value, *args: Value) -> str:
        """A call under a branch for each lane, which needs no stack."""
        if result.lanes == 1:
            return super().op_patch(result, routine, needed, usual, *args)
        vector, element, name = type_of(result), scalar_type(result.dtype), self.name(usual)
        for lane in range(result.lanes):
            flag, *scalars = (self.lane(x, lane) for x in (needed, *args))
            (call, done), entered_from = self.labels("patch", "patched"), self.label
            self.line(f"br i1 {flag}, label %{call}, label %{done}")
            self.start(call)
            operands = ", ".join(f"{scalar_type(x.dtype)} {s}" for x, s in zip(args, scalars, strict=True))
            exact = self.let(f"call {element} {self.module.name(routine)}({operands})")
            patched = self.let(f"insertelement {vector} {name}, {element} {exact}, i32 {lane}")
            self.line(f"br label %{done}")
            self.start(done)
            name = self.let(f"phi {vector} [{name}, %{entered_from}], [{patched}, %{call}]")
        return name

    def _space(self, memory: Memory) -> int:
        return {Space.GLOBAL: 1, Space.READ_ONLY: 1, Space.SHARED: 3, Space.ANY: 0}[memory.space]

    def _base(self, base: Value, memory: Memory) -> str:
        if memory.space is not Space.SHARED:
            return super()._base(base, memory)
        return self.let(f"getelementptr i8, ptr addrspace(3) {self._shared_array()}, {self.typed(base)}")

    def _shared_array(self) -> str:
        self.module.declarations[_SHARED] = None
        return "@shared"
