"""`sw.jit` and `sw.compile` on functions of PyTorch tensors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import stridewise as sw
from stridewise.pytorch import jit as torch_jit

SCALE = 2.0


@pytest.fixture
def traces(monkeypatch):
    calls, compile_call = [], torch_jit.compile_call
    monkeypatch.setattr(torch_jit, "compile_call", lambda *args: calls.append(1) or compile_call(*args))
    return calls


def same(function, *args, **kwargs):
    got, want = sw.jit(function, strict=True)(*args, **kwargs), function(*args, **kwargs)
    torch.testing.assert_close(got, want, check_stride=True)
    return got


def test_values_layouts_and_containers():
    def function(batch, *, eps):
        x = batch["x"].t()
        normed = F.layer_norm(x + batch["bias"], x.shape[-1:], eps=eps)
        return {"y": torch.tanh(normed) * SCALE, "rest": (x.sum(0, dtype=torch.float64), x * 2)}

    got = same(function, {"x": torch.randn(33, 20), "bias": torch.randn(33)}, eps=1e-3)
    assert type(got["y"]) is torch.Tensor


def test_gradients_flow():
    def loss(x, w):
        return F.cross_entropy(F.gelu(x) @ w, torch.arange(len(x)) % 5)

    x, w = torch.randn(9, 20, requires_grad=True), torch.randn(20, 5, requires_grad=True)
    jitted = sw.jit(loss, strict=True)
    for _ in range(2):
        torch.testing.assert_close(*(torch.autograd.grad(f(x, w), (x, w)) for f in (jitted, loss)))
    with torch.no_grad():
        assert not jitted(x, w).requires_grad
    assert jitted(x, w).requires_grad


def test_a_module_and_its_updated_weights():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
    jitted, x = sw.jit(lambda x: model(x), strict=True), torch.randn(4, 8)
    for _ in range(2):
        torch.testing.assert_close(jitted(x), model(x))
        model[0].weight = torch.nn.Parameter(torch.randn(16, 8))
    jitted(x).square().sum().backward()
    assert model[0].weight.grad is not None


def test_mutation_bumps_versions_and_views_stay_views():
    def step(p, g):
        p.sub_(g * 0.5)

    p, g, jitted = torch.ones(40), torch.ones(40), sw.jit(step, strict=True)
    jitted(p, g)
    version = p._version
    assert jitted(p, g) is None
    assert not p.any() and p._version > version and g._version == 0
    assert sw.jit(lambda x: x[1:].t(), strict=True)(x := torch.ones(3, 4))._base is x


def test_arguments_that_come_to_overlap():
    def function(a, b):
        a.add_(1)
        return b * 2

    jitted, shared = sw.jit(function), torch.zeros(30)
    assert not jitted(torch.zeros(20), torch.zeros(20)).any()
    with pytest.warns(sw.FallbackWarning, match="share a storage"):
        assert jitted(shared[:20], shared[10:]).sum() == 20


def test_storages_that_come_to_overlap():
    jitted, shared = sw.jit(lambda a, b: a.add_(1) * 0 + b), torch.zeros(30).numpy()
    assert not jitted(torch.zeros(20), torch.zeros(20)).any()
    with pytest.warns(sw.FallbackWarning, match="overlap"):
        assert jitted(torch.from_numpy(shared[:20]), torch.from_numpy(shared[10:])).sum() == 10


def test_as_strided_follows_the_storage_offset():
    jitted, pool = sw.jit(lambda x: x.as_strided((4,), (2,), 6) + 0, strict=True), torch.arange(40.0)
    for start in (0, 3, 0):
        assert jitted(pool[start:][:20]).tolist() == [6, 8, 10, 12]


def test_modes_see_every_op():
    jitted, x = sw.jit(lambda x: (x.sin(), torch.ones(3))), torch.zeros(5)
    assert jitted(x)[1].is_cpu
    with torch.device("meta"):
        assert jitted(x)[1].is_meta
    with pytest.warns(sw.FallbackWarning, match="mode"):
        recorded = make_fx(lambda x: jitted(x))(x)
    torch.testing.assert_close(recorded(x + 1)[0], (x + 1).sin())


@pytest.mark.parametrize("sparse_input", [False, True])
def test_sparse_tensors_run_plainly(sparse_input):
    x = torch.eye(3)
    with pytest.warns(sw.FallbackWarning):
        got = sw.jit(lambda x: (x * 2).to_sparse())(x.to_sparse() if sparse_input else x)
    assert torch.equal(got.to_dense(), x * 2)


def test_threads_that_trace_at_once_leave_pytorch_as_it_was():
    model, call = torch.nn.Linear(8, 8), torch.nn.Module.__call__
    jitted, batches = sw.jit(lambda x: model(x).softmax(-1)), [torch.randn(4 + k, 8) for k in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(jitted, batches))
    torch.testing.assert_close(results, [model(x).softmax(-1) for x in batches])
    assert torch.nn.Module.__call__ is call and not torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def test_floats_vary_without_tracing_and_globals_are_seen(traces, monkeypatch):
    jitted, x = sw.jit(lambda x, rate: (1 - rate) * x / rate + SCALE, strict=True), torch.randn(50)
    for rate in (0.1, 0.2, 0.7):
        assert torch.equal(jitted(x, rate), (1 - rate) * x / rate + 2.0)
    assert len(traces) == 1
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    torch.testing.assert_close(jitted(x, 0.5), x + 5)


def test_layouts_dtypes_and_modes_each_get_their_variant(traces):
    function = lambda x: (x @ x.t()).relu() + 1  # noqa: E731
    jitted, x = sw.jit(function, strict=True), torch.randn(12, 12)
    for _ in range(2):
        for given in (x, x.t(), x.double(), x[:5]):
            torch.testing.assert_close(jitted(given), function(given))
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(jitted(x), function(x))
        with torch.inference_mode():
            torch.testing.assert_close(jitted(x), function(x))
    assert len(traces) == 6


def test_random_draws_are_fresh_and_follow_the_seed():
    jitted, x = sw.jit(lambda x: F.dropout(x, 0.5), strict=True), torch.ones(1000)
    torch.manual_seed(0)
    first, second = jitted(x), jitted(x)
    torch.manual_seed(0)
    assert torch.equal(jitted(x), first) and not torch.equal(first, second)


def test_errors_are_eagers():
    jitted = sw.jit(lambda x, index: x[index] + 1)
    jitted(torch.ones(5), torch.tensor([1, 4]))
    with pytest.raises(IndexError):
        jitted(torch.ones(5), torch.tensor([1, 5]))
    with pytest.raises(RuntimeError, match="must match"):
        sw.jit(lambda a, b: a + b)(torch.ones(3), torch.ones(4))


def tag(x):
    x.tag = 1
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.sum().item(),
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x[x > 0],
        lambda x: x + x.grad,
        tag,
    ],
)
def test_what_can_not_be_traced_runs_plainly(function):
    x = torch.randn(6)
    x.grad = torch.ones(6)
    with pytest.warns(sw.FallbackWarning):
        got = sw.jit(function)(x)
    torch.testing.assert_close(got, function(x))


def test_compile():
    x = torch.randn(30, 40)
    program = sw.compile(lambda x: x.softmax(-1), x, outputs=[sw.TensorSpec((30, 40), "float32", (48, 1))])
    assert [kernel.loads for kernel in program.kernels] == [{"x": "vector"}]
    assert program(x).stride() == (48, 1)
    torch.testing.assert_close(program(x), x.softmax(-1))
    with pytest.raises(sw.LayoutError):
        program(x[1:])


def test_pooled_results_are_ordinary_and_never_reused_while_reachable():
    jitted, x = sw.jit(lambda x, k: x + k, strict=True), torch.zeros(300_000)
    address = jitted(x, 1.0).data_ptr()
    view = jitted(x, 2.0)[:5]
    assert view.data_ptr() == address
    storage, array = jitted(x, 3.0).untyped_storage(), jitted(x, 4.0).numpy()
    last = jitted(x, 5.0)
    assert (view[0], torch.empty(0).set_(storage)[0], array[0], last._version) == (2, 3, 4, 0)
    assert last.resize_(400_000)[:300_000].eq(5).all()


def test_numpy_functions_of_numbers():
    def function(x, base):
        return np.log(base) * x.reshape(np.prod(x.shape)) / np.sqrt(x.size(-1))

    same(function, torch.randn(3, 5), 100.0)


def test_a_custom_gradient_runs_plainly():
    class Straight(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.sign()), staticmethod(lambda _, grad: grad)

    x = torch.randn(4, requires_grad=True)
    with pytest.warns(sw.FallbackWarning, match="test_jit_on_tensors.*autograd.Function"):
        sw.jit(lambda x: Straight.apply(x) * 3)(x).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_a_numpy_array_beside_tensors_runs_plainly():
    with pytest.warns(sw.FallbackWarning, match="it hands a, a NumPy array"):
        assert sw.jit(lambda x, a: x * torch.from_numpy(a))(torch.ones(2), np.full(2, 3.0)).tolist() == [3, 3]


def test_a_storage_from_inference_mode_serves_an_ordinary_tensor():
    double, x = sw.jit(lambda x: x * 2), torch.ones(200_003)
    with torch.inference_mode():
        address = double(x).data_ptr()
    reused = double(x)
    assert reused.data_ptr() == address and not reused.is_inference() and reused._version == 0
    (reused.requires_grad_() * 3).sum().backward()
    assert reused.grad[0] == 3
