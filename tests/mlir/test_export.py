"""`program.source("mlir")`: IREE runs each module on the CPU against NumPy, and compiles it for gfx942."""

import math
import re

import iree.compiler.ir
import numpy as np
import pytest
from exported import GFX942, LONG, assert_exported, assert_runs, compiled, export, load, physical, signature
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import stridewise as sw
from stridewise import TensorSpec

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((16, 48), np.float32) / 4
MASK = WEIGHTS > 0
TAPS = np.uint8([1, 200, 3])


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def laid_out(shape, strides):
    return as_strided(normal(8 * 64 * 128), shape, [4 * stride for stride in strides])


def operations(text):
    """The name of every operation, in a module that MLIR's own verifier accepts."""
    found = []
    with iree.compiler.ir.Context():
        parsed = iree.compiler.ir.Module.parse(text)
        parsed.operation.walk(lambda op: found.append(op.name) or iree.compiler.ir.WalkResult.ADVANCE)
    assert {name.partition(".")[0] for name in found} <= {
        *["builtin", "func", "tensor", "linalg", "arith", "math", "scf", "cf"]
    }
    assert len(re.findall(r"^ *func.func @", text, re.MULTILINE)) == 1
    return found


# Memory rule 1

DENSE = {
    ((2, 3, 4, 5), (60, 1, 15, 3)): "2x4x5x3",
    ((10, 20, 30), (1, 10, 200)): "30x20x10",
    ((1, 64, 1, 128), (999, 128, 999, 1)): "1x64x1x128",
    ((1, 64), (0, 1)): "1x64",
    ((8, 2, 64, 128), (0, 0, 1, 64)): "1x1x128x64",
    ((8, 64, 2, 128), (0, 128, 0, 1)): "1x64x1x128",
    ((8, 2), (0, 0)): "1x1",
}
NOT_DENSE = [((2, 3, 4), (12, 0, 1)), ((2, 3, 4), (24, 4, 1)), ((10, 20), (5, 1)), ((2, 3, 4), (12, -4, 1))]


def test_arguments_have_their_physical_shapes():
    text = assert_exported(
        lambda *xs: [x + 1 for x in xs], *(laid_out(*layout) for layout in DENSE), gpu=True
    )
    assert re.findall(r": tensor<(\w+)xf32>", signature(text)) == list(DENSE.values())
    assert "(d0, d1, d2, d3) -> (0, 0, d3, d2)" in text
    assert operations(text).count("linalg.generic") == len(DENSE)  # Nothing is expanded first.


def test_every_kind_of_op_takes_a_broadcast_argument():
    def function(b, w, i):
        return (
            b,
            b.sum(0),
            b.max((1, 2)),
            b[::-1, i],
            b.reshape(6, 8),
            b @ w,
            w.T @ b.mT,
            np.pad(b, 1),
            b.cumsum(0),
        )

    assert_exported(function, laid_out((4, 3, 4), (0, 1, 3)), laid_out((4, 5), (0, 1)), np.array([2, -3]))


@pytest.mark.parametrize(("shape", "strides"), NOT_DENSE)
def test_other_layouts_are_refused_by_name(shape, strides):
    with pytest.raises(sw.LayoutError, match=rf"argument y: .* strides {re.escape(str(strides))}"):
        export(lambda x, y: x + y, np.float32(1), TensorSpec(shape, "float32", strides))


def test_results_follow_the_requested_layouts():
    def function(x):
        return x.sum(), x + 1, x.T

    x, specs = (
        normal(2, 3, 4),
        [TensorSpec((), "f"), TensorSpec((2, 3, 4), "f", (1, 8, 2)), TensorSpec((4, 3, 2), "f")],
    )
    program = sw.compile(function, x, outputs=specs)
    results = load(program.source("mlir"))(x)
    assert [result.shape for result in results] == [(), (3, 4, 2), (4, 3, 2)]
    for got, want in zip(results, program(x), strict=True):
        np.testing.assert_allclose(got, physical(want), rtol=1e-5)
    with pytest.raises(sw.LayoutError, match=r"output 0: .* strides \(8, 1\)"):
        export(np.negative, normal(2, 3), outputs=[TensorSpec((2, 3), "f", (8, 1))])


# What it covers


def test_views_keep_their_structure():
    def function(x):
        heads = x[:, 4:].reshape(6, 2, 4).swapaxes(0, 1) * 2
        joined = np.concatenate([x, x[::2] + 1])
        return heads.swapaxes(0, 1).reshape(6, 8), joined, np.pad(x, (1, 2), constant_values=7), x.diagonal()

    found = operations(assert_exported(function, normal(6, 12), exact=True))
    assert {"tensor.expand_shape", "tensor.extract_slice", "tensor.concat", "tensor.pad"} <= {*found}
    assert "tensor.extract" not in found


def test_other_views_and_writes_to_copies():
    def function(x, i):
        y = x.copy()
        y[1::2, :3] = x[0, ::-4]
        np.add.at(y, (i, i), 1)
        return y, sliding_window_view(x, 3, 1).sum(-1), np.roll(x, 5), x.view(np.uint32), x[i].T, x[:0]

    assert_exported(function, normal(6, 12), np.array([1, 1, -2]))


def test_reductions():
    def function(x, u):
        folds = x.mean(0), x.var(), x.max(1), x.argmin(-1), (x > 0).all(0), x[:2].prod((0, 2)), x.cumsum(1)
        return (
            *folds,
            u.sum(),
            u.max(0),
            np.ones_like(x).sum(1),
            np.full(300, 3, np.int8).prod(dtype=np.int8) + u,
            (x * 0 + np.arange(5, dtype="f"))[:, :0].sum(1),
        )

    x = normal(3, 4, 5)
    x[2, 1, 3] = np.nan
    assert_exported(function, x, RNG.integers(256, size=(3, 7), dtype=np.uint8))


def test_products_are_contractions():
    def function(a, b, h, i):
        return a[0] @ b, a @ a.mT, a @ b, a[0] @ b[:, 0], a[0, 0] @ b, h @ h.T, i @ i.T, a[0, ::-1] @ b

    args = normal(2, 3, 40), normal(40, 50), normal(40, 6).astype(np.float16), np.arange(12).reshape(3, 4)
    found = [
        name
        for name in operations(assert_exported(function, *args, gpu=True))
        if re.search("mat|contract", name)
    ]
    assert len(found) == 8 and {"linalg.matmul", "linalg.matvec", "linalg.vecmat"} < {*found}


def test_nn():
    def function(x, w, classes):
        qkv = sw.nn.rms_norm(x, w) @ WEIGHTS
        q, k, v = (part.reshape(2, 5, 4, 4).swapaxes(1, 2) for part in np.split(qkv, 3, -1))
        y = sw.nn.layer_norm(sw.nn.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(x.shape), w, w)
        layers = [
            getattr(sw.nn, name)(y) for name in sw.nn.__all__ if name not in ("attention", "cross_entropy")
        ]
        return np.stack(layers), sw.nn.cross_entropy(y, classes)

    assert_exported(function, normal(2, 5, 16), normal(16), RNG.integers(16, size=(2, 5)), scale=10)


def test_float64_inside_a_float32_function_needs_no_flag():
    def rotary(x):
        angles = np.arange(len(x))[:, None] * 10000 ** (-np.arange(4) / 4)
        return x * np.cos(angles).astype(x.dtype)

    assert_exported(rotary, normal(6, 4))


def test_sixteen_bit_floats_round_after_each_op():
    x = normal(64).astype(np.float16) * 100
    assert_exported(lambda x: np.sqrt(abs((x + 2048) - 2048)) / 3 + x % 7, x, exact=True)


def test_numbers_and_captured_arrays_are_constants_and_every_result_is_returned():
    def function(arrays, scale):
        y = arrays["x"] * (1 - scale) + WEIGHTS[::-2, :3] * TAPS * MASK[:8, :3]
        return {
            "y": y,
            "again": y,
            "none": None,
            "folded": np.zeros_like(TAPS).max(),
            "given": arrays["unused"],
        }

    x = normal(8, 3)
    text = export(function, {"x": x, "unused": x}, 0.25)
    y, again, folded, given = load(text)(x, -x)
    np.testing.assert_allclose(y, function({"x": x, "unused": x}, 0.25)["y"], rtol=1e-6, atol=1e-6)
    assert (again == y).all() and (given == -x).all() and folded == 0 and folded.dtype == np.uint8


def test_a_bad_index_fails_the_call():
    main = load(export(lambda x, i: x[i], normal(5), np.array([0, 1])))
    with pytest.raises(RuntimeError, match="IndexError: an index is out of bounds"):
        main(normal(5), np.array([0, 5]))


# Dynamic axes


def assert_serves(function, specs, *calls, gpu=LONG):
    text = export(function, *specs)
    main = load(text)
    for args in calls:
        assert_runs(main, function, *args, scale=10)
    assert operations(text) and (not gpu or compiled(text, GFX942))
    return text, main


def test_dynamic_axes():
    def function(x, w):
        heads = (x @ w).reshape(len(x), -1, 2, 4).swapaxes(1, 2)
        weights = sw.nn.softmax(heads @ heads.mT / math.sqrt(x.shape[1]))
        return weights, x.mean((0, 1)), np.concatenate([x, -x], 1), np.pad(x, 1), x[::-1] * np.float32(len(x))

    specs = TensorSpec((None, None, 6), "f"), TensorSpec((6, 8), "f")
    text, _ = assert_serves(
        function, specs, *((normal(*n, 6), normal(6, 8)) for n in [(1, 1), (3, 17), (8, 2)])
    )
    assert signature(text).startswith("(%x: tensor<?x?x6xf32>, %w: tensor<6x8xf32>)")


def test_dynamic_axes_that_are_broadcast_and_permuted():
    specs = TensorSpec((None, 3, None), "f"), TensorSpec((None, 3, None), "f", (0, 1, 3))
    calls = [(normal(n, 3, m), laid_out((n, 3, m), (0, 1, 3))) for n, m in [(2, 5), (7, 2)]]
    text, main = assert_serves(lambda x, b: (x * b, b.sum(0), b), specs, *calls, gpu=True)
    assert signature(text).startswith("(%x: tensor<?x3x?xf32>, %b: tensor<1x?x3xf32>)")
    with pytest.raises(RuntimeError, match="expected axis 1 of %b to be as long as"):
        main(normal(2, 3, 5), normal(1, 4, 3))


def test_a_size_that_no_tensor_carries_is_an_argument():
    text, b = export(lambda b: b * 2, TensorSpec((None, 3), "f", (0, 1))), normal(1, 3)
    assert signature(text) == "(%b: tensor<1x3xf32>, %n: index) -> (tensor<?x3xf32>)"
    np.testing.assert_array_equal(load(text)(b, 5)[0], np.broadcast_to(b * 2, (5, 3)))


def test_sizes_at_which_the_function_takes_another_course_fail_the_call():
    def function(x):
        half = len(x) // 2
        return np.concatenate([x[half:], x[:half]]) + x[2] if len(x) / 2 > 3 else x

    _, main = assert_serves(function, [TensorSpec((None,), "f")], [normal(7)], [normal(10)])
    for size, message in [(2, "expected %n >"), (6, "another course")]:
        with pytest.raises(RuntimeError, match=message):
            main(normal(size))


# What it can't express


def increment(x):
    x += 1


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: np.sort(x) + 1, normal(4), r"test_export.py:\d+: MLIR can't express sort"),
        (increment, normal(4), r"test_export.py:\d+: MLIR can't express a write to x"),
        (lambda x: x.view(np.uint8) + 1, normal(4), "a view of float32 as uint8"),
        (lambda x: x + 1, normal(4).astype(">f4"), "argument x: expected native byte order"),
        (lambda x: x.real + 1, np.ones(4, "F"), "x: expected real numbers .* complex64"),
        (lambda x: x * math.gamma(1 / len(x)), TensorSpec((None,), "f"), "gamma of a dynamic size"),
        (lambda x: (x, "text"), normal(4), "expected arrays and real numbers for MLIR, found a str"),
    ],
)
def test_the_error_names_what_cannot_be_expressed(function, argument, message):
    with pytest.raises(sw.StridewiseError, match=message):
        export(function, argument)


def test_an_untraceable_function_has_no_module():
    with pytest.warns(sw.FallbackWarning), pytest.raises(sw.StridewiseError, match="branches on array data"):
        export(lambda x: x if x.sum() > 0 else -x, normal(4))


def test_names_stay_text():
    namespace, hostile = {}, '"\n} func.func @evil() { return } // \u2028é'
    exec(compile("def f(größe, out, _0, d): return größe + out * _0[0] - d[key]", hostile, "exec"), namespace)
    namespace["key"] = namespace["f"].__name__ = hostile
    text = export(namespace["f"], normal(3), normal(3), normal(3), {hostile: normal(3)})
    assert text.isascii() and operations(text).count("func.func") == 1
