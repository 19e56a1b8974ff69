"""Runs LLVM's code generator on emitted text, and loads the result into this process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from llvmlite import binding as llvm

from stridewise.exclusive import exclusive
from stridewise.targets import Target, lookup

VERSION = llvm.llvm_version_info
# An engine is closed at the next load after its owner has gone, so that all use of LLVM is exclusive.
_engines: dict[weakref.ref[LoadedCode], Any] = {}
_orphans: list[weakref.ref[LoadedCode]] = []


@functools.cache
def _machine(target: Target, level: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if target.gpu:
        return llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, opt=level
        )
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=level, reloc="pic", codemodel="small", jit=True
    )


@contextmanager
def _parsed(text: str) -> Iterator[Any]:
    # A context of its own takes the module's types and constants with it when it goes.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        yield module


@exclusive
def object_code(text: str, target: Target, level: int = 2) -> bytes:
    with _parsed(text) as module:
        return bytes(_machine(target, level).emit_object(module))


@exclusive
def assembly(text: str, target: Target) -> str:
    with _parsed(text) as module:
        return str(_machine(target, 2).emit_assembly(module))


class LoadedCode:
    """Executable code, which stays mapped for as long as this object lives."""

    @exclusive
    def __init__(self, code: bytes, symbols: Mapping[str, int] | None = None) -> None:
        while _orphans:
            _engines.pop(_orphans.pop()).close()
        for name, address in (symbols or {}).items():
            llvm.add_symbol(name, address)
        # The engine takes ownership of its target machine, so it can't have a cached one.
        machine = _machine.__wrapped__(lookup("cpu"), 0)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        _engines[weakref.ref(self, _orphans.append)] = self._engine
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    @exclusive
    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
