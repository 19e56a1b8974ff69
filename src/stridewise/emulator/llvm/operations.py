"""Arithmetic, comparisons, conversions, and the moving of lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from stridewise.emulator import floats
from stridewise.emulator.arithmetic import ARITHMETIC, COMPARISONS, leading_zeros
from stridewise.emulator.faults import Array, Kind, require
from stridewise.emulator.llvm.decoder import Decoder, decodes, intrinsic
from stridewise.emulator.llvm.syntax import OPERAND, TYPE, VALUE, Type, constant, type_of
from stridewise.emulator.llvm.values import CLEAN, Value, by_lane, shadow_for
from stridewise.emulator.machine.core import Group
from stridewise.emulator.machine.memory import POISON

Function = Callable[..., Array]

_PAIR = rf"({TYPE}) ({VALUE}), ({VALUE})"
_SUFFIX = r"\.(?:v\d+)?[if]\d+"


def _pair(decoder: Decoder, type_: str, *operands: str) -> list[Value]:
    return [decoder.value(type_of(type_), operand) for operand in operands]


def as_numbers(x: Array, signed: bool) -> Array:
    """Integers in a dtype that has arithmetic, and that reads their top bit as asked."""
    if x.dtype.kind == "b":
        return -x.view(np.int8) if signed else x.view(np.uint8)
    if x.dtype.kind == "O":
        return x - (x >> 127 << 128) if signed else x
    return x.view(f"i{x.itemsize}") if signed else x


def _wrapped(x: Array, type_: Type) -> Array:
    if type_.bits in (1, 128) or x.dtype.kind == "O":
        x = (x.astype(object) if type_.bits == 128 else x) & (1 << type_.bits) - 1
    return x.astype(type_.dtype, copy=False)


def _on_integers(function: Function, signed: bool, type_: Type) -> Function:
    if not signed and 8 <= type_.bits <= 64:
        return lambda *operands: function(*operands).astype(type_.dtype, copy=False)
    return lambda *operands: _wrapped(function(*(as_numbers(x, signed) for x in operands)), type_)


# Integers


@decodes("add sub mul and or xor", _PAIR)
def _binary(decoder: Decoder, *texts: str) -> None:
    a, b = _pair(decoder, *texts)
    function = np.multiply if decoder.opcode == "mul" else ARITHMETIC[decoder.opcode]
    decoder.compute(a.type, _on_integers(function, False, a.type), (a, b))


@decodes("shl lshr ashr", _PAIR)
def _shift(decoder: Decoder, *texts: str) -> None:
    x, count = _pair(decoder, *texts)
    shift = np.left_shift if decoder.opcode == "shl" else np.right_shift
    function = _on_integers(shift, decoder.opcode == "ashr", x.type)
    bits = x.type.bits
    decoder.compute(
        x.type, lambda x, n: function(x, n & bits - 1), (x, count), poisons=lambda x, n: n >= bits
    )


@decodes("sdiv udiv srem urem", _PAIR)
def _divide(decoder: Decoder, *texts: str) -> None:
    a, b = _pair(decoder, *texts)
    signed, divisors = decoder.opcode[0] == "s", b.defined("the divisor")

    def check(g: Group) -> None:
        x, y = as_numbers(a.read(g), signed), as_numbers(divisors(g), signed)
        valid = (y != 0) & ~(signed & (y == -1) & (x == -(1 << a.type.bits - 1)))
        require(valid.all(axis=1), g.threads, Kind.UNDEFINED, "a division by zero, or one that overflows")

    decoder.step(check)
    decoder.compute(a.type, _on_integers(ARITHMETIC[decoder.opcode[1:]], signed, a.type), (a, b))


@intrinsic(rf"([su])(min|max){_SUFFIX}")
def _extreme(decoder: Decoder, type_: Type, operands: Sequence[Value], sign: str, name: str) -> None:
    decoder.compute(type_, _on_integers(ARITHMETIC[name], sign == "s", type_), operands)


_BITS: dict[str, Function] = {
    "ctpop": np.bitwise_count,
    "bswap": lambda x: x.byteswap(),
    "ctlz": leading_zeros,
    "cttz": lambda x: np.bitwise_count(~x & x - 1),
    "abs": lambda x: np.abs(as_numbers(x, signed=True)),
}


@intrinsic(rf"(ctpop|bswap|ctlz|cttz|abs){_SUFFIX}")
def _bits(decoder: Decoder, type_: Type, operands: Sequence[Value], name: str) -> None:
    """A second operand makes one awkward input poison."""
    function, awkward = _on_integers(_BITS[name], False, type_), 1 << type_.bits - 1 if name == "abs" else 0
    poisons = (lambda x, flag: flag & (x == awkward)) if len(operands) > 1 else None
    decoder.compute(type_, lambda x, *flag: function(x), operands, poisons)


@intrinsic(r"vector\.reduce\.or\.v\d+i1")
def _any(decoder: Decoder, type_: Type, operands: Sequence[Value]) -> None:
    decoder.rearrange(type_, lambda x: x.max(axis=1, keepdims=True), operands)


# Floats

_FLOATS: dict[str, Function] = {
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "fma": floats.fma,
    "fabs": np.abs,
    "roundeven": np.rint,
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
}


@decodes("fadd fsub fmul fdiv", _PAIR)
def _float_binary(decoder: Decoder, *texts: str) -> None:
    a, b = _pair(decoder, *texts)
    decoder.compute(a.type, _FLOATS[decoder.opcode], (a, b))


@decodes("fneg", f"({OPERAND})")
def _negate(decoder: Decoder, operand: str) -> None:
    (x,) = decoder.operands(operand)
    decoder.compute(x.type, np.negative, (x,))


@intrinsic(rf"(fma|fabs|roundeven|sqrt|floor|ceil|trunc|copysign){_SUFFIX}")
def _float_intrinsic(decoder: Decoder, type_: Type, operands: Sequence[Value], name: str) -> None:
    decoder.compute(type_, _FLOATS[name], operands)


# Comparisons and choices


@decodes("icmp", rf"(?:([su])(?=[lg])|(?=[en]))(eq|ne|[lg][te]) {_PAIR}")
def _compare_integers(decoder: Decoder, sign: str, name: str, *texts: str) -> None:
    operands, compare = _pair(decoder, *texts), COMPARISONS[name]
    type_, signed = Type(np.dtype(bool), operands[0].type.lanes), sign == "s"
    decoder.compute(type_, lambda a, b: compare(as_numbers(a, signed), as_numbers(b, signed)), operands)


@decodes("fcmp", rf"([ou])(eq|ne|[lg][te]|(?<=o)rd|(?<=u)no) {_PAIR}")
def _compare_floats(decoder: Decoder, order: str, name: str, *texts: str) -> None:
    operands, name = _pair(decoder, *texts), {"rd": "num", "no": "nan"}.get(name, name + order.strip("o"))
    decoder.compute(Type(np.dtype(bool), operands[0].type.lanes), COMPARISONS[name], operands)


@decodes("select", f"({OPERAND}, {OPERAND}, {OPERAND})")
def _select(decoder: Decoder, operands: str) -> None:
    condition, yes, no = decoder.operands(operands)
    result = decoder.result(yes.type)

    def run(g: Group) -> None:
        chosen, shadow = condition.read(g), CLEAN
        if any(x.shadow(g) is not CLEAN for x in (condition, yes, no)):
            origins = np.where(chosen[..., None], yes.shadow(g), no.shadow(g))
            shadow = shadow_for(np.maximum(origins, condition.shadow(g)), yes.type)
        result.write(g, np.where(chosen, yes.read(g), no.read(g)), shadow)

    decoder.step(run)


@decodes("freeze", f"({OPERAND})")
def _freeze(decoder: Decoder, operand: str) -> None:
    """Poison may become any value. Junk is the likeliest to be noticed."""
    (x,) = decoder.operands(operand)
    result, junk = decoder.result(x.type), np.full(8, POISON, np.uint8).view(x.type.dtype)[0]
    decoder.step(lambda g: result.write(g, np.where(by_lane(x.shadow(g))[..., 0], junk, x.read(g))))


# Conversions

_CAST = rf"({OPERAND}) to ({TYPE})"


@decodes("zext sext trunc ptrtoint inttoptr", _CAST)
def _resize(decoder: Decoder, operand: str, new: str) -> None:
    type_, signed = type_of(new), decoder.opcode == "sext"
    decoder.compute(type_, lambda x: _wrapped(as_numbers(x, signed), type_), decoder.operands(operand))


@decodes("fpext fptrunc sitofp uitofp", _CAST)
def _to_float(decoder: Decoder, operand: str, new: str) -> None:
    type_, signed = type_of(new), decoder.opcode == "sitofp"
    decoder.compute(
        type_, lambda x: floats.convert(as_numbers(x, signed), type_.dtype), decoder.operands(operand)
    )


@decodes("fptosi fptoui", _CAST)
def _to_integer(decoder: Decoder, operand: str, new: str) -> None:
    type_ = type_of(new)
    limits = np.iinfo(f"{'i' if decoder.opcode == 'fptosi' else 'u'}{type_.dtype.itemsize}")

    def overflows(x: Array) -> Array:
        whole = np.trunc(x.astype(np.float64))
        return ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))

    decoder.compute(
        type_, lambda x: x.astype(limits.dtype).view(type_.dtype), decoder.operands(operand), overflows
    )


@decodes("bitcast", _CAST)
def _bitcast(decoder: Decoder, operand: str, new: str) -> None:
    (x,), type_ = decoder.operands(operand), type_of(new)
    if x.type.size != type_.size or (x.type != type_ and {1, 128} & {x.type.bits, type_.bits}):
        raise ValueError("only bitcasts between equal numbers of whole bytes are emulated")
    result = decoder.result(type_)

    def run(g: Group) -> None:
        shadow = x.shadow(g)
        shadow = shadow if shadow is CLEAN else shadow.reshape(len(shadow), type_.lanes, -1)
        result.write(g, np.ascontiguousarray(x.read(g)).view(type_.dtype), shadow)

    decoder.step(run)


# Lanes


def _pick(decoder: Decoder, picks: Array, operands: Sequence[Value]) -> None:
    """Lanes of the operands, numbered through them all."""

    def pick(*arrays: Array) -> Array:
        rows = max(map(len, arrays))
        joined = np.concatenate([x if len(x) == rows else x.repeat(rows, axis=0) for x in arrays], axis=1)
        return joined.take(picks, axis=1)

    decoder.rearrange(operands[0].type._replace(lanes=len(picks)), pick, operands)


@decodes("extractelement", rf"({OPERAND}), i\d+ (\d+)")
def _extract(decoder: Decoder, operand: str, position: str) -> None:
    (vector,), lane = decoder.operands(operand), int(position)
    if lane >= vector.type.lanes:
        raise ValueError("there is no such lane")
    decoder.rearrange(vector.type._replace(lanes=1), lambda x: x[:, lane : lane + 1], (vector,))


@decodes("insertelement", rf"({OPERAND}, {OPERAND}), i\d+ (\d+)")
def _insert(decoder: Decoder, operands: str, lane: str) -> None:
    vector, element = decoder.operands(operands)
    picks = np.arange(vector.type.lanes)
    picks[int(lane)] = vector.type.lanes
    _pick(decoder, picks, (vector, element))


@decodes("shufflevector", rf"({OPERAND}, {OPERAND}), ({TYPE}) ({VALUE})")
def _shuffle(decoder: Decoder, operands: str, type_: str, mask: str) -> None:
    (first, second), (picks, undefined) = decoder.operands(operands), constant(mask, type_of(type_))
    poison = decoder.value(first.type._replace(lanes=1), "poison")
    _pick(decoder, np.where(undefined, 2 * first.type.lanes, picks)[0], (first, second, poison))
