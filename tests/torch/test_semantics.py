"""Where a fusing compiler tends to depart from eager: layouts, aliasing, special values, errors."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch_harness import assert_close, assert_same, calls, compiled, plans

import stridewise as sw

INF, NAN = math.inf, math.nan


def tiled(values, dtype=torch.float32, length=43):
    """Long enough that each value meets both a full vector and a tail."""
    return torch.tensor(values, dtype=dtype).repeat(length)[:length]


# Layouts


def test_broadcast_overlapping_and_offset_inputs():
    def f(wide, windows, shifted, lone):
        merged = wide.unsqueeze(1).expand(6, 2, 11).reshape(4, 33)
        return wide.sum(0), merged + 1, windows.square().amax(1), shifted[1:] * shifted[:-1], lone.mean(-1)

    wide, windows = torch.randn(11).expand(6, 11), torch.randn(50).unfold(0, 7, 3)
    assert_same(f, wide, windows, torch.randn(70)[3:], torch.tensor(2.5))


def test_views_of_computed_values():
    def f(x):
        y = x.exp()
        parts = (
            y.mT,
            y[1, ::2, -3:],
            y.diagonal(-1, 2, 0),
            y.unfold(2, 3, 2),
            y.as_strided((3, 4), (9, 2), 5),
        )
        return [part * 2 for part in (*parts, *y.split([1, 4], 1), *y.unbind(0))], y[2:], y

    assert_same(f, torch.randn(4, 5, 7, requires_grad=True))


def test_empty_axes():
    def f(x):
        return x.cos(), x.sum(0), x.prod(0), x.mean(0), x.amin(1), x.bool().any(0), x.softmax(0)

    assert_same(f, torch.empty(0, 4))


def test_results_follow_the_first_operand_layout():
    def f(turned, plain):
        signed = turned.copysign(plain)
        return (
            turned * plain,
            plain * turned,
            signed,
            signed.neg(),
            turned.half(),
            turned // plain,
            F.logsigmoid(turned),
        )

    assert_same(f, torch.randn(5, 2, 6).permute(1, 2, 0), torch.randn(2, 6, 5))


def test_as_strided_counts_from_the_start_of_the_storage():
    def f(x):
        return x.as_strided((4,), (2,), 6) + 0

    run, pool = compiled(f), torch.arange(40.0)
    for start in (0, 3, 0):
        assert_close(run(pool[start:][:20]), f(pool[start:][:20]))


def test_as_strided_sees_the_offset_that_a_copy_keeps():
    def f(x):
        return x.slice_scatter(x[:2] * 2, end=2).as_strided((3,), (2,), 1) + 0

    x = torch.arange(20.0)[5:15]
    assert_close(compiled(f, strict=False)(x), f(x))


def test_a_result_and_its_detached_twin():
    def f(x):
        y = x.sin()
        return y, y.detach(), y.view(y.shape)

    assert_same(f, torch.randn(5, requires_grad=True))


def test_results_are_ordinary_tensors():
    weight = torch.randn(5, 4, requires_grad=True)
    result = compiled(lambda x, w: (x @ w).relu() @ w.T)(torch.randn(2, 3, 5), weight)
    result.mul_(2).sum().backward()
    assert weight.grad.any()
    assert compiled(torch.neg)(torch.ones(3)).resize_(1000)[:3].tolist() == [-1] * 3


def test_joins_and_pads():
    def f(a, b):
        joined = torch.cat([b, a.new_empty(0), a.flip(0), a[:, :0], b[:, 1::3]], 1)
        return joined, F.pad(a, (2, -3, -1, 1), value=7), F.pad(a, (3, 2), "reflect"), a.repeat(2, 1, 2)

    assert_same(f, torch.randn(3, 11, requires_grad=True), torch.arange(21).view(3, 7))


# Mutation


def test_a_shifted_store_reads_the_old_values():
    def f(x, y):
        x[:, 1:] = x[:, :-1] + 1
        old = y.clone()
        y.copy_(x[0])
        x[2] = old
        return old

    assert_same(f, torch.randn(3, 150), torch.randn(150), exact=True)


def test_a_write_shows_through_an_overlapping_argument():
    def f(a, b):
        earlier = b + 1
        a.mul_(2)
        return earlier, a + b

    pools = torch.arange(50.0), torch.arange(50.0)
    outcomes = [
        (run(x[2:32], x[15:45]), x, x._version > 0) for run, x in zip((compiled(f), f), pools, strict=True)
    ]
    assert_close(*outcomes, exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_arguments_that_overlap_only_in_a_later_call(dynamic):
    def f(a, b):
        a.copy_(b * 2)
        return b + 1

    run = compiled(f, strict=False, dynamic=dynamic)
    run(torch.zeros(200), torch.zeros(200))
    for starts in ((7, 0), (0, 7), (199, 0), (200, 0)):
        with warnings.catch_warnings(record=True, action="always", category=sw.FallbackWarning) as caught:
            assert_close(*(over_one_array(function, *starts) for function in (run, f)), exact=True)
        assert bool(caught) == (starts != (200, 0))


def over_one_array(function, *starts):
    """Each argument has a storage of its own."""
    pool = torch.arange(400.0)
    return function(*(torch.from_numpy(pool.numpy()[start:][:200]) for start in starts)), pool


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", [lambda a: a.add_(1), lambda a: a.data.add_(1), lambda a: a[3:].neg_()])
def test_a_write_shows_through_another_storage_over_the_same_memory(write, mode):
    def f(a, b):
        write(a)
        return b * 2

    with mode():
        with pytest.warns(sw.FallbackWarning):
            assert_close(over_one_array(compiled(f, strict=False), 0, 7), over_one_array(f, 0, 7), exact=True)
        with pytest.raises(sw.StridewiseError, match="another argument reaches"):
            over_one_array(compiled(f), 0, 7)


def test_a_write_shows_through_an_argument_that_shares_its_storage_only_in_a_later_call():
    def f(a, b):
        a.add_(1)
        return b * 2

    run, pool = torch.compile(f, backend="stridewise"), torch.zeros(30)
    assert not run(torch.zeros(20), torch.zeros(20)).any()
    with pytest.warns(sw.FallbackWarning):
        assert run(pool[:20], pool[10:]).sum() == 20


@pytest.mark.parametrize("wrap", [compiled, sw.jit])
def test_a_zero_tensor_has_no_memory_to_read(wrap):
    run = wrap(lambda x: x + 1)
    for x in (torch.zeros(30), torch._efficientzerotensor(30)):
        assert_close(run(x), torch.ones(30))


def test_updating_a_cache_stores_only_what_changed():
    def f(cache, row):
        cache[:, 5] = row * 2

    with plans() as made:
        assert_same(f, torch.randn(4, 100), torch.randn(4), exact=True)
    assert [node.shape for node in made[0].graph.effects if node.op == "write"] == [(4, 1)]


def test_mutations_that_kernels_cannot_make():
    def f(z, x):
        z.mul_(x)
        x.add_(z.real)
        return x * 3

    assert_same(f, torch.randn(6, dtype=torch.complex64), torch.randn(6), strict=False)


# Values


def test_nan_infinity_and_ties():
    def f(x, y):
        chosen = (x.maximum(y), y.minimum(x), x.fmin(y), x.relu(), x.clamp(y, y + 1), x.sign(), x * 0, x / x)
        return chosen, x.amax(1), x.argmin(1), tuple(x.max(0)), x.softmax(1), x.logsumexp(1)

    rows = [[1, NAN, 3, NAN], [-INF], [2, 7, 7, -1, -1], [-INF, -INF, 0.5], [INF, 1]]
    assert_same(f, torch.stack([tiled(row) for row in rows]), tiled([0, 2, NAN]))


def test_activations_far_from_zero():
    def f(x):
        return F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.softplus(x), F.elu(x), x.tanh(), x.sin()

    assert_same(f, tiled([-3e4, -95, -12, -0.1, 0, 19.9, 20.1, 91, 4e11]).requires_grad_())


def test_integer_division():
    def f(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, a % -4, -a

    assert_same(f, tiled([2**61 + 3, -17, 17, -(2**62), 0], torch.int64), tiled([5, -5, -1], torch.int64))


def test_promotion():
    def f(half, small, scalar):
        compared = half == 0.1, half <= 0.1, small > 2.5, small == scalar
        return compared, half + scalar, small * 3, small * scalar, small.bool() + small.bool(), half * small

    half, small = tiled([0.1, -2.3], torch.bfloat16), tiled([100, 3, -7], torch.int8)
    assert_same(f, half, small, torch.tensor(3.0, dtype=torch.float64))


def test_explicit_casts_round_and_sums_do_not():
    def f(x, ones):
        return x - x.half().float(), (x.bfloat16() * 3).float(), ones.sum(), ones.cumsum(0)[-1]

    assert_same(f, tiled([1.2345, 7e4, -2051.0]), torch.ones(3001, dtype=torch.bfloat16), exact=True)


def test_long_sums_and_variance_keep_their_digits():
    x = 500 + torch.rand(2**21)
    got = compiled(lambda x: (x.sum(), x.var(), x.view(-1, 4).mean(0)))(x)
    for value, exact in zip(
        got, (x.double().sum(), x.double().var(), x.double().view(-1, 4).mean(0)), strict=True
    ):
        assert_close(value, exact.float(), scale=0.1)


def test_gathers_and_scatters():
    def f(table, rows, values):
        safe = rows % 6
        stored = table.index_put((rows,), values, accumulate=True), table.index_add(0, safe, values, alpha=2)
        spread = safe[:, None].expand(5, 4)
        reduced = [table.scatter_reduce(0, spread, values, how) for how in ("sum", "mean")]
        return table[rows], table[rows[:, None], rows[:2] % 4], F.embedding(safe, table, 5), stored, reduced

    table, values = torch.randn(6, 4, requires_grad=True), torch.randn(5, 4, requires_grad=True)
    assert_same(f, table, torch.tensor([-6, 5, -1, 2, 2]), values)


def test_a_changing_float_is_seen():
    def f(x, step):
        for _ in range(22):  # Enough for the graph to be worth caching.
            x = (x * step).clamp(max=step) + step
        return x

    run, x = compiled(f), torch.randn(9)
    for step in (0.5, -1.25, 3.0, 4.0):
        assert_close(run(x, step), f(x, step))


# Errors and fallbacks

BAD_USES = {
    "subscript": lambda x, i: x[i],
    "embedding": lambda x, i: F.embedding(i, x),
    "negative_row": lambda x, i: x.index_select(0, 2 - i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_put": lambda x, i: x.index_put((i,), x[:3]),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "loss": lambda x, i: F.cross_entropy(x[:3], i),
    "division": lambda x, i: 7 // (i - 9),
}


@pytest.mark.parametrize("function", BAD_USES.values(), ids=BAD_USES)
def test_bad_data_raises_what_eager_raises(function):
    x, good, bad = torch.randn(4, 3), torch.tensor([0, 1, 2]), torch.tensor([0, 9, 2])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, bad)
    run = compiled(function)
    with pytest.raises(eager.type, match=r"test_semantics\.py"):
        run(x, bad)
    assert_close(run(x, good), function(x, good))


def test_unknown_ops_run_in_pytorch_between_kernels():
    def f(x):
        return torch.fft.rfft((x + 1).lgamma()).abs() * 2

    with plans() as made:
        assert_same(f, torch.rand(3, 8, requires_grad=True), strict=False)
    assert "aten.lgamma.default" in calls(made[0])
    with pytest.raises(sw.StridewiseError, match=r"test_semantics\.py.*lgamma"):
        compiled(f)(torch.rand(3, 8))


def test_sizes_that_depend_on_data():
    def f(x):
        positive = x[x > 0]
        return positive * 2, (x + positive.sum()) / positive.shape[0], x * x[0].item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        assert_same(f, torch.randn(20), strict=False)


def test_control_flow():
    def f(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x * 2,)) + 1

    assert_same(f, torch.rand(5), strict=False)


@torch.library.custom_op("stridewise_tests::column_major", mutates_args=())
def column_major(x: torch.Tensor, rows: int) -> torch.Tensor:
    return x[:rows].T.contiguous().T


column_major.register_fake(lambda x, rows: x.new_empty(x.shape))


def test_a_result_that_belies_its_fake_is_never_misread():
    x = torch.randn(4, 6)
    assert torch.equal(compiled(lambda x: column_major(x, 4) * 2, strict=False)(x), x * 2)
    with pytest.raises(sw.StridewiseError, match="fake implementation"):
        compiled(lambda x: column_major(x, 2) * 2, strict=False)(x)


def test_unknown_options_are_refused():
    with pytest.raises(Exception, match="expected an option among"):
        torch.compile(torch.sin, backend="stridewise", options={"fast": True})(torch.ones(2))


def test_an_op_that_checks_for_errors_runs_and_differentiates():
    x = (torch.eye(3) * 4 + torch.rand(3, 3)).requires_grad_()
    found, expected = compiled(lambda x: torch.linalg.inv(x) * 2, strict=False)(x), torch.linalg.inv(x) * 2
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), x))


def test_a_subclass_made_inside_an_inference_graph_comes_out_whole():
    from torch.testing._internal.two_tensor import TwoTensor

    x = torch.randn(5)
    found = compiled(lambda x: TwoTensor(x + 1, x * 2))(x)
    assert type(found) is TwoTensor
    assert_close((found.a, found.b), (x + 1, x * 2))


def test_ldexp_lies_as_eagers_two_steps_leave_it():
    assert_same(torch.ldexp, torch.randn(5, 1, 10).permute(2, 1, 0), torch.randn(5, 10, 1).permute(2, 1, 0))


@pytest.mark.parametrize("wrap", [compiled, sw.jit])
def test_a_write_through_an_expansion_that_repeats_nothing_is_exact(wrap):
    def clear(x, flags):
        x.expand(1, 4).relu_()
        torch.broadcast_to(flags, (4,)).logical_not_()
        return x.expand_as(flags) * 2

    x, flags = torch.tensor([-INF, -1e9, 0.1, INF]), torch.tensor([True, False] * 2)
    assert_close(wrap(clear)(x, flags), torch.tensor([0, 0, 0.2, INF]), exact=True)
    assert flags.tolist() == [False, True] * 2


@pytest.mark.parametrize("wrap", [lambda f: compiled(f, strict=False), sw.jit])
def test_a_write_through_a_row_of_an_expansion_runs_eagerly(wrap):
    def clear(x):
        y = x * 1
        y.expand(3, 4)[0].relu_()
        return y

    with pytest.warns(sw.FallbackWarning, match="expansion"):
        assert wrap(clear)(torch.tensor([-INF, -1e9, 0.25, INF])).tolist() == [0, 0, 0.25, INF]
