"""Arrays with a few channels, and shifted arrays: the answer, and that they are read by whole vectors."""

import numpy as np
import pytest
import torch
from harness import assert_same

import stridewise as sw

POINTS = np.arange(3003.0).reshape(1001, 3) % 7


def loads(function, *args):
    return [kernel.loads for kernel in sw.compile(function, *args).kernels]


def test_steps_on_stacked_components_fuse():
    def integrate(p):
        def slope(q):
            return np.stack([q[:, 1] - q[:, 0], q[:, 0] * q[:, 2], -q[:, 1]], axis=1)

        a = slope(p)
        b = slope(p + a / 2)
        return p + a + 2 * b + slope(p - b)

    assert_same(integrate, POINTS, exact=True)
    assert len(loads(integrate, POINTS)) <= 2


def test_channels_are_not_gathered():
    def planes(x):
        return x.T.copy() + 1

    assert_same(planes, POINTS, exact=True)
    assert loads(planes, POINTS) == [{"x": "vector"}]


@pytest.mark.parametrize(
    ("shifts", "dims"), [(3, ()), (-2, 0), ((1, 47), (0, -1)), (20, 1), ((1, 2), (1, 1))]
)
def test_a_tensor_rolls_in_two_pieces(shifts, dims):
    x = torch.arange(600.0).view(30, 20)
    assert torch.equal(sw.jit(lambda x: x.roll(shifts, dims), strict=True)(x), x.roll(shifts, dims))
    assert all(each == {"x": "vector"} for each in loads(lambda x: x.roll(shifts, dims) + 1, x))


@pytest.mark.parametrize("shape", [(1, 2, 70_001), (91, 1661), (3, 1, 50_000)])
def test_a_search_of_few_long_rows(shape):
    x = np.zeros(shape, "f")
    x.flat[[70_000, 70_005, -1]] = 1
    assert sw.jit(np.argmax, strict=True)(x) == 70_000


def test_a_stack_of_tensors_reads_each_once():
    def stacked(x, y):
        return torch.stack([x, y, x + y])

    x, y = torch.rand(2, 5000), torch.rand(2, 5000)
    assert torch.equal(sw.jit(stacked)(x, y), stacked(x, y))
    assert sum(kernel.traffic for kernel in sw.compile(stacked, x, y).kernels) == 5 * x.nbytes
