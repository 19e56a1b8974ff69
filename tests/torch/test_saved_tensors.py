"""Saved programs on tensors, and on a GPU's arrays."""

import dataclasses

import numpy as np
import pytest
import torch
from gpu import fakes
from gpu.test_runtime import api, cp  # noqa: F401 (fixtures)
from harness import assert_equal
from sized import array_like, reloaded
from torch_harness import assert_close

import stridewise as sw
from stridewise.dispatch import hosts
from stridewise.runtime.tensors import CudaTensors

ROWS = sw.TensorSpec((None, 6), "float32")
TABLE = np.arange(24, dtype=np.float32).reshape(4, 6)


def scores(x):
    return np.tanh(x / len(x) + TABLE[1]) @ TABLE.T, x.T[1:], np.asfortranarray(x + 1)


def test_a_model():
    layers = torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.GELU(), torch.nn.Flatten()
    model, x = torch.nn.Sequential(*layers, torch.nn.Linear(16, 3)).eval(), torch.randn(5, 2, 4, 4)
    with pytest.raises(sw.StridewiseError, match=r"torch\.no_grad"):
        reloaded(sw.compile(model, x))
    with torch.no_grad():
        program, want = sw.compile(model, x), model(x * 2)
    loaded = reloaded(reloaded(program))
    assert_close(loaded(x * 2), want)
    with pytest.raises(sw.StridewiseError, match="need no gradient"):
        loaded(x.clone().requires_grad_())
    with pytest.raises(sw.LayoutError, match="shape"):
        loaded(x[:2])
    with pytest.raises(sw.DeviceError, match="expected tensors on cpu"):
        loaded(x.numpy())


def test_writes_numbers_and_containers():
    bias = torch.randn(8, 3).bfloat16().T

    def step(state, rate):
        state["p"] -= state["g"] * rate
        return {"top": (state["p"] + bias).sort(1).values * 2}

    state, twin = ({"p": torch.ones(3, 8), "g": torch.arange(24.0).view(3, 8)} for _ in range(2))
    loaded = reloaded(sw.compile(step, state, 0.5))
    assert_close((loaded(state, 0.25)["top"], state["p"]), (step(twin, 0.25)["top"], twin["p"]))
    assert state["p"]._version > 0
    with pytest.raises(sw.LayoutError, match="overlaps"):
        loaded({"p": state["p"], "g": state["p"]}, 0.25)


def test_a_fallback_is_refused_by_name():
    with pytest.raises(sw.StridewiseError, match=r"the call of aten\.histc\.default is not on the list"):
        reloaded(sw.compile(lambda x: torch.histc(x, 4) + 1, torch.ones(9)))


def test_a_program_from_specs_takes_tensors():
    loaded = reloaded(sw.compile(scores, ROWS))
    for size in (7, 1):
        x = array_like(ROWS, size)
        assert_equal(tuple(y.numpy() for y in loaded(torch.from_numpy(x))), scores(x))
    with pytest.raises(sw.StridewiseError, match="calls NumPy's sort"):
        reloaded(sw.compile(np.sort, ROWS))(torch.ones(3, 6))


def test_a_program_built_without_the_device_takes_cupys_arrays(api, cp):  # noqa: F811
    loaded = reloaded(sw.compile(scores, ROWS, target="sm_80"))
    for size in (7, 1, 9):
        x = array_like(ROWS, size)
        for got, want in zip(loaded(cp.asarray(x)), scores(x), strict=True):
            api.gpu.synchronize()
            assert_equal(got.host, want)


def test_a_program_built_without_the_device_takes_cuda_tensors(api, monkeypatch):  # noqa: F811
    loaded, x = reloaded(sw.compile(lambda x: x - x.mean(0), ROWS, target="sm_90a")), array_like(ROWS, 7)
    fakes.pretend_cuda(api.gpu, monkeypatch)
    host = dataclasses.replace(hosts.tensor_host(torch.device("cpu")), arrays=CudaTensors(0))
    monkeypatch.setattr(hosts, "tensor_host", lambda device: host)
    result = loaded(fakes.empty_on(api.gpu, x.shape, (6, 1), torch.float32).copy_(torch.from_numpy(x)))
    api.gpu.synchronize()
    assert_equal(result.numpy(), x - x.mean(0))


def test_a_gpu_that_is_too_old_is_refused_before_any_launch(api, cp):  # noqa: F811
    api.capability = 8, 6
    with pytest.raises(sw.DeviceError, match='"sm_90a" can\'t run'):
        reloaded(sw.compile(scores, ROWS, target="sm_90a"))(cp.asarray(TABLE))
    assert not api.gpu.queue
