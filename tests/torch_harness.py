"""Runs a function in eager and compiled, on twin arguments, and compares all that a caller can see."""

import contextlib
import copy
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from stridewise.pytorch.compiled import CompiledGraph

TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


def compiled(function, strict=True, **keywords):
    torch._dynamo.reset()
    return torch.compile(
        function, backend="stridewise", fullgraph=True, options={"strict": strict}, **keywords
    )


@contextlib.contextmanager
def plans():
    """Collects a Compilation each time that a graph is planned."""
    made, plan = [], CompiledGraph.plan

    def noting(self, inputs):
        variant = plan(self, inputs)
        made.append(variant[1])
        return variant

    with mock.patch.object(CompiledGraph, "plan", noting):
        yield made


def calls(compilation):
    return [node.attr.name for node in compilation.graph.effects if node.op == "call"]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _strides(x):
    return [stride for extent, stride in zip(x.shape, x.stride(), strict=True) if extent > 1 and x.numel()]


def assert_close(got, want, exact=False, scale=1.0):
    for g, w in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if not torch.is_tensor(w):
            assert g == w
            continue
        assert (g.dtype, g.shape, _strides(g)) == (w.dtype, w.shape, _strides(w))
        tolerance = 0 if exact else TOLERANCE.get(w.dtype.to_real(), 0) * scale
        torch.testing.assert_close(g, w, rtol=tolerance, atol=tolerance, equal_nan=True)


def _sharing(tree):
    addresses = [x.untyped_storage().data_ptr() for x in tensors(tree) if x.numel()]
    return [addresses.index(address) for address in addresses]


class Outcome(NamedTuple):
    outputs: Any
    arguments: Any
    gradients: list
    bumped: list
    sharing: list


def observe(function, args):
    """Call it on a copy of the arguments, and run backward from each output that asks for it."""
    given = copy.deepcopy(args)
    versions = [x._version for x in tensors(given)]
    outputs = function(*given)
    roots = [y for y in tensors(outputs) if y.requires_grad]
    weights = [torch.linspace(-1, 2, y.numel()).reshape(y.shape).to(y.dtype) for y in roots]
    if roots:
        torch.autograd.backward(roots, weights)
    bumped = [x._version > before for x, before in zip(tensors(given), versions, strict=True)]
    gradients = [x.grad for x in tensors(given) if x.requires_grad and x.is_leaf]
    return Outcome(outputs, given, gradients, bumped, _sharing((outputs, given)))


def assert_same(function, *args, strict=True, exact=False, scale=1.0, **keywords):
    """Compares outputs, arguments, aliasing and versions, and gradients where an argument asks for one."""
    assert_close(observe(compiled(function, strict, **keywords), args), observe(function, args), exact, scale)
