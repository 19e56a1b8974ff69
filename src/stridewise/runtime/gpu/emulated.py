"""The emulator as a driver. Its entries are callbacks with CUDA's C signatures, so the launcher packs
arguments and encodes tensor maps exactly as it does for hardware."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from stridewise import emulator
from stridewise.runtime.gpu.driver import KERNEL_NAME, Driver, Entries, StatusWord
from stridewise.targets import Target

_CLUSTER_DIMENSION = 4


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


Pending = Callable[[list[emulator.Region]], object]  # A launch that waits to be told its memory.
_Wide, _Narrow, _Pointers = POINTER(c_uint64), POINTER(c_uint), POINTER(c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "launch": (POINTER(LaunchConfig), ctypes.py_object, _Pointers, c_void_p),
    "encode_tensor_map": (c_void_p, c_int, c_uint, c_uint64, _Wide, _Wide, _Narrow, _Narrow, *[c_int] * 4),
    "get_context": (_Pointers,),
    "push_context": (c_void_p,),
    "pop_context": (_Pointers,),
}


class EmulatedDriver(Driver):
    """A launch has finished when it returns. A kernel's handle is the address of its module."""

    context = 1

    def __init__(self) -> None:
        self.thread = _ThreadState()
        self._callbacks = [
            ctypes.CFUNCTYPE(c_int, *_SIGNATURES[name])(functools.partial(self._enter, name))
            for name in Entries._fields
        ]
        self.entries = Entries(*(ctypes.cast(callback, c_void_p).value or 0 for callback in self._callbacks))

    def compile(self, text: str, target: Target) -> bytes:
        """An AMD kernel runs as LLVM IR, but LLVM must still be able to compile it."""
        assembly = super().compile(text, target)
        return text.encode() if _is_amd(target) else assembly

    def load(self, code: bytes, target: Target) -> tuple[int, emulator.LoadedModule]:
        text = code.decode()
        module = emulator.AmdModule(text, target.cpu) if _is_amd(target) else emulator.Module(text)
        return id(module), module

    def status_word(self) -> StatusWord:
        return StatusWord.on_host()

    def error(self, entry: str, code: int) -> BaseException:
        return self.thread.errors.pop()

    def _enter(self, name: str, *args: Any) -> int:
        """An exception can't pass through native code, so it waits here for `error`."""
        try:
            getattr(self, f"_{name}")(*args)
        except BaseException as error:
            self.thread.errors.append(error)
            return 1
        return 0

    def _launch(self, pointer: Any, module: emulator.LoadedModule, arguments: Any, _extra: None) -> None:
        config, cluster = pointer.contents, 1
        for attribute in config.attributes[: config.attribute_count]:
            assert attribute.id == _CLUSTER_DIMENSION and attribute.value[1:3] == [1, 1]
            cluster = attribute.value[0]
        assert config.grid[1:] == config.block[1:] == [1, 1] and self.thread.contexts[-1:] == [self.context]
        lengths = module.parameter_sizes(KERNEL_NAME)
        parameters = [ctypes.string_at(arguments[k], length) for k, length in enumerate(lengths)]
        shape = config.grid[0], config.block[0], config.shared_bytes, cluster
        self.thread.memory(lambda regions: module.launch(KERNEL_NAME, *shape, parameters, regions))

    def _encode_tensor_map(self, encoded: int, data_type: int, rank: int, address: int, *rest: Any) -> None:
        dims, strides, box, steps, *modes = rest
        axes = dims[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        descriptor = emulator.encode_tensor_map(data_type, address, *axes, *modes)
        ctypes.memmove(encoded, descriptor, len(descriptor))

    def _get_context(self, context: Any) -> None:
        context[0] = self.thread.contexts[-1] if self.thread.contexts else 0

    def _push_context(self, context: int) -> None:
        self.thread.contexts.append(context)

    def _pop_context(self, context: Any) -> None:
        context[0] = self.thread.contexts.pop()


def _is_amd(target: Target) -> bool:
    return target.architecture == "amdgcn"


class _ThreadState(threading.local):
    memory: Callable[[Pending], None]  # Runs a launch on its regions.

    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self.contexts: list[int] = []


driver = functools.cache(EmulatedDriver)
