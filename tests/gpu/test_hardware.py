"""What only a real NVIDIA GPU can tell. `make test-gpu` runs it, and TestKernels under compute-sanitizer."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise import targets
from stridewise.schedule.matmul import tilings

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or bool(torch.version.hip), reason="it needs an NVIDIA GPU"
)

jit = functools.partial(sw.jit, strict=True)
backend = functools.partial(torch.compile, backend="stridewise", fullgraph=True, options={"strict": True})

KERNELS = {  # A function, and the shapes of its arguments.
    "ragged": (lambda a, b: a * b + 1, (1003,), (1003,)),
    "tiles": (lambda a, b: a + b, (300, 1024), (300, 1024)),
    "broadcast": (lambda x, bias: F.gelu(x + bias), (130, 520), (520,)),
    "transposed": (lambda a, b: a + b.T, (200, 328), (328, 200)),
    "stencil": (lambda u: u[2:, 1:-1] + u[:-2, 1:-1] - u[1:-1, 2:], (67, 259)),
    "short rows": (lambda x: F.normalize(x, dim=-1), (1000, 3)),
    "rows": (lambda x, w: F.layer_norm(x, w.shape, w), (70, 1280), (1280,)),
    "rows in shared memory": (lambda x: x.log_softmax(-1), (5, 20_000)),
    "rows across a cluster": (lambda x: x.log_softmax(-1), (3, 1 << 18)),
    "columns": (lambda x: x.mean(0), (3000, 200)),
    "rows and columns": (lambda x: (x.mean(0), x.mean(1)), (700, 512)),
    "whole array": (lambda x: x.square().mean(), (300_001,)),
    "scan": (lambda x: x.cumsum(-1), (9, 300)),
}


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to("cuda", dtype)


def whole(*shape, dtype):
    """Small whole numbers, which any order of summation adds exactly."""
    return normal(*shape).round().to(dtype)


def generated(function, *args, target):
    """A program whose products are ours, though a GPU's default is cuBLAS."""
    best = targets.for_compute_capability(*torch.cuda.get_device_capability())
    if target not in ("sm_80", best):
        pytest.skip(f"this GPU can't run {target}")
    program = sw.compile(function, *args, target=target, strict=True)
    assert [kernel.template for kernel in program.kernels] == ["matmul"]
    return program


def layer(a, b, bias, residual):
    return (a @ b + bias).relu() + residual


def assert_exact(function, *args, target):
    """Several times, since a race may be lost only now and then."""
    program, expected = generated(function, *args, target=target), function(*(x.double() for x in args))
    for _ in range(3):
        assert torch.equal(program(*args), expected.to(args[0].dtype))


def centred(x):
    return x - x.mean()


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class TestKernels:
    @pytest.mark.parametrize("tma", ["never", "always"])
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("name", KERNELS)
    def test_against_float64(self, name, dtype, tma):
        function, *shapes = KERNELS[name]
        args = [normal(*shape, dtype=dtype) for shape in shapes]
        jitted, tolerance = jit(function, tma=tma), 1e-4 if dtype is torch.float32 else 2e-2
        found, expected = jitted(*args), function(*(x.double() for x in args))
        assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
        assert_close(jitted(*args), found, rtol=0, atol=0)

    @pytest.mark.parametrize("tma", ["never", "always"])
    def test_every_alignment(self, tma):
        memory, jitted = normal(64 * 256 + 4), jit(lambda x: x * 3, tma=tma)
        for start in range(5):
            x = memory[start : start + 64 * 256].view(64, 256)
            assert torch.equal(jitted(x), x * 3)

    @pytest.mark.parametrize("majors", ["KK", "KN", "MK", "MN"])
    @pytest.mark.parametrize(
        ("target", "tiling"),
        [*(("sm_80", t) for t in tilings._FOR_WARPS), *(("sm_90a", t) for t in tilings._FOR_WARPGROUPS)],
        ids=str,
    )
    def test_every_tiling_of_a_product(self, target, tiling, majors, prefer):
        """Ragged, and with several tasks for each block of a persistent kernel."""
        prefer(tiling)
        data, (rows, depth, columns) = functools.partial(whole, dtype=torch.float16), (3080, 520, 4104)
        a = data(rows, depth) if majors[0] == "K" else data(depth, rows).T
        b = data(columns, depth).T if majors[1] == "K" else data(depth, columns)
        assert_exact(layer, a, b, data(columns), data(rows, columns), target=target)

    @pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100", "sm_120"])
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_products_of_awkward_operands(self, dtype, target):
        data = functools.partial(whole, dtype=dtype)
        a, b, bias, residual = data(3, 200, 40), data(3, 40, 264), data(264), data(3, 200, 264)
        assert_exact(layer, a, b[:1].expand(3, -1, -1), bias, residual[0], target=target)
        assert_exact(layer, a[..., :37], b[:, :37], bias, data(3, 200, 265)[..., :264], target=target)
        assert_exact(layer, data(37, 39), data(39, 90)[:, ::2], data(45), data(45, 37).T, target=target)
        assert_exact(layer, data(8001)[1:].view(200, 40), b[0], bias, residual[0], target=target)
        assert_exact(lambda x, gate, up: (x @ gate).relu() * (x @ up), a[0], b[0], b[1], target=target)

    def test_tma_spares_the_elements_after_a_ragged_row(self):
        x, out = normal(8, 1024), torch.zeros(8, 1024, device="cuda")
        jit(lambda x, out: out.copy_(x * 2), tma="always")(x[:, :1001], out[:, :1001])
        assert torch.equal(out, F.pad(x[:, :1001] * 2, (0, 23)))

    def test_code_for_an_older_gpu(self):
        x = normal(40, 1000)
        assert_close(jit(lambda x: x.softmax(-1), target="sm_80")(x), x.softmax(-1))

    def test_the_next_call_raises_a_bad_index(self):
        x, jitted = normal(10), jit(lambda x, index: x[index] * 2)
        good, bad = (torch.tensor([3, last], device="cuda") for last in (9, 10**9))
        with pytest.raises(IndexError):
            jitted(x, bad)
            torch.cuda.synchronize()
            jitted(x, good)
        torch.cuda.synchronize()
        assert torch.equal(jitted(x, good), x[good] * 2)


class TestStreams:
    def test_it_queues_on_the_current_stream_and_does_not_wait(self):
        x, jitted, stream = normal(100_000), jit(centred), torch.cuda.Stream()
        expected = centred(x * 2)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            jitted(x.mul_(1))  # Loading a kernel may wait, and so may the allocator's first request.
            stream.synchronize()
            torch.cuda._sleep(1 << 30)
            found = jitted(x.mul_(2))
            assert not stream.query()
        stream.synchronize()
        assert_close(found, expected)

    @pytest.mark.parametrize("wrap", [functools.partial(jit, tma="always"), backend], ids=["jit", "backend"])
    def test_cuda_graphs(self, wrap):
        x, graph = normal(256, 1024), torch.cuda.CUDAGraph()
        fast = wrap(lambda x: (centred(x), F.dropout(x, 0.5)))
        fast(x)
        with torch.cuda.graph(graph):
            found, dropped = fast(x)
        masks = []
        for _ in range(2):
            x.mul_(2)
            graph.replay()
            assert_close(found, centred(x))
            masks.append(dropped != 0)
        assert 0.45 < (masks[0] == masks[1]).float().mean() < 0.55

    def test_a_thread_that_has_no_context(self):
        x, jitted = normal(1000), jit(centred)
        jitted(x)
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(jitted, x).result(), centred(x))

    def test_memory_is_pytorchs_and_is_returned(self):
        x, jitted = normal(1 << 20), jit(centred)
        jitted(x)
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        result = jitted(x)
        assert torch.cuda.memory_stats()["requested_bytes.all.current"] - before == result.nbytes


class TestPytorch:
    def test_training_with_changing_sizes(self):
        layers = torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.LayerNorm(96)
        model = torch.nn.Sequential(*layers).to("cuda")
        fast = backend(model, dynamic=True)
        for rows in (10, 300):
            x, weights = normal(rows, 64), list(model.parameters())
            found, expected = (torch.autograd.grad(f(x).sin().mean(), weights) for f in (fast, model))
            assert_close(found, expected)

    @pytest.mark.parametrize("training", [False, True])
    def test_ops_that_save_other_results_than_on_a_cpu(self, training):
        layers = torch.nn.BatchNorm1d(32), torch.nn.RMSNorm(32), torch.nn.LogSigmoid()
        model, x = torch.nn.Sequential(*layers).to("cuda").train(training), normal(50, 32).requires_grad_()
        found, expected = (torch.autograd.grad(f(x).sin().sum(), x) for f in (backend(model), model))
        assert_close(found, expected, rtol=1e-4, atol=1e-4)

    def test_checkpointed_attention_and_dropout(self):
        def block(x):
            return F.dropout(F.scaled_dot_product_attention(x, x, x), 0.5)

        def f(x, scale):
            return checkpoint(lambda x, scale: block(x) * scale, x, scale, use_reentrant=False)

        x, scale = normal(2, 4, 64, 32).requires_grad_(), torch.ones(2, 4, 64, 32, device="cuda")
        result = torch.compile(f, backend="stridewise", fullgraph=True)(x, scale.requires_grad_())
        result.sum().backward()
        assert_close(scale.grad, result.detach())  # So the backward pass has drawn the same mask.

    @pytest.mark.parametrize("wrap", [jit, backend], ids=["jit", "backend"])
    def test_numbers_and_host_scalars(self, wrap):
        def f(x, rate, scale):
            return x * rate + (scale + 1), scale * 2

        x, fast = normal(100), wrap(f)
        for rate in (0.1, 0.2, 0.3):
            assert_close(fast(x, rate, torch.tensor(rate)), f(x, rate, torch.tensor(rate)))

    def test_mixed_devices(self):
        with pytest.raises(RuntimeError, match="device"):
            sw.jit(lambda a, b: a + b)(normal(4), torch.ones(4))

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
    def test_a_device_that_is_not_current(self):
        x = normal(5000).to("cuda:1")
        assert_close(jit(centred)(x), centred(x))
        assert torch.cuda.current_device() == 0


class TestCupy:
    @pytest.fixture
    def cp(self):
        return pytest.importorskip("cupy", minversion="14")

    def test_against_cupy(self, cp):
        def f(x, w, index):
            h = cp.tanh(x @ w) + np.exp(x[:, :8]) * cp.arange(8, dtype=cp.float32)
            return cp.sort(h, axis=0).T, x.T * 2, x.sum(), x[index], x[1, 2]

        x, w = (cp.random.default_rng(0).standard_normal(s, dtype=cp.float32) for s in ((30, 20), (20, 8)))
        args = x, w, cp.asarray([1, 31, -2])
        for found, expected in zip(jit(f)(*args), f(*args), strict=True):
            assert (type(found), found.dtype, found.strides) == (cp.ndarray, expected.dtype, expected.strides)
            cp.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)

    def test_capture_on_its_current_stream(self, cp):
        def double(x):
            x *= 2

        jitted = jit(double)
        with cp.cuda.Stream(non_blocking=True) as stream:
            x = cp.ones(1000)
            jitted(x)
            stream.begin_capture()
            jitted(x)
            graph = stream.end_capture()
            for _ in range(3):
                graph.launch(stream)
            assert (x.get() == 16).all()
