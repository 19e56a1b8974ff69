"""Random PyTorch programs over random layouts, forward and backward."""

import copy
import warnings

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F
from growth import Dialect, Line, Lines, grow, random_arrays, random_slices
from harness import target_options
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch_harness import assert_close, observe, tensors

import stridewise as sw
from stridewise.ir.layout import overlapping_axis
from stridewise.options import Options
from stridewise.pytorch.compiled import compile_aten

FLOATS = ["float32", "float32", "float64"]
DTYPES = [
    *FLOATS * 3,
    "float16",
    "bfloat16",
    "bfloat16",
    "int64",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint8",
    "bool",
]
NUMBERS = [2, -3, 0, 2.0, 0.25, True]
PAD_MODES = ["constant", "constant", "replicate", "reflect"]
ACTIVATIONS = ["gelu", "silu", "elu", "softplus", "mish", "hardswish", "logsigmoid"]
ROUTES = {"aten": 60, "jit": 35, "dynamo": 3, "dynamo dynamic": 2}
NAMESPACE = {"torch": torch, "F": F}


class TorchLines(Lines):
    @property
    def index(self):
        return f"({self.b}.long() % {self.a}.shape[{self.axis}])"

    def pointwise(self):
        rng, a, b, c, n = self.rng, self.a, self.b, self.c, self.number
        dtype, compare = rng.choice(DTYPES), rng.choice(["<", "<=", "==", "!=", ">"])
        unary = (
            "abs neg sign square floor ceil round trunc isnan isfinite logical_not bitwise_not relu detach"
        )
        arithmetic = [
            f"{a} {rng.choice('+-*')} {b}",
            f"{a} {rng.choice('+-*')} {b}",
            f"{a} / ({b}.abs() + 1)",
            f"{n} {rng.choice(['+', '-', '*', compare])} {a}",
            f"{a} {rng.choice(['+', '*', '&', compare])} {n}",
            f"{a} {rng.choice(['&', '|', '^', compare])} {b}",
            f"torch.{rng.choice(unary.split())}({a})",
            f"torch.where({a} {compare} {b}, {c}, {n})",
            f"{a}.masked_fill({b} > 0, {n})",
            f"torch.{rng.choice(['maximum', 'minimum', 'fmax'])}({a}, {b})",
            rng.choice([f"{a}.clamp(-2, 3)", f"F.leaky_relu({a}, 0.5)", f"{a}.nan_to_num(1, 2, -3)"]),
            f"{a} + torch.arange({a}.shape[-1]) % 5",
        ]
        steps = [f"{a} {rng.choice(['//', '%'])} 3", f"torch.fmod({a}, 3)"]
        return [
            *(Line(f"{self.new} = {x}", f"rounds_nothing({x!r})") for x in arithmetic),
            *self.defining(steps, f"small({a}) and adds_exactly({a!r})"),
            *self.defining([f"{a}.to(torch.{dtype})"], f"fits({a}, '{dtype}')"),
            *self.sums([f"torch.addcmul({a}, {b}, {c})", f"torch.add({a}, {b}, alpha=2)"]),
        ]

    def folds(self):
        rng, a, b, axis, axes = self.rng, self.a, self.b, self.axis, self.axes
        extreme, keep = rng.choice(["max", "min"]), rng.random() < 0.6
        sums = [
            f"{a}.sum({axes}, keepdim={keep})",
            f"{a} + {a}.sum({axes}, keepdim=True)",
            f"({a} * {b}).sum({rng.choice([-1, 0])}, keepdim=True)",
            f"{a}.sum()",
            f"{a}.cumsum({axis})",
        ]
        always = [
            f"{a}.a{extreme}({axes}, keepdim={keep})",
            f"{a}.{extreme}({axis}, keepdim={keep})[{rng.randrange(2)}]",
            f"{a}.sort(dim={axis}, stable=True)[{rng.randrange(2)}]",
            f"{a}.arg{extreme}({rng.choice([axis, None])})",
            f"({a} > 2).{rng.choice(['any', 'all'])}({axis})",
            f"F.max_pool2d({a}, {rng.choice(['2', '3, 2, 1', '(1, 2)'])})",
        ]
        return [*self.sums(sums), *self.defining(always)]

    def products(self):
        a, b, c, few = self.a, self.b, self.c, self.rng.choice([1, 2, 4, 7, 17, 40])
        scores = f"({a} @ {b}[..., :{few}, :].mT)"
        products = [
            f"{a} @ {b}{self.rng.choice(['', '.mT'])}",
            f"{a}[..., :{few}, :] @ {b}.mT + 1",
            f"F.linear({a}, {b}.flatten(0, -2)[:{few}], {c}.flatten()[:{few}]).relu()",
            f"torch.einsum('{self.subscripts()}', {a}, {b})",
            f"{scores} @ {c}[..., :{few}, :]",
            f"({scores}.amax(-1, keepdim=True) + {scores}) @ {c}[..., :{few}, :]",
        ]
        return self.products_of(products)

    def moves(self):
        rng, a, b, shape, axis = self.rng, self.a, self.b, self.shape, self.axis
        always = [
            f"{a}[{random_slices(rng, shape, backwards=False)}]",
            f"{a}.permute({rng.sample(range(len(shape)), len(shape))})",
            f"{a}.unsqueeze({axis}).expand(*{a}.shape[:{axis}], {rng.choice([1, 3])}, *{a}.shape[{axis}:])",
            *self.reshapes(),
            f"torch.cat([{a}, {b}], {axis})",
            f"torch.stack([{a}, {a}.flip({axis})], {rng.choice([axis, -1])})",
            f"{a}.roll({rng.randrange(-3, 9)}, {axis})",
            f"F.pad({a}, ({rng.randrange(-1, 3)}, 1), '{rng.choice(PAD_MODES)}')",
            f"{a}.unfold({axis}, {rng.choice([2, 3, 10])}, {rng.choice([1, 2])}).clone()",
            f"{a}.chunk(2, {axis})[-1]",
            rng.choice(
                [f"{a}.repeat_interleave(3, {axis})", f"{a}.tile(2)", f"{a}.tril()", f"{a}.diagonal()"]
            ),
            rng.choice([f"torch.zeros_like({a})", f"{a}.clone()", f"{a}.contiguous()"]),
        ]
        gathers = [
            f"{a}.index_select({axis}, {self.index}.flatten()[:70])",
            f"{a}.gather({axis}, {self.index})",
            f"{a}[{':, ' * axis}{self.index}.flatten()[:9] - 1]",
            f"{a}.scatter({axis}, {self.index}, 2)",
            f"{a}.index_fill({axis}, {self.index}.flatten()[:9], 3)",
            f"F.embedding({b}.long() % len({a}), {a}.flatten(1)[:, :17])",
        ]
        added = f"{a}.scatter_add({axis}, {self.index}, {b}.sign())"
        return [
            *self.defining(always),
            *self.defining(gathers, f"fits({b}, 'i8')"),
            *self.defining([added], f"fits({b}, 'i8') and adds_exactly('{a} + {b}.numel()')"),
        ]

    def writes(self):
        a, b, region = self.a, self.b, random_slices(self.rng, self.shape, backwards=False)
        target = self.values[a]
        kin = [x for x in tensors(self.values) if x.untyped_storage() is target.untyped_storage()]
        overlaps = any(overlapping_axis(x.shape, x.stride(), 1) is not None for x in kin)
        writes = [
            (f"{a} += {b}.clone()", f"adds_exactly('{a} + {b}')"),
            (f"{a}[{region}] *= 2", f"adds_exactly('{a} * 2')"),
            (f"{a}[{region}] = {b}[{region}].clone()", f"fits({b}, '{str(target.dtype)[6:]}')"),
            (f"{a}[{a} > 2] = 1", f"{a}.ndim"),
            (f"{a}.{self.rng.choice(['relu_()', 'neg_()', 'clamp_(0, 3)', 'zero_()'])}", "True"),
        ]
        return [Line(text, f"not {overlaps} and {condition}") for text, condition in writes]

    def rough(self):
        rng, axis, axes = self.rng, self.axis, self.axes
        dtype = rng.choice(FLOATS)
        a, b, c = (f"({name}.to(torch.{dtype}) / 8)" for name in (self.a, self.b, self.c))
        key, value = (f"{x}[..., :70, :]" for x in (b, c))
        varied = f"({a} + torch.arange({a}.shape[-1]) % 3 * 16)"
        return [
            f"({a} + {b}).{rng.choice(['softmax', 'log_softmax', 'logsumexp'])}({axis})",
            f"F.{rng.choice(ACTIVATIONS)}({a} * {b})",
            f"F.{rng.choice(['rms_norm', 'layer_norm'])}({varied}, {a}.shape[-1:], eps=0.1) * {b}",
            f"F.scaled_dot_product_attention({a} / 8, {key}, {value}, is_causal={rng.random() < 0.5})",
            f"F.cross_entropy({a}, {self.b}.long()[:, 0] % {a}.shape[1])",
            f"F.avg_pool2d({a}, 2)",
            f"{a}.double().{rng.choice(['var', 'mean'])}({axes})",
            f"{a}.{rng.choice(['exp', 'sin', 'tanh', 'sigmoid', 'erf'])}() + {b}",
        ]


def _to_numpy(value):
    if torch.is_tensor(value) and value.dtype is torch.bfloat16:
        return value.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return value.detach().numpy() if torch.is_tensor(value) else np.asarray(value)


def _from_numpy(array):
    is_bfloat16 = array.dtype == ml_dtypes.bfloat16
    return torch.from_numpy(array.view("i2")).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


TORCH = Dialect(NAMESPACE, copy.deepcopy, _to_numpy, _from_numpy, TorchLines)


def random_program(rng, length, limit=20_000):
    """Two in five ask for gradients."""
    gradients = rng.random() < 0.4
    flavour = "" if gradients else rng.choice(["", "", "edges", "any"])
    arrays = random_arrays(rng, limit, FLOATS if gradients else DTYPES, flavour, awkward=False)
    args = copy.deepcopy(list(map(_from_numpy, arrays)))
    for arg in args:
        arg.requires_grad_(gradients and rng.random() < 0.8)
    return grow(rng, TORCH, args + [rng.choice(NUMBERS)] * (rng.random() < 0.2), length, 4 * limit)


def _through_aten(function, options):
    """A functional graph, with no AOTAutograd around it to restore aliasing or gradients."""

    def run(*args):
        given, structures = tensors(args), []

        def flat(*given):
            leaves, structure = pytree.tree_flatten(function(*given, *args[len(given) :]))
            structures.append(structure)
            return leaves

        module = make_fx(torch.func.functionalize(flat), tracing_mode="fake")(*given)
        module.graph._codegen = torch.fx.graph.CodeGen()
        return pytree.tree_unflatten(compile_aten(module, Options.parse(options))(given), structures[0])

    return run


def _compiled(function, route, options):
    if route == "aten":
        return _through_aten(function, options)
    if route == "jit":
        return sw.jit(function, **options)
    torch._dynamo.reset()
    return torch.compile(function, backend="stridewise", dynamic="dynamic" in route, options=options)


def _assert_near(got, want):
    """A gradient may be a long sum, whose error goes with its largest terms."""
    for g, w in zip(got, want, strict=True):
        g, w = (torch.zeros(()) if x is None else x.detach().double() for x in (g, w))
        largest = w.nan_to_num(0, 0, 0).abs().sum() / max(w.numel(), 1) ** 0.5
        torch.testing.assert_close(
            *torch.broadcast_tensors(g, w), rtol=1e-3, atol=1e-3 * (1 + largest.item()), equal_nan=True
        )


def check(program, target="cpu", route="jit", strict=True):
    function, args = program.function(NAMESPACE), program.args
    expands, shapes = ".expand(" in program.source, [x.shape for x in tensors(args)]
    # Only the real routes see to writes through an expansion, or to empty tensors that PyTorch can't trace.
    if route == "aten" and (expands or any(0 in shape for shape in shapes)):
        route = "jit"
    if route == "aten":
        args = [x.detach() if torch.is_tensor(x) else x for x in args]
    with warnings.catch_warnings(action="ignore"):
        try:
            want = observe(function, args)
        except RuntimeError:  # A later write has spoilt what the backward pass needs.
            args = [x.detach() if torch.is_tensor(x) else x for x in args]
            want = observe(function, args)
        got = observe(_compiled(function, route, target_options(target) | {"strict": strict}), args)
    # Without AOTAutograd, or with symbolic sizes, the views of a changed input are not remade as they were.
    loses_views = route in ("aten", "dynamo dynamic") and any(want.bumped)
    if loses_views or (expands and any(1 in shape for shape in shapes)):  # See docs/pytorch.md.
        for outcome in (got, want):
            outcome.outputs[0][:] = [x.contiguous() for x in tensors(outcome.outputs[0])]
    assert_close((got.outputs[0], got.arguments), (want.outputs[0], want.arguments), exact=True)
    assert_close(got.outputs[1], want.outputs[1], scale=20)
    _assert_near(got.gradients, want.gradients)
    assert route == "aten" or (got.bumped, got.sharing) == (want.bumped, want.sharing)


def describe(program):
    layouts = (
        f"{x.dtype} {tuple(x.shape)} {x.stride()} +{x.storage_offset()}{' grad' * x.requires_grad}"
        if torch.is_tensor(x)
        else repr(x)
        for x in program.args
    )
    return "\n".join([program.source, *layouts])
