"""Every row of the op table, and every cast, run by IREE on awkward values against the reference meaning."""

import itertools

import numpy as np
import pytest
from exported import GFX942, LONG, WITH_LIBM, compiled, load

from stridewise.ir import dtypes
from stridewise.ir.dtypes import BOOL, F16, F32, I8, I32, U64
from stridewise.ir.graph import Graph, evaluate_pointwise
from stridewise.ir.layout import Layout
from stridewise.ir.ops import OPS
from stridewise.mlir.boundary import Given
from stridewise.mlir.module import module

EXACT = {"floordiv", "mod", "fmod", "ldexp", "nextafter", "sqrt", "div"} | {
    n for n in OPS if OPS[n].cost <= 2
}
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def awkward(dtype):
    if dtype.is_float:
        values = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 7, -0.3, 1e-3, 6e4, np.inf, -np.inf, np.nan]
    else:
        values = [0, 1, -1, 2, 3, -7, 12, dtype.bits - 1, dtype.bits, 100, dtype.lowest, dtype.highest]
    return np.array([dtype.represent(value) for value in values], dtype.numpy)


def run(arrays, build):
    """`build` makes named nodes of one node for each array. Yields each name, result and reference."""
    graph, layouts = Graph(), [Layout.dense(dtypes.from_numpy(x.dtype), x.shape) for x in arrays]
    values = {graph.read(graph.argument(k), layouts[k]): x for k, x in enumerate(arrays)}
    nodes = build(graph, *values)
    outputs = [graph.buffer(node, Layout.dense(node.dtype, node.shape)) for node in nodes.values()]
    text = module("ops", graph, [Given("x", layout) for layout in layouts], outputs)
    if LONG and "cbrt_float64" not in text:  # That one crashes the LLVM in IREE 3.14.
        assert compiled(text, GFX942)
    flags = [WITH_LIBM] if any(x.dtype == np.float64 for x in arrays) else []
    for (name, node), got in zip(nodes.items(), load(text, *flags)(*arrays), strict=True):
        assert got.dtype == node.dtype.numpy
        yield name, got, evaluate_pointwise(node.op, node.dtype, [values[x] for x in node.args])


def differs(got, want, tolerance=0):
    if dtypes.from_numpy(got.dtype).is_float:
        got, want = got.astype(float), want.astype(float)
        return ~np.isclose(got, want, tolerance, tolerance / 10, equal_nan=True)
    return got != want


@pytest.mark.parametrize("dtype", dtypes.ALL if LONG else [I8, U64, F32], ids=str)
def test_each_op_keeps_its_meaning(dtype):
    a, b = map(np.ravel, np.meshgrid(awkward(dtype), awkward(dtype)))

    def build(graph, x, y, mask, exponent):
        special = {"select": (mask, x, y), "ldexp": (x, exponent)}
        ops = [op for op in OPS.values() if dtype.kind in op.kinds]
        return {op.name: graph.apply(op.name, *special.get(op.name, (x, y)[: op.arity])) for op in ops}

    faults = {}
    counts = np.resize(awkward(I32), a.size)
    for name, got, want in run([a, b, np.arange(a.size) % 3 == 0, counts], build):
        wrong = differs(got, want, 0 if name in EXACT else TOLERANCE.get(dtype.name, 0))
        if name in ("sin", "cos", "tan"):  # IREE's own lose accuracy far from zero.
            wrong &= abs(a) < 100
        if wrong.any():
            faults[name] = [x[wrong][:6] for x in (a, b, got, want)]
    assert not faults


def test_each_cast_keeps_its_meaning():
    kinds = dtypes.ALL if LONG else [BOOL, I8, U64, F16, F32]
    arrays = [
        np.array([0, 1, 2.5, 100.75, 127, -1.5, -128])
        .astype(np.int8 if x.kind == "u" else x.numpy)
        .astype(x.numpy)
        for x in kinds
    ]

    def build(graph, *nodes):
        pairs = itertools.product(nodes, kinds)
        return {(x.dtype, new): graph.cast(x, new) for x, new in pairs if new is not x.dtype}

    for (old, new), got, want in run(arrays, build):
        defined = slice(-2 if old.is_float and new.kind == "u" else None)
        assert not differs(got[defined], want[defined]).any(), (old, new)
