"""Mbarriers, proxy fences, and asynchronous copies by threads and of tensors."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stridewise.emulator.faults import Array
from stridewise.emulator.machine.builder import Reader
from stridewise.emulator.machine.core import Group
from stridewise.emulator.ptx.decoder import Decoder, decodes
from stridewise.emulator.ptx.movement import SCOPE, address_in
from stridewise.emulator.ptx.syntax import elements, split

_SHARED = r"(\.shared(?:::cta|::cluster)?)?"
_TENSOR = r"cp\.async\.bulk\.tensor\.([1-5])d"
_HINT = r"(?:\.L2::cache_hint)?"


def _place(decoder: Decoder, operand: str, space: str) -> Reader:
    address, cluster_wide = address_in(decoder, operand, "shared", not space), space.endswith("cluster")
    return lambda g: g.machine.shared.locate(g.threads, address(g), 8, cluster_wide)


def _mbarrier(decoder: Decoder, operand: str, space: str) -> Reader:
    place = _place(decoder, operand, space)
    return lambda g: g.machine.mbarriers.find(g.threads, place(g))


@decodes(rf"mbarrier\.init{_SHARED}\.b64")
def _initialize(decoder: Decoder, space: str) -> None:
    place, count = _place(decoder, decoder.operands[0], space), decoder.reader(decoder.operands[1], "u32")
    decoder.step(lambda g: g.machine.mbarriers.initialize(g.threads, place(g), count(g)))


@decodes(rf"mbarrier\.inval{_SHARED}\.b64")
def _invalidate(decoder: Decoder, space: str) -> None:
    barrier = _mbarrier(decoder, decoder.operands[0], space)
    decoder.step(lambda g: g.machine.mbarriers.invalidate(barrier(g)))


@decodes(rf"mbarrier\.expect_tx(?:\.relaxed)?{SCOPE}{_SHARED}\.b64")
def _expect(decoder: Decoder, space: str) -> None:
    barrier = _mbarrier(decoder, decoder.operands[-2], space)
    size = decoder.reader(decoder.operands[-1], "u32")
    decoder.step(lambda g: g.machine.mbarriers.expect(g.threads, barrier(g), size(g)))


@decodes(rf"mbarrier\.arrive(\.expect_tx)?(?:\.release|(\.relaxed))?{SCOPE}{_SHARED}\.b64")
def _arrive(decoder: Decoder, expects: str, relaxed: str, space: str) -> None:
    state, location, *rest = decoder.operands
    if expects:
        _expect(decoder, space)
    barrier = _mbarrier(decoder, location, space)
    count = decoder.reader(rest[0] if rest and not expects else "1", "u32")
    write = decoder.writer(state, "s64")
    decoder.step(lambda g: write(g, g.machine.mbarriers.arrive(g.threads, barrier(g), count(g), not relaxed)))


@decodes(rf"mbarrier\.(?:try|test)_wait(\.parity)?(?:\.acquire)?{SCOPE}{_SHARED}\.b64")
def _try_wait(decoder: Decoder, by_parity: str, space: str) -> None:
    """It may suspend a thread for as long as it likes. Here it always does, so a spin can't hang."""
    result, location, token, *_ = decoder.operands
    barrier, phase = _mbarrier(decoder, location, space), decoder.reader(token, "s32" if by_parity else "s64")
    decoder.gate(
        lambda g: g.machine.mbarriers.is_open(barrier(g), phase(g)),
        lambda g: g.machine.mbarriers.diagnose(g.threads, barrier(g)),
    )
    write = decoder.writer(result, "pred")

    def run(g: Group) -> None:
        g.machine.mbarriers.leave(g.threads, barrier(g))
        write(g, np.ones(1, bool))

    decoder.step(run)


@decodes(r"fence\.mbarrier_init\.release\.cluster")
def _fence_initialization(decoder: Decoder) -> None:
    decoder.step(lambda g: g.machine.mbarriers.fence(g.threads))


@decodes(r"fence\.proxy\.async(?:\.shared::cta|\.shared::cluster)?")
def _fence_proxy(decoder: Decoder) -> None:
    _fence_initialization(decoder)
    decoder.step(lambda g: g.machine.shared.fence_proxy(g.threads))


@decodes(rf"cp\.async\.(ca|cg)\.shared(?:::cta)?\.global({_HINT})(?:\.L2::(?:64|128|256)B)?")
def _copy(decoder: Decoder, level: str, hinted: str) -> None:
    destination, origin, size, *limit = decoder.operands[:-1] if hinted else decoder.operands
    if (width := int(size, 0)) not in ((16,) if level == "cg" else (4, 8, 16)):
        raise ValueError(f"cp.async.{level} can't copy {width} bytes")
    target, source = address_in(decoder, destination, "shared", False), decoder.address(origin)
    sizes = _source_sizes(decoder, limit[0] if limit else size, width)
    decoder.step(
        lambda g: g.machine.thread_copies.start(
            g.threads, target(g), g.each(source(g)), width, g.each(sizes(g))
        )
    )


def _source_sizes(decoder: Decoder, operand: str, width: int) -> Reader:
    """From a count of bytes, or a predicate that says to ignore the source."""
    if operand[0].isdigit() or decoder.register(operand.lstrip("!")).dtype.kind != "b":
        return decoder.reader(operand, "u32")
    ignore = decoder.reader(operand, "pred")
    return lambda g: np.where(ignore(g), 0, width)


@decodes(r"cp\.async\.commit_group")
def _commit_copies(decoder: Decoder) -> None:
    decoder.step(lambda g: g.machine.thread_copies.groups.commit(g.threads))


@decodes(r"cp\.async\.wait_(group|all)")
def _wait_for_copies(decoder: Decoder, which: str) -> None:
    if which == "all":
        _commit_copies(decoder)
    allowed = 0 if which == "all" else int(decoder.operands[0], 0)
    decoder.step(lambda g: g.machine.thread_copies.wait(g.threads, allowed))


@decodes(r"cp\.async\.mbarrier\.arrive(\.noinc)?(\.shared(?:::cta)?)?\.b64")
def _arrive_after_copies(decoder: Decoder, counts: str, space: str) -> None:
    barrier = _mbarrier(decoder, decoder.operands[0], space)
    decoder.step(lambda g: g.machine.thread_copies.arrive(g.threads, barrier(g), 1 if counts else 0))


def _box(decoder: Decoder, operand: str, rank: str) -> Callable[[Group], tuple[Array, list[Array]]]:
    """`[map, {coordinates}]`."""
    tensor_map, corner = split(operand.strip("[]"))
    address = address_in(decoder, tensor_map, "parameter, constant or global", True)
    readers = [decoder.reader(name, "s32") for name in elements(corner)]
    if len(readers) != int(rank):
        raise ValueError(f"expected {rank} coordinates")
    return lambda g: (address(g), [g.each(read(g)).astype(np.int64) for read in readers])


@decodes(rf"{_TENSOR}{_SHARED}\.global(?:\.tile)?\.mbarrier::complete_tx::bytes{_HINT}")
def _tensor_load(decoder: Decoder, rank: str, space: str) -> None:
    target, source, signal, *_ = decoder.operands
    buffer, box = address_in(decoder, target, "shared", False), _box(decoder, source, rank)
    barrier = _mbarrier(decoder, signal, space)
    decoder.step(lambda g: g.machine.copies.load(g.threads, *box(g), buffer(g), barrier(g)))


@decodes(rf"{_TENSOR}\.global\.shared::cta(?:\.tile)?\.bulk_group{_HINT}")
def _tensor_store(decoder: Decoder, rank: str) -> None:
    target, source, *_ = decoder.operands
    box, buffer = _box(decoder, target, rank), address_in(decoder, source, "shared", False)
    decoder.step(lambda g: g.machine.copies.store(g.threads, *box(g), buffer(g)))


@decodes(r"cp\.async\.bulk\.commit_group")
def _commit(decoder: Decoder) -> None:
    decoder.step(lambda g: g.machine.copies.groups.commit(g.threads))


@decodes(r"cp\.async\.bulk\.wait_group(?:\.read)?")
def _wait_for_groups(decoder: Decoder) -> None:
    allowed = int(decoder.operands[0], 0)
    decoder.step(lambda g: g.machine.copies.wait(g.threads, allowed))
