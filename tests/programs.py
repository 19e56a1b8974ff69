"""Random NumPy programs over random layouts."""

import contextlib
import math
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from growth import Dialect, Line, Lines, grow, is_float, random_arrays, random_slices
from harness import _sharing, assert_equal, flatten, target_options, twin, without_caches
from numpy.lib.stride_tricks import sliding_window_view

import stridewise as sw

DTYPES = ["f4"] * 7 + ["f8", "f8", "f8", "f2", "f2", "bfloat16", "i4", "i8", "i8", "i2", "i1", "u1", "u2"]
DTYPES += ["u4", "u8", "?", ">f4", ">i2"]
NUMBERS = [2, -3, 0, 100, 2**31, -(2**63), 2.0, 0.25, -0.0, 1e30, math.inf, math.nan, True, np.float32(3)]
ROUTES = {"jit": 65, "vast": 15, "compile": 3, "dynamic": 9, "saved": 4, "saved dynamic": 4}
_ = ml_dtypes.bfloat16  # Importing it gives NumPy the name.


def _softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def _attention(query, key, value, causal):
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return (
        _softmax(np.where(np.tri(query.shape[-2], key.shape[-2], dtype=bool) | (not causal), scores, -np.inf))
        @ value
    )


def _rms_norm(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


PLAIN_LAYERS = SimpleNamespace(
    softmax=_softmax,
    attention=_attention,
    rms_norm=_rms_norm,
    layer_norm=lambda x: _rms_norm(x - x.mean(-1, keepdims=True)),
    silu=lambda x: x / (1 + np.exp(-x)),
    elu=lambda x: np.where(x > 0, x, np.expm1(x)),
    softplus=lambda x: np.logaddexp(x, 0),
)
NAMESPACE = {"np": np, "sliding_window_view": sliding_window_view, "nn": PLAIN_LAYERS}


class NumpyLines(Lines):
    @property
    def indexable(self):
        return f"fits({self.b}, 'i8') and {self.a}.size"

    def pointwise(self):
        rng, a, b, c, n = self.rng, self.a, self.b, self.c, self.number
        dtype, compare = rng.choice(DTYPES), rng.choice(["<", "<=", "==", "!=", ">"])
        unary = "abs negative sign square floor ceil rint trunc isnan isfinite logical_not invert sqrt"
        always = [
            f"{a} {rng.choice('+-*')} {b}",
            f"{a} {rng.choice('+-*/')} {b} + {n}",
            f"{n} {rng.choice(['+', '-', '*', '/', '//', '%', compare])} {a}",
            f"{a} {rng.choice(['+', '*', '/', '//', '%', '&', '>>', '<<', compare])} {n}",
            f"{a} {rng.choice(['//', '%', '&', '|', '^', '<<', '>>', compare])} {b}",
            f"{a} * {b} % 11",
            f"np.{rng.choice(unary.split())}({a})",
            f"np.where({a} {compare} {b}, {c}, {n})",
            f"np.nan_to_num({a}, nan=1, posinf=2, neginf=-3)",
            f"{a} + np.arange({a}.shape[-1], dtype='i2') % 5",
        ]
        extremes = [f"np.{rng.choice(['maximum', 'minimum', 'fmax'])}({a}, {b})", f"np.clip({a}, -2, 3)"]
        return [
            *self.defining(always),
            *self.defining(extremes, f"lacks(-0.0, {a}, {b})"),
            *self.defining([f"np.copysign({a}, {b})"], f"lacks(np.nan, {b})"),
            *self.defining([f"{a}.astype('{dtype}')"] * 2, f"fits({a}, '{dtype}')"),
        ]

    def folds(self):
        rng, a, b, axis, axes = self.rng, self.a, self.b, self.axis, self.axes
        extreme, keep = rng.choice(["max", "min"]), rng.random() < 0.6
        sums = [
            f"{a}.sum({axes}, keepdims={keep})",
            f"{a} + {a}.sum({axes}, keepdims=True)",
            f"({a} * {b}).sum({rng.choice([-1, 0])}, keepdims=True)",
            f"{a}.sum()",
            f"np.nansum({a}, {axis})",
            f"{a}[np.atleast_1d({b} > 1)].sum()",
            rng.choice([f"{a}.sum({axis}, where={b} > 1)", f"np.trace({a})"]),
            f"{a}.cumsum({rng.choice([axis, axis, None])})",
        ]
        extremes = [
            f"{a}.{extreme}({axes}, keepdims={keep})",
            f"{a} - {a}.{extreme}({axes}, keepdims=True)",
            f"{a}.{extreme}()",
            f"np.{extreme}imum.accumulate({a}, {axis})",
            f"np.sort({a}, {axis})",  # A library call, which must see the writes so far.
        ]
        always = [
            f"{a}.arg{extreme}({rng.choice([axis, axis, None])})",
            f"({a} > 2).any({axes})",
            f"{a}.all({axis})",
            f"np.where({a} > 0, 1, -1).astype('i2').{rng.choice(['prod', 'cumprod'])}({axis})",
        ]
        return [*self.sums(sums), *self.defining(extremes, f"lacks(-0.0, {a})"), *self.defining(always)]

    def products(self):
        rng, a, b, c, axis = self.rng, self.a, self.b, self.c, self.axis
        few = rng.choice([1, 2, 4, 7, 17, 40])
        scores = f"({a} @ {b}[..., :{few}, :].mT)"
        products = [
            f"{a} @ {b}{rng.choice(['', '.mT'])}",
            f"{a}[..., :{few}, :] @ {b}.mT + 1",
            f"{a}[..., :{few}].mT.astype('f4') @ {b}",
            f"np.dot({a}, {b}.reshape(-1, {a}.shape[-1])[0])",
            f"np.tensordot({a}[..., :{few}], {b}[..., :{few}], ({axis}, {axis}))",
            f"np.einsum('{self.subscripts()}', {a}, {b})",
            f"{scores} @ {c}[..., :{few}, :]",
            f"{scores}.sum(-1, keepdims=True) + {c}",
            f"(np.abs({scores}).max(-1, keepdims=True) + {scores}) @ {c}[..., :{few}, :]",
        ]
        return self.products_of(products)

    def moves(self):
        rng, a, b, shape, axis = self.rng, self.a, self.b, self.shape, self.axis
        index = f"({b}.astype(int) % {a}.shape[{axis}])"
        always = [
            f"{a}[{random_slices(rng, shape)}]",
            f"{a}.transpose({rng.sample(range(len(shape)), len(shape))})",
            f"np.expand_dims({a}, {axis})",
            *self.reshapes(),
            f"np.concatenate([{a}, {b}], {axis})",
            f"np.stack([{a}, {b}, {a} + 1], {rng.choice([axis, -1])})",
            f"np.roll({a}, {rng.randrange(-3, 9)}, {axis})",
            f"np.pad({a}, {rng.randrange(3)}, '{rng.choice(['constant', 'edge', 'reflect', 'wrap'])}')",
            f"np.diff({a}, axis={axis})",
            rng.choice(
                [f"np.flip(np.atleast_1d({a}))", f"{a}.T.ravel()", f"np.array_split({a}, 3, {axis})[1]"]
            ),
            f"np.subtract.outer({a}.ravel()[:{rng.choice([3, 40])}], {b})",
            f"sliding_window_view({a}, {rng.choice([2, 3, 10])}, {axis})",
            rng.choice(
                [f"np.repeat({a}, 3, {axis})", f"np.tile({a}, 2)", f"np.tril({a})", f"{a}.diagonal()"]
            ),
            rng.choice([f"np.zeros_like({a})", f"{a}.copy()", f"np.asfortranarray({a})"]),
        ]
        gathers = [
            f"np.take({a}, {index}.ravel()[:70], {axis})",
            f"np.take_along_axis({a}, {index}, {axis})",
            f"{a}[{':, ' * axis}{index}.ravel()[:{rng.choice([3, 40])}] - 1, ..., ::2]",
        ]
        return [*self.defining(always), *self.defining(gathers, self.indexable)]

    def writes(self):
        rng, a, b, c, axis = self.rng, self.a, self.b, self.c, self.axis
        region, other = random_slices(rng, self.shape), random_slices(rng, self.shape)
        rows, total = f"{b}.astype(int).ravel()[:40] % len({a})", f"{a} * {a}.sum({axis}, keepdims=True)"
        countable = f"{a}.flags.writeable and {a}.dtype not in ('?', 'u8') and adds_exactly('{a} + 40')"
        return [
            Line(f"{a} += {b}"),
            Line(f"{a}[{region}] = {a}[{other}]"),
            Line(f"{a}[{region}] *= {self.number}"),
            Line(f"{a}[{a} > 2] = 1", f"{a}.ndim"),
            Line(f"np.subtract({b}, {c}, out={a})"),
            Line(f"{a}[{region}] = {b}[{region}]", f"fits({b}, {a}.dtype)"),
            Line(f"{a} -= {a}.max({self.axes}, keepdims=True)", f"lacks(-0.0, {a})"),
            Line(f"{b} += {total} % 5; {a} += 1", f"adds_exactly({total!r})"),
            Line(f"{a}[{rows}] = {a}[{rows}] * 2", self.indexable),
            Line(f"np.add({b}, 1, out={a}, where={c} > 0)"),
            Line(f"np.add.at({a}, {rows}, 1)", f"{self.indexable} and {countable}"),
        ]

    def rough(self):
        rng, axis, axes = self.rng, self.axis, self.axes
        dtype = rng.choice(["f4", "f4", "f8"])
        a, b, c = (f"({name}.astype('{dtype}') / 8)" for name in (self.a, self.b, self.c))
        key, value = (f"{x}[..., :70, :]" for x in (b, c))
        return [
            f"nn.softmax({a} + {b}, {axis})",
            f"nn.{rng.choice(['silu', 'elu', 'softplus'])}({a} * {b})",
            f"nn.rms_norm({a}) * {b}",
            f"nn.layer_norm({a} + np.arange({a}.shape[-1], dtype='{dtype}') % 3 * 16)",
            f"nn.attention({a} / 8, {key}, {value}, causal={rng.random() < 0.5})",
            f"nn.softmax({a} @ {key}.mT / 64) @ {value}",
            f"np.{rng.choice(['var', 'std', 'mean'])}({a}, {axes}, dtype='f8')",
            f"np.{rng.choice(['exp', 'sin', 'tanh', 'arctan', 'cbrt'])}({a}) + {b}",
        ]


NUMPY = Dialect(NAMESPACE, twin, np.asarray, np.asarray, NumpyLines)


def random_program(rng, length, limit=20_000):
    """No argument has more than `limit` elements."""
    args = random_arrays(rng, limit, DTYPES, rng.choice(["", "", "", "edges", "any"]))
    args += [args[0][::-1]] * (rng.random() < 0.1)
    args += [rng.choice(NUMBERS)] * (rng.random() < 0.25)
    return grow(rng, NUMPY, args, length, 4 * limit)


def _dynamic_specs(args):
    """Specs in which the first argument's longest axis is dynamic, for the arrays that are dense."""
    size = max(args[0].shape)

    def spec(x):
        order = np.argsort([-stride for stride in x.strides], kind="stable").tolist()
        if size not in x.shape or not (
            x.dtype.isnative and x.flags.aligned and x.transpose(order).flags.c_contiguous
        ):
            return x
        return sw.TensorSpec([None if n == size else n for n in x.shape], x.dtype, order=order)

    return [spec(x) if type(x) is np.ndarray else x for x in args]


def _serves(program, args):
    """A dynamic axis does not broadcast, and a file lacks the trace for a course that few sizes take."""
    try:
        program(*args)
    except sw.StridewiseError as error:
        is_broadcast = isinstance(error, sw.LayoutError) and max(args[0].shape) == 1
        if is_broadcast or "takes another course" in str(error):
            return False
        raise AssertionError(error) from error
    except (ValueError, IndexError) as error:
        raise AssertionError(error) from error
    return True


def _compiled(function, args, route, options):
    if route in ("jit", "vast") or not options["strict"]:  # What falls back may not be fit for a file.
        return sw.jit(function, **options)
    try:
        program = sw.compile(function, *(_dynamic_specs(args) if "dynamic" in route else args), **options)
        if "saved" in route:
            with tempfile.TemporaryDirectory() as folder:
                program.save(Path(folder, "program"))
                program = sw.load(Path(folder, "program"))
        if "dynamic" in route and not _serves(program, twin(args)):
            return sw.jit(function, **options)
    except (ValueError, IndexError, sw.StridewiseError):
        if "dynamic" not in route:
            raise
        return sw.jit(function, **options)  # It makes sense only at its own sizes.
    return program


def _assert_same_zeros(got, want):
    for g, w in zip(*(map(np.asarray, flatten(side)) for side in (got, want)), strict=True):
        if is_float(w.dtype):
            np.testing.assert_array_equal(np.signbit(g[w == 0]), np.signbit(w[w == 0]), "signs of zeros")


def check(program, target="cpu", route="jit", strict=True):
    """On a CPU it is called twice, since only a later call takes the fast path."""
    options, plain_args = target_options(target), twin(program.args)
    caches = without_caches() if route == "vast" else contextlib.nullcontext()
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"), caches:
        want, rough_want = program.function(NAMESPACE)(*plain_args)
        function = program.function(NAMESPACE | {"nn": sw.nn})
        compiled = _compiled(function, twin(program.args), route, options | {"strict": strict})
        for _ in range(1 if options["emulate"] else 2):
            args = twin(program.args)
            got, rough = compiled(*args)
            assert_equal((got, args), (want, plain_args), exact=True)
            _assert_same_zeros((got, args), (want, plain_args))
            assert _sharing(got, args) == _sharing(want, plain_args)
            assert_equal(*([np.array(x, order="C") for x in side] for side in (rough, rough_want)), scale=20)


def describe(program):
    layouts = (f"{x.dtype} {x.shape} {x.strides}" if type(x) is np.ndarray else repr(x) for x in program.args)
    return "\n".join([program.source, *layouts])


def check_random_program(rng, length, target="cpu"):
    program = random_program(rng, length)
    try:
        check(program, target)
    except Exception as error:
        error.add_note(describe(program))
        raise
