"""Kernels written straight in kernel IR. Their parameters are the address and the bytes of each array."""

from stridewise import targets
from stridewise.codegen.emitter import emit
from stridewise.ir.dtypes import I64
from stridewise.ir.kernel import Bounds, Builder, Memory, Space
from stridewise.lower import masks
from stridewise.lower.shuffles import first_lanes

TARGETS = ["gfx942", "gfx1100"]


def begin(target, words):
    builder = Builder("kernel", (), targets.lookup(target))
    builder.function.words = words
    return builder, [builder.emit("parameter", (), I64, 1, k) for k in range(words)]


def buffer(number):
    return Memory(Space.GLOBAL, 4, bounds=Bounds(2 * number, 2 * number + 1))


def tail_load(target, dtype, lanes=4):
    """The text of `kernel(source, bytes, result, bytes, index, count)`: `count` elements from `index` on."""
    builder, (source, _, result, _, index, count) = begin(target, 6)
    vector = masks.load(dtype, source, index * dtype.size, lanes, first_lanes(count, lanes), buffer(0))
    builder.store(vector, result, memory=buffer(1))
    return emit([builder.function], builder.target)
