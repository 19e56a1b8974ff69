"""Addresses, and loads and stores through pointers. A flat address is always a global one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stridewise.emulator.faults import Array
from stridewise.emulator.llvm import syntax
from stridewise.emulator.llvm.decoder import Decoder, decodes, intrinsic
from stridewise.emulator.llvm.operations import as_numbers
from stridewise.emulator.llvm.syntax import OPERAND, TYPE, Type, type_of
from stridewise.emulator.llvm.values import CLEAN, Value, check_defined, shadow_for
from stridewise.emulator.machine.core import Group, Machine
from stridewise.emulator.machine.memory import UNITS, check_alignment

_SHARED, _CONSTANT = 3, 4
_SPACES = (0, 1, _SHARED, _CONSTANT)
_HINTS = r"(?:, align (\d+))?(, !invariant\.load !\d+)?(?:, !nontemporal !\d+)?"


@decodes("getelementptr", rf"({TYPE}), ({OPERAND}, {OPERAND})")
def _offset(decoder: Decoder, element: str, operands: str) -> None:
    (base, index), size = decoder.operands(operands), type_of(element).size
    mask = np.uint64(2 ** (32 if base.type.space == _SHARED else 64) - 1)
    decoder.compute(
        base.type._replace(lanes=max(base.type.lanes, index.type.lanes)),
        lambda p, k: p + as_numbers(k, signed=True).astype(np.uint64) * size & mask,
        (base, index),
    )


class _Access:
    """Moves runs of bytes in the widest pieces that their promised alignment allows."""

    def __init__(self, pointer: Value, type_: Type, size: int, alignment: int, coherent: bool = True) -> None:
        if pointer.type.space not in _SPACES or type_.bits == 128 or (type_.bits == 1 < type_.lanes):
            raise ValueError("this address space or type is not emulated in memory")
        self._space, self._alignment, self._coherent = pointer.type.space, alignment, coherent
        self._width = min(alignment, size & -size, max(UNITS))
        self._steps = np.arange(0, size, self._width)

    def _pieces(self, threads: Array, addresses: Array) -> tuple[Array, Array]:
        addresses = addresses.astype(np.int64)
        check_alignment(threads, addresses, self._alignment, "shared" if self._space == _SHARED else "global")
        return threads.repeat(len(self._steps)), (addresses[:, None] + self._steps).reshape(-1)

    def load(self, machine: Machine, threads: Array, addresses: Array) -> Array:
        (threads, addresses), width = self._pieces(threads, addresses), self._width
        if self._space == _SHARED:
            return machine.shared.load(threads, machine.shared.locate(threads, addresses, width), width)
        if self._space == _CONSTANT:
            return machine.memory.load(threads, addresses, width)
        return machine.load_global(threads, addresses, width, self._coherent)

    def store(self, machine: Machine, threads: Array, addresses: Array, data: Array) -> None:
        (threads, addresses), width = self._pieces(threads, addresses), self._width
        data = np.ascontiguousarray(data).reshape(-1).view(UNITS[width])
        if self._space == _SHARED:
            machine.shared.store(threads, machine.shared.locate(threads, addresses, width), data)
        else:
            machine.store_global(threads, addresses, data)


@decodes("load", rf"({TYPE}), ({OPERAND}){_HINTS}")
def _load(decoder: Decoder, loaded: str, operand: str, alignment: str, invariant: str) -> None:
    (pointer,), type_ = decoder.operands(operand), type_of(loaded)
    access = _Access(pointer, type_, type_.size, int(alignment or type_.size), coherent=not invariant)
    address, result = pointer.scalar("the address"), decoder.result(type_)

    def run(g: Group) -> None:
        # Constants can't race, so one thread may read for all, which keeps the value uniform.
        addresses = address(g) if pointer.type.space == _CONSTANT else g.each(address(g))
        data = access.load(g.machine, g.threads[: len(addresses)], addresses)
        result.write(g, data.view(type_.dtype).reshape(-1, type_.lanes))

    decoder.step(run)


@decodes("store", rf"({OPERAND}, {OPERAND}){_HINTS}")
def _store(decoder: Decoder, operands: str, alignment: str, _: str) -> None:
    x, pointer = decoder.operands(operands)
    access = _Access(pointer, x.type, x.type.size, int(alignment or x.type.size))
    address, data = pointer.scalar("the address"), x.defined("the stored value")
    decoder.step(lambda g: access.store(g.machine, g.threads, g.each(address(g)), g.each(data(g))))


@intrinsic(r"masked\.(?:(load|gather)|store|scatter)\.v\d+[if]\d+\.(?:v\d+)?p\d")
def _masked(decoder: Decoder, returns: Type | None, operands: Sequence[Value], loads: str) -> None:
    pointer, mask, x = operands if loads else (*operands[1:], operands[0])
    size, flags = x.type.dtype.itemsize, mask.defined("the mask")
    stated = max(int(alignment or 1) for _, alignment, _ in syntax.operands(decoder.instruction.text))
    access = _Access(pointer, x.type, size, min(stated, size))
    steps = np.arange(x.type.lanes, dtype=np.uint64) * (size if pointer.type.lanes == 1 else 0)

    def locate(g: Group) -> tuple[Array, Array, Array]:
        """The live lanes, and the thread and the address of each."""
        live = g.each(flags(g))
        used = live if pointer.type.lanes > 1 else live.max(axis=1, keepdims=True)
        check_defined(g, pointer.shadow(g), "the address", used)
        return live, g.threads[live.nonzero()[0]], g.each(pointer.read(g) + steps)[live]

    def store(g: Group) -> None:
        live, threads, addresses = locate(g)
        check_defined(g, x.shadow(g), "the stored value", live)
        if len(threads):
            access.store(g.machine, threads, addresses, g.each(x.read(g))[live])

    def load(g: Group) -> None:
        (live, threads, addresses), data, shadow = locate(g), g.each(x.read(g)).copy(), x.shadow(g)
        if len(threads):
            data[live] = access.load(g.machine, threads, addresses).view(data.dtype)
        result.write(g, data, shadow if shadow is CLEAN else shadow_for(shadow * ~live[..., None], x.type))

    if returns:
        result = decoder.result(returns)
    decoder.step(load if loads else store)
