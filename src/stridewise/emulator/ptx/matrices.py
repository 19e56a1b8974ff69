"""Tensor cores: loading and storing fragments, a warp's multiply, and a warpgroup's."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from stridewise.emulator.faults import Array, Fault, Kind
from stridewise.emulator.machine import fragments
from stridewise.emulator.machine.builder import Reader
from stridewise.emulator.machine.core import Group
from stridewise.emulator.machine.warpgroups import THREADS
from stridewise.emulator.ptx.decoder import Decoder, Writer, decodes
from stridewise.emulator.ptx.movement import address_in
from stridewise.emulator.ptx.syntax import TYPES, elements


def _names(operand: str, count: int) -> list[str]:
    if len(names := elements(operand)) != count:
        raise ValueError(f"expected {count} registers, not {len(names)}")
    return names


def _reader(decoder: Decoder, operand: str, count: int, type_: str) -> Reader:
    """A row of values for each thread, from `count` words."""
    readers = [decoder.reader(name, "f32" if type_ == "f32" else "b32") for name in _names(operand, count)]
    return lambda g: np.stack([g.each(read(g)) for read in readers], axis=1).view(TYPES[type_])


def _writer(decoder: Decoder, operand: str, count: int) -> Writer:
    writers = [decoder.writer(name, "b32") for name in _names(operand, count)]

    def write_all(group: Group, rows: Array) -> None:
        for write, column in zip(writers, np.ascontiguousarray(rows.T), strict=True):
            write(group, column)

    return write_all


def _whole_warpgroup(decoder: Decoder) -> None:
    decoder.gate(
        lambda g: g.machine.warpgroups.present(g.threads) == THREADS,
        lambda g: g.machine.warpgroups.diagnose(g.threads),
    )


@decodes(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?(\.shared(?:::cta)?)?\.b16")
@decodes(r"(ld|st)matrix\.sync\.aligned\.x([124])(\.trans)?\.m8n8(\.shared(?:::cta)?)?\.b16")
def _move_tiles(decoder: Decoder, action: str, count: str, transpose: str, space: str) -> None:
    decoder.converge(excuse_exited=False)
    registers, location = decoder.operands if action == "ld" else decoder.operands[::-1]
    tiles, address = int(count), address_in(decoder, location, "shared", not space)

    def rows(g: Group) -> tuple[Array, Array]:
        """Each row counts as an access by the lane that names it."""
        threads, addresses = (fragments.addressing(each, tiles) for each in (g.threads, address(g)))
        return threads, g.machine.shared.locate(threads, addresses, 16)

    if action == "ld":
        write = _writer(decoder, registers, tiles)
        from_rows = functools.partial(fragments.from_rows, tiles=tiles, transpose=bool(transpose))
        decoder.step(lambda g: write(g, from_rows(g.machine.shared.load(*rows(g), 16))))
    else:
        read = _reader(decoder, registers, tiles, "b32")
        decoder.step(lambda g: g.machine.shared.store(*rows(g), fragments.to_rows(read(g), bool(transpose))))


@decodes(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32")
def _warp_multiply(decoder: Decoder, type_: str) -> None:
    decoder.converge(excuse_exited=False)
    result, left, right, addend = decoder.operands
    a, b = _reader(decoder, left, 4, type_), _reader(decoder, right, 2, type_)
    c, write = _reader(decoder, addend, 4, "f32"), _writer(decoder, result, 4)

    def run(g: Group) -> None:
        write(g, fragments.multiply(fragments.assemble(a(g), 16), fragments.assemble(b(g), 8), c(g)))

    decoder.step(run)


def _immediate(text: str, *allowed: int) -> int:
    if int(text, 0) not in allowed:
        raise ValueError(f"expected {' or '.join(map(str, allowed))}, not {text}")
    return int(text, 0)


_Operand = Callable[[Group], tuple[Array, list[Array]]]  # Each warp's matrix, and the places that it reads.


def _in_shared(decoder: Decoder, operand: str, rows: int | None, transpose: str, type_: str) -> _Operand:
    descriptor, k_major = decoder.reader(operand, "s64"), not _immediate(transpose, 0, 1)

    def read(g: Group) -> tuple[Array, list[Array]]:
        matrices, places = g.machine.warpgroups.operand(g.threads, g.each(descriptor(g)), rows, k_major)
        return matrices.view(TYPES[type_]), [places]

    return read


def _in_registers(decoder: Decoder, operand: str, type_: str) -> _Operand:
    read = _reader(decoder, operand, 4, type_)
    return lambda g: (fragments.assemble(read(g), 16), [])


@decodes(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2")
def _warpgroup_multiply(decoder: Decoder, width: str, type_: str) -> None:
    if (columns := int(width)) not in range(8, 257, 8):
        raise ValueError("n must be a multiple of 8, up to 256")
    _whole_warpgroup(decoder)
    result, left, right, accumulate, sign_a, sign_b, *transposes = decoder.operands
    held = elements(left) if left.startswith("{") else []
    transpose_a, transpose_b = ["0", *transposes] if held else transposes
    a = _in_registers(decoder, left, type_) if held else _in_shared(decoder, left, None, transpose_a, type_)
    b = _in_shared(decoder, right, columns, transpose_b, type_)
    negate = _immediate(sign_a, 1, -1) != _immediate(sign_b, 1, -1)
    d, keep = _reader(decoder, result, columns // 2, "f32"), decoder.reader(accumulate, "pred")
    write = _writer(decoder, result, columns // 2)
    accumulators, inputs = (list(map(decoder.register, names)) for names in (elements(result), held))

    def run(g: Group) -> None:
        (rows, a_places), (b_columns, b_places) = a(g), b(g)
        g.machine.warpgroups.claim(g.threads, accumulators, inputs)
        g.machine.warpgroups.start(g.threads, a_places + b_places)
        addends = np.where(keep(g)[:, None], d(g), 0)
        write(g, fragments.multiply(-rows if negate else rows, b_columns, addends))

    decoder.step(run, in_flight=accumulators + inputs)


@decodes(r"wgmma\.(fence|commit_group|wait_group)\.sync\.aligned")
def _order_multiplies(decoder: Decoder, action: str) -> None:
    _whole_warpgroup(decoder)
    if action == "fence":
        decoder.step(lambda g: g.machine.warpgroups.fence(g.threads))
    elif action == "commit_group":
        decoder.step(lambda g: g.machine.warpgroups.groups.commit(g.threads))
    else:
        allowed = int(decoder.operands[0], 0)
        decoder.step(lambda g: g.machine.warpgroups.wait(g.threads, allowed))


@decodes(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32")
def _trade_registers(decoder: Decoder, action: str) -> None:
    if (count := int(decoder.operands[0], 0)) not in range(24, 257, 8):
        raise ValueError("the count must be a multiple of 8, from 24 to 256")
    if not (initial := decoder.kernel.entry.directives.get("maxnreg", 0)):
        raise ValueError("the kernel must fix its registers at launch with .maxnreg")
    _whole_warpgroup(decoder)
    if action == "inc":
        detail = f"the block, launched with {initial} registers a thread, never frees enough for {count}"
        decoder.gate(
            lambda g: g.machine.warpgroups.can_resize(g.threads, count - initial),
            lambda g: Fault(Kind.REGISTER_COUNT, detail, g.threads[0]),
        )
    decoder.step(lambda g: g.machine.warpgroups.resize(g.threads, count - initial, grow=action == "inc"))
