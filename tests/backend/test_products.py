"""Matrix products on a CPU. Whole-number data makes every order of summation exact."""

import numpy as np
import pytest
from backend.test_bounds import TARGETS, fenced
from harness import assert_same

import stridewise as sw


def data(*shape, dtype="float32"):
    return np.random.default_rng(len(shape)).integers(-2, 3, shape).astype(dtype)


def templates(function, *args, **options):
    return [kernel.template for kernel in sw.compile(function, *args, **options).kernels]


LAYOUTS = {
    "rows": lambda x: fenced(x, True),
    "columns": lambda x: fenced(x.T.copy(), True).T,
    "columns at a page's start": lambda x: fenced(x.T.copy(), False).T,
    "strided": lambda x: fenced(x.repeat(2, 1)[::-1].copy(), True)[::-1, ::2],
}
SIZES = [
    (1, 13, 33),
    (2, 17, 49),
    (5, 300, 7),
    (7, 1100, 70),
    (32, 35, 1100),
    (37, 130, 17),
    (90, 40, 1),
    (301, 140, 67),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        *((left, right, "float32") for left in ("rows", "columns") for right in LAYOUTS),
        *(
            ("rows", right, dtype)
            for right in ("rows", "columns")
            for dtype in ("float16", "float64", "int8")
        ),
        ("strided", "rows", "int64"),
    ],
)
def test_ragged_sizes_stay_inside_their_arrays(left, right, dtype, target):
    function = sw.jit(lambda x, w: x @ w, strict=True, target=target)
    for rows, depth, columns in SIZES:
        x, w = (
            LAYOUTS[left](data(rows, depth, dtype=dtype)),
            LAYOUTS[right](data(depth, columns, dtype=dtype)),
        )
        np.testing.assert_array_equal(function(x, w), x @ w, strict=True)
    assert templates(function, x, w)[-1] == "matmul"


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize("order", "CF")
def test_narrow_weights_are_widened_as_they_are_loaded(dtype, order):
    x, w = data(5, 200), data(200, 90, dtype=dtype).copy(order)
    for function in (lambda x, w: x @ w, lambda x, w: x @ w.astype("f")):
        assert templates(function, x, w) == ["matmul"]
        assert_same(function, x, w, exact=True)


def test_a_matrix_that_multiplies_a_vector_is_never_stored():
    def score(x, weights):
        return np.abs(x[:, ::-1] - 1) @ weights

    assert templates(score, data(500, 300), data(300)) == ["rows"]
    assert_same(score, data(500, 300), data(300), exact=True)


@pytest.mark.parametrize("order", "CF")
def test_a_long_sum_stays_accurate(order):
    x, w = (
        np.random.default_rng(k).random(shape, "f") for k, shape in enumerate([(3, 200_000), (200_000, 40)])
    )
    np.testing.assert_allclose(sw.jit(np.matmul)(x, w.copy(order)), x.astype("d") @ w, rtol=1e-5)


def test_the_epilogue_and_a_gate_join_the_products():
    def gated(x, gate, up, bias, residual):
        return np.maximum(x @ gate.T + bias, 0) * (x @ up.T) + residual

    args = data(6, 40), data(100, 40), data(100, 40) + 1, data(100), data(6, 100)
    assert templates(gated, *args) == ["matmul"]
    assert_same(gated, *args, exact=True)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: (x * 2 + 1) @ w @ w.T - x, [(3, 40), (40, 40)]),
        (lambda x, w: (x @ w) @ w, [(40,), (40, 40)]),
        (lambda x, w: x @ w, [(3, 1, 5, 20), (4, 20, 50)]),
        (lambda x, w: x.T @ w[::-1], [(20, 6), (20, 50)]),
        (lambda x, w: x[:, ::2] @ w[:, :20].T, [(6, 40), (50, 33)]),
        (lambda x, w: (x @ w.T).reshape(6, 4, 16).transpose(1, 0, 2).copy(), [(6, 20), (64, 20)]),
        (lambda x, w: x.transpose(1, 0, 2).reshape(6, 40) @ w, [(4, 6, 10), (40, 50)]),
        (lambda x, w: (y := x @ w) - y.max(-1, keepdims=True), [(6, 20), (20, 50)]),
        (lambda x, w: np.ones((2, 20), "f") @ w + x[0, 0], [(6, 20), (20, 50)]),
        (lambda x, w: x @ np.broadcast_to(w[0], (20, 50)), [(6, 20), (20, 50)]),
        (lambda x, w: x @ w, [(200, 20), (20, 50)]),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_layouts_batches_and_neighbours(function, shapes, target):
    assert_same(function, *(data(*shape) for shape in shapes), exact=True, target=target)


def test_a_product_and_a_transposed_one_share_a_kernel():
    def function(a, b, c, d):
        return a @ b + (c @ d).T

    args = data(50, 20), data(20, 70), data(70, 30), data(30, 50)
    assert templates(function, *args) == ["matmul"]
    assert_same(function, *args, exact=True)


@pytest.mark.parametrize(("rows", "columns"), [(1, 50), (50, 1), (20, 30)])
def test_a_deep_product_is_shared_along_its_depth(rows, columns):
    args = data(20_011, rows).T, data(20_011, columns)
    assert_same(lambda a, b: a @ b, *args, exact=True)


def test_a_factor_is_read_before_it_is_overwritten():
    def update(x, w):
        x += x @ w

    assert_same(update, data(5, 200), data(200, 200), exact=True)


def test_large_square_products_go_to_the_library_and_explain_says_why():
    report = sw.compile(lambda x, w: x @ w, data(256, 256), data(256, 256)).explain()
    assert "library" in report and "every side is 256 or more" in report


@pytest.mark.parametrize(
    ("subscripts", "shapes", "is_product"),
    [
        ("ij,jk", [(20, 30), (30, 40)], True),
        ("ij,kj->ki", [(20, 30), (40, 30)], True),
        ("bqhd,bkhd->bhqk", [(2, 20, 3, 16), (2, 30, 3, 16)], True),
        ("...ij,...j->...i", [(3, 1, 20, 30), (4, 30)], True),
        ("abcd, dcX -> Xba", [(3, 5, 4, 6), (6, 4, 20)], True),
        ("bij,bjk->ik", [(3, 20, 7), (3, 7, 20)], True),
        ("ij,jk", [(20, 1), (30, 40)], False),
        ("ij,ij->i", [(20, 30), (20, 30)], False),
        ("ij,jk->i", [(20, 30), (30, 5)], False),
        ("i,j", [(20,), (30,)], False),
        ("ii,i...", [(20, 20), (20, 3)], False),
        ("ij,ij", [(20, 30), (20, 30)], False),
        ("ijk->j", [(3, 4, 5)], False),
        ("ii", [(6, 6)], False),
        (",i", [(), (5,)], False),
        ("ij,jk", [(4, 0), (0, 5)], False),
    ],
)
@pytest.mark.parametrize(("dtype", "optimize"), [("float32", False), ("int16", False), ("float64", True)])
def test_einsum(subscripts, shapes, is_product, dtype, optimize):
    def function(*operands):
        return np.einsum(subscripts, *operands, optimize=optimize)

    args = [np.asarray(data(*shape, dtype=dtype)) for shape in shapes]
    args[0] = args[0].copy("F")
    assert_same(function, *args, exact=True)
    assert ("matmul" in templates(function, *args, strict=True)) == is_product


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float32"])
@pytest.mark.parametrize("subscripts", ["ij,jk->i", "ij,lk->"])
def test_an_optimised_einsum_sums_an_operand_in_its_own_type_first(subscripts, dtype):
    x, w = data(20, 30), data(30, 5, dtype=dtype)
    x[0, 0] = np.inf
    assert_same(lambda x, w: np.einsum(subscripts, x, w, optimize=True), x, w, exact=True)
    assert_same(lambda x, w: np.einsum(subscripts, x, w, optimize=True), data(20, 30), w, exact=True)


def test_einsum_refuses_what_numpy_does():
    for subscripts in ("ij,jk", "ij,k", "ij,jk->z"):
        with pytest.raises(ValueError, match=r"einstein|operand"):
            sw.jit(lambda a, b, s=subscripts: np.einsum(s, a, b))(data(3, 4), data(5, 6))


@pytest.mark.parametrize("axes", [0, 1, ([2, 1], [0, 2]), (-1, 0)])
def test_tensordot(axes):
    assert_same(lambda a, b: np.tensordot(a, b, axes), data(20, 5, 14), data(14, 30, 5), exact=True)
