"""How many bytes a step moves, and how many operations it does, at the sizes of one call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stridewise.dispatch.libraries import is_cupy, is_tensor
from stridewise.explanation.parts import Part
from stridewise.fusion.nest import volume
from stridewise.ir.ops import OPS
from stridewise.ir.sizes import Symbols, is_static
from stridewise.runtime.segments import Key
from stridewise.schedule.build import Launch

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


def of_kernel(part: Part) -> Work:
    """Its sizes may be symbolic. A function such as `exp` counts as the instructions that it takes."""
    assert isinstance(part.work, Launch)
    operations = sum(
        volume(nest.axes) * (bool(nest.combiner) + sum(OPS[t.op].cost for t in nest.terms if t.op in OPS))
        for nest in part.step.nests
    )
    return Work(part.work.traffic, operations)


def of_call(part: Part, values: dict[Key, Any]) -> Work:
    """A call is taken to read each operand once and write each result once, unless it returns an operand."""
    assert not isinstance(part.work, Launch)
    arrays = {key: x for key, x in values.items() if is_tensor(x) or is_cupy(x) or hasattr(x, "strides")}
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
    if is_tensor(x) and str(x.layout) != "torch.strided":
        return 0
    strides = x.stride() if is_tensor(x) else x.strides
    return int(x.dtype.itemsize * math.prod(n for n, stride in zip(x.shape, strides, strict=True) if stride))


def at_call(symbols: Symbols | None, inputs: Sequence[Any], values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Numbers, or plain tuples of them, at the sizes that these inputs give the symbols."""
    if not symbols or is_static(values):
        return values
    return symbols.evaluator(values)(*(inputs[slot] for slot in symbols.slots.values()))
