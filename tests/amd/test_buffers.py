"""The ends of buffers, and arrays too large for one, in the emulator with the hardware's bounds checks."""

import mmap
import os
import random

import numpy as np
import pytest
from amd.handmade import TARGETS, tail_load
from harness import assert_equal, assert_same
from programs import check_random_program

import stridewise as sw
from stridewise import emulator
from stridewise.codegen import amdgpu
from stridewise.ir.dtypes import F16
from stridewise.lower import masks, memory
from stridewise.runtime.gpu import driver
from stridewise.schedule import operands

LONG = bool(os.environ.get("STRIDEWISE_LONG_TESTS"))

pytestmark = pytest.mark.parametrize(
    "target", TARGETS if LONG else TARGETS[:1]
)  # Their accesses are the same.


@pytest.fixture
def mutate(monkeypatch, tmp_path):
    """Changes the compiler, with caches that hold no kernel from before and keep none for later."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    driver.kernel.cache_clear()
    yield monkeypatch.setattr
    driver.kernel.cache_clear()


def counting(count, dtype):
    return (np.arange(count) % 100 + 1).astype(dtype)


def four_of_seven(target):
    source, result = counting(7, np.float16), np.full(4, np.nan, np.float16)
    words = [source.ctypes.data, source.nbytes, result.ctypes.data, result.nbytes, 4, 3]
    regions = [emulator.Region(x.ctypes.data, x.nbytes, "an array") for x in (source, result)]
    module = emulator.AmdModule(tail_load(target, F16), target)
    module.launch("kernel", 1, 1, 0, 1, [np.array(words, np.uint64).tobytes()], regions)
    return result.tolist()


def test_the_guard_keeps_the_seventh_of_seven_float16_values(target, mutate):
    assert four_of_seven(target) == [5, 6, 7, 0]
    mutate(masks, "_straddles", lambda *args: None)
    assert four_of_seven(target) == [5, 6, 0, 0]


def test_a_compiled_function_needs_the_guard(target, mutate):
    mutate(masks, "_straddles", lambda *args: None)
    negate = sw.jit(np.negative, target=target, emulate=True, strict=True)
    assert negate(counting(7, np.float16)).tolist() == [-1, -2, -3, -4, -5, -6, 0]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "float64"])
def test_every_ragged_end_keeps_its_elements(target, dtype):
    def function(x):
        return x[::-1].copy(), np.maximum(x, x), x.min(), x.astype(np.float64)

    for count in range(13, 22):
        assert_same(function, counting(count, dtype), target=target, exact=True)


VIEWS = {
    "offset": lambda x: x[3:, 2:],
    "odd offset": lambda x: x[:, 1:],
    "rows reversed": lambda x: x[::-1, :37],
    "reversed": lambda x: x[::-1, 37::-1],
    "pairs": lambda x: x[:, 1::2],
    "broadcast": lambda x: np.broadcast_to(x[-1, 2:-1], (5, 37)),
}


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_from_their_lowest_byte_to_their_highest(target, view, dtype):
    x = VIEWS[view](counting(9 * 40, dtype).reshape(9, 40))
    assert_same(lambda x: (x + 1, x.max(1)), x, target=target, exact=True)


def starting_early(x):
    return np.pad(x, (3, 0)) * 2, x[::-1] * 2


def test_vectors_that_start_before_their_array_keep_their_elements(target):
    assert_same(starting_early, counting(30, np.float32), target=target, exact=True)


def test_they_would_not_as_one_load(target, mutate):
    mutate(memory, "_may_start_early", lambda *args: False)
    x = counting(30, np.float32)
    found = sw.jit(starting_early, target=target, emulate=True, strict=True)(x)
    assert not any(map(np.array_equal, found, starting_early(x)))


def test_a_masked_store_leaves_its_neighbours(target):
    def update(x):
        x[:, :13] += 1
        x[:, 14::2] *= 2

    for dtype in ("int8", "float16", "float32"):
        assert_same(update, counting(6 * 32, dtype).reshape(6, 32), target=target, exact=True)


def spread(dtype, pitch, rows=9, columns=75):
    """Short rows that lie `pitch` bytes apart, in memory that costs nothing until it is touched."""
    size = np.dtype(dtype).itemsize
    pages = mmap.mmap(-1, rows * pitch, mmap.MAP_PRIVATE | mmap.MAP_ANON)
    array = np.ndarray((rows, columns), dtype, pages, 0, (pitch, size))
    array[...] = counting(array.size, dtype).reshape(array.shape)
    return array


def far_reaching(x, rows):
    x[:, 1:] += 1
    return x * 2, x.T.copy(), x.max(0), x.max(1), x[::-1, 3] * 2, x[rows, 5], np.pad(x, 1)[1:] * 2


@pytest.mark.parametrize(
    ("dtype", "pitch", "step"),
    [("float16", 2**29 - 4, 1), ("float32", 2**29 - 4, -1), ("int8", 2**29 - 12, 1)],
)
def test_arrays_of_four_gigabytes_and_more(target, dtype, pitch, step):
    """Rows cross the 2 and 4 GiB marks. The last array is just small enough for one descriptor."""
    x, rows = spread(dtype, pitch)[::step], np.array([8, 0, 4, 7] * 5)
    plain = x.copy()
    expected = far_reaching(plain, rows)
    assert_equal(
        sw.jit(far_reaching, target=target, emulate=True, strict=True)(x, rows), expected, exact=True
    )
    np.testing.assert_array_equal(x, plain)


def test_one_descriptor_would_lose_most_of_such_an_array(target, mutate):
    mutate(operands, "MAX_BUFFER_BYTES", 2**48)
    x = spread("float32", 2**29 + 4096)
    assert not sw.jit(np.negative, target=target, emulate=True, strict=True)(x)[1:8].any()


def test_random_programs_with_a_descriptor_for_every_few_bytes(target, mutate):
    mutate(operands, "MAX_BUFFER_BYTES", 64)
    mutate(amdgpu, "MAX_BUFFER_BYTES", 64)
    mutate(amdgpu, "_WINDOW", 32)
    for seed in range(200 if LONG else 8):
        check_random_program(random.Random(seed), 4, target)
