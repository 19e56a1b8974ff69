"""What launching needs of a GPU's driver, and the kernels that have been loaded through one."""

from __future__ import annotations

import abc
import ctypes
import functools
from typing import Any, NamedTuple

from stridewise.codegen import machine
from stridewise.runtime import disk, kernels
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

    @abc.abstractmethod
    def load(self, code: bytes, target: Target) -> tuple[int, Any]:
        """The handle of the kernel in some code, and the object that keeps the handle valid."""

    @abc.abstractmethod
    def status_word(self) -> StatusWord:
        """A new one, which is zero."""

    @abc.abstractmethod
    def error(self, entry: str, code: int) -> BaseException:
        """What to raise when the field `entry` of the entries has returned `code`."""


class Kernel:
    """A schedule on one device. The launcher reads its handle, and calls `load` if that is still zero."""

    def __init__(self, driver: Driver, schedule: Schedule, target: Target) -> None:
        self.handle = ctypes.c_uint64()
        self._driver, self._schedule, self._target = driver, schedule, target

    def load(self) -> None:
        if not self.handle.value:
            code = disk.cached(repr(self._target) + self._schedule.key, self._compile)
            handle, owner = self._driver.load(code, self._target)
            # Of threads that race here, one wins for good: the others may be launching it already.
            self.handle.value, _ = vars(self).setdefault("_loaded", (handle, owner))

    def _compile(self) -> bytes:
        text = kernels.llvm_text({KERNEL_NAME: self._schedule}, self._target)
        return machine.assembly(text, self._target).encode()


kernel = functools.lru_cache(maxsize=kernels.MAX_LOADED)(Kernel)
