"""A stand-in for the HIP runtime: a real shared library, whose functions call back into Python.

Signatures and numbers are those of `hip_runtime_api.h`. Kernels run in the emulator, on a fake GPU's heap.
"""

import ctypes
import functools
import struct
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p

from stridewise import targets
from stridewise.codegen import lld, machine

ERRORS = {2: "hipErrorOutOfMemory", 9: "hipErrorInvalidConfiguration", 209: "hipErrorNoBinaryForGpu"}
GLOBAL_CAPTURE, RELAXED_CAPTURE = 0, 2
MACHINES = {"gfx942": 0x4C, "gfx1100": 0x41}  # As an ELF header's flags number them.
SIGNATURES = {
    "hipGetErrorName": (c_void_p, c_int),
    "hipGetDevice": (c_int, POINTER(c_int)),
    "hipSetDevice": (c_int, c_int),
    "hipThreadExchangeStreamCaptureMode": (c_int, POINTER(c_int)),
    "hipModuleLoadData": (c_int, POINTER(c_void_p), c_void_p),
    "hipModuleGetFunction": (c_int, POINTER(c_void_p), c_void_p, c_char_p),
    "hipHostMalloc": (c_int, POINTER(c_void_p), c_size_t, c_uint),
    "hipHostGetDevicePointer": (c_int, POINTER(c_void_p), c_void_p, c_uint),
    "hipModuleLaunchKernel": (c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p),
}


def machine_of(code):
    """The number of the GPU that a code object is for. It must be a shared library for AMD's GPUs."""
    *kind, flags = struct.unpack_from("<4s12x2H28xB", code)
    assert kind == [b"\x7fELF", 3, 224]
    return flags


def _library():
    """Each function passes its words on to the address in a variable of the library's."""
    lines = []
    for name, (_, *parameters) in SIGNATURES.items():
        words = ", ".join(f"i64 %p{k}" for k in range(len(parameters)))
        body = (
            f"%callee = load ptr, ptr @{name}_in_python\n%result = call i64 %callee({words})\nret i64 %result"
        )
        lines += [f"@{name}_in_python = global ptr null", f"define i64 @{name}({words}) {{\n{body}\n}}"]
    return lld.link(machine.object_code("\n".join(lines), targets.lookup("cpu")))


class Hip:
    """`sources` has the text of each code object, to run in its place. `failing` has functions' errors."""

    def __init__(self, gpu, path):
        self.gpu, self.path, self.architecture = gpu, str(path), "gfx942"
        self.sources, self.failing, self.modules, self.loaded_on = {}, {}, [], []
        self.device, self.capture_mode = 0, GLOBAL_CAPTURE
        self._names = {code: ctypes.create_string_buffer(name.encode()) for code, name in ERRORS.items()}
        path.write_bytes(_library())
        self._library, self._callbacks = ctypes.CDLL(self.path), []
        for name, types in SIGNATURES.items():
            self._callbacks.append(ctypes.CFUNCTYPE(*types)(functools.partial(self._enter, name)))
            address = ctypes.cast(self._callbacks[-1], c_void_p).value
            c_void_p.in_dll(self._library, f"{name}_in_python").value = address

    def _enter(self, name, *args):
        return self.failing.get(name) or getattr(self, name)(*args) or 0

    def hipGetErrorName(self, code):
        return ctypes.addressof(self._names[code])

    def hipGetDevice(self, device):
        device[0] = self.device

    def hipSetDevice(self, device):
        self.device = device

    def hipThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.capture_mode = self.capture_mode, mode[0]

    def hipModuleLoadData(self, module, image):
        if machine_of(ctypes.string_at(image, 64)) != MACHINES[self.architecture]:
            return 209
        assert self.capture_mode == RELAXED_CAPTURE
        (text,) = [text for code, text in self.sources.items() if _starts_with(image, code)]
        self.modules.append(self.gpu.load(text.encode(), targets.lookup(self.architecture))[1])
        self.loaded_on.append(self.device)
        module[0] = len(self.modules)

    def hipModuleGetFunction(self, function, module, name):
        assert name == b"kernel"
        function[0] = module

    def hipHostMalloc(self, pointer, size, flags):
        assert self.capture_mode == RELAXED_CAPTURE and flags == 0x2 | 0x4000_0000  # Mapped and coherent.
        pointer[0] = self.gpu.allocate(size)

    def hipHostGetDevicePointer(self, pointer, host, flags):
        assert flags == 0
        pointer[0] = host

    def hipModuleLaunchKernel(self, function, *rest):
        grid, block, (shared_bytes, stream, arguments, extra) = rest[:3], rest[3:6], rest[6:]
        assert grid[1:] == block[1:] == (1, 1) and extra is None
        module = self.modules[function - 1]
        copied = [ctypes.string_at(arguments[k], n) for k, n in enumerate(module.parameter_sizes("kernel"))]
        self.gpu.streams.append(stream or 0)
        self.gpu.queue.append(
            functools.partial(module.launch, "kernel", grid[0], block[0], shared_bytes, 1, copied)
        )


def _starts_with(address, code):
    """It reads no further than the first difference."""
    return all(ctypes.string_at(address + k, 1) == code[k : k + 1] for k in range(len(code)))
