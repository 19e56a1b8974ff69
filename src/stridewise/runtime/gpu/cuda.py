"""NVIDIA's driver, through cuda-bindings. It shares each device's primary context with PyTorch and CuPy."""

from __future__ import annotations

import contextlib
import functools
import importlib
import mmap
from collections.abc import Iterator
from typing import Any

from stridewise import targets
from stridewise.errors import DeviceError
from stridewise.runtime.gpu.driver import KERNEL_NAME, Entries, HardwareDriver

_ABI = 12000  # The CUDA version whose signatures the launcher is written against.
_NEEDED_VERSION = 12080  # The first that reads the version of PTX that we emit.
_SYMBOLS = {
    "launch": "cuLaunchKernelEx",
    "encode_tensor_map": "cuTensorMapEncodeTiled",
    "get_context": "cuCtxGetCurrent",
    "push_context": "cuCtxPushCurrent",
    "pop_context": "cuCtxPopCurrent",
}
_LOG_BYTES = 8192
_BLACKWELL = range(10, 13)  # Major compute capabilities.


@functools.cache
def _api() -> Any:
    """The bindings, once the driver is known to work."""
    try:
        api = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise DeviceError(
            f"running on a GPU needs cuda-bindings, but importing it failed ({error}). "
            'Run: pip install "stridewise[cuda]"'
        ) from error
    try:
        _checked(api, "cuInit", 0)
    except (RuntimeError, OSError) as error:  # The bindings raise their own errors where there is no driver.
        raise DeviceError(
            f"expected a working NVIDIA driver, but starting it failed ({error}). Install one, or pass "
            "emulate=True to run GPU kernels on arrays in host memory."
        ) from error
    if (version := _checked(api, "cuDriverGetVersion")) < _NEEDED_VERSION:
        raise DeviceError(
            f"expected an NVIDIA driver for CUDA {_spelled(_NEEDED_VERSION)} or newer, found one for "
            f"{_spelled(version)}. Update the driver."
        )
    return api


def describe() -> list[str]:
    """A line on the driver, and one on each device. It makes no context."""
    lines = [f"driver for CUDA {_spelled(_call('cuDriverGetVersion'))}"]
    for ordinal in range(_call("cuDeviceGetCount")):
        device = _call("cuDeviceGet", ordinal)
        name = _call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        lines.append(f"cuda:{ordinal} {name}, compute capability {'.'.join(map(str, _capability(device)))}")
    return lines


def _attribute(device: Any, name: str) -> int:
    attribute = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_call("cuDeviceGetAttribute", attribute, device))


def _capability(device: Any) -> tuple[int, ...]:
    return tuple(_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))


def _spelled(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _checked(api: Any, function: str, *args: Any) -> Any:
    """The function's first result after its status, if it has one."""
    status, *results = getattr(api, function)(*args)
    if int(status):
        raise _error(api, function, int(status))
    return results[0] if results else None


def _call(function: str, *args: Any) -> Any:
    return _checked(_api(), function, *args)


def _error(api: Any, function: str, code: int) -> DeviceError:
    try:
        status = api.CUresult(code)
    except ValueError:  # The driver is newer than the bindings.
        return DeviceError(f"{function} failed with error {code}")
    _, text = api.cuGetErrorString(status)
    return DeviceError(f"{function} failed with {status.name}: {(text or b'no description').decode()}")


class CudaDriver(HardwareDriver):
    def __init__(self, ordinal: int) -> None:
        super().__init__()
        self._name, self._device = f"cuda:{ordinal}", _call("cuDeviceGet", ordinal)
        self._capability = _capability(self._device)
        self.target = targets.for_compute_capability(*self._capability)  # The name of the best for it.
        self.multiprocessors = _attribute(self._device, "MULTIPROCESSOR_COUNT")
        self._shared_bytes = _attribute(self._device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        # Known issue of drivers up to at least 595: the flag that they set makes copies fault now and then.
        self.small_map_errors = (self._capability[0] in _BLACKWELL) << 21
        self._context = _call("cuDevicePrimaryCtxRetain", self._device)
        self.context = int(self._context)
        self.entries = Entries(**{entry: _address_of(symbol) for entry, symbol in _SYMBOLS.items()})

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        relaxed = _api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with contextlib.ExitStack() as undo:
            _call("cuCtxPushCurrent", self._context)
            undo.callback(_call, "cuCtxPopCurrent")
            mode = _call("cuThreadExchangeStreamCaptureMode", relaxed)
            undo.callback(_call, "cuThreadExchangeStreamCaptureMode", mode)
            yield

    def _load_function(self, code: bytes, target: targets.Target) -> int:
        self._require(target)
        function = _call("cuModuleGetFunction", _load_module(code), KERNEL_NAME.encode())
        self._allow_all_shared_memory(function)
        return int(function)

    def _require(self, target: targets.Target) -> None:
        """PTX runs on its own architecture and, unless its name ends in "a", on later ones that have as much
        shared memory."""
        assert target.gpu
        capability = divmod(int(target.name.removeprefix("sm_").removesuffix("a")), 10)
        runs = capability == self._capability if target.name.endswith("a") else capability <= self._capability
        if not runs or target.gpu.shared_bytes > self._shared_bytes:
            raise DeviceError(
                f'target "{target.name}" can\'t run on {self._name}, whose compute capability is '
                f'{".".join(map(str, self._capability))}. Leave target out, or use "{self.target}".'
            )

    def _allow_all_shared_memory(self, function: Any) -> None:
        """More than 48 KB has to be asked for. Only what a launch takes counts against occupancy."""
        names = _api().CUfunction_attribute
        static = _call("cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        dynamic = self._shared_bytes - static
        _call("cuFuncSetAttribute", function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)

    def _mapped_page(self) -> tuple[int, int]:
        host = int(_call("cuMemHostAlloc", mmap.PAGESIZE, _api().CU_MEMHOSTALLOC_DEVICEMAP))
        return host, int(_call("cuMemHostGetDevicePointer", host, 0))

    def error(self, entry: str, code: int) -> DeviceError:
        return _error(_api(), _SYMBOLS[entry], code)


def _address_of(symbol: str) -> int:
    # To both libraries, stream 0 is the legacy default stream.
    flags = _api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    if not (address := int(_call("cuGetProcAddress", symbol.encode(), _ABI, int(flags)))):
        raise DeviceError(f"expected the NVIDIA driver to have {symbol}. Update the driver.")
    return address


def _load_module(ptx: bytes) -> Any:
    """The driver assembles it, through a disk cache of its own."""
    names, log = _api().CUjit_option, bytearray(_LOG_BYTES)
    options = [names.CU_JIT_ERROR_LOG_BUFFER, names.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    try:
        return _call("cuModuleLoadDataEx", ptx + b"\0", len(options), options, [log, len(log)])
    except DeviceError as error:
        said = log.partition(b"\0")[0].decode(errors="replace")
        raise DeviceError(f"{error}\n{said}".strip()) from None


driver = functools.cache(CudaDriver)
