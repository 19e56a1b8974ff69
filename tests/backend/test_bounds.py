"""Kernels touch nothing outside their arrays: each runs on memory between two protected pages."""

import ctypes
import mmap

import numpy as np
import pytest
from backend.workloads import WORKLOADS
from harness import assert_equal, target_options, without_caches

import stridewise as sw
from stridewise import targets

PAGE = mmap.PAGESIZE
TARGETS = [name for name in ("cpu", "avx2") if targets.runs_here(name)]


def fenced(values, at_end):
    """A copy whose last byte, or first, is next to a page that kills the process when touched."""
    room = -(-values.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    for offset in (0, PAGE + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), PAGE, 0) == 0
    start = PAGE + (room - values.nbytes) * at_end
    array = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_reads_and_updates_stay_inside(name, dtype, target):
    function = WORKLOADS[name]
    compiled = sw.jit(function, strict=True, target=target)
    for shape in [(17, 19), (37, 67), (18, 131)]:
        values = np.random.default_rng(0).integers(0, 4, shape).astype(dtype)
        for at_end in (False, True):
            expected, array = values.copy(), fenced(values, at_end)
            assert_equal(compiled(array), function(expected), scale=10)
            np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize("name", WORKLOADS)
def test_kernels_for_vast_arrays_stay_inside(name):
    values = np.random.default_rng(0).integers(0, 4, (41, 1031)).astype("f4")
    with without_caches():
        found = sw.jit(WORKLOADS[name], strict=True)(fenced(values, at_end=True))
    assert_equal(found, WORKLOADS[name](values), scale=10)


def test_only_a_vast_result_bypasses_the_cache():
    def streams(length):
        program = sw.compile(lambda x: x + 1, sw.TensorSpec((length,), "float32"))
        return "!nontemporal" in program.source("llvm")

    assert streams(1 << 25) and not streams(1 << 20)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.parametrize("step", [1, -1, 2, 3, 23])
def test_stores_stay_inside_and_skip_the_gaps(step, dtype, target):
    copy = sw.jit(lambda out, x: np.add(x, 1, out=out), strict=True, target=target)
    for count in (1, 15, 33, 130):
        for at_end in (False, True):
            memory = fenced(np.zeros((count - 1) * abs(step) + 1, dtype), at_end)
            copy(memory[::step], np.ones(count, dtype))
            assert memory.sum(dtype=float) == memory[::step].sum(dtype=float) == 2 * count


def rolled_in_threes(x):
    return np.roll(x, 1, -1).reshape(len(x), -1, 3).sum(-1), np.roll(x, -1, -1).reshape(len(x), -1, 3).sum(-1)


def beside_its_halves(x):
    halves = x.view("i2")
    return x + halves[:, ::2] - halves[:, 1::2]


def masked_and_whole(x):
    return x - (np.pad(x[:, 5:], ((0, 0), (5, 0))) + x).sum(-1, keepdims=True)


def in_two_types(x):
    low = x.view("i2")[:, ::2]
    return x + low - (low + x).sum(-1, keepdims=True) * low


@pytest.mark.parametrize("target", [*TARGETS, "sm_80"])
@pytest.mark.parametrize("function", [rolled_in_threes, beside_its_halves, masked_and_whole, in_two_types])
def test_a_load_that_is_masked_or_of_another_size_stands_in_for_no_other(function, target):
    values = np.random.default_rng(0).integers(0, 1 << 20, (5, 99), "i4")
    compiled = sw.jit(function, strict=True, **target_options(target))
    for at_end in (False, True):
        assert_equal(compiled(fenced(values, at_end)), function(values))


def test_a_bad_index_reads_nothing():
    table = fenced(np.arange(100.0), True)
    for bad in (100, -101, 2**62):
        with pytest.raises(IndexError):
            sw.jit(lambda table, index: table[index] * 2, strict=True)(table, np.array([0, 99, bad] * 9))


def test_offsets_past_two_gigabytes():
    memory = np.frombuffer(mmap.mmap(-1, 5 << 30, mmap.MAP_PRIVATE | mmap.MAP_ANON), np.float32)
    far = memory.reshape(20, -1)[:, :40]
    far[...] = np.arange(800).reshape(20, 40)

    def function(x, rows):
        x += 1
        return x.T.copy(), x.sum(0), x[::-1, 3] * 2, x[rows, 5]

    rows = np.array([19, 0, 17] * 7)
    expected = function(far.copy(), rows)
    assert_equal(sw.jit(function, strict=True)(far, rows), expected)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_masked_loads_of_interleaved_elements_stay_inside(dtype):
    def shifted(points, line):
        return np.roll(points[:, 1:], 1, 0) + 1, np.pad(line[::2], 3) + 1, np.roll(line[::3], -2) + 1

    compiled, values = sw.jit(shifted, strict=True), np.arange(4 * 70).astype(dtype)
    for at_end in (False, True):
        args = fenced(values.reshape(70, 4), at_end), fenced(values[:277], at_end)
        assert_equal(compiled(*args), shifted(*args), exact=True)
