"""No stale answers, no lost or repeated effects, and no needless traces."""

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import pickle
import random
import sys
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from frontend import toolbox
from harness import assert_equal, twin

import stridewise as sw
from stridewise.dispatch import jitted
from stridewise.runtime import kernels

pytestmark = pytest.mark.filterwarnings("error::stridewise.FallbackWarning", "ignore::RuntimeWarning")

X = np.linspace(-2, 2, 12)
SCALE = 2.0
CALLS = 0


@pytest.fixture
def traces(monkeypatch):
    """A list that grows by one for each trace."""
    made, trace = [], jitted.trace
    monkeypatch.setattr(jitted, "trace", lambda *args: made.append(None) or trace(*args))
    return made


def assert_follows(function, *changes, args=(X,)):
    """The compiled function agrees with the plain one at first, and after each change."""
    compiled = sw.jit(function, strict=True)
    for change in (lambda: None, *changes):
        change()
        assert_equal(compiled(*args), function(*args))


def setting(owner, name, *values):
    return [functools.partial(setattr, owner, name, value) for value in values]


# What changes between calls


def test_globals(monkeypatch):
    values = (3.0, 4.0, -0.0, 0.0, 2, True, np.float32(3), np.ones(12), np.ones((2, 1), int), np.nan)
    changes = [functools.partial(monkeypatch.setitem, globals(), "SCALE", value) for value in values]
    assert_follows(lambda x: 1 / (x.astype(np.float32) ** 2 * SCALE + -0.0), *changes)


def test_a_global_that_comes_to_hide_a_builtin(monkeypatch):
    assert_follows(lambda x: abs(x), lambda: monkeypatch.setitem(globals(), "abs", np.negative))


def test_patched_modules_and_helpers(monkeypatch):
    assert_follows(
        lambda x: toolbox.gaussian(x) + np.cos(x),
        lambda: monkeypatch.setattr(toolbox, "SQRT_TAU", 1.0),
        lambda: monkeypatch.setattr(toolbox, "exp", np.tanh),
        lambda: monkeypatch.setattr(toolbox.gaussian, "__defaults__", (1.0,)),
        lambda: monkeypatch.setitem(toolbox.gaussian.__kwdefaults__, "width", 3.0),
        lambda: monkeypatch.setattr(toolbox, "gaussian", lambda x: x),
        lambda: monkeypatch.setattr(toolbox.gaussian, "__code__", (lambda x: -x).__code__),
        lambda: monkeypatch.setattr(np, "cos", np.sin),
    )


def test_cells():
    shift = 1

    def function(x):
        return x + shift

    assert_follows(function, *setting(function.__closure__[0], "cell_contents", 2, 2.5, X, 2**70))


def test_functions_as_arguments(traces):
    apply = sw.jit(lambda f, x: f(x), strict=True)
    for k in range(6):
        assert_equal(apply(lambda x, k=k: x * k, X), X * k)
    assert len(traces) == 2
    assert_equal(apply(lambda x: x - 1, X), X - 1)
    assert_equal(apply(np.abs, X), np.abs(X))


def test_captured_arrays():
    held = SimpleNamespace(table=np.arange(1.0, 13))
    assert_follows(
        lambda x: x * (held.table / held.table.sum()).ravel(),
        lambda: held.table.fill(3),
        lambda: setattr(held.table, "shape", (3, 4)),
        lambda: setattr(held.table, "dtype", np.int64),
        lambda: held.table.resize(1, refcheck=False),
        *setting(held, "table", X[::-1] + 3),
    )


def test_containers():
    weights, options, flags = [1.0, 2.0], {"gain": 2}, {"a"}
    assert_follows(
        lambda x: sum(w * x for w in weights) * options.get("gain", 5) + ("b" in flags) + len(options),
        lambda: weights.append(3.0),
        lambda: weights.__setitem__(0, X),
        lambda: options.update(gain=3),
        lambda: options.update(other=None),
        lambda: options.pop("gain"),
        lambda: flags.add("b"),
    )


def test_attributes_classes_and_methods():
    class Base:
        gain = 2

        def apply(self, x):
            return x * self.gain * self.__class__.gain

    class Middle(Base):
        pass

    class Model(Middle):
        def apply(self, x):
            return super().apply(x) + getattr(self, "bias", 0)

    model = Model()
    assert_follows(
        lambda x: (model.apply(x), Model().apply(x)),
        *setting(Base, "gain", 3, 4),
        *setting(Middle, "gain", 5),
        *setting(model, "gain", 6),
        *setting(model, "bias", X),
        *setting(Model, "bias", property(lambda self: 7), property(lambda self: 8)),
        *setting(Middle, "apply", lambda self, x: -x),
        *setting(model, "apply", np.exp),
        *setting(Model, "__init__", lambda self: setattr(self, "apply", np.sin)),
    )


def test_class_attributes_of_records():
    @dataclasses.dataclass
    class Box:
        item: object
        gain = 2

    class Pair(collections.namedtuple("Pair", "a b")):
        gain = 2

    changes = *setting(Box, "gain", 3), *setting(Pair, "gain", 4)
    assert_follows(lambda x: Box(x).item * Box(x).gain + Pair(x, x).gain, *changes)


def test_equality_that_a_class_defines():
    @dataclasses.dataclass
    class Tag:
        name: str

    first, second = Tag("a"), Tag("a")
    assert_follows(lambda x: x + (first != second) + 2 * (first == second), *setting(second, "name", "b"))


def test_a_cached_helper():
    held = SimpleNamespace(value=1.0)
    table = functools.cache(lambda n: np.full(n, held.value))
    assert_follows(lambda x: x + table(len(x)), *setting(held, "value", 2.0), table.cache_clear)


@pytest.mark.parametrize("room", [1, 2, None])
def test_a_cached_helper_runs_as_often_as_it_does_plainly(room):
    def results(wrap):
        counter = itertools.count(1)
        draw = functools.lru_cache(room)(lambda key: next(counter))
        function = wrap(lambda x, k: x * draw(key=0) + draw(key=k) - draw(key=0))
        return [function(x, k) for x, k in [(X, 1), (X, 1), (X, 2), (X[1:], 1), (X, 0), (X, 2)]]

    with pytest.warns(sw.FallbackWarning, match="more values") if room == 1 else contextlib.nullcontext():
        assert_equal(results(sw.jit), results(lambda function: function))


def test_a_cached_helper_sees_earlier_writes():
    grid = np.zeros(3)
    total = functools.cache(lambda: grid.sum())

    def function(x):
        x += 1
        return x * total()

    (result,), message = warned(function, (grid,))
    assert result.tolist() == [3, 3, 3] and "call that first" in message


def test_a_program_is_called_as_it_is(tmp_path):
    program = sw.compile(lambda x: x * 2, X)
    program.save(tmp_path / "twice.sw")
    for twice in (program, sw.load(tmp_path / "twice.sw")):
        (result,), message = warned(lambda x, twice: twice(x) + 1, (X, twice))
        assert_equal(result, X * 2 + 1)
        assert message.startswith(__file__) and "it calls twice, a Program" in message


def test_identity_of_arguments():
    def function(a, b):
        return a * 2 if a is b else a - b

    for pairs in ([(X, X), (X, X + 1), (X, X[:])], [(X, X + 1), (X, X)]):
        compiled = sw.jit(function, strict=True)
        for pair in pairs:
            assert_equal(compiled(*pair), function(*pair))


@pytest.mark.parametrize("keywords", [False, True])
def test_arguments_that_overlap_on_some_calls(keywords):
    def function(a, b):
        a += b
        b *= 2
        return a + b

    compiled, x = sw.jit(function, strict=True), np.arange(40.0)
    same = x[:12]
    for pair in [(x[:12], x[12:24]), (x[:12], x[3:15]), (same, same), (x[:12], x[:12]), (x[:12], x[20:32])]:
        mine, theirs = twin(pair), twin(pair)
        assert_equal(compiled(a=mine[0], b=mine[1]) if keywords else compiled(*mine), function(*theirs))
        assert_equal(mine, theirs)


def test_an_argument_that_later_overlaps_a_captured_array():
    table = np.ones(12)

    @sw.jit(strict=True)
    def function(x):
        x += 1
        return table * 2

    assert [function(x)[0] for x in (np.ones(12), table[:], table, np.ones(12))] == [2, 4, 6, 6]


def test_an_optimiser_updates_its_own_arrays():
    class Momentum:
        def __init__(self):
            self.weights, self.velocity = np.ones(12), np.zeros(12)

        def step(self, gradient):
            self.velocity *= 0.9
            self.velocity += gradient
            self.weights -= 0.1 * self.velocity

        fast_step = sw.jit(step, strict=True)

    mine, theirs = Momentum(), Momentum()
    for _ in range(3):
        mine.fast_step(X)
        theirs.step(X)
    assert_equal(vars(mine), vars(theirs), exact=True)


def test_nested_and_keyword_calls_do_not_borrow_each_others_code():
    def function(items, gain=1, bias=0):
        return items[0] * gain + bias

    compiled = sw.jit(function, strict=True)
    calls = [(([X],), {}), (([X],), {"gain": 2}), (([X],), {"bias": 2}), (([X[::2]],), {}), (([X], X), {})]
    calls += [(([X], X[:1]), {}), (([X], X.astype(int)), {}), (((X,),), {}), ((X,), {}), (([2.0],), {})]
    for args, kwargs in calls * 2:
        assert_equal(compiled(*args, **kwargs), function(*args, **kwargs))


# What does not trace again


def test_float_arguments(traces):
    def function(x, a, pair, *, options):
        return x * max(a, 0.25) + pair[0] / pair[1] + np.exp(options["rate"] * x)

    compiled = sw.jit(function, strict=True)
    for k in range(5):
        args, options = (X, 0.1 * k, (1.0 + k, np.float32(k + 2))), {"rate": k / 7}
        assert_equal(compiled(*args, options=options), function(*args, options=options))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x / (1 - 0.9**t) + t,
        lambda x, t: x[t] * 2,
        lambda x, t: (x[t], x[t, 1], x[..., t, :]),
        lambda x, t: x[t : t + 3].sum(0),
        lambda x, t: np.exp(x)[t, 1] + (x * 2)[t],
        lambda x, t: x.astype(int) % t << 1,
        lambda x, t: np.where(np.arange(len(x))[:, None] < t, x, 0),
        lambda x, t: x.__setitem__(t, x[t - 1] + 1) or x.mean(0),
        lambda x, t: x[t].__iadd__(1).sum() + x[t].__imul__(2),
    ],
)
def test_an_int_that_keeps_changing(function, traces):
    compiled, mine = sw.jit(function, strict=True), np.linspace(0, 9, 80).reshape(40, 2)
    theirs = mine.copy()
    for t in range(1, 37):
        assert_equal((compiled(mine, t), mine), (function(theirs, t), theirs))
    assert len(traces) == 2


def test_numbers_that_keep_changing_elsewhere(traces):
    config = SimpleNamespace(rate=0.0, centre=(0, 0))
    compiled = sw.jit(
        lambda x, values: x * config.rate + config.centre[1] + np.array(values).sum(), strict=True
    )
    for k in range(9):
        config.rate, config.centre = k / 3, (k, -k)
        assert_equal(compiled(X, [k] * 30), X * (k / 3) - k + 30 * k)
    assert len(traces) == 2


def test_a_new_size_builds_no_kernel():
    @sw.jit(strict=True)
    def function(x, w):
        e = np.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1, keepdims=True) * w

    function(np.ones((300, 200)), np.ones(200))
    built = kernels.load.cache_info().misses
    assert_equal(function(np.ones((333, 250)), np.ones(250)), np.full((333, 250), 1 / 250))
    assert kernels.load.cache_info().misses == built


# What runs plainly


def warned(function, *calls):
    """The results of some calls, which must give one warning between them; and its text."""
    compiled = sw.jit(function)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [compiled(*args) for args in calls]
    (warning,) = [found for found in caught if found.category is sw.FallbackWarning]
    assert warning.filename == __file__
    return results, str(warning.message)


CALLS_OF_MANY_SHAPES = [(X,), (X,), (X[:5],), (X.reshape(3, 4),), (X.astype(np.float32),)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: np.nonzero(x > 0)[0] * 2,
        lambda x: np.unique(x.round()),
        lambda x: x[: len(x[x > 0])],
        lambda x: x.tolist(),
        lambda x: np.ma.masked_less(x, 0).filled(9),
        lambda x: np.vectorize(abs)(x),
        lambda x: x * (time.time() > 0),
        lambda x: x.astype(np.float32) * max(np.float64(x.max()), 1.0),
    ],
)
def test_one_warning_that_names_the_line(function):
    results, message = warned(function, *CALLS_OF_MANY_SHAPES)
    assert_equal(results, [function(*args) for args in CALLS_OF_MANY_SHAPES])
    assert f"{__file__}:{function.__code__.co_firstlineno}:" in message
    with pytest.raises(sw.StridewiseError, match="strict"):
        sw.jit(function, strict=True)(X)


def test_the_line_is_the_one_inside_a_helper():
    def helper(x):
        x = x + 1
        return x.tolist()

    assert f"{__file__}:{helper.__code__.co_firstlineno + 2}:" in warned(lambda x: helper(x), (X,))[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random.default_rng(1).random,
        lambda: np.random.RandomState(1).rand,
        lambda: functools.partial(random.Random(1).uniform, 0, 1),
        lambda: iter(range(9)).__next__,
        lambda: functools.partial(next, (k for k in range(9))),
        lambda: [3, 1, 4, 1, 5].pop,
        lambda: functools.lru_cache(0)(iter(range(9)).__next__),
    ],
)
def test_each_call_draws_once(make):
    draw, expected = make(), make()
    results, _ = warned(lambda x: x + draw(), *[(X,)] * 4)
    assert_equal(results, [X + expected() for _ in range(4)])


def test_each_effect_happens_once(capsys, monkeypatch):
    log, counts, state, seen, total = [], {"n": 0}, SimpleNamespace(n=0), set(), 0
    monkeypatch.setitem(globals(), "CALLS", 0)

    class Counted:
        def __init__(self):
            state.made = getattr(state, "made", 0) + 1

    def count_globally():
        global CALLS
        CALLS += 1

    def count_in_a_cell():
        nonlocal total
        total += 1

    effects = [count_globally, count_in_a_cell, Counted, lambda: print("hello"), lambda: log.append(1)]
    effects += [lambda: counts.update(n=counts["n"] + 1), lambda: setattr(state, "n", state.n + 1)]
    for effect in [*effects, lambda: seen.add(len(seen))]:
        x = np.zeros(3)
        warned(lambda x, effect=effect: (x.__iadd__(1), effect())[0], *[(x,)] * 3)
        assert x.tolist() == [3, 3, 3]
    assert {CALLS, total, state.made, state.n, len(log), counts["n"], len(seen)} == {3}
    assert capsys.readouterr().out == "hello\n" * 3


def test_generators_stay_lazy():
    def doubles(x):
        yield x * 2

    x = np.ones(3)
    (generator,), _ = warned(doubles, (x,))
    x += 1
    assert next(generator).tolist() == [4, 4, 4]


def test_subclasses_keep_their_meaning():
    def function(x):
        return (x * x).sum()

    square = np.arange(4.0).reshape(2, 2)
    arrays = [square, np.ma.masked_greater(square, 2), square.view(np.matrix), square]
    assert warned(function, *[(x,) for x in arrays])[0] == [14, 5, 22, 14]
    assert warned(lambda xs: function(xs[0]), *[([x],) for x in arrays])[0] == [14, 5, 22, 14]


def test_a_result_whose_shape_changes():
    calls = [(np.array([0, 2]),), (np.array([0, 5]),), (np.array([1, 1]),)]
    assert_equal(warned(lambda i: np.bincount(i) * 2, *calls)[0], [np.bincount(*args) * 2 for args in calls])


def test_too_many_specialisations():
    calls = [(X, n) for n in range(jitted.MAX_VARIANTS + 3)]
    results, message = warned(lambda x, n: x + len(range(n)), *calls)
    assert "different values" in message
    assert_equal(results, [x + n for x, n in calls])


def test_a_container_that_holds_itself():
    items = [X]
    items += [items, items]
    assert_equal(sw.jit(lambda items: items[0] * 2)(items), X * 2)


# Errors


def test_errstate_raise_runs_plainly():
    compiled = sw.jit(lambda x: 1 / x)
    assert compiled(np.zeros(2)).tolist() == [np.inf, np.inf]
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        compiled(np.zeros(2))


def test_an_abandoned_trace_leaves_the_error_state_alone():
    def function(x):
        with np.errstate(all="ignore"):
            return x.tolist()

    before = np.geterr()
    warned(function, (X,))
    assert np.geterr() == before


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (lambda x, i: (x, i + 20), IndexError),
        (lambda x, i: (x, i[:2]), ValueError),
        (lambda x, i: (x, i * 1.0), IndexError),
        (lambda x, i: (np.broadcast_to(x, x.shape), i), ValueError),
        (lambda x, i: (x, i * 0), np.linalg.LinAlgError),
    ],
)
def test_an_error_leaves_the_arguments_as_numpy_does(bad, error, strict):
    def function(x, i):
        x += 1
        x[:3] = x[i]
        inverse = np.linalg.inv(np.diag(i))
        x *= 2
        return inverse

    compiled, good = sw.jit(function, strict=strict), (X.copy(), np.array([1, 2, 3]))
    for _ in range(2):
        mine, theirs = twin(bad(*good)), twin(bad(*good))
        for run, args in ((compiled, mine), (function, theirs)):
            with pytest.raises(error):
                run(*args)
        assert_equal(mine, theirs)
        assert_equal(compiled(*twin(good)), function(*twin(good)))


def test_validation_of_data_compiles():
    def function(x):
        x += 1
        if not np.isfinite(x).all() or float(x.max()) > 9:
            raise OverflowError(f"found {x.max()}")
        if (x == 0).any():
            raise ZeroDivisionError
        return 1 / x

    compiled = sw.jit(function, strict=True)
    for value, error in ((np.inf, OverflowError), (20.0, OverflowError), (-1.0, ZeroDivisionError)):
        x = np.full(3, value)
        with pytest.raises(error):
            compiled(x)
        assert x[0] == value + 1
        assert compiled(np.ones(3)).tolist() == [0.5] * 3


def test_handlers_see_errors_that_depend_on_data():
    def with_handler(x, i):
        try:
            return x[i]
        except IndexError:
            return -x

    def with_manager(x, i):
        with contextlib.suppress(IndexError):
            return x[i]

    for function in (with_handler, with_manager):
        compiled = sw.jit(function)
        for i in (np.array([1]), np.array([99]), np.array([2])):
            assert_equal(compiled(X, i), function(X, i))


def test_a_handler_does_not_swallow_a_refusal():
    def function(x):
        try:
            return x.tolist()
        except BaseException:
            return None

    assert warned(function, (X,))[0] == [X.tolist()]


# Memory, threads and pickles


def test_results_own_their_memory():
    compiled = sw.jit(lambda x: (x * 2, np.array([1.0, 2.0])), strict=True)
    for _ in range(2):
        doubled, constant = compiled(X)
        assert doubled.base is None and doubled.flags.owndata and constant.tolist() == [1, 2]
        constant += 1
        doubled.resize(5000, refcheck=False)
        assert_equal(doubled[:12], X * 2)


@pytest.mark.parametrize("wrap", [sw.jit, lambda f: lambda *args: [f(*args), sw.compile(f, *args)]])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, model: model.apply(x) * 2,
        lambda x, model: np.sort(x + model.weights) + max(x.sum(), 1),
        lambda x, model: model.apply(x).tolist(),
    ],
)
def test_no_argument_is_kept(function, wrap):
    class Model:
        def apply(self, x):
            return x * self.weights

    x, model, compiled = X.copy(), Model(), wrap(function)
    model.weights = X.copy()
    references = [weakref.ref(x), weakref.ref(model), weakref.ref(model.weights)]
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            result = compiled(x, model)
        del x, model
        assert len(result) and [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_threads_trace_and_call_at_once():
    def function(x, options):
        return np.tanh(x - x.mean(0)) * options["gain"] + np.sort(x, 0)

    def work(k):
        x, options = np.random.default_rng(k).random((20 + k % 7, 33)), {"gain": k}
        assert_equal(compiled(x, options), function(x, options))

    compiled, interval = sw.jit(function, strict=True), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(100)))
    finally:
        sys.setswitchinterval(interval)


@sw.jit
def decorated(x):
    return x * SCALE


def test_pickles():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    copy = pickle.loads(pickle.dumps(sw.jit(toolbox.gaussian, strict=True)))
    assert copy.options.strict
    assert_equal(copy(X), toolbox.gaussian(X))
