"""How many bytes a step moves, and how many operations it does, at the sizes of one call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.dispatch.libraries import is_plain_array, layout_of
from stridewise.explanation.parts import Part
from stridewise.fusion.nest import volume
from stridewise.ir.ops import OPS
from stridewise.ir.sizes import Binding, Symbols
from stridewise.runtime.segments import Key
from stridewise.schedule.launch import Launch

Shapes = Sequence[tuple[int, ...]]

_OPERATIONS: dict[str, Callable[[Shapes, int], int]] = {
    # From the shapes of a call's operands, and the size of its first result.
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "matmul", "dot"), lambda x, n: 2 * n * x[-1][-2:][0]),
    "convolution": lambda x, n: 2 * n * math.prod(x[1][1:]),
    "convolution_backward": lambda x, _: 4 * math.prod(x[0]) * math.prod(x[2][1:]),
    "attention": lambda x, _: 4 * math.prod(x[0]) * x[1][-2],
    "attention_backward": lambda x, _: 10 * math.prod(x[0]) * x[2][-2],
}


class Work(NamedTuple):
    bytes: int
    operations: int  # Zero where that is not known.


def of_kernel(part: Part, sizes: Binding) -> Work:
    """A function such as `exp` counts as the instructions that it takes."""
    assert isinstance(part.work, Launch)
    operations = sum(
        volume(nest.axes) * (bool(nest.combiner) + sum(OPS[t.op].cost for t in nest.terms if t.op in OPS))
        for nest in part.step.nests
    )
    return Work(sizes(part.work.traffic), sizes(operations))


def of_call(part: Part, values: dict[Key, Any]) -> Work:
    """A call is taken to read each operand once and write each result once, unless it returns an operand."""
    assert not isinstance(part.work, Launch)
    arrays = {key: x for key, x in values.items() if is_plain_array(x)}
    operands = [arrays[key] for key in part.work.args if key in arrays]
    results = [x for key, x in arrays.items() if key not in part.work.args]
    if any(result is operand for result in results for operand in operands):
        return Work(0, 0)
    name = part.name.removeprefix("aten.").partition(".")[0]
    if "attention" in name:
        name = "attention" + "_backward" * name.endswith("backward")
    try:
        operations = _OPERATIONS[name]([x.shape for x in operands], math.prod(results[0].shape))
    except LookupError:  # Also where one array is two of the operands.
        operations = 0
    return Work(sum(map(_distinct_bytes, arrays.values())), operations)


def _distinct_bytes(x: Any) -> int:
    dtype, shape, strides, *_ = layout_of(x)
    return dtype.itemsize * math.prod(n for n, stride in zip(shape, strides, strict=True) if stride)


def binding(symbols: Symbols | None, inputs: Sequence[Any]) -> Binding:
    """The sizes of the call that has these inputs."""
    symbols = symbols or Symbols()
    return Binding(symbols, {name: inputs[slot] for name, slot in symbols.slots.items()})
