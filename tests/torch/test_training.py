"""Training: gradients, autocast, dropout, activation checkpointing and optimiser steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch_harness import assert_close, assert_same, calls, compiled, plans

import stridewise as sw


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def test_norms_softmax_and_losses():
    def f(x, weight, bias, target):
        normal = (
            F.layer_norm(x, (12,), weight, bias),
            F.rms_norm(x, (12,), weight),
            F.group_norm(x, 3, weight),
        )
        losses = [
            F.cross_entropy(x, target, weight.detach().abs(), ignore_index=3, reduction=how)
            for how in ("mean", "none")
        ]
        return normal, x.softmax(0), losses, F.mse_loss(x, weight.expand(5, 12))

    assert_same(f, leaf(5, 12), leaf(12), leaf(12), torch.tensor([0, 3, 11, 7, 7]))


def test_a_convolutional_network_updates_its_statistics():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
    plain, x, outcomes = nn.Sequential(*layers), torch.randn(2, 3, 11, 11), []
    twin = copy.deepcopy(plain)
    for model, run in ((twin, compiled(twin)), (plain, plain)):
        run(x).square().sum().backward()
        model.eval()
        outcomes.append((run(x), list(model.buffers()), [p.grad for p in model.parameters()]))
    assert_close(*outcomes)


NORMS = {
    "BatchNorm1d": lambda: (nn.BatchNorm1d(6), (7, 6)),
    "BatchNorm2d": lambda: (nn.BatchNorm2d(6, momentum=0.3), (4, 6, 3, 5)),
    "frozen": lambda: (nn.BatchNorm2d(6).eval(), (4, 6, 3, 5)),
    "GroupNorm": lambda: (nn.GroupNorm(2, 6), (4, 6, 3, 5)),
    "LayerNorm": lambda: (nn.LayerNorm(32), (7, 32)),
}


def trained(model, x, wrap):
    model, x = copy.deepcopy(model), x.clone().requires_grad_()
    y = wrap(model)(x)
    y.backward(torch.linspace(-1, 2, y.numel()).reshape(y.shape).sin().to(y.dtype))
    return y, x.grad, list(model.buffers()), [p.grad for p in model.parameters()]


@pytest.mark.parametrize("name", ["BatchNorm1d", "BatchNorm2d", "frozen", "GroupNorm"])
def test_norms_train_at_symbolic_sizes(name):
    model, shape = NORMS[name]()
    x = torch.randn(shape)
    nn.init.normal_(model.weight)
    assert_close(trained(model, x, lambda m: compiled(m, dynamic=True)), trained(model, x, lambda m: m))


@pytest.mark.parametrize("name", ["BatchNorm2d", "GroupNorm", "LayerNorm"])
def test_a_norm_of_bfloat16_keeps_the_digits_of_its_mean(name):
    model, shape = NORMS[name]()
    x = (torch.randn(shape) + 100).bfloat16()
    got, want = trained(model, x, sw.jit), trained(model, x.float(), lambda m: m)
    torch.testing.assert_close(got[-1], want[-1], rtol=0.02, atol=0.03)


def test_the_gradient_of_average_pooling():
    assert_same(lambda x: (F.avg_pool2d(x, (4, 2)), F.avg_pool3d(x, 2, divisor_override=3)), leaf(3, 2, 4, 6))


WRAPS = [compiled, sw.jit]


@pytest.mark.parametrize("wrap", WRAPS)
def test_an_unused_result_adds_nothing_to_a_gradient(wrap):
    def f(x, y):
        top, bottom = x.chunk(2)
        return x.argmax(), (x * 2).T, x[0], x.sqrt() + y, bottom.log(), top * 3

    def gradients(run):
        x, y = torch.tensor([[0.0, 1], [2, 0]], requires_grad=True), leaf(2)
        return [torch.autograd.grad(run(x, y)[k].sum(), (x, y), allow_unused=True) for k in (1, 5, 3, 1)]

    torch.testing.assert_close(gradients(wrap(f)), gradients(f))


@pytest.mark.parametrize("wrap", WRAPS)
def test_an_incoming_gradient_may_be_sparse(wrap):
    x = leaf(3, 2)
    F.embedding(torch.tensor([1]), wrap(lambda x: x * 2)(x), sparse=True).sum().backward()
    assert x.grad.tolist() == [[0, 0], [2, 2], [0, 0]]


@pytest.mark.parametrize("wrap", WRAPS)
def test_second_and_batched_derivatives_are_refused(wrap):
    with pytest.raises(sw.StridewiseError, match="vectorize"):
        torch.autograd.functional.jacobian(wrap(lambda x: x.sin()), torch.ones(2), vectorize=True)
    with pytest.raises(sw.StridewiseError, match="create_graph"):
        torch.autograd.functional.hessian(wrap(lambda x: x.sin().sum()), torch.ones(2))


def test_autocast():
    def f(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return F.layer_norm(F.gelu(x @ w), (8,)).softmax(-1)

    assert_same(f, leaf(4, 6), leaf(6, 8), scale=1e3)


def test_hooks_may_change_the_strides_of_saved_tensors():
    x = leaf(5, 7)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.T.contiguous(), lambda t: t.T):
        y = compiled(torch.sin)(x)
    y.sum().backward()
    assert_close(x.grad, x.detach().cos())


# Dropout


def test_dropout_follows_the_seed():
    run, x = (
        compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25))),
        torch.ones(4, 500, requires_grad=True),
    )
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(run(x))
    (first, second), again, other = draws
    assert torch.equal(first, again[0]) and torch.equal(second, again[1])
    assert not any(torch.equal(first, different) for different in (second, other[0], run(x)[0]))
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert_close(torch.autograd.grad(first.sum(), x), [first])


@pytest.mark.parametrize(("p", "train"), [(0.0, True), (1.0, True), (0.5, False)])
def test_dropout_at_the_extremes(p, train):
    assert_same(lambda x: torch.native_dropout(x, p, train), leaf(9))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_masks_are_independent(p):
    """Every statistic is a standard normal, or a chi-square, if the masks are independent coin flips."""
    run, count = compiled(lambda x: F.dropout(x, p)), 2**20
    masks = torch.stack([run(torch.ones(count)) == 0 for _ in range(4)])
    z = (masks.double() - p) / (p * (1 - p)) ** 0.5
    assert (z.sum(1) / count**0.5).abs().max() < 4.5
    # Every lag at once, within a mask and between masks. The largest of 2**22 normals is about 5.3.
    spectra = torch.fft.rfft(z)
    correlations = torch.fft.irfft(spectra[0] * spectra.conj()) / count**0.5
    correlations[0, 0] = 0
    assert correlations.abs().max() < 6.5
    for stride in (1, 64, 2**17):
        bits = masks.view(4, -1, 4, stride).movedim(2, -1).reshape(-1, 4)
        seen = torch.bincount((bits * 2 ** torch.arange(4)).sum(1), minlength=16)
        ones = torch.tensor([pattern.bit_count() for pattern in range(16)])
        expected = len(bits) * p**ones * (1 - p) ** (4 - ones)
        assert ((seen - expected) ** 2 / expected).sum() < 50  # With 15 degrees of freedom.


def noisy(x):
    return F.dropout(x.exp(), 0.5).square()


@pytest.mark.parametrize("inside", [True, False])
def test_checkpointing_replays_the_mask(inside):
    x = leaf(6, 50)
    if inside:
        y = compiled(lambda x: checkpoint(noisy, x, use_reentrant=False))(x)
    else:
        y = checkpoint(compiled(noisy), x, use_reentrant=False)
    torch.rand(3)
    state = torch.get_rng_state()
    y.sum().backward()
    assert 50 < y.count_nonzero() < 250
    assert_close(x.grad, 2 * y)
    assert torch.equal(state, torch.get_rng_state())


# Optimisers

OPTIMISERS = {
    "adamw": lambda ps: torch.optim.AdamW(ps, 0.1, foreach=True, amsgrad=True),
    "sgd": lambda ps: torch.optim.SGD(ps, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "rmsprop": lambda ps: torch.optim.RMSprop(ps, 0.1, centered=True, foreach=True),
}


@pytest.mark.parametrize("make", OPTIMISERS.values(), ids=OPTIMISERS)
def test_optimiser_steps_are_all_kernels(make):
    ours = [leaf(5, 3), leaf(40)]
    theirs = copy.deepcopy(ours)
    torch._dynamo.reset()
    steps = torch.compile(make(ours).step, backend="stridewise", options={"strict": True}), make(theirs).step
    with plans() as made:
        for _ in range(3):
            for a, b in zip(ours, theirs, strict=True):
                a.grad = torch.randn_like(a)
                b.grad = a.grad.clone()
            for step in steps:
                step()
    assert_close(ours, theirs)
    assert made and not any("aten" in name for plan in made for name in calls(plan))


def test_foreach_ops():
    def f(xs, ys):
        torch._foreach_addcmul_(xs, ys, ys, [0.5, 2.0])
        return torch._foreach_norm(xs), torch._foreach_maximum(ys, 0.0), torch._foreach_pow(2.0, ys)

    assert_same(f, [torch.randn(7), torch.randn(2, 3)], [torch.randn(7), torch.randn(2, 3)])


@pytest.mark.parametrize("wrap", [compiled, sw.jit])
def test_the_graph_may_be_retained(wrap):
    x, run = torch.randn(9, requires_grad=True), wrap(lambda x: (x.outer(x) @ x).tanh().sum())
    (want,) = torch.autograd.grad(run(x), x)
    loss = run(x)
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], want)


@pytest.mark.parametrize("inplace", [False, True])
def test_the_gradient_of_elu_keeps_a_nan(inplace):
    x = torch.tensor([-2, 0, 1.5, torch.nan]).repeat(16).requires_grad_()  # Eager's scalar tail drops it.
    assert_same(lambda x: (F.elu(x * 1, 0.7, inplace), F.selu(x * 1, inplace), F.celu(x * 1, 2, inplace)), x)


def test_a_tangent_is_never_dropped():
    def f(x):
        return x.sin()

    x, jitted, run = torch.randn(5), sw.jit(f), compiled(f, strict=False)
    jitted(x), run(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(5))
        for each in (jitted, run):
            with pytest.warns(sw.FallbackWarning, match="forward-mode"):
                assert_close(forward_ad.unpack_dual(each(dual)).tangent, x.cos())


def test_a_write_to_an_expanded_argument_runs_eagerly():
    x, run = torch.zeros(3), compiled(lambda x: x[0].add_(1).sum() + x.sum(), strict=False)
    with pytest.warns(sw.FallbackWarning, match="expanded"):
        assert run(x.expand(2, 3)) == 9
    assert x.tolist() == [1, 1, 1]


def test_compiled_autograd_with_a_list_of_one_gradient():
    x = torch.randn(5, requires_grad=True)
    y = -x
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="stridewise"), dynamic=False):
        (gradient,) = torch.autograd.grad(y, x, torch.ones(5))
    assert torch.equal(gradient, -torch.ones(5))
