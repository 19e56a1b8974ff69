"""The MLIR export: a trace as a module of linalg on tensors, in upstream dialects alone.

numbers, boundary           take out what a module lacks: the script's arithmetic, and memory
module, dynamic             `main`: its signature, its constants, and its dynamic sizes
operations, views           an operation on tensors for each node, or for each pointwise expression
scalars, routines           the bodies of those operations
tensors, instructions,      MLIR's syntax
indices, text
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from stridewise.errors import StridewiseError, Untraceable
from stridewise.frontend.capture.session import Trace
from stridewise.frontend.capture.trees import leaves
from stridewise.frontend.numpy.geometry import Blank, layout_of
from stridewise.ir import dtypes
from stridewise.ir.graph import Node
from stridewise.ir.layout import TensorSpec
from stridewise.mlir.boundary import Given
from stridewise.mlir.module import module
from stridewise.mlir.numbers import Numbers


def export(name: str, trace: Trace, outputs: Sequence[TensorSpec] | None) -> str:
    """The trace must have been made on blanks, for this export alone. `outputs` are the requested layouts."""
    numbers, inputs = Numbers(trace.graph, trace.script), list[Given | Node]()
    for slot, (variable, example, label) in enumerate(trace.script.inputs):
        if slot not in trace.layouts:
            inputs.append(numbers.named(variable))
        elif dtypes.from_numpy(dtype := trace.layouts[slot].dtype):
            elements = None if type(example) is Blank else example
            inputs.append(Given(label, layout_of(trace.layouts[slot]), elements))
        else:
            raise StridewiseError(f"{label}: expected real numbers or booleans for MLIR, found {dtype}")
    try:
        return module(name, trace.graph, inputs, _results(trace, numbers), outputs)
    except Untraceable as error:
        raise StridewiseError(f"{name} can't be exported, as {error}") from None


@dataclass
class _Result:
    node: Node

    def __bool__(self) -> NoReturn:
        raise StridewiseError("MLIR can't express a result whose type depends on data. Use np.where.")


def _results(trace: Trace, numbers: Numbers) -> list[Node]:
    """A node for each array or number that the function returns, however often, and constant or not."""
    script = trace.script
    used = compile(trace.result, "<result>", "eval").co_names
    namespace = {
        variable: _Result(numbers.named(variable)) for variable in used if variable in script.numbers
    }
    namespace |= {f"r{k}": _Result(output.memory) for k, output in enumerate(trace.outputs)}
    try:
        found = leaves(eval(trace.result, script.constants | namespace))
    except NameError:
        raise StridewiseError(
            "MLIR can't express returning an object that is not new. Return its arrays."
        ) from None
    return [x.node if type(x) is _Result else numbers.constant(x) for x in found if x is not None]
