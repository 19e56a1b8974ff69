"""Branches, calls, barriers, and the instructions in which the lanes of a warp cooperate."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from stridewise.emulator.faults import Array, Fault, Kind
from stridewise.emulator.machine.builder import Reader
from stridewise.emulator.machine.core import Group
from stridewise.emulator.ptx.decoder import Decoder, decodes
from stridewise.emulator.ptx.syntax import Variable, split


@decodes(r"bra(?:\.uni)?")
def _branch(decoder: Decoder) -> None:
    decoder.jump(decoder.operands[0])


@decodes(r"(ret|exit)(?:\.uni)?")
def _return(decoder: Decoder, name: str) -> None:
    if name == "exit" and not decoder.function.is_entry:  # As LLVM puts after a trap.
        _trap(decoder)
    decoder.jump(None)


@decodes("trap")
def _trap(decoder: Decoder) -> None:
    def run(group: Group) -> None:
        raise Fault(Kind.TRAP, "the kernel aborted", group.threads[0])

    decoder.step(run)


@decodes(r"(?:fence|membar)(?:\.(?:sc|acq_rel|acquire|release))?\.(?:cta|cluster|gpu|gl|sys)")
@decodes(r"prefetch(?:\.global|\.param|\.const)?\.(?:L1|L2|tensormap)|nanosleep\.u32")
@decodes(r"griddepcontrol\.(?:wait|launch_dependents)")
def _no_effect(decoder: Decoder) -> None:
    """Global memory is always coherent here, and launches never overlap."""


@decodes(r"call(?:\.uni)?")
def _call(decoder: Decoder) -> None:
    operands, kernel = decoder.operands, decoder.kernel
    results, name, arguments, *_ = *([] if operands[0].startswith("(") else ["()"]), *operands, "()"
    callee = kernel.unit.functions.get(name)
    if callee is None:
        raise ValueError(f"{name} is not defined in this module")
    program = kernel.decode(callee)

    def slots(names: str, formals: Sequence[Variable]) -> list[tuple[slice, ...]]:
        """The bytes of each actual parameter and its formal one, in local memory."""
        pairs = []
        for name, formal in zip(split(names.strip("()")), formals, strict=True):
            actual = decoder.symbol(name)
            if not isinstance(actual, Variable) or actual.size != formal.size:
                raise ValueError(f"{name} is not a parameter of {formal.size} bytes")
            pairs.append(tuple(slice(at, at + formal.size) for at in map(kernel.allocate, (actual, formal))))
        return pairs

    inputs, outputs = slots(arguments, callee.parameters), slots(results, callee.results)

    def run(group: Group) -> None:
        frames = group.machine.local.frames
        for actual, formal in inputs:
            frames[group.threads, formal] = frames[group.threads, actual]
        for returned in group.machine.run(program, group.threads):
            for actual, formal in outputs:
                frames[returned, actual] = frames[returned, formal]

    decoder.step(run)


# Warps


def _members(decoder: Decoder, operand: str, excuse_exited: bool = True) -> Reader:
    """Wait for the lanes of a member mask; returns that mask's reader."""
    masks = decoder.reader(operand, "b32")
    decoder.converge(masks, excuse_exited)
    return masks


@decodes(r"bar\.warp\.sync")
def _warp_barrier(decoder: Decoder) -> None:
    masks = _members(decoder, decoder.operands[0])
    decoder.step(lambda g: g.machine.warps.synchronize(g.threads, masks(g)))


def _source_lanes(mode: str, lane: Array, offset: Array, limits: Array) -> tuple[Array, Array]:
    """The lane that each lane reads, and whether that was in range; if not, it reads itself."""
    offset, segment = offset & 31, limits >> 8 & 31
    first = lane & segment
    bound = first | limits & 31 & ~segment
    match mode:
        case "up":
            source = lane - offset
        case "down":
            source = lane + offset
        case "bfly":
            source = lane ^ offset
        case _:
            source = first | offset & ~segment
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, lane), valid


@decodes(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
def _shuffle(decoder: Decoder, mode: str) -> None:
    results, *operands, members = decoder.operands
    # Hardware excuses lanes that have exited, but naming one means that a reduction has lost a part.
    masks = _members(decoder, members, excuse_exited=False)
    value, offset, limits = (decoder.reader(operand, "s32") for operand in operands)
    result, _, predicate = results.replace(" ", "").partition("|")
    write, write_valid = decoder.writer(result, "s32"), decoder.writer(predicate or "_", "pred")

    def run(g: Group) -> None:
        lanes = g.threads.astype(np.int32) & 31
        sources, valid = _source_lanes(mode, lanes, offset(g), limits(g))
        write(g, g.machine.warps.shuffle(g.threads, masks(g), value(g), sources))
        write_valid(g, valid)

    decoder.step(run)


_VOTES: dict[str, Callable[[Array, Array], Array]] = {  # From the lanes in favour, and those that vote.
    "all": lambda ayes, voters: ayes == voters,
    "any": lambda ayes, voters: ayes != 0,
    "uni": lambda ayes, voters: (ayes == 0) | (ayes == voters),
    "ballot": lambda ayes, voters: ayes,
}


@decodes(r"vote\.sync\.(all|any|uni)\.(pred)")
@decodes(r"vote\.sync\.(ballot)\.(b32)")
def _vote(decoder: Decoder, mode: str, type_: str) -> None:
    result, predicate, members = decoder.operands
    masks = _members(decoder, members)
    vote, write = decoder.reader(predicate, "pred"), decoder.writer(result, type_)

    def run(g: Group) -> None:
        warps = g.machine.warps
        warps.leaders(g.threads, masks(g))
        ayes, voters = warps.ballot(g.threads, vote(g)) & masks(g), warps.ballot(g.threads) & masks(g)
        write(g, _VOTES[mode](ayes, voters))

    decoder.step(run)


@decodes(r"elect\.sync")
def _elect(decoder: Decoder) -> None:
    masks = _members(decoder, decoder.operands[1])
    lane, elected = decoder.operands[0].replace(" ", "").split("|")
    write_lane, write_elected = decoder.writer(lane, "u32"), decoder.writer(elected, "pred")

    def run(g: Group) -> None:
        leaders = g.machine.warps.leaders(g.threads, masks(g))
        write_lane(g, leaders.astype(np.uint32) & 31)
        write_elected(g, leaders == g.threads)

    decoder.step(run)


# Blocks and clusters


@decodes(r"(bar|barrier)(?:\.cta)?\.(sync|arrive)(\.aligned)?")
def _block_barrier(decoder: Decoder, spelling: str, action: str, aligned: str) -> None:
    if aligned or spelling == "bar":
        decoder.converge()
    name, quorum = (decoder.reader(operand, "u32") for operand in [*decoder.operands, "0"][:2])
    decoder.step(lambda g: g.machine.block_barriers.arrive(g.threads, name(g), quorum(g)))
    if action == "sync":
        decoder.wait_at(lambda g: g.machine.block_barriers)


@decodes(r"barrier\.cluster\.(arrive|wait)(?:\.release|\.acquire|(\.relaxed))?(\.aligned)?")
def _cluster_barrier(decoder: Decoder, action: str, relaxed: str, aligned: str) -> None:
    if aligned:
        decoder.converge()
    if action == "arrive":
        decoder.step(lambda g: g.machine.cluster_barriers.arrive(g.threads, release=not relaxed))
    else:
        decoder.wait_at(lambda g: g.machine.cluster_barriers)
