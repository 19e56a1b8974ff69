"""What launching needs of a GPU's driver, and the kernels that have been loaded through one."""

from __future__ import annotations

import abc
import ctypes
import functools
import mmap
import threading
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from stridewise.codegen import machine
from stridewise.runtime import disk, kernels
from stridewise.runtime.words import WORD
from stridewise.schedule.tree import Schedule
from stridewise.targets import Target

KERNEL_NAME = "kernel"


class Entries(NamedTuple):
    """The addresses of the C functions that the launcher calls. Each returns 0 for success."""

    launch: int  # With the signature of cuLaunchKernelEx,
    encode_tensor_map: int  # of cuTensorMapEncodeTiled,
    get_context: int  # of cuCtxGetCurrent,
    push_context: int  # of cuCtxPushCurrent,
    pop_context: int  # and of cuCtxPopCurrent.


class StatusWord(NamedTuple):
    """A word that kernels set and the host reads, at an address for each of them."""

    host: int
    device: int
    owner: Any = None

    @staticmethod
    def on_host() -> StatusWord:
        word = ctypes.c_int64()
        return StatusWord(ctypes.addressof(word), ctypes.addressof(word), word)


class Driver(abc.ABC):
    """One device. Its methods raise DeviceError."""

    entries: Entries
    context: int  # What must be current during a launch.
    multiprocessors = 4  # A persistent kernel has a block for each. Any number gives the same result.
    small_map_errors = 0  # The bits that it must not set in the second word of a small array's tensor map.

    def compile(self, text: str, target: Target) -> bytes:
        """The code that `load` takes, from LLVM's text."""
        return machine.assembly(text, target).encode()

    @abc.abstractmethod
    def load(self, code: bytes, target: Target) -> tuple[int, Any]:
        """The handle of the kernel in some code, and the object that keeps the handle valid."""

    @abc.abstractmethod
    def status_word(self) -> StatusWord:
        """A new one, which is zero."""

    @abc.abstractmethod
    def error(self, entry: str, code: int) -> BaseException:
        """What to raise when the field `entry` of the entries has returned `code`."""


class HardwareDriver(Driver):
    """Modules and status words are never freed: queued kernels and captured graphs may refer to them at any
    later time, and freeing either would wait for the device."""

    def __init__(self) -> None:
        self._functions: dict[bytes, int] = {}
        self._spare_words: list[StatusWord] = []
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _setting_up(self) -> AbstractContextManager[None]:
        """Make the device current, and allow calls that would otherwise spoil a stream capture."""

    @abc.abstractmethod
    def _load_function(self, code: bytes, target: Target) -> int: ...

    @abc.abstractmethod
    def _mapped_page(self) -> tuple[int, int]:
        """A new page of host memory: its address on the host, and on the device."""

    def load(self, code: bytes, target: Target) -> tuple[int, Any]:
        with self._lock, self._setting_up():
            if code not in self._functions:
                self._functions[code] = self._load_function(code, target)
            return self._functions[code], None

    def status_word(self) -> StatusWord:
        with self._lock, self._setting_up():
            if not self._spare_words:
                host, device = self._mapped_page()
                ctypes.memset(host, 0, mmap.PAGESIZE)
                self._spare_words = [StatusWord(host + k, device + k) for k in range(0, mmap.PAGESIZE, WORD)]
            return self._spare_words.pop()


class Kernel:
    """A schedule on one device. The launcher reads its handle, and calls `load` if that is still zero."""

    def __init__(self, driver: Driver, schedule: Schedule, target: Target) -> None:
        self.handle = ctypes.c_uint64()
        self._driver, self._schedule, self._target = driver, schedule, target

    def load(self) -> None:
        if not self.handle.value:
            key = f"{type(self._driver).__name__} {self._target!r} {self._schedule.key}"
            code = disk.cached(key, self._compile)
            handle, owner = self._driver.load(code, self._target)
            # Of threads that race here, one wins for good: the others may be launching it already.
            self.handle.value, _ = vars(self).setdefault("_loaded", (handle, owner))

    def _compile(self) -> bytes:
        text = kernels.llvm_text({KERNEL_NAME: self._schedule}, self._target)
        return self._driver.compile(text, self._target)


kernel = functools.lru_cache(maxsize=kernels.MAX_LOADED)(Kernel)
