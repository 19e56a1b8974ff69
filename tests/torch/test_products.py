"""PyTorch's matrix products. Whole-number data makes every order of summation exact."""

import pytest
import torch
from torch.nn import functional as F

import stridewise as sw


def data(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def assert_generated(function, *args):
    assert "matmul" in [kernel.template for kernel in sw.compile(function, *args).kernels]
    torch.testing.assert_close(sw.jit(function, strict=True)(*args), function(*args), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(("rows", "depth"), [(1, 31), (3, 2100), (16, 290), (9, 20)])
def test_linear(rows, depth, dtype):
    assert_generated(F.linear, *(data(*shape, dtype=dtype) for shape in [(rows, depth), (70, depth), (70,)]))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=-3), [(40,), (20, 30), (30, 40)]),
        (lambda c, a, b: torch.baddbmm(c / 0, a, b, beta=0), [(2, 20, 40), (2, 20, 30), (2, 30, 40)]),
        (lambda c, a, b: torch.addmv(c, a, b) + b @ a.T, [(50,), (50, 30), (30,)]),
        (lambda a, b: torch.einsum("bqhd,bkhd->bhqk", a, b), [(2, 20, 3, 16), (2, 30, 3, 16)]),
        (lambda a, b: a @ b, [(3, 4, 20, 16), (3, 1, 16, 30)]),
    ],
)
def test_spellings(function, shapes):
    assert_generated(function, *(data(*shape) for shape in shapes))


@pytest.mark.parametrize(("dtype", "alpha"), [(torch.float64, 1), (torch.float32, 1e39)])
def test_addmm_refuses_what_eager_does(dtype, alpha):
    def function(bias, a, b):
        return torch.addmm(bias, a, b, alpha=alpha)

    for run in (function, sw.jit(function)):
        with pytest.raises(RuntimeError, match=r"same dtype|without overflow"):
            run(data(20, dtype=dtype), data(5, 30), data(30, 20))


def test_an_updated_weight_is_seen():
    function, x, weight = sw.jit(F.linear), data(40, 50), data(60, 50)
    function(x, weight)
    weight.data.mul_(2)
    assert torch.equal(function(x, weight), F.linear(x, weight))
