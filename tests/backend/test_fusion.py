"""What shares a kernel, what is reused across sizes, and how accurate folds are."""

import numpy as np
import pytest
from backend.workloads import WORKLOADS, softmax
from harness import assert_same

import stridewise as sw
from stridewise.runtime import kernels


def data(*shape, dtype=np.float32):
    return np.random.default_rng(0).random(shape).astype(dtype)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "cross_entropy", "rope", "layer_norm_backward"])
def test_the_input_is_read_by_one_kernel_and_nothing_large_is_stored_on_the_way(name):
    x = data(2000, 512)
    program = sw.compile(WORKLOADS[name], x)
    assert [kernel.loads for kernel in program.kernels if kernel.loads] == [{"x": "vector"}]
    results = program(x)
    written = sum(np.asarray(part).nbytes for part in (results if type(results) is tuple else [results]))
    assert sum(kernel.traffic for kernel in program.kernels) < 1.05 * (x.nbytes + written)


def test_fusion_sees_through_reshapes():
    def group_norm(x):
        groups = x.reshape(len(x), 4, -1)
        return ((groups - groups.mean(-1, keepdims=True)).reshape(x.shape)) * x[0, :, :1]

    assert len(sw.compile(group_norm, data(6, 32, 50)).kernels) == 1
    assert_same(group_norm, data(6, 32, 50))


def test_broadcast_then_reduce_stores_no_broadcast():
    a, b = data(300, 40), data(200, 40)
    (kernel,) = sw.compile(lambda a, b: ((a[:, None] - b) ** 2).sum(-1).argmin(1), a, b).kernels
    assert kernel.traffic < 2 * (a.nbytes + b.nbytes)


def test_updates_of_several_arguments_share_a_kernel():
    def momentum(p, m, g):
        m *= 0.9
        m += g
        p -= 0.1 * m

    args = data(3, 1000)
    assert len(sw.compile(momentum, *map(np.copy, args)).kernels) == 1
    assert_same(momentum, *map(np.copy, args), exact=True)


def test_a_scalar_is_read_before_the_writes_that_it_depends_on():
    def shuffle(z):
        z[1:] += z[:-1]
        z.T[0] = 1
        z[0, 0, 0] = z[-1, -1, -1]

    assert_same(shuffle, np.arange(48).reshape(4, 4, 3))


@pytest.mark.parametrize("name", sorted(WORKLOADS.keys() - {"gathered", "cross_entropy", "strided", "rope"}))
def test_a_new_size_builds_no_kernel(name):
    function = sw.jit(WORKLOADS[name], strict=True)
    for shape in [(261, 521), (1000, 601)]:  # Beyond the cache, columns split and a search goes by blocks.
        function(data(*shape))
    before = kernels.load.cache_info().misses
    for shape in [(289, 629), (803, 633), (958, 1027)]:
        function(data(*shape))
    assert kernels.load.cache_info().misses == before


def test_an_unrolled_loop_reuses_its_kernels():
    def diffuse(u):
        u = u.copy()
        for _ in range(200):
            u[1:-1] = 0.25 * (u[2:] + u[:-2]) + 0.5 * u[1:-1]
        return u

    before = kernels.load.cache_info().misses
    assert_same(diffuse, data(500), exact=True)
    assert kernels.load.cache_info().misses - before < 10


def test_a_long_chain_is_cut_into_kernels():
    def chain(x):
        for _ in range(2500):
            x = x * 0.999 + 0.001
        return x

    assert_same(chain, data(100), exact=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"), [((3_000_001,), 0), ((5, 200_001), 1), ((100_001, 40), 0), ((900_001, 3), 0)]
)
def test_long_sums_do_not_drift(shape, axis, dtype):
    got = sw.jit(lambda x: x.sum(axis), strict=True)(np.full(shape, 0.1, dtype))
    exact = np.longdouble(dtype(0.1)) * shape[axis]
    assert np.abs(got - exact).max() <= 16 * np.finfo(dtype).eps * exact


def test_sums_keep_infinities_and_nans():
    x = data(4, 5000)
    x[0, 7], x[1, [9, 4000]], x[2, 4999] = np.inf, (np.inf, -np.inf), np.nan
    assert_same(lambda x: (x.sum(1), x.sum(0), x[0].sum(), (x[3] * 0 * -1).sum()), x)


@pytest.mark.parametrize("columns", [4096, 4099])
def test_results_too_large_for_the_cache(columns):
    x = data(1100, columns)
    assert_same(lambda x: (x * 2, x.astype("f8"), x > 0.5), x, exact=True)
    assert_same(lambda x: (softmax(x), x[::-1].T.copy(), x[1:, 1:] - x[:-1, :-1]), x)
    assert_same(WORKLOADS["layer_norm_backward"], x, scale=5)
    assert_same(WORKLOADS["triples"], x)


def test_a_write_waits_for_a_later_pass_that_reads_the_old_row():
    def update(x, y):
        old = x.copy()
        x *= 2
        y += old * old.max(-1, keepdims=True)

    assert_same(update, data(50, 70), data(50, 70) + 1, exact=True)


def test_a_write_waits_for_a_row_value_that_reads_the_old_element():
    def update(a, y):
        scale = np.sqrt(a) / 3
        a += scale
        y *= scale[:, None]

    assert_same(update, data(50), data(50, 70), exact=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.roll(x, 4, 1) + x,
        lambda x: np.roll(x, -2, 0) + x,
        lambda x: np.pad(x, ((0, 0), (2, 3), (0, 0))) + 1,
        lambda x: x.cumsum(-1) * x[0, 0],
    ],
)
def test_shifts_and_scans_of_short_rows_use_whole_vectors(function):
    x = np.arange(7 * 50 * 3, dtype="f").reshape(7, 50, 3)
    assert_same(function, x, exact=True)
    assert [kernel.loads for kernel in sw.compile(function, x).kernels] == [{"x": "vector"}]


@pytest.mark.parametrize("shape", [(200_003,), (70_001, 3), (267, 601)])
@pytest.mark.parametrize("special", [9.0, np.nan])
def test_a_long_search_finds_the_first_winner(shape, special):
    function = sw.jit(lambda x: (x.argmax(), x.T.argmin()), strict=True)
    for places in ([0, 5], [-1], [-2, -1], [3124, 3125, 150_000], []):
        x = np.zeros(shape, "f")
        x.flat[places] = special
        assert function(x) == (x.argmax(), x.T.argmin())


@pytest.mark.parametrize("columns", [3, 7, 13, 40])
def test_narrow_arrays_in_other_layouts(columns):
    def many_steps(x, y, row):
        steps = [x]
        for _ in range(20):
            steps.append(np.floor(np.sqrt(steps[-1] * y)) // 2 + row)
        return steps[1:]

    x = np.arange(501.0 * columns).reshape(columns, 501).T % 50
    assert_same(lambda x, y: y - x, x, x.copy("C") * 2, exact=True)
    assert_same(many_steps, x.copy("C"), x.repeat(2, 1)[:, ::2], x[0], exact=True)


def test_a_scan_over_two_axes_keeps_its_tiny_one():
    assert_same(lambda x: x.cumsum(), np.arange(150.0).reshape(3, 50).T, exact=True)


@pytest.mark.parametrize("columns", [2, 7, 16, 59])
@pytest.mark.parametrize("dtype", ["u1", ">f4", "f8", "?"])
def test_a_short_broadcast_row_is_repeated(columns, dtype):
    x, row = data(1001, columns), (np.arange(columns) % 5).astype(dtype)
    assert_same(lambda x, row: x * row + 1, x, row, exact=True)
    assert "repeated" in sw.compile(np.multiply, x, row).explain()


def test_rows_of_two_lengths_are_repeated_in_one_loop():
    def function(x, short, long):
        return x + np.tile(short, 400)[: len(x)] * np.tile(long, 400)[: len(x)]

    assert_same(function, np.arange(1009.0), np.arange(3.0), np.arange(7.0), exact=True)


def test_a_short_sum_of_long_rows_is_shared_between_threads():
    def centre(x):
        planes = x.sum(3)
        return x - planes.mean(2)[..., None, None], planes.sum(0)

    assert "16 tasks" in sw.compile(centre, data(16, 8, 8, 784)).explain()
    assert_same(centre, data(16, 8, 8, 784))
