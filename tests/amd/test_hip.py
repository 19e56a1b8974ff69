"""The HIP driver, against a stand-in library, with fake CuPy arrays and PyTorch tensors."""

import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from amd.hip_library import GLOBAL_CAPTURE, Hip
from gpu import fakes
from gpu.test_runtime import add, centred, gather, graph_of, normal
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.options import Options
from stridewise.pytorch import compiled
from stridewise.runtime.gpu import hip


@pytest.fixture
def api(rocm, tmp_path, monkeypatch):
    fake, real = Hip(fakes.Gpu(), tmp_path / "libamdhip64.so"), hip.HipDriver.compile

    def noting(self, text, target):
        fake.sources[code := real(self, text, target)] = text
        return code

    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(hip.HipDriver, "compile", noting)
    monkeypatch.setattr(hip, "driver", functools.cache(hip.HipDriver))
    return fake


@pytest.fixture
def cp(api, monkeypatch):
    """CuPy, as it is built for ROCm."""
    bindings = SimpleNamespace(is_hip=True, __file__=api.path)
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api.runtime", bindings)
    monkeypatch.setitem(sys.modules, "cupy", fakes.cupy_on(api.gpu))
    return sys.modules["cupy"]


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_a_call_only_queues_work_on_the_current_stream(api, cp, target):
    x, jitted, api.architecture = normal(40_001), sw.jit(centred, target=target, strict=True), target
    for api.gpu.stream in (0, 0x7F00_0000_1230):
        api.gpu.streams.clear()
        result = jitted(cp.asarray(x))
        assert len(api.gpu.queue) == len(api.modules) > 1 and set(api.gpu.streams) == {api.gpu.stream}
        assert_allclose(result.get(), centred(x), atol=1e-6)
    assert api.capture_mode == GLOBAL_CAPTURE


def test_code_is_loaded_on_the_device_of_the_arrays(api, cp):
    with cp.cuda.Device(1):
        x = cp.asarray(normal(5))
    assert_array_equal(sw.jit(add, target="gfx942")(x, x).get(), normal(5) * 2)
    assert (api.loaded_on, api.device) == ([1], 0)


def test_the_next_call_raises_a_failed_check(api, cp):
    def checked(x):
        if (x < 0).any():
            raise ArithmeticError
        return x * 2

    jitted, good = sw.jit(checked, target="gfx942", strict=True), cp.asarray(np.ones(9))
    jitted(cp.asarray(-np.ones(9))).get()
    with pytest.raises(ArithmeticError, match="an earlier call"):
        jitted(good)
    assert_array_equal(jitted(good).get(), 2)


def test_the_emulators_code_is_not_taken_for_a_code_object(api, cp):
    x, index = normal(7), np.array([6, 0, 3])
    for _ in range(2):
        assert_array_equal(sw.jit(add, target="gfx942", emulate=True)(x, x), x + x)
        assert_array_equal(sw.jit(add, target="gfx942")(cp.asarray(x), cp.asarray(x)).get(), x + x)
    assert_array_equal(sw.jit(gather, target="gfx942")(cp.asarray(x), cp.asarray(index)).get(), x[index])


@pytest.mark.parametrize(
    ("failing", "target", "message"),
    [
        ({}, None, 'AMD GPU, found none.*target="gfx942" or target="gfx1100"'),
        ({}, "sm_90a", 'on a CUDA device, found them on a HIP device. Pass target="gfx942"'),
        ({}, "gfx1100", 'hipErrorNoBinaryForGpu.*"gfx1100".*rocminfo'),
        ({"hipModuleLoadData": 2}, "gfx942", "hipModuleLoadData failed with hipErrorOutOfMemory"),
        ({"hipModuleLaunchKernel": 9}, "gfx942", "hipModuleLaunchKernel failed with hipErrorInvalidConf"),
    ],
)
def test_errors(api, cp, failing, target, message):
    api.failing = failing
    with pytest.raises(sw.DeviceError, match=message):
        sw.jit(add, target=target)(cp.asarray(normal(4)), 1)
    assert not api.gpu.queue and api.capture_mode == GLOBAL_CAPTURE


def test_an_nvidia_gpu_is_not_handed_a_code_object(cp):
    sys.modules["cupy_backends.cuda.api.runtime"].is_hip = False
    with pytest.raises(
        sw.DeviceError, match=r'on a HIP device, found them on a CUDA device\. Pass target="sm_80"'
    ):
        sw.jit(add, target="gfx942")(cp.asarray(normal(4)), 1)


@pytest.mark.parametrize("library", ["/no/such/library.so", np._core._multiarray_umath.__file__])
def test_a_library_without_hip(library):
    with pytest.raises(sw.DeviceError, match=r"linked with the HIP runtime.*emulate=True"):
        hip.HipDriver(library, 0)


def test_the_linker_is_rocms_or_else_the_systems(cp, rocm, monkeypatch):
    jitted, x = sw.jit(add, target="gfx942"), cp.asarray(normal(4))
    monkeypatch.setenv("ROCM_PATH", str(rocm / "elsewhere"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(sw.DeviceError, match=r"expected ld\.lld.*elsewhere.*ROCM_PATH.*lld package"):
        jitted(x, x)
    monkeypatch.setenv("PATH", str(rocm))
    assert_array_equal(jitted(x, x).get(), normal(4) * 2)


def test_a_linker_that_fails_is_quoted(cp, rocm):
    (rocm / "ld.lld").unlink()
    (rocm / "ld.lld").write_text("#!/bin/sh\necho unknown abi version >&2\nexit 1\n")
    (rocm / "ld.lld").chmod(0o700)
    with pytest.raises(sw.DeviceError, match=r"lld 15 or newer.\nunknown abi version"):
        sw.jit(add, target="gfx942")(cp.asarray(normal(4)), 1)


class TestPytorchForRocm:
    """Its devices are called "cuda". Host tensors on the fake GPU's heap stand for theirs."""

    @pytest.fixture
    def negate(self, api, monkeypatch):
        graph = graph_of(torch.ops.aten.neg, ((8, 15), "cuda:0"))[0]

        def negate(target):
            x = fakes.empty_on(api.gpu, (8, 15), (15, 1), torch.float32).normal_()
            (result,) = compiled.compile_aten(graph, Options(target=target))([x])
            api.gpu.synchronize()
            torch.testing.assert_close(result, -x)

        fakes.pretend_cuda(api.gpu, monkeypatch)
        monkeypatch.setattr(torch.version, "hip", "6.4")
        monkeypatch.setattr(torch._C, "__file__", api.path)
        return negate

    def test_with_no_target_its_ops_are_left_to_it(self, api, negate):
        negate(None)
        assert not api.gpu.streams

    def test_with_an_amd_target_they_are_compiled(self, api, negate):
        negate("gfx942")
        assert api.gpu.streams == [77]

    def test_it_is_not_handed_ptx(self, negate):
        with pytest.raises(sw.DeviceError, match="found them on a HIP device"):
            negate("sm_90a")
