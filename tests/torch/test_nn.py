"""`stridewise.nn` means the same on arrays and tensors, called plainly or compiled."""

import numpy as np
import pytest
import torch
from torch_harness import assert_same

import stridewise as sw
from stridewise import nn

USES = {
    "activations": lambda x, w, t: (
        nn.erf(x),
        nn.sigmoid(x),
        nn.silu(x),
        nn.elu(x, 0.5),
        nn.softplus(x, 2.0),
    ),
    "gelu": lambda x, w, t: (nn.gelu(x), nn.gelu(x, approximate="tanh")),
    "softmax": lambda x, w, t: (nn.softmax(x), nn.log_softmax(x * 50, axis=0)),
    "norms": lambda x, w, t: (nn.layer_norm(x, w, w), nn.layer_norm(x, x[0], eps=0.1), nn.rms_norm(x, w)),
    "batch_norm": lambda x, w, t: (nn.batch_norm(x), nn.batch_norm(x, w[:5], w[:5] ** 2, w[1:6], w[2:7])),
    "loss": lambda x, w, t: [nn.cross_entropy(x, t, how) for how in ("mean", "sum", "none")],
    "attention": lambda x, w, t: (
        nn.attention(x, x, x, t[0] > 0, True),
        nn.attention(x, x, x, w[:5], scale=0.2),
        nn.attention(x[[0, 1, 2, 0]], x[:1], x[:2]),
    ),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_arrays_and_tensors_agree(use):
    tensors = 2 * torch.randn(3, 5, 19), torch.randn(19), torch.arange(15).view(3, 5)
    arrays = [x.numpy() for x in tensors]
    for results in (use(*arrays), sw.jit(use, strict=True)(*arrays)):
        for got, want in zip(results, use(*tensors), strict=True):
            assert got.dtype == np.float32
            np.testing.assert_allclose(got, want.numpy(), rtol=3e-5, atol=3e-5)


def test_inside_torch_compile():
    x, w = torch.randn(4, 9, requires_grad=True), torch.randn(9, requires_grad=True)
    assert_same(lambda x, w: nn.softmax(nn.gelu(nn.layer_norm(x, w))), x, w)


@pytest.mark.parametrize("target", ["cpu", "gfx942"], ids=["generated", "in the library"])
def test_attention_on_float16_does_not_overflow_on_the_way(target):
    """Scores come to 78,400 before they are scaled, and sums to 128,000 before they are divided."""
    query, key, value = (np.full((n, 16), x, np.float16) for n, x in ((2, 70), (64, 70), (64, 2000)))
    attention = sw.jit(lambda *x: nn.attention(*x), target=target, emulate=target != "cpu")
    assert (attention(query, key, value) == 2000).all()


def test_dtypes_and_layouts():
    assert nn.erf(np.arange(3)).dtype == np.float64
    assert nn.softmax(np.ones(4, np.float16)).tolist() == [0.25] * 4
    assert nn.gelu(np.ones((3, 4)).T).flags.f_contiguous
    assert nn.sigmoid(0.0) == 0.5
    assert nn.softmax([1, 1]).tolist() == [0.5, 0.5]
    with np.errstate(all="raise"):
        assert nn.sigmoid(np.array([-1e4])) == 0


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (IndexError, "out of bounds", lambda x: nn.cross_entropy(x, np.array([0, 3]))),
        (ValueError, "targets of shape", lambda x: nn.cross_entropy(x, np.array([0]))),
        (ValueError, "found 'fast'", lambda x: nn.gelu(x, "fast")),
        (ValueError, "could not broadcast", lambda x: nn.layer_norm(x, np.ones(4))),
        (np.exceptions.AxisError, "out of bounds", lambda x: nn.softmax(x, 2)),
        (sw.StridewiseError, "a single int for an axis", lambda x: nn.softmax(x, (0, 1))),
        (TypeError, "found complex128", lambda x: nn.erf(x + 1j)),
        (ValueError, r"scores' shape \(2, 2\), found shape \(2, 3\)", lambda x: nn.attention(x, x, x, x)),
        (ValueError, "heads that divide", lambda x: nn.attention([x] * 3, [x] * 2, [x] * 2)),
    ],
)
def test_bad_arguments(error, message, call):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))
