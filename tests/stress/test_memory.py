"""Nothing leaks, nothing that is referenced is reused, and a failed allocation is only an exception."""

import gc
import pickle
import resource
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from stress.children import LONG, linux, long, run

import stridewise as sw
from stridewise.codegen import machine
from stridewise.dispatch import cases, jitted
from stridewise.ir.index import positions
from stridewise.runtime import kernels

SIZE = 1 << 18  # Large enough for both pools.


def objects():
    gc.collect()
    return sys.getallocatedblocks()


def busy(x, index):
    """It has several results, a view, a temporary, a library call and a check."""
    y = (x - x.mean(0)).sum(1)
    return y[::2], y[y.argsort()], x[index]


def through_the_backend(function):
    return torch.compile(function, backend="stridewise", fullgraph=True)


@pytest.mark.parametrize(("xp", "compiled"), [(np, sw.jit), (torch, sw.jit), (torch, through_the_backend)])
def test_calls_leave_nothing_behind(xp, compiled):
    function, x, good, bad = compiled(busy), xp.ones((20, 30)), xp.asarray([1]), xp.asarray([99])

    def call(times):
        for _ in range(times):
            function(x, good)
        for _ in range(times // 20):
            with pytest.raises(IndexError):
                function(x, bad)
        return objects(), [sys.getrefcount(each) for each in (x, good, bad, np.dtype(float))]

    (blocks, references), times = call(100), 1_000_000 if LONG else 6000
    later_blocks, later_references = call(times)
    assert later_blocks - blocks < 200 and later_references == references


def with_a_dynamic_axis(function):
    return sw.compile(function, sw.TensorSpec((None,), "float64"))


def objects_kept_for_each_shape(xp, compiled, count):
    """In a second round of shapes, since the first fills the caches."""
    function, x = compiled(lambda x: (x - x.mean())[1:]), xp.ones(1 << 16, dtype=xp.float64)
    seen = []
    for start in (20_000, 20_000 + count):
        assert not any(function(x[:size]).any() for size in range(start, start + count))
        positions.cache_clear()  # It is bounded, but a short round does not fill it.
        seen.append(objects())
    return (seen[1] - seen[0]) / count


@pytest.mark.parametrize(
    ("xp", "compiled"),
    [
        pytest.param(np, sw.jit, marks=long),
        (np, with_a_dynamic_axis),
        (torch, with_a_dynamic_axis),
        (torch, through_the_backend),
    ],
)
def test_distinct_shapes_leave_nothing_behind(xp, compiled):
    assert objects_kept_for_each_shape(xp, compiled, cases.MAX_LAYOUTS * (10 if LONG else 1)) < 0.5


def test_tracing_tensors_leaves_nothing_in_pytorchs_caches(monkeypatch, caplog):
    caplog.set_level("INFO", "torch.__trace")  # pytest would keep its records.
    monkeypatch.setattr(jitted, "MAX_LAYOUTS", 4)
    assert objects_kept_for_each_shape(torch, sw.jit, 1000 if LONG else 40) < 10


def test_code_is_unloaded_with_its_last_user():
    x = np.ones(20)
    kept = sw.jit(lambda x: x * x)
    kept(x), sw.jit(lambda x: x - x)(x)
    loaded = len(machine._engines)
    kernels.load.cache_clear()
    gc.collect()
    assert sw.jit(lambda x: x + x)(x).sum() == 40
    assert len(machine._engines) <= loaded and kept(x).sum() == 20


def test_a_function_keeps_neither_arguments_nor_results():
    function, x = sw.jit(lambda x: x + 1), np.ones(SIZE)
    references = [weakref.ref(x), weakref.ref(function(x))]
    del x
    assert [reference() for reference in references] == [None, None]


# Each gives something that refers to a result's memory, and a way to read through it.
ARRAY_HOLDERS = {
    "view": (lambda r: r[5:].T.reshape(-1), np.asarray),
    "memoryview": (memoryview, np.asarray),
    "buffer": (lambda r: pickle.PickleBuffer(r), lambda held: np.frombuffer(held, "f")),
    "flat": (lambda r: r.flat, np.asarray),
    "capsule": (lambda r: r.__dlpack__(), torch.from_dlpack),
    "from_dlpack": (np.from_dlpack, np.asarray),
    "from_numpy": (lambda r: torch.from_numpy(r)[5:], np.asarray),
    "compiled view": (sw.jit(lambda r: r[5:]), np.asarray),
}
TENSOR_HOLDERS = {
    "view": (lambda r: r[5:].view(1, -1), np.asarray),
    "detach": (lambda r: r.detach(), np.asarray),
    "storage": (lambda r: r.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "numpy": (lambda r: memoryview(r.numpy()), np.asarray),
    "capsule": (lambda r: r.__dlpack__(), torch.from_dlpack),
    "from_dlpack": (np.from_dlpack, np.asarray),
    "autograd": (lambda r: torch.ones(1, requires_grad=True) * r, lambda held: held.grad_fn._saved_other),
    "lazy clone": (lambda r: r._lazy_clone(), np.asarray),
    "shared memory": (lambda r: r.share_memory_(), np.asarray),
}


@pytest.mark.parametrize(("xp", "holders"), [(np, ARRAY_HOLDERS), (torch, TENSOR_HOLDERS)])
def test_a_result_is_not_reused_while_anything_refers_to_it(xp, holders):
    function, ones = sw.jit(lambda x: x + x, strict=True), xp.ones(SIZE, dtype=xp.float32)
    for name, (hold, read) in holders.items():
        held = hold(function(ones))
        others = [function(ones * 0) for _ in range(5)]
        assert (read(held) == 2).all() and not any(other.any() for other in others), name


@pytest.mark.parametrize("extent", [1 << 25, 1 << 30, 1 << 31, 1 << 32])
@pytest.mark.parametrize("kind", ["result", "temporary", "dynamic"])
def test_an_impossible_array_raises_what_numpy_raises(extent, kind):
    def outer(x):
        table = x[:, None] * x
        return table.cumsum(0).cumsum(1)[-1] if kind == "temporary" else table

    x = np.broadcast_to(np.float64(1), extent)
    with pytest.raises((MemoryError, ValueError)):
        outer(x)
    with pytest.raises((MemoryError, ValueError)):
        if kind == "dynamic":
            sw.compile(outer, sw.TensorSpec((None,), "float64", strides=(0,)))(x)
        else:
            sw.jit(outer)(x)


@pytest.mark.parametrize("extent", [1 << 25, 1 << 31, 1 << 32])
@pytest.mark.parametrize("compiled", [sw.jit, through_the_backend])
def test_an_impossible_tensor_raises_what_pytorch_raises(extent, compiled):
    def outer(x):
        return x[:, None] * x

    torch.compiler.reset()
    function, x = compiled(outer), torch.ones(1, dtype=torch.float64).expand(extent)
    for each in (outer, function):
        with pytest.raises(RuntimeError, match=r"allocate|overflow"):
            each(x)


def test_temporaries_whose_sizes_add_up_to_nothing_in_64_bits():
    def function(x):
        tables = [(x[:, None] * x + k).cumsum(0) for k in range(4)]
        return sum(table[0] + table[-1] for table in tables)

    with pytest.raises(MemoryError):
        sw.jit(lambda x: function(x)[:5], strict=True)(np.broadcast_to(np.float32(1), 1 << 30))


def address_space():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[0]) * resource.getpagesize()


def limit_address_space(size):
    resource.setrlimit(resource.RLIMIT_AS, (size, resource.getrlimit(resource.RLIMIT_AS)[1]))


def run_out_of_memory(library):
    def update(begun, total, x):
        begun += 1
        parts = [x + k for k in range(4)]
        total += 1
        return parts

    xp, error = {"numpy": (np, MemoryError), "torch": (torch, RuntimeError)}[library]
    torch.set_num_threads(1)  # A thread's stack would count.
    begun, total, x = xp.zeros(3), xp.zeros(3), xp.broadcast_to(xp.ones(1, dtype=xp.float64), (5 << 20,))
    program = sw.compile(update, begun, total, x)
    stacked = sw.compile(lambda x: xp.stack([x, -x] * 2), x)
    used = address_space()
    limit_address_space(used + 5 * x.nbytes // 2)
    for _ in range(3):
        with pytest.raises(error):
            program(begun, total, x)
    assert xp is torch or not begun.any()  # On tensors it may get as far as the plain function would.
    limit_address_space(used + 5 * x.nbytes)  # Too little, if those leaked.
    assert [part[-1] for part in program(begun, total, x)] == [1, 2, 3, 4] and total.tolist() == [1, 1, 1]
    assert stacked(x)[:, -1].tolist() == [1, -1, 1, -1]  # It needs what the pool has kept of those.


@linux
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_failed_allocation_changes_nothing(library):
    run(run_out_of_memory, library, NUM_THREADS=1)


def test_tracemalloc_sees_results_as_it_sees_numpys_own():
    def traced():
        domain = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return [trace.size for trace in tracemalloc.take_snapshot().filter_traces([domain]).traces]

    function, x = sw.jit(lambda x: x - x.mean()), np.ones(SIZE)  # It has a temporary.
    function(x)
    tracemalloc.start()
    try:
        result = function(x)
        assert traced() == [x.nbytes]
        result.resize(10, refcheck=False)
        assert traced() == [80]
        del result
        assert traced() == []
    finally:
        tracemalloc.stop()
