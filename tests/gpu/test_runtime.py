"""The GPU runtime without a GPU: in the emulator, and against stand-ins for NVIDIA's driver and CuPy."""

import ctypes
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cuda.bindings import driver as bindings
from gpu import fakes
from numpy.testing import assert_allclose, assert_array_equal
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import stridewise as sw
from stridewise import emulator
from stridewise.frontend.torch import import_graph, record
from stridewise.options import Options
from stridewise.pytorch import compiled
from stridewise.runtime.gpu import cuda, emulated

EMULATED = {"target": "sm_90a", "emulate": True, "strict": True}


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def shifted(array, offset):
    """A copy that begins this many bytes past a multiple of 64."""
    memory = np.empty(array.nbytes + 128, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64 + offset)
    copy[...] = array
    return copy


def add(a, b):
    return a + b


def centred(x):
    """It needs several kernels, and temporaries between them."""
    return x - x.mean()


def gather(x, index):
    return x[index]


@pytest.fixture
def launches(monkeypatch):
    """The number of tensor maps of each kernel that the emulator runs."""
    found, launch = [], emulator.Module.launch

    def noting(self, name, grid, block, shared_bytes, cluster, parameters, regions):
        found.append(len(parameters) - 1)
        launch(self, name, grid, block, shared_bytes, cluster, parameters, regions)

    monkeypatch.setattr(emulator.Module, "launch", noting)
    return found


@pytest.fixture
def api(monkeypatch):
    """The CUDA driver class, over fake bindings."""
    fake = fakes.Bindings(fakes.Gpu())
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", fake)
    monkeypatch.setattr(cuda, "_api", functools.cache(cuda._api.__wrapped__))
    monkeypatch.setattr(cuda, "driver", functools.cache(cuda.CudaDriver))
    return fake


@pytest.fixture
def cp(api, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", fakes.cupy_on(api.gpu))
    return sys.modules["cupy"]


class TestOptions:
    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"tma": "yes"}, "auto, always, never"),
            ({"tma": True}, "auto, always, never"),
            ({"emulate": 1, "target": "sm_80"}, "True or False for emulate"),
            ({"emulate": True}, "expected a GPU target"),
            ({"emulate": True, "target": "cpu"}, "expected a GPU target"),
            ({"target": "sm_70"}, "sm_80"),
        ],
    )
    def test_bad_ones_are_refused(self, options, message):
        with pytest.raises(sw.StridewiseError, match=message):
            sw.jit(add, **options)

    @pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
    def test_compiling_needs_no_device_but_calling_does(self, make):
        x = make(normal(64))
        program = sw.compile(lambda x: x * 3, x, target="sm_80")
        assert len(program.kernels) == 1 and ".target sm_80" in program.source("asm")
        assert "fuses mul" in program.explain()
        with pytest.raises(sw.DeviceError, match=r"found them in host memory.*emulate=True"):
            program(x)


class TestEmulated:
    @pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
    def test_temporaries(self, target, launches):
        x = normal(40_000)
        result = sw.jit(centred, **EMULATED | {"target": target})(x)
        assert_allclose(result, centred(x), atol=1e-6)
        assert len(launches) > 1 and result.flags.owndata

    def test_numbers_views_and_library_calls(self):
        def f(x, w, scale):
            return (np.maximum(x * scale, 0) @ w + 1).T

        x, w, jitted = normal(8, 16), normal(16, 4), sw.jit(f, **EMULATED)
        for scale in (0.3, -1.7):
            assert_allclose(jitted(x, w, scale), f(x, w, scale), rtol=1e-6)

    def test_a_misaligned_base_takes_the_ordinary_kernel(self, launches):
        a, b = normal(64, 256), shifted(normal(64, 256) * 2, 0)
        jitted = sw.jit(add, **EMULATED, tma="always")
        for offset in (0, 4, 16, 8):
            assert_array_equal(jitted(shifted(a, offset), b), a + b)
        assert [bool(maps) for maps in launches] == [True, False, True, False]

    @pytest.mark.parametrize("dtype", ["<f4", ">f4", "<f8", ">i2"])
    def test_an_unaligned_argument_is_read_and_written(self, dtype):
        def bump(x):
            x[1::2] += 1
            return x * 2

        expected = np.arange(101).astype(dtype)
        x = shifted(expected, 1)
        assert_array_equal(sw.jit(bump, **EMULATED)(x), bump(expected))
        assert_array_equal(x, expected)

    def test_bytes_viewed_as_wider_elements(self):
        x = shifted(normal(20).view(np.uint8), 3)
        assert_array_equal(sw.jit(lambda x: x.view(np.float32) * 2, **EMULATED)(x), normal(20) * 2)

    def test_unaligned_arguments_that_overlap(self):
        def f(a, b):
            a += b
            b *= a

        expected, x = normal(50), shifted(normal(50), 2)
        f(expected[1:], expected[:-1])
        sw.jit(f, **EMULATED)(x[1:], x[:-1])
        assert_array_equal(x, expected)

    def test_a_bad_index_raises_on_return(self):
        x, jitted = normal(10), sw.jit(gather, **EMULATED)
        with pytest.raises(IndexError):
            jitted(x, np.array([3, 10]))
        assert_array_equal(jitted(x, np.array([3, -1])), x[[3, -1]])

    def test_the_emulators_errors_are_not_taken_for_the_functions(self, monkeypatch):
        def launch(self, *args):
            real(self, *args[:-1], args[-1][:-1])  # One operand's memory is missing.

        real = emulator.Module.launch
        monkeypatch.setattr(emulator.Module, "launch", launch)
        with pytest.raises(emulator.EmulatorError):
            sw.jit(add, target="sm_80", emulate=True)(normal(8), normal(8))
        assert not emulated.driver().thread.contexts

    def test_threads(self):
        jitted, arrays = sw.jit(add, **EMULATED), [normal(100) + k for k in range(4)]
        with ThreadPoolExecutor(2) as pool:
            assert_array_equal(list(pool.map(jitted, arrays, arrays)), np.multiply(arrays, 2))

    def test_symbolic_sizes_and_gradients(self, launches):
        def f(x):
            return (x * x).sum(-1)

        fast = torch.compile(f, backend="stridewise", dynamic=True, options=EMULATED | {"tma": "always"})
        for rows in (5, 70):
            x = torch.randn(rows, 128, requires_grad=True)
            result = fast(x)
            result.sum().backward()
            torch.testing.assert_close((result, x.grad), (f(x), 2 * x))
        assert len(launches) >= 4

    def test_the_launch_structures_are_cudas(self):
        config, attribute = bindings.CUlaunchConfig(), bindings.CUlaunchAttribute()
        attribute.id = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x = 8
        config.gridDimX, config.blockDimX, config.sharedMemBytes, config.hStream = 3, 5, 7, 11
        config.attrs, config.numAttrs = [attribute], 1
        ours = emulated.LaunchConfig.from_address(config.getPtr())
        assert (ours.grid[0], ours.block[0], ours.shared_bytes, ours.stream) == (3, 5, 7, 11)
        assert (ours.attribute_count, ours.attributes[0].id, ours.attributes[0].value[0]) == (1, 4, 8)


class TestDriver:
    def test_a_call_only_queues_work_on_the_current_stream(self, api, cp):
        x, jitted = normal(40_000), sw.jit(centred, strict=True)
        for api.gpu.stream in (0, 0x7F00_0000_1230):
            api.gpu.streams.clear()
            result = jitted(cp.asarray(x))
            assert len(api.gpu.queue) > 1 and set(api.gpu.streams) == {api.gpu.stream}
            assert_allclose(result.get(), centred(x), atol=1e-6)
        assert api.attributes == {"CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": 227 << 10}
        assert not api.gpu.thread.contexts and api.capture_mode.name.endswith("GLOBAL")

    def test_the_ordinary_kernel_is_loaded_when_first_needed(self, api, cp):
        x, jitted = cp.asarray(normal(65 * 256)), sw.jit(lambda x: x + 1, tma="always")
        for offset, modules in ((0, 1), (4, 2), (8, 2)):
            view = cp.ndarray((64, 256), x.dtype, x.data + offset)
            assert_array_equal(jitted(view).get(), view.get() + 1)
            assert len(api.modules) == modules

    def test_the_ordinary_kernel_fails_to_load(self, api, cp):
        x, jitted = cp.asarray(normal(65 * 256)), sw.jit(lambda x: x + 1, tma="always")
        jitted(cp.ndarray((64, 256), x.dtype, x.data))
        api.failing["cuModuleLoadDataEx"] = bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        with pytest.raises(sw.DeviceError, match="OUT_OF_MEMORY"):
            jitted(cp.ndarray((64, 256), x.dtype, x.data + 4))
        assert not api.gpu.thread.contexts

    @pytest.mark.parametrize(
        ("capability", "rows", "cleared"),
        [((10, 0), 127, [85]), ((12, 0), 2, [85]), ((10, 0), 128, []), ((9, 0), 2, [])],
    )
    def test_a_small_tensor_map_is_mended_on_blackwell(self, api, cp, capability, rows, cleared):
        api.capability, maps = capability, []
        api.gpu._encode_tensor_map = lambda encoded, *_: ctypes.memset(encoded, 0xFF, 128)
        api.gpu._launch = lambda config, module, arguments, _: maps.append(
            ctypes.string_at(arguments[1], 128)
        )
        sw.jit(lambda x: x + 1, tma="always")(cp.asarray(normal(rows, 256)))
        bits = np.unpackbits(np.frombuffer(maps[0], np.uint8), bitorder="little")
        assert np.flatnonzero(bits == 0).tolist() == cleared

    def test_the_next_call_raises_a_failed_check(self, api, cp):
        def checked(x):
            if (x < 0).any():
                raise ArithmeticError
            return x * 2

        jitted, good = sw.jit(checked, strict=True), cp.asarray(np.ones(9))
        jitted(cp.asarray(-np.ones(9))).get()
        with pytest.raises(ArithmeticError, match="an earlier call"):
            jitted(good)
        assert not api.gpu.queue
        assert_array_equal(jitted(good).get(), 2)

    def test_a_failed_launch(self, api, cp):
        api.gpu.launch_error = int(bindings.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS)
        with pytest.raises(sw.DeviceError, match="cuLaunchKernelEx failed with CUDA_ERROR_ILLEGAL_ADDRESS"):
            sw.jit(add)(cp.asarray(normal(4)), 1)
        assert not api.gpu.thread.contexts

    @pytest.mark.parametrize(
        ("settings", "options", "message"),
        [
            ({"failing": {"cuInit": bindings.CUresult.CUDA_ERROR_NO_DEVICE}}, {}, "driver.*NO_DEVICE"),
            ({"failing": {"cuModuleLoadDataEx": 218}}, {}, "cuModuleLoadDataEx.*INVALID_PTX"),
            ({"version": 12020}, {}, "12.8 or newer, found one for 12.2"),
            ({"capability": (7, 5)}, {}, "found 7.5"),
            ({"capability": (8, 6)}, {"target": "sm_90a"}, 'is 8.6.*use "sm_80"'),
            ({"capability": (10, 0)}, {"target": "sm_90a"}, 'is 10.0.*use "sm_100"'),
            ({"capability": (12, 0)}, {"target": "sm_100"}, 'is 12.0.*use "sm_120"'),
            ({}, {"target": "cpu"}, "found them on cuda:0"),
            ({}, {"target": "sm_80", "emulate": True}, "emulate=True expects arrays in host memory"),
        ],
    )
    def test_errors(self, api, cp, settings, options, message):
        vars(api).update(settings)
        with pytest.raises(sw.StridewiseError, match=message):
            sw.jit(add, **options)(cp.asarray(normal(4)), 1)
        assert not api.gpu.thread.contexts

    def test_missing_bindings(self, cp, monkeypatch):
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
        with pytest.raises(sw.DeviceError, match=r"stridewise\[cuda\]"):
            sw.jit(add)(cp.asarray(normal(4)), 1)

    def test_devices(self, cp):
        x, jitted = cp.asarray(normal(4)), sw.jit(add, strict=True)
        with cp.cuda.Device(1):
            y = cp.asarray(normal(4))
        assert [jitted(z, z).data.device_id for z in (x, y, x)] == [0, 1, 0]
        for other, place in ((y, "cuda:1"), (normal(4), "the host")):
            with pytest.raises(sw.DeviceError, match=f"on cuda:0 and {place}"):
                jitted(x, other)


class TestCupy:
    def test_either_librarys_names(self, cp):
        def f(x, w, xp):
            h = xp.tanh(x @ w) + np.exp(x[:, :4]) * xp.arange(4, dtype=xp.float32)
            return xp.sort(h * xp.asarray([1.0, 2, 3, 4]), axis=0).T, xp.sum(x)

        x, w = normal(6, 8), normal(8, 4)
        found = sw.jit(f, strict=True)(cp.asarray(x), cp.asarray(w), cp)
        for result, expected in zip(found, f(x, w, np), strict=True):
            assert type(result) is cp.ndarray and result.shape == expected.shape
            assert_allclose(result.get(), expected, rtol=1e-5)

    def test_code_that_asks_for_the_library(self, cp):
        def f(x):
            return cp.get_array_module(x).zeros(3) + isinstance(x, cp.ndarray) - isinstance(x, np.ndarray)

        assert_array_equal(sw.jit(f, strict=True)(cp.asarray(normal(3))).get(), 1)

    def test_index_arrays_wrap(self, cp):
        found = sw.jit(gather, strict=True)(cp.asarray(np.arange(3.0)), cp.asarray([1, 3, -5]))
        assert_array_equal(found.get(), [1, 0, 1])

    def test_layouts_are_guarded_and_results_are_in_c_order(self, cp):
        x, jitted = cp.asarray(normal(4, 4)), sw.jit(add, strict=True)
        for view in (x, cp.ndarray(x.shape, x.dtype, x.data, x.strides[::-1])):
            result = jitted(view, 1)
            assert_array_equal(result.get(), view.get() + 1)
            assert result.strides == (16, 4)

    def test_an_element_is_a_view(self, cp):
        def f(x):
            first = x[0]
            x[0] = 5
            return first * 2

        x = cp.asarray(np.zeros(3))
        assert sw.jit(f, strict=True)(x).get() == 10
        assert_array_equal(x.get(), [5, 0, 0])

    def test_overlap_is_guarded(self, cp):
        @sw.jit(strict=True)
        def f(a, b):
            a += 1
            return b * 1

        x, y = cp.asarray(np.zeros(4)), cp.asarray(np.zeros(4))
        assert_array_equal(f(x, y).get(), 0)
        assert_array_equal(f(x, cp.ndarray(x.shape, x.dtype, x.data)).get(), 2)

    @pytest.mark.parametrize(
        ("function", "message"),
        [
            (lambda cp, x: x**2, "CuPy's power gives float64"),
            (lambda cp, x: cp.asnumpy(x), "not traced"),
            (lambda cp, x: x.get(), "ndarray.get"),
            (lambda cp, x: np.zeros(3), "NumPy array beside"),
        ],
    )
    def test_refusals(self, cp, function, message):
        with pytest.raises(sw.StridewiseError, match=message):
            sw.jit(function, strict=True)(cp, cp.asarray(np.arange(3)))


def graph_of(function, *examples):
    """An ATen graph of tensors that claim to be on GPUs. An example is a shape and a device."""
    with FakeTensorMode():
        inputs = [torch.empty(shape, device=device) for shape, device in examples]
        return make_fx(function)(*inputs), inputs


def calls_of(function, *examples):
    graph = import_graph(*graph_of(function, *examples)).graph
    return [node.attr.name for node in graph.effects if node.op == "call"]


class TestCudaTensors:
    ROWS, NUMBER = ((8, 16), "cuda:0"), ((), "cpu")
    aten = torch.ops.aten

    def test_host_scalars_are_parameters(self, api, monkeypatch):
        def f(x, scale):
            return self.aten.mul(x, self.aten.add(self.aten.alias(scale), 1)), self.aten.neg(scale)

        graph = compiled.compile_aten(graph_of(f, self.ROWS, self.NUMBER)[0], Options(strict=True))
        fakes.pretend_cuda(api.gpu, monkeypatch)
        x = fakes.empty_on(api.gpu, (8, 16), (16, 1), torch.float32).normal_()
        for scale in map(torch.tensor, (0.5, -3.0)):
            found = graph([x, scale])
            api.gpu.synchronize()
            torch.testing.assert_close(found, f(x, scale))
        assert api.gpu.streams == [77, 77]

    def test_what_is_left_to_pytorch(self):
        def round_trip(x):
            return self.aten.mul(x, self.aten._to_copy(self.aten.sum(x), device="cpu"))

        assert calls_of(round_trip, self.ROWS) == ["aten._to_copy.default", "upload"]
        assert calls_of(lambda x, y: (-x, -y), self.ROWS, ((4,), "cpu")) == ["aten.neg.default"]

    def test_log_sigmoid_saves_nothing(self):
        assert calls_of(lambda x: self.aten.log_sigmoid_forward(x), self.ROWS) == []

    def test_a_batch_norm_saves_its_statistics(self, api, monkeypatch):
        def f(x, mean, variance):
            return self.aten._native_batch_norm_legit_no_training(x, None, None, mean, variance, 0.1, 0.5)

        module, fake = graph_of(f, self.ROWS, *[((16,), "cuda:0")] * 2)
        graph = compiled.compile_aten(module, Options(strict=True))
        fakes.pretend_cuda(api.gpu, monkeypatch)
        args = [fakes.empty_on(api.gpu, x.shape, x.stride(), x.dtype).uniform_() for x in fake]
        found = graph(list(args))
        api.gpu.synchronize()
        torch.testing.assert_close(found, (f(*args)[0], args[1], (args[2] + 0.5).rsqrt()))

    def test_checkpointed_attention_is_no_fallback(self):
        """The partitioner wraps it like this, with a generator as a new input and no fake result."""
        attention = self.aten._scaled_dot_product_efficient_attention.default
        module, inputs = graph_of(
            lambda x: attention(x, x, x, None, True)[0].neg(), ((1, 2, 32, 8), "cuda:0")
        )
        (node,) = module.graph.find_nodes(op="call_function", target=attention)
        with module.graph.inserting_before(node):
            generator = module.graph.placeholder("fwd_rng_state_0")
        generator.meta["val"] = torch.Generator()
        node.target, node.meta = torch._prims.rng_prims.graphsafe_run_with_rng_state, {}
        node.args, node.kwargs = (attention, *node.args), {"rng_state": generator}
        calls = [node.attr for node in import_graph(module, [*inputs, torch.Generator()]).graph.effects]
        assert calls[0].name == "graphsafe_run_with_rng_state" and all(call.deliberate for call in calls)

    def test_dropout_draws_its_seed_on_the_device(self, monkeypatch):
        devices = []
        monkeypatch.setattr(
            "stridewise.frontend.torch.random._seed", lambda _, device: devices.append(device)
        )
        imported = import_graph(*graph_of(lambda x: self.aten.native_dropout(x, 0.5, True), self.ROWS))
        for call in imported.graph.effects:
            call.attr.function()
        assert devices == [torch.device("cuda:0")]

    def test_two_gpus(self):
        with pytest.raises(sw.DeviceError, match="cuda:0 and cuda:1"):
            record(graph_of(lambda x, y: (-x, -y), self.ROWS, ((4,), "cuda:1"))[0])
