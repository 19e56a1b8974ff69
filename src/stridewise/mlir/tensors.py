"""Operations on whole tensors: those of the `tensor` dialect, and `linalg`'s structured ones."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stridewise.ir.dtypes import DType, Number
from stridewise.ir.layout import Shape
from stridewise.ir.sizes import hint, is_static
from stridewise.mlir.indices import Extent, mixed, size
from stridewise.mlir.instructions import Scalar, constant
from stridewise.mlir.text import Block, Tensor, element_type, listed, operands

Loops = tuple[int | None, ...]
"""An indexing map: for each axis of a tensor, the loop that runs along it, or None to stay at 0."""


def empty(block: Block, dtype: DType, shape: Shape) -> Tensor:
    dynamic = ", ".join(size(block, extent) for extent in shape if not is_static(extent))
    return block.top.tensor(f"tensor.empty({dynamic}) :", "empty", dtype, shape)


def filled(block: Block, value: Number, dtype: DType, shape: Shape) -> Tensor:
    operation = f"linalg.fill ins({constant(block, value, dtype)}) outs({empty(block, dtype, shape)}) ->"
    return block.tensor(operation, "filled", dtype, shape)


def transpose(block: Block, x: Tensor, order: Sequence[int]) -> Tensor:
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(block, x, shape)
    operation = (
        f"linalg.transpose ins({x}) outs({empty(block, x.dtype, shape)}) permutation = {listed(order)}"
    )
    return Tensor(block.let(operation, "transposed"), x.dtype, shape)


def reshape(block: Block, x: Tensor, shape: Shape) -> Tensor:
    """Merge and then split as few axes as will do."""
    if shape == x.shape:
        return x
    merged, split = _matching_runs(x.shape, shape)
    if len(merged) < len(x.shape):
        coarse = tuple(math.prod(x.shape[axis] for axis in run) for run in merged)
        x = block.tensor(
            f"tensor.collapse_shape {x.name} {merged} : {x.type} into", "merged", x.dtype, coarse
        )
    if len(split) < len(shape):
        operation = f"tensor.expand_shape {x.name} {split} output_shape {mixed(block, shape)} : {x.type} into"
        x = block.tensor(operation, "split", x.dtype, shape)
    return x


def _matching_runs(old: Shape, new: Shape) -> tuple[list[list[int]], list[list[int]]]:
    """The axes of two shapes, cut into as many runs as can have equal sizes, none of them 1."""
    spans = [[math.prod(shape[:end]) for end in range(len(shape) + 1)] for shape in (old, new)]
    cuts = [span for span in dict.fromkeys(spans[0]) if span in spans[1] and hint(span) > 1]

    def runs(spans: list[int]) -> list[list[int]]:
        ends = [*map(spans.index, cuts[:-1]), len(spans) - 1] if cuts else []
        return [list(range(start, end)) for start, end in zip([0, *ends], ends, strict=False)]

    return runs(spans[0]), runs(spans[1])


def bitcast(block: Block, x: Tensor, dtype: DType) -> Tensor:
    if dtype is x.dtype:
        return x
    if math.prod(x.shape) != 1:
        return block.tensor(f"tensor.bitcast {x} to", "bits", dtype, x.shape)
    # IREE fails to compile this for one element, unless the type hides the size.
    old, new = (f"tensor<?x{element_type(kind)}>" for kind in (x.dtype, dtype))
    hidden = block.let(f"tensor.cast {reshape(block, x, (1,))} to {old}", "cast")
    bits = block.let(f"tensor.bitcast {hidden} : {old} to {new}", "bits")
    return reshape(block, block.tensor(f"tensor.cast {bits} : {new} to", "cast", dtype, (1,)), x.shape)


def _box(block: Block, starts: Sequence[Extent], shape: Shape, steps: Shape | None) -> str:
    return " ".join(mixed(block, values) for values in (starts, shape, steps or (1,) * len(shape)))


def extract_slice(
    block: Block, x: Tensor, starts: Sequence[Extent], shape: Shape, steps: Shape | None = None
) -> Tensor:
    if shape == x.shape:
        return x
    operation = f"tensor.extract_slice {x.name}{_box(block, starts, shape, steps)} : {x.type} to"
    return block.tensor(operation, "slice", x.dtype, shape)


def insert_slice(
    block: Block, base: Tensor, x: Tensor, starts: Sequence[Extent], steps: Shape | None = None
) -> Tensor:
    operation = (
        f"tensor.insert_slice {x.name} into {base.name}{_box(block, starts, x.shape, steps)} : {x.type} into"
    )
    return block.tensor(operation, "placed", base.dtype, base.shape)


def extract(block: Block, x: Tensor, index: Sequence[str]) -> Scalar:
    return Scalar(block.let(f"tensor.extract {x.name}{listed(index)} : {x.type}"), x.dtype)


def pad(block: Block, x: Tensor, value: Number, starts: Shape, shape: Shape) -> Tensor:
    region = Block(block)
    after = [whole - start - extent for whole, start, extent in zip(shape, starts, x.shape, strict=True)]
    body = region.braced(
        f"tensor.yield {constant(block, value, x.dtype)}", [f"{region.fresh('i')} : index" for _ in shape]
    )
    operation = (
        f"tensor.pad {x.name} low{mixed(block, starts)} high{mixed(block, after)} {body} : {x.type} to"
    )
    return block.tensor(operation, "padded", x.dtype, shape)


def concatenate(block: Block, parts: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
    names, types = operands(*parts).split(" : ")
    return block.tensor(f"tensor.concat dim({axis}) {names} : ({types}) ->", "joined", parts[0].dtype, shape)


def _indexing_maps(count: int, maps: Sequence[Loops]) -> str:
    def dimensions(loops: Sequence[int | None]) -> str:
        return ", ".join("0" if loop is None else f"d{loop}" for loop in loops)

    spelled = (f"affine_map<({dimensions(range(count))}) -> ({dimensions(loops)})>" for loops in maps)
    return "indexing_maps = [" + ",\n                     ".join(spelled) + "]"


def contract(block: Block, a: Tensor, b: Tensor, start: Tensor, maps: Sequence[Loops]) -> Tensor:
    """`start` plus a product. The loops are the result's axes in order, and then those that are summed."""
    count = len({loop for loops in maps for loop in loops})
    named = {
        ((0, 1), (1,), (0,)): "matvec",
        ((1,), (1, 0), (0,)): "vecmat",
        ((0, 2), (2, 1), (0, 1)): "matmul",
        ((0, 1, 3), (0, 3, 2), (0, 1, 2)): "batch_matmul",
    }.get(tuple(maps))  # type: ignore[arg-type]
    head = named or f"contract\n    {_indexing_maps(count, maps)}\n   "
    return block.tensor(
        f"linalg.{head} ins({operands(a, b)}) outs({start}) ->", "product", start.dtype, start.shape
    )


class Generic:
    """A `linalg.generic` with a loop for each extent of `shape`. Write its `body`, and then `finish` it."""

    def __init__(self, block: Block, shape: Shape) -> None:
        self.block, self.shape, self.body = block, shape, Block(block)
        self._inputs: dict[tuple[Tensor, Loops], Scalar] = {}

    def load(self, x: Tensor, loops: Loops) -> Scalar:
        if len(loops) == len(self.shape):  # So that an identity map reads as one.
            loops = tuple(k if loop is None and self.shape[k] == 1 else loop for k, loop in enumerate(loops))
        if (x, loops) not in self._inputs:
            self._inputs[x, loops] = Scalar(self.body.fresh("in"), x.dtype)
        return self._inputs[x, loops]

    def position(self, loop: int) -> str:
        return self.body.let(f"linalg.index {loop} : index")

    def spans(self, loops: Loops) -> bool:
        """Whether each loop runs along an input, or along a result with these `loops`."""
        return not set(range(len(self.shape))).difference(loops, *(used for _, used in self._inputs))

    def finish(self, name: str, value: Scalar, start: Tensor, loops: Loops, old: str = "") -> Tensor:
        """Yield `value` into `start`, whose element is called `old`. Loops that it lacks are reductions."""
        every = tuple(range(len(self.shape)))
        kinds = listed('"parallel"' if loop in loops else '"reduction"' for loop in every)
        maps = _indexing_maps(len(every), [*(used for _, used in self._inputs), loops])
        inputs = f"ins({operands(*(x for x, _ in self._inputs))}) " if self._inputs else ""
        arguments = [*self._inputs.values(), Scalar(old or self.body.fresh("out"), start.dtype)]
        operation = (
            f"linalg.generic {{\n    {maps},\n    iterator_types = {kinds}}}\n"
            f"    {inputs}outs({start}) {self.body.braced(f'linalg.yield {value}', arguments)} ->"
        )
        return self.block.tensor(operation, name, start.dtype, start.shape)
