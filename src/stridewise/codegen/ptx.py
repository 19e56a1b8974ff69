"""The writing of inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.codegen.gpu import GpuInstructions
from stridewise.ir.kernel import Value

_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "float": "f"}


def places(first: int, count: int) -> str:
    """Consecutive operands, as a vector."""
    return "{" + ", ".join(f"${first + k}" for k in range(count)) + "}"


class InlinePtx(GpuInstructions):
    def _word(self, value: Value) -> str:
        return (
            self.typed(value)
            if value.dtype.size == 4
            else "i32 " + self.let(f"trunc {self.typed(value)} to i32")
        )

    def _shared(self, *offsets: Value) -> str:
        """The 32-bit address of the sum of some offsets."""
        address = f"ptrtoint (ptr addrspace(3) {self._shared_array()} to i32)"
        for offset in offsets:
            address = self.let(f"add {self._word(offset)}, {address}")
        return f"i32 {address}"

    def _asm(self, text: str, *operands: str, results: Sequence[str] = (), tied: bool = False) -> str:
        """Inline PTX that nothing is moved across. Its results, of the types given, are numbered first, and
        several form a structure. If they are `tied`, the last operands are their previous values."""
        inputs = [_CONSTRAINTS[operand.split()[0]] for operand in operands]
        if tied:
            inputs[-len(results) :] = map(str, range(len(results)))
        constraints = ",".join([*(f"={_CONSTRAINTS[type_]}" for type_ in results), *inputs, "~{memory}"])
        call = f'asm sideeffect "{text}", "{constraints}"({", ".join(operands)}) convergent'
        if results:
            return self.let(f"call {self._structure(results)} {call}")
        self.line(f"call void {call}")
        return ""

    @staticmethod
    def _structure(types: Sequence[str]) -> str:
        return types[0] if len(types) == 1 else "{" + ", ".join(types) + "}"
