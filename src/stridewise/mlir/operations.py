"""The graph's nodes, as operations on tensors.

Pointwise nodes that have one consumer join its `linalg.generic`, so an expression stays in one piece.
Views, constants and iotas join every consumer, and become tensors only where an operation needs one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath

from stridewise.ir.dtypes import I64
from stridewise.ir.graph import Node, Origin, reachable
from stridewise.ir.index import Atom, Index, Lookup, Position, compose
from stridewise.ir.layout import Shape
from stridewise.ir.ops import OPS, identity
from stridewise.ir.sizes import is_static
from stridewise.mlir import indices, scalars, tensors, views
from stridewise.mlir.instructions import Scalar, constant, instruction
from stridewise.mlir.tensors import Generic
from stridewise.mlir.text import Block, Tensor, quoted

_FORMULAS = ("view", "constant", "iota", "undefined")
_ELEMENTWISE = frozenset({*OPS, "cast", "bitcast", "gather"})


def _statements(roots: Sequence[Node]) -> dict[Node, list[Node]]:
    """The nodes that get an operation, in order; each with the nodes that join it, and then itself."""
    homes: dict[Node, set[Node | None]] = defaultdict(set, {root: {None} for root in roots})
    members: dict[Node, list[Node]] = {}
    for node in reversed(reachable(roots)):
        home = (next(iter(homes[node])) if len(homes[node]) == 1 else None) or node
        members.setdefault(home, []).append(node)
        for number, arg in enumerate(node.args):
            if node.op == "place":
                joins = arg.op == "place" and number == 0
            else:
                has_body = node.op in _ELEMENTWISE or node.op in ("reduce", "contract", "strided")
                joins = has_body and arg.op in _ELEMENTWISE and (node.op, number) != ("gather", 0)
            homes[arg].add(home if joins else None)
    return {home: nodes[::-1] for home, nodes in reversed(members.items()) if home.op not in _FORMULAS}


class Operations:
    """Appends to the body of a function. `leaves` has the tensor of each parameter and literal."""

    def __init__(self, block: Block, leaves: Mapping[Node, Tensor]) -> None:
        self.block, self._tensors = block, dict(leaves)
        self._origin: Origin | None = None

    def compute(self, roots: Sequence[Node]) -> None:
        for node, members in _statements(roots).items():
            if node not in self._tensors:
                self._cite(node.origin)
                self._tensors[node] = self._statement(node, members)

    def _cite(self, origin: Origin | None) -> None:
        if origin and origin != self._origin:
            self.block.lines.append(f"// {quoted(PurePath(origin.file).name)[1:-1]}:{origin.line}")
            self._origin = origin

    def tensor(self, node: Node) -> Tensor:
        if node not in self._tensors:
            self._tensors[node] = self._formula(node)
        return self._tensors[node]

    def _formula(self, node: Node) -> Tensor:
        if node.op == "undefined":
            return tensors.empty(self.block, node.dtype, node.shape)
        if node.op == "constant":
            return tensors.filled(self.block, node.attr, node.dtype, node.shape)
        access, long = self.access(node), {axis for axis, extent in enumerate(node.shape) if extent != 1}
        if not access or long - {*access[1]}:  # It takes index arithmetic, or a broadcast.
            return self._elementwise(node, [])
        x, axes = access[0], [axis for axis in access[1] if axis is not None]
        if axes != sorted(axes):
            x = tensors.transpose(self.block, self._squeezed(*access)[0], [*map(axes.index, sorted(axes))])
        return tensors.reshape(self.block, x, node.shape)

    def access(self, node: Node) -> tuple[Tensor, tensors.Loops] | None:
        """A tensor, and the node's axis that runs along each of its own, if that describes the node."""
        if node.op not in _FORMULAS:
            return self.tensor(node), tuple(None if n == 1 else axis for axis, n in enumerate(node.shape))
        if node.op == "view" and (steps := views.steps(node.args[0].shape, node.attr)):
            return steps.apply(self.block, self.tensor(node.args[0])), steps.axes
        return None

    def _squeezed(self, x: Tensor, axes: tensors.Loops) -> tuple[Tensor, list[int]]:
        shape = tuple(extent for extent, axis in zip(x.shape, axes, strict=True) if axis is not None)
        return tensors.reshape(self.block, x, shape), [axis for axis in axes if axis is not None]

    def _statement(self, node: Node, members: list[Node]) -> Tensor:
        match node.op:
            case "reduce":
                return self._reduction(node, members)
            case "contract":
                return self._product(node, members) or self._reduction(node, members)
            case "place":
                return self._assembly(members)
            case "scan":
                return self._scan(node)
            case "scatter":
                return self._scatter(node)
            case "strided":
                return self._elementwise(node.args[0], members[:-1])
            case "check":
                valid = self.tensor(node.args[0])
                holds = self.block.let(f"tensor.extract {valid.name}[] : {valid.type}", "valid")
                message = f"{node.attr.error.__name__}: {node.attr.message}"
                self.block.lines.append(f"cf.assert {holds}, {quoted(message)}")
                return valid
        return self._elementwise(node, members)

    def _elementwise(self, node: Node, members: list[Node]) -> Tensor:
        every = tuple(range(len(node.shape)))
        body = _Body(self, node.shape, every, members)
        start = tensors.empty(self.block, node.dtype, node.shape)
        return body.generic.finish(node.op, body.element(node), start, every)

    def _reduction(self, node: Node, members: list[Node]) -> Tensor:
        (combiner, folded), shape = node.attr, node.args[0].shape
        axes = tuple(axis for axis, extent in enumerate(shape) if axis not in folded or extent != 1)
        start = tensors.filled(self.block, identity(combiner, node.dtype), node.dtype, node.shape)
        kept = tuple(loop for loop, axis in enumerate(axes) if axis not in folded)
        body = _Body(self, shape, axes, members[:-1])
        generic, terms = body.generic, list(map(body.element, node.args))
        if not generic.spans(kept):  # Only an operand can give a loop its extent.
            generic, loops = Generic(self.block, generic.shape), body.loops(range(len(shape)))
            terms = [generic.load(self._elementwise(x, members[:-1]), loops) for x in node.args]
        term = instruction(generic.body, "mul", *terms) if node.op == "contract" else terms[0]
        old = Scalar(generic.body.fresh("out"), node.dtype)
        name = {"add": "sum", "mul": "product"}.get(combiner, combiner)
        return generic.finish(name, instruction(generic.body, combiner, old, term), start, kept, old.name)

    def _product(self, node: Node, members: list[Node]) -> Tensor | None:
        """A contraction, unless a broadcast makes it something else. It widens 16-bit floats by itself."""
        factors = [
            x.args[0] if x in members and x.op == "cast" and x.args[0].dtype.is_half else x for x in node.args
        ]
        if any(x in members for x in factors) or not all(accesses := list(map(self.access, factors))):
            return None
        (a, left), (b, right) = (self._squeezed(*access) for access in accesses if access)
        shape, folded = node.args[0].shape, node.attr[1]
        kept, summed = (
            [k for k, n in enumerate(shape) if n != 1 and (k in folded) == side] for side in (False, True)
        )
        if not summed or {*kept} - {*left, *right} or {*summed} - ({*left} & {*right}):
            return None
        maps = [tuple(map([*kept, *summed].index, axes)) for axes in (left, right, kept)]
        start = tensors.filled(self.block, 0, node.dtype, tuple(shape[axis] for axis in kept))
        return tensors.reshape(self.block, tensors.contract(self.block, a, b, start, maps), node.shape)

    def _assembly(self, chain: list[Node]) -> Tensor:
        """A chain of `place`s, each into the one before."""
        block, base, parts = self.block, chain[0].args[0], [self.tensor(node.args[1]) for node in chain]
        axis = _joined_axis(chain)
        if axis is not None and is_static(base.shape[axis]):  # IREE gets the sum of dynamic extents wrong.
            return tensors.concatenate(block, parts, axis, base.shape)
        if len(chain) == 1 and base.op == "constant" and set(chain[0].attr.steps) == {1}:
            return tensors.pad(block, parts[0], base.attr, chain[0].attr.starts, base.shape)
        whole = self.tensor(base)
        for node, part in zip(chain, parts, strict=True):
            whole = tensors.insert_slice(block, whole, part, *node.attr)
        return whole

    # linalg has no scan and no scatter, so these are loops that update a tensor slice by slice.

    def _scan(self, node: Node) -> Tensor:
        (combiner, (axis,)), x = node.attr, self.tensor(node.args[0])
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])

        def step(block: Block, so_far: Tensor, index: list[str]) -> Tensor:
            before = block.let(f"arith.subi {index[0]}, {block.constant(1)} : index")
            there, here = ([i if k == axis else 0 for k in range(len(shape))] for i in (before, index[0]))
            old, new = (tensors.extract_slice(block, *at, shape) for at in ((so_far, there), (x, here)))
            return tensors.insert_slice(block, so_far, _combined(block, combiner, old, new), here)

        return _loops(self.block, "scan", x, [(1, x.shape[axis])], step)

    def _scatter(self, node: Node) -> Tensor:
        base, value, *places = map(self.tensor, node.args)
        one = (1,) * len(base.shape)

        def step(block: Block, so_far: Tensor, index: list[str]) -> Tensor:
            there = [_as_index(block, tensors.extract(block, place, index)) for place in places]
            new = tensors.reshape(block, tensors.extract_slice(block, value, index, (1,) * len(index)), one)
            if node.attr:
                new = _combined(block, node.attr, tensors.extract_slice(block, so_far, there, one), new)
            return tensors.insert_slice(block, so_far, new, there)

        return _loops(self.block, "scatter", base, [(0, extent) for extent in value.shape], step)


def _joined_axis(chain: list[Node]) -> int | None:
    """The axis along which the placed values follow each other and fill the whole."""
    shape = chain[0].shape
    for axis in range(len(shape)):
        starts = [0] * len(shape)
        for node in chain:
            extents = node.args[1].shape
            expected = (*shape[:axis], extents[axis], *shape[axis + 1 :])
            if (node.attr, extents) != ((tuple(starts), (1,) * len(shape)), expected):
                break
            starts[axis] += extents[axis]
        else:
            if starts[axis] == shape[axis]:
                return axis
    return None


def _as_index(block: Block, value: Scalar) -> str:
    return block.let(f"arith.index_cast {value} to index")


def _combined(block: Block, combiner: str, old: Tensor, new: Tensor) -> Tensor:
    generic, every = Generic(block, old.shape), tuple(range(len(old.shape)))
    value = instruction(generic.body, combiner, generic.load(old, every), generic.load(new, every))
    return generic.finish(combiner, value, tensors.empty(block, old.dtype, old.shape), every)


def _loops(
    block: Block,
    name: str,
    start: Tensor,
    ranges: Sequence[tuple[int, int]],
    step: Callable[[Block, Tensor, list[str]], Tensor],
    index: Sequence[str] = (),
) -> Tensor:
    """Nested `scf.for` loops, which pass a tensor through `step`."""
    if not ranges:
        return step(block, start, list(index))
    body = Block(block)
    counter, so_far = body.fresh("i"), start._replace(name=body.fresh("so_far"))
    result = _loops(body, name, so_far, ranges[1:], step, [*index, counter])
    low, high, one = (indices.size(block, value) for value in (*ranges[0], 1))
    head = f"scf.for {counter} = {low} to {high} step {one} iter_args({so_far.name} = {start.name})"
    loop = block.let(f"{head} -> ({start.type}) {body.braced(f'scf.yield {result}')}", name)
    return start._replace(name=loop)


class _Body:
    """The elements of nodes of one shape, inside a `linalg.generic` that has a loop for each of `axes`."""

    def __init__(
        self, operations: Operations, shape: Shape, axes: tuple[int, ...], members: list[Node]
    ) -> None:
        self.operations, self.axes = operations, axes
        self.generic = Generic(operations.block, tuple(shape[axis] for axis in axes))
        self.elements: dict[Node, Scalar] = {}
        for node in members:
            self.elements[node] = self._computed(node)

    def loops(self, axes: Iterable[int | None]) -> tensors.Loops:
        return tuple(self.axes.index(axis) if axis in self.axes else None for axis in axes)

    def _computed(self, node: Node) -> Scalar:
        block = self.generic.body
        if node.op != "gather":
            return scalars.apply(block, node.op, node.dtype, *map(self.element, node.args))
        x, *chosen = node.args
        index = tuple(
            i.attr if i.op == "iota" else Index.of(Lookup(_as_index(block, self.element(i)), extent - 1))
            for i, extent in zip(chosen, x.shape, strict=True)
        )
        if x.op == "view":
            x, index = x.args[0], compose(x.attr, x.shape, index)
        return self._extracted(x, index)

    def element(self, node: Node) -> Scalar:
        block = self.generic.body
        if node in self.elements:
            return self.elements[node]
        if node.op in ("constant", "undefined"):
            return constant(block, 0 if node.attr is None else node.attr, node.dtype)
        if node.op == "iota":
            return Scalar(block.let(f"arith.index_cast {self._evaluate(node.attr)} : index to i64"), I64)
        if access := self.operations.access(node):
            return self.generic.load(access[0], self.loops(access[1]))
        return self._extracted(node.args[0], node.attr)

    def _extracted(self, x: Node, index: Sequence[Index]) -> Scalar:
        return tensors.extract(self.generic.body, self.operations.tensor(x), list(map(self._evaluate, index)))

    def _evaluate(self, index: Index) -> str:
        def variable(atom: Atom) -> str:
            if isinstance(atom, Position):
                return self.generic.position(self.axes.index(atom.number))
            assert isinstance(atom, Lookup)
            return str(atom.value)

        return indices.evaluate(self.generic.body, index, variable)
