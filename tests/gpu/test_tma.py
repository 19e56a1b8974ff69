"""TMA is chosen for each operand, and never for a broadcast one."""

import numpy as np
import pytest
from harness import assert_same

import stridewise as sw


def add(a, b):
    return a + b


def spec(*shape, strides=None, dtype="float32"):
    return sw.TensorSpec(shape, dtype, strides)


def compiled(a, b, function=add, **options):
    return sw.compile(function, a, b, **{"target": "sm_90a", "tma": "always"} | options)


def chosen(program):
    (kernel,) = program.kernels
    return "".join(sorted(name for name, mechanism in kernel.loads.items() if mechanism == "tma"))


@pytest.mark.parametrize("shape", [(1, 8192), (8192, 1), (8192, 1, 1024)])
def test_an_axis_of_one_in_every_operand_is_dropped_from_the_descriptor(shape):
    program = compiled(spec(*shape), spec(*shape))
    assert chosen(program) == "ab"
    assert "tensor.1d" in program.source("asm")
    assert all(1 not in operand.shape for operand in program._explanation.compilation.steps[0].maps)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (spec(8192, 1, 1024), spec(8192, 2, 1024), "b"),
        (spec(4096, 1024), spec(1024), "a"),
        (spec(4096, 1024), spec(4096, 1024, strides=(0, 1)), "a"),
        (spec(4096, 1), spec(1, 1024), ""),
    ],
)
def test_a_broadcast_operand_takes_ordinary_loads(a, b, expected):
    program = compiled(a, b)
    assert chosen(program) == expected
    assert "no TMA, as it is broadcast" in program.explain()
    assert ("cp.async.bulk" in program.source("asm")) == bool(expected)


def test_ordinary_loads_are_issued_before_the_wait():
    assembly = compiled(spec(4096, 1024), spec(1024)).source("llvm")
    assert assembly.index("load <4 x float>, ptr addrspace(1)") < assembly.index("mbarrier.try_wait")


@pytest.mark.parametrize(
    ("b", "reason"),
    [
        (spec(64, 1024, strides=(1025, 1)), "16"),
        (spec(64, 1024, strides=(4096, 2)), "no TMA"),
        (spec(64, 1024, strides=(4, 1)), "overlap"),
    ],
)
def test_an_illegal_layout_is_explained(b, reason):
    program = compiled(spec(64, 1024), b)
    assert chosen(program) == "a"
    assert reason in next(line for line in program.explain().splitlines() if "reads b" in line)


@pytest.mark.parametrize("options", [{"tma": "never"}, {"tma": "auto"}, {"target": "sm_80"}])
def test_tma_is_used_only_where_it_is_asked_for_and_exists(options):
    assert chosen(compiled(spec(4096, 1024), spec(4096, 1024), **options)) == ""


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("shapes", [[(40_016,)] * 2, [(300, 48), (48,)], [(21, 1, 1104), (21, 2, 1104)]])
def test_pipelines_handle_ragged_tiles(shapes, dtype):
    a, b = (np.random.default_rng(0).integers(0, 50, shape).astype(dtype) for shape in shapes)
    assert chosen(compiled(a, b))
    assert_same(add, a, b, target="sm_90a+tma", exact=True)


@pytest.mark.parametrize("columns", [1000, 1001])
def test_a_store_spares_the_elements_after_a_ragged_row(columns):
    def fill(a, b):
        b[:, :columns] = a[:, :columns] * 2

    a, b = np.ones((8, 1024), np.float32), np.zeros((8, 1024), np.float32)
    assert ("bulk_group" in compiled(a, b, fill).source("asm")) == (columns == 1000)
    assert_same(fill, a, b, target="sm_90a+tma", exact=True)


def test_coordinates_are_signed_32_bit_numbers():
    program = compiled(spec(3 << 30, dtype="int8"), spec(3 << 30, dtype="int8"))
    assert chosen(program) == "" and "32-bit coordinates" in program.explain()


def test_rows_are_pipelined_too():
    def norm(a, b):
        return (a - a.mean(-1, keepdims=True)) * b

    a, b = np.random.default_rng(0).random((19, 700), np.float32), np.ones(700, np.float32)
    assert chosen(compiled(a, b, norm)) == "a"
    assert_same(norm, a, b, target="sm_90a+tma")
