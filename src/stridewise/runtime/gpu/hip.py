"""AMD's runtime, through ctypes. It is the copy that the arrays' own library is linked with, since
another would know neither their memory nor their streams.

HIP has no context but the thread's current device, which `GpuArrays.on_device` sets for each call.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from stridewise import targets
from stridewise.codegen import lld, machine
from stridewise.codegen.emitter import emit
from stridewise.errors import DeviceError
from stridewise.ir.dtypes import I32, U32
from stridewise.ir.kernel import Function
from stridewise.runtime.gpu.driver import KERNEL_NAME, Entries, HardwareDriver
from stridewise.runtime.words import Words, routine

_LAUNCH = "hipModuleLaunchKernel"
_Result = POINTER(c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, and then the parameters.
    "hipGetErrorName": (c_char_p, c_int),
    "hipGetDevice": (c_int, POINTER(c_int)),
    "hipSetDevice": (c_int, c_int),
    "hipThreadExchangeStreamCaptureMode": (c_int, POINTER(c_int)),
    "hipModuleLoadData": (c_int, _Result, c_char_p),
    "hipModuleGetFunction": (c_int, _Result, c_void_p, c_char_p),
    "hipHostMalloc": (c_int, _Result, c_size_t, c_uint),
    "hipHostGetDevicePointer": (c_int, _Result, c_void_p, c_uint),
    _LAUNCH: (c_int, c_void_p, *[c_uint] * 7, c_void_p, _Result, _Result),
}
_RELAXED_CAPTURE = 2
_MAPPED, _COHERENT = 0x2, 0x4000_0000  # The host sees a kernel's store without waiting for it.


def _launch() -> Function:
    """A launch's configuration is the seven numbers that HIP takes, in order, and then the stream."""
    b = routine("launch", 4)
    config, function, arguments, extra = b.parameters
    shape = [b.load(U32, config, k * U32.size) for k in range(7)]
    b.leave(b.call(f"stridewise_{_LAUNCH}", function, *shape, Words(config)[4], arguments, extra, result=I32))
    return b.function


def _get_context() -> Function:
    """The driver's own is always current, so the launcher never pushes one."""
    b = routine("get_context", 1)
    Words(b.parameters[0])[0] = HipDriver.context
    b.leave(b.value(0, I32))
    return b.function


def _bind(library: str) -> dict[str, Any]:
    try:
        linked = ctypes.CDLL(library)
        return {name: ctypes.CFUNCTYPE(*types)((name, linked)) for name, types in _SIGNATURES.items()}
    except (OSError, AttributeError) as error:
        raise DeviceError(
            f"expected {library} to be linked with the HIP runtime, but {error}. Install a build for ROCm 6 "
            "or newer, or pass emulate=True to run GPU kernels on arrays in host memory."
        ) from error


class HipDriver(HardwareDriver):
    context = 0

    def __init__(self, library: str, ordinal: int) -> None:
        super().__init__()
        self._api, self._ordinal, host = _bind(library), ordinal, targets.lookup("cpu")
        self._adapter = machine.LoadedCode(
            machine.object_code(emit([_launch(), _get_context()], host), host, level=0),
            {f"stridewise_{_LAUNCH}": ctypes.cast(self._api[_LAUNCH], c_void_p).value or 0},
        )
        unused = dict.fromkeys(Entries._fields, 0)
        self.entries = Entries(
            **unused | {name: self._adapter.address(name) for name in ("launch", "get_context")}
        )

    def _call(self, function: str, *args: Any) -> None:
        if code := self._api[function](*args):
            raise self._error(function, code)

    def _pointer(self, function: str, *args: Any) -> int:
        """What a function returns through its first parameter."""
        result = c_void_p()
        self._call(function, byref(result), *args)
        return result.value or 0

    def _error(self, function: str, code: int) -> DeviceError:
        return DeviceError(f"{function} failed with {self._api['hipGetErrorName'](code).decode()} ({code})")

    def error(self, entry: str, code: int) -> DeviceError:
        return self._error(_LAUNCH, code)

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        device, mode = c_int(), c_int(_RELAXED_CAPTURE)
        with contextlib.ExitStack() as undo:
            self._call("hipGetDevice", byref(device))
            self._call("hipSetDevice", self._ordinal)
            undo.callback(self._call, "hipSetDevice", device)
            self._call("hipThreadExchangeStreamCaptureMode", byref(mode))
            undo.callback(self._call, "hipThreadExchangeStreamCaptureMode", byref(mode))
            yield

    def compile(self, text: str, target: targets.Target) -> bytes:
        return lld.link(machine.object_code(text, target))

    def _load_function(self, code: bytes, target: targets.Target) -> int:
        try:
            module = self._pointer("hipModuleLoadData", code)
        except DeviceError as error:
            raise DeviceError(
                f'{error}. The code is for target "{target.name}": check that rocminfo gives that name for '
                f"GPU {self._ordinal}."
            ) from None
        return self._pointer("hipModuleGetFunction", module, KERNEL_NAME.encode())

    def _mapped_page(self) -> tuple[int, int]:
        host = self._pointer("hipHostMalloc", mmap.PAGESIZE, _MAPPED | _COHERENT)
        return host, self._pointer("hipHostGetDevicePointer", host, 0)


driver = functools.cache(HipDriver)
