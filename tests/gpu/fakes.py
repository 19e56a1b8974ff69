"""Stand-ins for what needs a GPU: NVIDIA's driver, and CuPy. Kernels run in the emulator, on host memory."""

import contextlib
import ctypes
import functools
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver as bindings

from stridewise import emulator
from stridewise.pytorch import compiled
from stridewise.runtime import tensors
from stridewise.runtime.gpu.emulated import EmulatedDriver

SUCCESS = bindings.CUresult.CUDA_SUCCESS


class Gpu(EmulatedDriver):
    """A device with a heap. A launch waits in `queue` until `synchronize`, so one that is awaited shows."""

    def __init__(self):
        super().__init__()
        self.heap, self.used = np.zeros(1 << 21, np.uint8), 0
        self.queue, self.streams = [], []
        self.stream, self.launch_error = 0, 0

    def allocate(self, size):
        start = self.used + -(self.heap.ctypes.data + self.used) % 256
        self.used = start + size
        assert self.used <= self.heap.size
        return self.heap.ctypes.data + start

    def _enter(self, name, *args):
        if name == "launch":
            self.streams.append(args[0].contents.stream or 0)
            self.thread.memory = self.queue.append
        return self.launch_error if name == "launch" and self.launch_error else super()._enter(name, *args)

    def synchronize(self):
        while self.queue:
            self.queue.pop(0)([emulator.Region(self.heap.ctypes.data, self.heap.size, "the heap")])


class Bindings:
    """`cuda.bindings.driver`, with its real types and enums. `failing` maps a function to its error."""

    def __init__(self, gpu):
        self.gpu, self.capability, self.version = gpu, (9, 0), 13000
        self.failing, self.modules, self.attributes = {}, [], {}
        self.capture_mode = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL

    def __getattr__(self, name):
        real = getattr(bindings, name)
        if not name.startswith("cu"):
            return real
        if name in self.failing:
            return lambda *args: (self.failing[name], None)
        return lambda *args: (SUCCESS, getattr(self, f"_{name}")(*args))

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDriverGetVersion(self):
        return self.version

    def _cuGetErrorString(self, status):
        return status.name.lower().encode()

    def _cuDeviceGet(self, ordinal):
        return bindings.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        major, minor = self.capability
        known = {"MAJOR": major, "MINOR": minor, "OPTIN": (227 if major in (9, 10) else 99) << 10, "COUNT": 2}
        return known[attribute.name.rpartition("_")[2]]

    def _cuDevicePrimaryCtxRetain(self, device):
        return bindings.CUcontext(self.gpu.context)

    def _cuCtxPushCurrent(self, context):
        self.gpu.thread.contexts.append(int(context))

    def _cuCtxPopCurrent(self):
        return bindings.CUcontext(self.gpu.thread.contexts.pop())

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self.capture_mode = self.capture_mode, mode
        return previous

    def _cuGetProcAddress(self, symbol, version, flags):
        names = "cuLaunchKernelEx cuTensorMapEncodeTiled cuCtxGetCurrent cuCtxPushCurrent cuCtxPopCurrent"
        return self.gpu.entries[names.split().index(symbol.decode())]

    def _cuModuleLoadDataEx(self, image, count, options, values):
        assert image.endswith(b"\0") and self.gpu.thread.contexts[-1] == self.gpu.context
        self.modules.append(emulator.Module(image[:-1].decode()))
        return bindings.CUmodule(id(self.modules[-1]))

    def _cuModuleGetFunction(self, module, name):
        return bindings.CUfunction(int(module))

    def _cuFuncGetAttribute(self, attribute, function):
        return 0

    def _cuFuncSetAttribute(self, function, attribute, value):
        self.attributes[attribute.name] = value

    def _cuMemHostAlloc(self, size, flags):
        assert self.capture_mode.name.endswith("RELAXED")
        return self.gpu.allocate(size)

    def _cuMemHostGetDevicePointer(self, host, flags):
        return bindings.CUdeviceptr(host)


def cupy_on(gpu):
    """The part of CuPy that Stridewise uses. Its arrays have no operators: nothing can run uncompiled."""
    cupy, current = ModuleType("cupy"), [0]

    class Pointer(SimpleNamespace):
        def __add__(self, offset):
            return Pointer(ptr=self.ptr + offset, device_id=self.device_id)

    def alloc(size):
        return Pointer(ptr=gpu.allocate(size), device_id=current[-1])

    class ndarray:
        def __init__(self, shape, dtype=float, memptr=None, strides=None):
            self.data = memptr or alloc(np.empty(shape, dtype).nbytes)
            self.host = np.ndarray(shape, dtype, gpu.heap, self.data.ptr - gpu.heap.ctypes.data, strides)
            for name in ("shape", "dtype", "strides", "size"):
                setattr(self, name, getattr(self.host, name))

        def get(self):
            gpu.synchronize()
            return self.host.copy()

        def __setitem__(self, key, value):
            self.host[key] = value.get()

    def asarray(value):
        if type(value) is ndarray:
            return value
        array = ndarray(np.shape(value), np.asarray(value).dtype)
        array.host[...] = value
        return array

    def mirror(function):
        def mirrored(*args, **kwargs):
            assert np.ndarray not in map(type, args), "CuPy takes no host arrays"
            hosts = [x.get() if type(x) is ndarray and x.size else getattr(x, "host", x) for x in args]
            return asarray(function(*hosts, **kwargs))

        mirrored.__module__, mirrored.__name__ = "cupy", function.__name__
        return mirrored

    @contextlib.contextmanager
    def device(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    names = "add arange empty exp matmul maximum sort sum tanh where zeros"
    vars(cupy).update({name: mirror(getattr(np, name)) for name in names.split()})
    cupy.power = mirror(functools.wraps(np.power)(lambda a, b: np.power(a, b, dtype=float)))  # Unlike NumPy.
    cupy.__version__, cupy.ndarray, cupy.asarray, cupy.float32 = "14.0.0", ndarray, asarray, np.float32
    cupy.asnumpy = mirror(np.asarray)
    cupy.linalg, cupy.fft = ModuleType("cupy.linalg"), ModuleType("cupy.fft")
    cupy.get_array_module = lambda *values: cupy
    cupy.may_share_memory = lambda a, b: np.may_share_memory(a.host, b.host)
    cupy.cuda = SimpleNamespace(
        alloc=alloc,
        Device=device,
        get_current_stream=lambda: SimpleNamespace(ptr=gpu.stream, synchronize=gpu.synchronize),
        runtime=SimpleNamespace(getDevice=lambda: current[-1], getDeviceCount=lambda: 2),
    )
    return cupy


def empty_on(gpu, shape, strides, dtype):
    size = torch.empty_strided(shape, strides, dtype=dtype).untyped_storage().nbytes()
    memory = (ctypes.c_uint8 * size).from_address(gpu.allocate(size))
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def pretend_cuda(gpu, monkeypatch):
    """Let host tensors on the GPU's heap stand for CUDA's, on stream 77."""

    def tensors_on(device):
        return tensors.CudaTensors(device.index) if device.type == "cuda" else tensors.tensors_on(device)

    monkeypatch.setattr(
        tensors, "_guards", SimpleNamespace(_empty_strided_cuda=functools.partial(empty_on, gpu))
    )
    monkeypatch.setattr(compiled, "tensors_on", tensors_on)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 77, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
