"""AMD's intrinsics: who a thread is, barriers, exchanges within a wave, and buffers.

A wave runs in lockstep, so an operation among its lanes involves just those that arrive together.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from stridewise.emulator.faults import Kind, require
from stridewise.emulator.llvm.decoder import Decoder, decodes, intrinsic
from stridewise.emulator.llvm.syntax import Type
from stridewise.emulator.llvm.values import CLEAN, Value, check_defined, shadow_for
from stridewise.emulator.machine import buffers
from stridewise.emulator.machine.builder import Reader
from stridewise.emulator.machine.core import Group

HIDDEN_ARGUMENTS = "the hidden arguments"

_IDENTITIES: dict[str, Reader] = {
    "workitem.id.x": lambda g: g.machine.batch.index[g.threads],
    "workgroup.id.x": lambda g: g.machine.batch.first_block + g.machine.batch.block[g.threads],
    "implicitarg.ptr": lambda g: np.array([g.machine.launch.symbols[HIDDEN_ARGUMENTS]]),
}
_SCOPES = ("singlethread", "wavefront", "workgroup", "agent", "")  # The last is the system's.
_FENCE = rf'(?:syncscope\("({"|".join(_SCOPES)})"\) )?(acquire|release|acq_rel|seq_cst)'
_MOVES = ("bitcast", "insertelement", "extractelement", "shufflevector")
_MASKING = re.compile(r"select .*, [^%]*")


@intrinsic(rf"amdgcn\.({'|'.join(map(re.escape, _IDENTITIES))})")
def _identity(decoder: Decoder, type_: Type, operands: Sequence[Value], name: str) -> None:
    result, read = decoder.result(type_), _IDENTITIES[name]
    decoder.step(lambda g: result.write(g, read(g).astype(type_.dtype)[:, None]))


@intrinsic(r"amdgcn\.ds\.bpermute")
def _permute(decoder: Decoder, type_: Type, operands: Sequence[Value]) -> None:
    """Hardware reads zero from an inactive lane, but doing so means that a reduction has lost a part."""
    address, x = operands[0].scalar("the lane"), operands[1].scalar("the exchanged value")
    result = decoder.result(type_)

    def run(g: Group) -> None:
        warps, lanes = g.machine.warps, g.each(address(g)) >> 2 & g.machine.launch.warp - 1
        result.write(g, warps.shuffle(g.threads, warps.ballot(g.threads), x(g), lanes)[:, None])

    decoder.step(run)


# Barriers


@decodes("fence", _FENCE)
def _fence(decoder: Decoder, scope: str, order: str) -> None:
    """Only the barrier beside it gives it an effect."""


def _is_fenced(decoder: Decoder, scope: str) -> bool:
    """A barrier orders memory only between a release and an acquire, of at least its own scope."""

    def fences(position: int, wrong_order: str) -> bool:
        match = re.fullmatch(f"fence {_FENCE}", decoder.neighbours[position].text)
        return bool(
            match and match[2] != wrong_order and _SCOPES.index(match[1] or "") >= _SCOPES.index(scope)
        )

    return fences(decoder.position - 1, "acquire") and fences(decoder.position + 1, "release")


@intrinsic(r"amdgcn\.wave\.barrier")
def _wave_barrier(decoder: Decoder, type_: None, operands: Sequence[Value]) -> None:
    if _is_fenced(decoder, "wavefront"):
        decoder.step(lambda g: g.machine.warps.synchronize(g.threads, g.machine.warps.ballot(g.threads)))


@intrinsic(r"amdgcn\.s\.barrier")
def _block_barrier(decoder: Decoder, type_: None, operands: Sequence[Value]) -> None:
    release = _is_fenced(decoder, "workgroup")
    decoder.converge()  # A wave arrives as one, whichever of its lanes are active.
    decoder.step(lambda g: g.machine.block_barriers.arrive(g.threads, release=release))
    decoder.wait_at(lambda g: g.machine.block_barriers)


# Buffers


def _zero(operand: Value, role: str) -> Callable[[Group], None]:
    read = operand.scalar(role)
    return lambda g: require(read(g) == 0, g.threads, Kind.MALFORMED, f"{role} is emulated only as zero")


@intrinsic(r"amdgcn\.make\.buffer\.rsrc\.p8\.p[01]")
def _describe(decoder: Decoder, type_: Type, operands: Sequence[Value]) -> None:
    base, stride, size, flags = operands
    fields, check = [x.scalar("a descriptor's field") for x in (base, size, flags)], _zero(stride, "a stride")
    result = decoder.result(type_)

    def run(g: Group) -> None:
        check(g)
        result.write(g, buffers.describe(*(read(g) for read in fields)))

    decoder.step(run)


def _locator(decoder: Decoder, type_: Type, operands: Sequence[Value]) -> Callable[[Group], buffers.Access]:
    if type_.size not in (1, 2, 4, 8, 12, 16):
        raise ValueError(f"no buffer instruction moves {type_.size} bytes")
    descriptor, offset = operands[0].defined("the descriptor"), operands[1].scalar("the offset")
    check, flags = _zero(operands[2], "the scalar offset"), decoder.kernel.buffer_flags  # GPUs differ on it.

    def locate(g: Group) -> buffers.Access:
        check(g)
        return buffers.locate(g.threads, descriptor(g), offset(g), type_.size, flags)

    return locate


def _is_speculative(decoder: Decoder, name: str | None) -> bool:
    """Whether a value is used only by selects between it and a constant, as a masked load's is."""
    return all(
        _is_speculative(decoder, user.result)
        if user.text.startswith(_MOVES)
        else _MASKING.fullmatch(user.text)
        for user in decoder.users[name or ""]
    )


@intrinsic(r"amdgcn\.raw\.ptr\.buffer\.load\.(?:v\d+)?[if]\d+")
def _load(decoder: Decoder, type_: Type, operands: Sequence[Value]) -> None:
    locate, (name, _, line) = _locator(decoder, type_, operands), decoder.instruction
    result, speculative = decoder.result(type_), _is_speculative(decoder, name)

    def run(g: Group) -> None:
        data, unwritten = buffers.load(g.machine, locate(g), speculative)
        shape = len(data), type_.lanes, -1
        shadow = CLEAN if unwritten is None else shadow_for(unwritten.reshape(shape) * line, type_)
        result.write(g, data.view(type_.dtype), shadow)

    decoder.step(run)


@intrinsic(r"amdgcn\.raw\.ptr\.buffer\.store\.(?:v\d+)?[if]\d+")
def _store(decoder: Decoder, type_: None, operands: Sequence[Value]) -> None:
    x, locate = operands[0], _locator(decoder, operands[0].type, operands[1:])

    def run(g: Group) -> None:
        access = locate(g)
        check_defined(g, x.shadow(g), "the stored value", access.inside)
        buffers.store(g.machine, access, np.ascontiguousarray(g.each(x.read(g))))

    decoder.step(run)
