"""Moves, loads, stores, atomics and address conversions.

Constant memory and a kernel's parameters are read-only regions of global memory, and global
addresses are their own generic addresses. Shared and local memory each have a window far above.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from stridewise.emulator.arithmetic import ARITHMETIC
from stridewise.emulator.faults import Array, Kind, require
from stridewise.emulator.machine.builder import Reader
from stridewise.emulator.machine.core import Group, Machine
from stridewise.emulator.machine.memory import UNITS
from stridewise.emulator.machine.shared import RANK_SHIFT
from stridewise.emulator.ptx.decoder import Decoder, Operation, computes, decodes
from stridewise.emulator.ptx.syntax import TYPES, Variable, elements

_WINDOW_SHIFT = 60
_WINDOWS = ("global", "shared::cluster", "local")  # By the top bits of a generic address.

SCOPE = r"(?:\.(?:cta|cluster|gpu|sys))?"
_ORDER = r"(?:\.(?:weak|volatile|relaxed|acquire|release|acq_rel))?" + SCOPE
_SPACE = r"(?:\.(global(?:\.nc)?|const|local|param|shared::cluster|shared)(?:::cta|::entry|::func)?)?"
_CACHING = r"(?:\.(?:nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::\w+))*"
_DATA = r"(?:\.v([24]))?\.([bsuf](?:8|16|32|64))"


def _window(space: str) -> int:
    space = "shared::cluster" if space == "shared" else space
    return _WINDOWS.index(space) << _WINDOW_SHIFT if space in _WINDOWS else 0


def address_in(decoder: Decoder, operand: str, space: str, is_generic: bool) -> Reader:
    """Each thread's address within a space, for an instruction that works on that space alone."""
    read, window = decoder.address(operand), _window(space) if is_generic else 0

    def address(group: Group) -> Array:
        addresses = read(group) - window
        require(addresses >> _WINDOW_SHIFT == 0, group.threads, Kind.OUT_OF_BOUNDS, f"not a {space} address")
        return group.each(addresses)

    return address


def _pack(group: Group, readers: list[Reader]) -> Array:
    parts = [read(group) for read in readers]
    if len(parts) == 1:
        return parts[0]
    joined = np.empty((max(map(len, parts)), len(parts)), parts[0].dtype)
    for position, part in enumerate(parts):
        joined[:, position] = part
    return joined.reshape(-1).view(UNITS[joined[0].nbytes])


def _unpacking(decoder: Decoder, operand: str, type_: str, source: Reader) -> None:
    """Append a step that spreads each thread's unit over the registers of an operand."""
    writers, dtype = [decoder.writer(name, type_) for name in elements(operand)], TYPES[type_]

    def run(group: Group) -> None:
        values = source(group).view(dtype)
        for position, write in enumerate(writers):
            write(group, np.ascontiguousarray(values[position :: len(writers)]))

    decoder.step(run)


@decodes(r"mov\.([bsuf](?:16|32|64)|pred)")
def _move(decoder: Decoder, type_: str) -> None:
    target, source = decoder.operands
    if "{" not in target + source:
        read, write = decoder.reader(source, type_), decoder.writer(target, type_)
        return decoder.step(lambda g: write(g, read(g)), is_move=source[0] == "%" and target != "_")
    target_type, source_type = (f"b{int(type_[1:]) // len(elements(each))}" for each in (target, source))
    readers = [decoder.reader(name, source_type) for name in elements(source)]
    _unpacking(decoder, target, target_type, lambda group: _pack(group, readers))


@computes(rf"cvta(\.to)?{_SPACE}\.u64")
def _convert_address(to: str, space: str) -> Operation:
    shift = -_window(space) if to else _window(space)
    return Operation(lambda address: address + shift, "s64", ["s64"])


@computes(r"mapa(?:\.shared::cluster)?\.(u32|u64)")
def _map_address(type_: str) -> Operation:
    def in_block(address: Array, rank: Array) -> Array:
        mapped: Array = address & ~address.dtype.type(0xFF << RANK_SHIFT) | rank + 1 << RANK_SHIFT
        return mapped

    return Operation(in_block, type_, [type_, "u32"])


# Loads and stores


def _resolve(addresses: Array) -> Iterator[tuple[str, Array]]:
    """The spaces that generic addresses fall in, each with a mask. A wild address counts as global."""
    windows = addresses >> _WINDOW_SHIFT
    windows[(windows < 0) | (windows >= len(_WINDOWS))] = 0
    for window in np.flatnonzero(np.bincount(windows)):
        yield _WINDOWS[window], windows == window


def _read(machine: Machine, space: str, threads: Array, addresses: Array, width: int) -> Array:
    if not space:
        data, addresses = np.empty(len(threads), UNITS[width]), np.broadcast_to(addresses, threads.shape)
        for space, there in _resolve(addresses):
            data[there] = _read(machine, space, threads[there], addresses[there] - _window(space), width)
        return data
    if space == "local":
        return machine.local.load(threads, addresses, width)
    if space.startswith("shared"):
        places = machine.shared.locate(threads, addresses, width, space != "shared")
        return machine.shared.load(threads, places, width)
    if space.startswith("global"):
        return machine.load_global(threads, addresses, width, coherent=space == "global")
    return machine.memory.load(threads, addresses, width)


def _write(machine: Machine, space: str, threads: Array, addresses: Array, data: Array) -> None:
    if not space:
        for space, there in _resolve(addresses):
            _write(machine, space, threads[there], addresses[there] - _window(space), data[there])
    elif space == "local":
        machine.local.store(threads, addresses, data)
    elif space.startswith("shared"):
        places = machine.shared.locate(threads, addresses, data.itemsize, space != "shared")
        machine.shared.store(threads, places, data)
    else:
        machine.store_global(threads, addresses, data)


def _access(decoder: Decoder, space: str, count: str, type_: str, address: str, data: str) -> tuple[str, int]:
    """The space that an access really uses, and its width."""
    width = int(count or 1) * TYPES[type_].itemsize
    if len(elements(data)) != int(count or 1) or width not in UNITS:
        raise ValueError(f"expected {count or 1} elements, of at most 16 bytes in all")
    variable = decoder.symbol(address.strip("[]").partition("+")[0].strip()) if space == "param" else None
    return "local" if isinstance(variable, Variable) and decoder.kernel.is_private(variable) else space, width


@decodes(rf"ldu?{_ORDER}{_SPACE}{_CACHING}{_DATA}")
def _load(decoder: Decoder, space: str, count: str, type_: str) -> None:
    target, source, *_ = decoder.operands
    (space, width), address = _access(decoder, space, count, type_, source, target), decoder.address(source)
    _unpacking(decoder, target, type_, lambda g: _read(g.machine, space, g.threads, address(g), width))


@decodes(rf"st{_ORDER}{_SPACE}{_CACHING}{_DATA}")
def _store(decoder: Decoder, space: str, count: str, type_: str) -> None:
    target, source, *_ = decoder.operands
    (space, _), address = _access(decoder, space, count, type_, target, source), decoder.address(target)
    readers = [decoder.reader(name, type_) for name in elements(source)]
    decoder.step(lambda g: _write(g.machine, space, g.threads, g.each(address(g)), g.each(_pack(g, readers))))


@decodes(rf"(atom|red){_ORDER}(?:\.global)?{SCOPE}\.(add|min|max|and|or|xor|exch)\.([bsuf](?:32|64))")
def _atomic(decoder: Decoder, kind: str, name: str, type_: str) -> None:
    target, location, operand = decoder.operands if kind == "atom" else ("_", *decoder.operands)
    address, read = address_in(decoder, location, "global", True), decoder.reader(operand, type_)
    combine = (lambda old, new: new) if name == "exch" else ARITHMETIC[name]

    def update(g: Group) -> Array:
        g.machine.races.stop()
        return g.machine.memory.update(g.threads, address(g), g.each(read(g)), combine)

    _unpacking(decoder, target, type_, update)
