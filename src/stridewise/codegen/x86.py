"""The instructions for which x86 has something that LLVM's portable forms do not reach."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stridewise.codegen.instructions import Instructions
from stridewise.codegen.text import Module, literal, scalar_type, type_of
from stridewise.ir.dtypes import F16, I16, U64
from stridewise.ir.kernel import Function, Memory, Value
from stridewise.targets import Target


class X86Instructions(Instructions):
    # Tuning for a particular core adds a second scheduling pass, which these loops don't gain from.
    attributes = '"prefer-vector-width"="512" "min-legal-vector-width"="512" "tune-cpu"="generic"'

    def __init__(self, module: Module, target: Target, function: Function) -> None:
        super().__init__(module, target, function)
        self._masked: dict[Value, tuple[Value, Any]] = {}  # The operand and the literal of each `and`.

    def op_pause(self, attr: None) -> None:
        self.intrinsic("x86.sse2.pause", "void")

    def op_drain(self, attr: None) -> None:
        self.intrinsic("x86.sse.sfence", "void")

    def op_load(
        self, result: Value, memory: Memory, base: Value, offset: Value, mask: Value | None = None
    ) -> str:
        if result.lanes > 1 or result.dtype is not F16:
            return super().op_load(result, memory, base, offset, mask)
        # LLVM would insert it into a used register, and so make each row wait for the one before.
        bits = Value(result.builder, I16)
        self.names[bits] = super().op_load(bits, memory, base, offset, mask)
        return self.let(f"bitcast i16 {self.op_opaque(bits, None, bits)} to half")

    def op_mulhi(self, result: Value, attr: None, a: Value, b: Value) -> str:
        """Vectors have only a product of 32-bit halves, and LLVM would take the lanes apart instead."""
        if a.lanes == 1 or a.dtype is not U64:
            return super().op_mulhi(result, attr, a, b)

        def op(name: str, x: str, y: str) -> str:
            return self.let(f"{name} {type_of(a)} {x}, {y}")

        low, half = literal(2**32 - 1, U64, a.lanes), literal(32, U64, a.lanes)
        (a0, a1), (b0, b1) = ((op("and", x, low), op("lshr", x, half)) for x in map(self.name, (a, b)))
        first = op("add", op("mul", a1, b0), op("lshr", op("mul", a0, b0), half))
        second = op("add", op("mul", a0, b1), op("and", first, low))
        return op("add", op("mul", a1, b1), op("add", op("lshr", first, half), op("lshr", second, half)))

    def op_scalb(self, result: Value, attr: None, x: Value, exponent: Value) -> str:
        return self._avx512("scalef", result, (x, exponent))

    def op_logb(self, result: Value, attr: None, x: Value) -> str:
        return self._avx512("getexp", result, (x,))

    def op_significand(self, result: Value, attr: None, x: Value) -> str:
        return self._avx512("getmant", result, (x,), "i32 15")  # In [0.75, 1.5), unsigned, NaN below zero.

    def _avx512(self, name: str, result: Value, operands: tuple[Value, ...], *immediates: str) -> str:
        """A float instruction whose intrinsic also takes a mask, which is full, and a rounding mode."""
        lanes = 64 // result.dtype.size
        vector = f"<{lanes} x {scalar_type(result.dtype)}>"
        intrinsic = f"x86.avx512.mask.{name}.{_packed(result)}.512"
        rest = (*immediates, f"{vector} undef", f"i{lanes} -1", "i32 4")
        return self._by_register(result, lambda *xs: self.intrinsic(intrinsic, vector, *xs, *rest), *operands)

    def op_pair_dot(self, result: Value, attr: None, total: Value, a: Value, b: Value) -> str:
        """`total` plus, in each lane, the products of two neighbouring bfloat16 elements."""
        factors = (f"<32 x bfloat> {self.let(f'bitcast {self.typed(x)} to <32 x bfloat>')}" for x in (a, b))
        return self.intrinsic("x86.avx512bf16.dpbf16ps.512", "<16 x float>", self.typed(total), *factors)

    def op_and(self, result: Value, attr: None, x: Value, mask: Value) -> str:
        self._masked[result] = x, mask.literal
        return self._lanewise("and", (x, mask))

    def op_lookup(self, result: Value, table: tuple[Any, ...], index: Value) -> str:
        dtype, register = result.dtype, self.target.vector_bytes
        fits = len(table) * dtype.size <= self.target.permute_bytes and index.dtype.size == dtype.size
        if result.lanes == 1 or not fits or dtype.size not in ((4, 8) if register == 64 else (4,)):
            return super().op_lookup(result, table, index)
        lanes = register // dtype.size
        vector, padded = f"<{lanes} x {scalar_type(dtype)}>", table + table[:1] * (2 * lanes - len(table))
        registers = [f"{vector} {literal(padded[k : k + lanes], dtype)}" for k in range(0, len(table), lanes)]
        # A permute ignores the high bits of its index, but LLVM would still clear them.
        unmasked, mask = self._masked.get(index, (index, None))
        return self._permute(result, unmasked if mask == len(registers) * lanes - 1 else index, *registers)

    def op_permute(self, result: Value, attr: None, picks: Value, *registers: Value) -> str:
        return self._permute(result, picks, *map(self.typed, registers))

    def _permute(self, result: Value, index: Value, low: str, high: str | None = None) -> str:
        kind, register = _packed(result), self.target.vector_bytes
        vector = f"<{register // result.dtype.size} x {scalar_type(result.dtype)}>"

        def permute(picks: str) -> str:
            if register == 32:
                return self.intrinsic(f"x86.avx2.perm{kind}", vector, low, picks)
            if high:
                return self.intrinsic(f"x86.avx512.vpermi2var.{kind}.512", vector, low, picks, high)
            spelling = {"ps": "sf", "pd": "df", "d": "si", "q": "di"}.get(kind, kind)
            return self.intrinsic(f"x86.avx512.permvar.{spelling}.512", vector, low, picks)

        return self._by_register(result, permute, index)

    def _by_register(self, result: Value, apply: Callable[..., str], *operands: Value) -> str:
        """Apply a one-register intrinsic to vectors of any power-of-two length."""
        element, lanes = scalar_type(result.dtype), self.target.vector_bytes // result.dtype.size
        starts = range(0, result.lanes, lanes)
        pieces = [apply(*(self._register(x, start, lanes) for x in operands)) for start in starts]
        if result.lanes < lanes:
            return self.shuffle(element, lanes, pieces[0], "undef", range(result.lanes))
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self.shuffle(element, lanes, low, high, range(2 * lanes)) for low, high in pairs]
            lanes *= 2
        return pieces[0]

    def _register(self, x: Value, start: int, lanes: int) -> str:
        element = scalar_type(x.dtype)
        vector = f"<{lanes} x {element}>"
        if x.lanes == 1:
            return f"{vector} " + self.let(f"insertelement {vector} zeroinitializer, {self.typed(x)}, i32 0")
        if x.lanes == lanes:
            return self.typed(x)
        picks = [min(lane, x.lanes) for lane in range(start, start + lanes)]
        return f"{vector} " + self.shuffle(element, x.lanes, self.name(x), "zeroinitializer", picks)


def _packed(value: Value) -> str:
    names = {4: "ps", 8: "pd"} if value.dtype.is_float else {1: "qi", 2: "hi", 4: "d", 8: "q"}
    return names[value.dtype.size]
