"""The LLVM for each kernel instruction. A target overrides the few that it can do better."""

from __future__ import annotations

from typing import Any

from stridewise.codegen.text import Module, Text, literal, scalar_type, suffix, type_of, vector_type
from stridewise.ir.dtypes import BOOL, I64, DType
from stridewise.ir.kernel import ANY_MEMORY, Function, Instruction, Memory, Space, Value
from stridewise.targets import Target

_OPERATORS = {  # For floats, signed integers, and unsigned integers or booleans.
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": (None, "srem", "urem"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shl": (None, "shl", "shl"),
    "shr": (None, "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "neg": ("fneg", None, None),
}
_INTRINSICS = {
    **{name: (name, None, None) for name in ("sqrt", "fma", "floor", "ceil", "trunc", "copysign")},
    "rint": ("roundeven", None, None),
    "abs": ("fabs", "abs", None),
    "min": (None, "smin", "umin"),
    "max": (None, "smax", "umax"),
    "popcount": (None, "ctpop", "ctpop"),
    "clz": (None, "ctlz", "ctlz"),
    "ctz": (None, "cttz", "cttz"),
    "bswap": (None, "bswap", "bswap"),
}
_COLUMN = {"f": 0, "i": 1, "u": 2, "b": 2}


class Instructions(Text):
    """Each `op_*` method takes the result, the attribute and the operands, and returns the result's name."""

    attributes = ""
    tables = Space.ANY  # Where constant tables lie.

    def __init__(self, module: Module, target: Target, function: Function) -> None:
        super().__init__(module)
        self.target, self.function = target, function
        self.names |= {parameter: f"%p{number}" for number, parameter in enumerate(function.parameters)}

    def header(self, function: Function) -> str:
        linkage = "" if function in self.module.exported else "internal "
        signature = f"{self.module.name(function)}({', '.join(map(self.typed, function.parameters))})"
        attributes = "cold noinline optnone" if function.cold else self.attributes
        return f"define {linkage}{scalar_type(function.result or I64)} {signature} nounwind {attributes}"

    def instruction(self, instruction: Instruction) -> None:
        op, args, result, attr = instruction
        method = getattr(self, f"op_{op}", None)
        if result is not None:
            self.names[result] = method(result, attr, *args) if method else self._lanewise(op, args)
        else:
            assert method, op
            method(attr, *args)

    def _lanewise(self, op: str, args: tuple[Value, ...]) -> str:
        first, column = args[0], _COLUMN[args[0].dtype.kind]
        assert not first.dtype.is_half, f"{op} on {first.dtype}"
        if op in _OPERATORS and (operator := _OPERATORS[op][column]):
            return self.let(f"{operator} {type_of(first)} {', '.join(map(self.name, args))}")
        if name := _INTRINSICS[op][column]:
            total = ["i1 false"] if name in ("abs", "ctlz", "cttz") else []
            return self.intrinsic(f"{name}.{suffix(first)}", type_of(first), *map(self.typed, args), *total)
        order = {"min": "olt", "max": "ogt"}[op]
        wins = self.let(f"fcmp {order} {self.typed(first)}, {self.name(args[1])}")
        return self.let(f"select {vector_type('i1', first.lanes)} {wins}, {', '.join(map(self.typed, args))}")

    def op_select(self, result: Value, attr: None, *args: Value) -> str:
        return self.let("select " + ", ".join(map(self.typed, args)))

    def op_mulhi(self, result: Value, attr: None, a: Value, b: Value) -> str:
        bits, lanes = a.dtype.bits, a.lanes
        wide, extend = vector_type(f"i{2 * bits}", lanes), "sext" if a.dtype.kind == "i" else "zext"
        left, right = (self.let(f"{extend} {self.typed(x)} to {wide}") for x in (a, b))
        product = self.let(f"mul {wide} {left}, {right}")
        upper = self.let(
            f"lshr {wide} {product}, " + (f"splat (i{2 * bits} {bits})" if lanes > 1 else str(bits))
        )
        return self.let(f"trunc {wide} {upper} to {type_of(a)}")

    def op_cast(self, result: Value, attr: None, x: Value) -> str:
        old, new = x.dtype, result.dtype
        if new is BOOL:
            return self.let(f"{_OPERATORS['ne'][_COLUMN[old.kind]]} {self.typed(x)}, zeroinitializer")
        if old.is_float and new.is_float:
            operator = "fpext" if new.size > old.size else "fptrunc"
        elif new.is_float:
            operator = "sitofp" if old.kind == "i" else "uitofp"
        elif old.is_float:
            operator = "fptosi" if new.kind == "i" else "fptoui"
        elif old is BOOL or new.size > old.size:
            operator = "sext" if old.kind == "i" else "zext"
        else:
            operator = "trunc" if new.size < old.size else "bitcast"
        name = self.let(f"{operator} {self.typed(x)} to {type_of(result)}")
        return self.let(f"freeze {type_of(result)} {name}") if old.is_float and not new.is_float else name

    def op_bitcast(self, result: Value, attr: None, x: Value) -> str:
        return self.let(f"bitcast {self.typed(x)} to {type_of(result)}")

    def op_opaque(self, result: Value, attr: None, x: Value) -> str:
        return self.let(f'call {type_of(x)} asm "", "=r,0"({self.typed(x)}) nounwind memory(none)')

    # Lanes

    def op_splat(self, result: Value, attr: None, x: Value) -> str:
        vector = type_of(result)
        first = self.let(f"insertelement {vector} poison, {self.typed(x)}, i32 0")
        return self.let(
            f"shufflevector {vector} {first}, {vector} poison, <{result.lanes} x i32> zeroinitializer"
        )

    def op_shuffle(self, result: Value, picks: tuple[int, ...], x: Value, y: Value | None = None) -> str:
        second = "undef" if y is None else self.name(y)
        return self.shuffle(scalar_type(x.dtype), x.lanes, self.name(x), second, picks)

    def op_any(self, result: Value, attr: None, mask: Value) -> str:
        return self.intrinsic(f"vector.reduce.or.{suffix(mask)}", "i1", self.typed(mask))

    def op_lookup(self, result: Value, table: tuple[Any, ...], index: Value) -> str:
        element, memory = scalar_type(result.dtype), Memory(self.tables, result.dtype.size)
        space = self._space(memory)
        name = self.module.table(table, result.dtype, space)
        pointer = self.let(f"getelementptr {element}, ptr addrspace({space}) {name}, {self.typed(index)}")
        return self._load(result, pointer, True, None, memory)

    def op_table(self, result: Value, attr: tuple[tuple[Any, ...], DType]) -> str:
        return f"ptrtoint (ptr {self.module.table(*attr, 0)} to i64)"

    def op_patch(self, result: Value, routine: Function, needed: Value, usual: Value, *args: Value) -> str:
        """Call a scalar routine on each needed lane, through the stack."""
        callee, element = self.module.name(routine), scalar_type(result.dtype)
        if result.lanes == 1:
            return self.let(f"call {element} {callee}({', '.join(map(self.typed, args))})")
        varying = [usual, *(x for x in args if not isinstance(x.literal, int | float))]
        spilled = {x: self.allocate(type_of(x)) for x in dict.fromkeys(varying)}
        for x, slot in spilled.items():
            self.line(f"store {self.typed(x)}, ptr {slot}")
        bits = f"i{result.lanes}"
        lanes = self.let(f"bitcast {self.typed(needed)} to {bits}")
        (body, done), entered_from = self.labels("patch", "patched"), self.label
        self.line(f"br label %{body}")
        self.start(body)
        left = self.let(f"phi {bits} [{lanes}, %{entered_from}], [%{body}.left, %{body}]")
        lane = self.intrinsic(f"cttz.{bits}", bits, f"{bits} {left}", "i1 true")
        if result.lanes < 64:
            lane = self.let(f"zext {bits} {lane} to i64")
        index = f"i{max(result.lanes, 64)} {lane}"

        def address(x: Value) -> str:
            return self.let(f"getelementptr {scalar_type(x.dtype)}, ptr {spilled[x]}, {index}")

        def operand(x: Value) -> str:
            type_ = scalar_type(x.dtype)
            name = (
                self.let(f"load {type_}, ptr {address(x)}") if x in spilled else literal(x.literal, x.dtype)
            )
            return f"{type_} {name}"

        patched = self.let(f"call {element} {callee}({', '.join(map(operand, args))})")
        self.line(f"store {element} {patched}, ptr {address(usual)}")
        self.line(f"%{body}.left = and {bits} {left}, {self.let(f'sub {bits} {left}, 1')}")
        self.line(f"br i1 {self.let(f'icmp ne {bits} %{body}.left, 0')}, label %{body}, label %{done}")
        self.start(done)
        return self.let(f"load {type_of(result)}, ptr {spilled[usual]}")

    # Memory

    def op_parameter(self, result: Value, number: int) -> str:
        """One of the words at the function's first parameter."""
        pointer = self.let(f"getelementptr i64, ptr {self.let('inttoptr i64 %p0 to ptr')}, i32 {number}")
        return self.let(f"load {type_of(result)}, ptr {pointer}, align 8")

    def _space(self, memory: Memory) -> int:
        return 0

    def _base(self, base: Value, memory: Memory) -> str:
        return self.let(f"inttoptr {self.typed(base)} to ptr addrspace({self._space(memory)})")

    def _pointer(self, base: Value, offset: Value | None = None, memory: Memory = ANY_MEMORY) -> str:
        pointer = self._base(base, memory)
        if offset is None or offset.literal == 0 == offset.lanes - 1:
            return pointer
        return self.let(
            f"getelementptr i8, ptr addrspace({self._space(memory)}) {pointer}, {self.typed(offset)}"
        )

    def _masked_operands(
        self, x: Value, pointer: str, scattered: bool, mask: Value | None, memory: Memory
    ) -> tuple[str, str, str]:
        """The type suffix, the address and the mask of a masked intrinsic."""
        space, lanes = self._space(memory), x.lanes if scattered else 1
        pointers = vector_type(f"ptr addrspace({space})", lanes)
        alignment = min(memory.alignment, x.dtype.size)
        live = f"<{x.lanes} x i1> {literal(True, BOOL, x.lanes)}" if mask is None else self.typed(mask)
        return (
            f"{suffix(x)}.{f'v{lanes}' * scattered}p{space}",
            f"{pointers} align {alignment} {pointer}",
            live,
        )

    def _plain_operand(self, pointer: str, memory: Memory) -> str:
        return f"ptr addrspace({self._space(memory)}) {pointer}, align {memory.alignment}"

    def _load(self, result: Value, pointer: str, scattered: bool, mask: Value | None, memory: Memory) -> str:
        vector = type_of(result)
        if result.lanes == 1 or (mask is None and not scattered):
            assert mask is None, "a uniform mask is lowered to a branch"
            hint = ", !invariant.load !1" * (memory.space is Space.READ_ONLY)
            return self.let(f"load {vector}, {self._plain_operand(pointer, memory)}{hint}")
        name, *operands = self._masked_operands(result, pointer, scattered, mask, memory)
        kind = "gather" if scattered else "load"
        return self.intrinsic(f"masked.{kind}.{name}", vector, *operands, f"{vector} zeroinitializer")

    def op_load(
        self, result: Value, memory: Memory, base: Value, offset: Value, mask: Value | None = None
    ) -> str:
        return self._load(result, self._pointer(base, offset, memory), offset.lanes > 1, mask, memory)

    def op_store(
        self, memory: Memory, base: Value, offset: Value, x: Value, mask: Value | None = None
    ) -> None:
        pointer, scattered = self._pointer(base, offset, memory), offset.lanes > 1
        if mask is None and not scattered:
            hint = ", !nontemporal !0" * memory.stream
            self.line(f"store {self.typed(x)}, {self._plain_operand(pointer, memory)}{hint}")
        else:
            name, *operands = self._masked_operands(x, pointer, scattered, mask, memory)
            self.intrinsic(
                f"masked.{'scatter' if scattered else 'store'}.{name}", "void", self.typed(x), *operands
            )

    def op_prefetch(self, attr: None, base: Value, offset: Value) -> None:
        self.intrinsic("prefetch.p0", "void", f"ptr {self._pointer(base, offset)}", "i32 0", "i32 2", "i32 1")

    def op_drain(self, attr: None) -> None:
        """Order streaming stores before whatever follows."""
        self.line("fence release")

    def op_atomic(self, result: Value, op: str, address: Value, *operands: Value) -> str:
        arguments = ", ".join([f"ptr {self._pointer(address)}", *map(self.typed, operands)])
        if op == "load":
            return self.let(f"load atomic i64, {arguments} seq_cst, align 8")
        if op == "cmpxchg":
            return self.let(f"extractvalue {{i64, i1}} {self.let(f'cmpxchg {arguments} seq_cst seq_cst')}, 0")
        return self.let(f"atomicrmw {op} {arguments} seq_cst")

    def op_stack(self, result: Value, attr: None, size: Value) -> str:
        return self.let(f"ptrtoint ptr {self.let(f'alloca i8, {self.typed(size)}, align 16')} to i64")

    def op_symbol(self, result: Value, name: str | Function) -> str:
        if isinstance(name, Function):
            return f"ptrtoint (ptr {self.module.name(name)} to i64)"
        self.module.declarations[f'@"{name}" = external global i8'] = None
        return f'ptrtoint (ptr @"{name}" to i64)'

    # Control

    def op_call(self, result: Value, callee: Function | None, *args: Value) -> str:
        name, operands = (self.module.name(callee), args) if callee else (self._pointer(args[0]), args[1:])
        return self.let(f"call {type_of(result)} {name}({', '.join(map(self.typed, operands))})")

    def leave(self, result: str) -> None:
        self.line(f"ret {result}")

    def op_return(self, attr: None, value: Value) -> None:
        self.leave(self.typed(value))
        self.start(*self.labels("unreachable"))

    def op_pause(self, attr: None) -> None:
        """Tell the core that this thread is spinning."""
        self.intrinsic("aarch64.isb", "void", "i32 15")
