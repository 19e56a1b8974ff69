"""Trace a function, run its graph in the reference interpreter, and compare with the plain function."""

import warnings

import numpy as np
from harness import assert_equal, flatten, twin

from stridewise.frontend.capture.session import trace
from stridewise.frontend.numpy import NumpyTracing
from stridewise.frontend.products import Products
from stridewise.ir.interpret import Interpreter


def traced(function, *args):
    return trace(function, args, {}, lambda session: NumpyTracing(session, Products()))


def interpret(recorded, *args):
    """Run a trace on arguments, which need not be those it was made with. None if a guard fails."""
    script = recorded.script
    lines = [f"def guards({', '.join(f'a{k}' for k in range(len(args)))}):", *script.lines, "return locals()"]
    namespace = script.constants | {"MISS": None}
    exec("\n    ".join(lines), namespace)
    variables = namespace["guards"](*args)
    if variables is None:
        return None
    namespace |= variables
    interpreter = Interpreter([namespace[slot.variable] for slot in script.inputs])
    arrays = interpreter.run(recorded.graph, [output.memory for output in recorded.outputs])
    for k, (array, output) in enumerate(zip(arrays, recorded.outputs, strict=True)):
        namespace[f"r{k}"] = output.convert(array) if output.convert else array
    return eval(recorded.result, namespace)


def fallbacks(recorded):
    return [
        node.attr.name for node in recorded.graph.effects if node.op == "call" and not node.attr.deliberate
    ]


def _memory(results, args):
    """Which arrays may be written, are one object, and overlap."""
    arrays = [x for x in flatten([results, args]) if isinstance(x, np.ndarray)]
    return [(a.flags.writeable, [(a is b, np.may_share_memory(a, b)) for b in arrays]) for a in arrays]


def assert_interpreted(function, *args, exact=False, strict=True):
    """The trace gives the plain function's values, dtypes, strides, aliasing and mutation."""
    mine, theirs = twin(args), twin(args)
    with warnings.catch_warnings(action="ignore"):
        want = function(*theirs)
        recorded = traced(function, *mine)
        got = interpret(recorded, *mine)
    assert_equal(got, want, exact)
    assert_equal(mine, theirs, exact)
    assert _memory(got, mine) == _memory(want, theirs)
    assert not (strict and fallbacks(recorded))
    return recorded


def random_array(rng, shape, dtype=np.float64, writeable=False):
    """Small values in a random layout: permuted, strided, reversed and, unless writeable, broadcast."""
    steps = [int(rng.choice([1, 1, 1, 2, -1, -2])) for _ in shape]
    stored = [n * abs(step) for n, step in zip(shape, steps, strict=True)]
    order = rng.permutation(len(shape))
    values = np.asarray(4 * rng.normal(size=[stored[axis] for axis in order]))
    values = values.astype(np.int64) if np.dtype(dtype).kind in "biu" else values
    array = values.astype(dtype).transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
    if writeable or rng.random() < 0.7:
        return array
    return np.broadcast_to(array[(*(slice(1 if rng.random() < 0.4 else None) for _ in shape), ...)], shape)
