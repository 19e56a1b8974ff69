"""Guards AOTAutograd's belief that a write shows only in inputs that shared its storage during tracing.

Others may come to share it in a later call, and two storages may lie over the same memory, as
`torch.from_numpy` makes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor

from stridewise.frontend.torch.overlap import overlap_test, span_of, write_overlaps
from stridewise.options import Options
from stridewise.pytorch.eager import uncompiled

Test = Callable[[Sequence[Any]], bool]
_storage = torch._C._storage_id  # type: ignore[attr-defined]
_get_data = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


def foreseen_test(module: fx.GraphModule, examples: Sequence[Any]) -> Test | None:
    """A test of whether a call's inputs overlap only as AOTAutograd knows. None if all calls pass."""
    nodes = module.graph.find_nodes(op="placeholder")
    fakes = {k: nodes[k].meta["example_value"] for k, x in enumerate(examples) if _has_memory(x)}
    # A write through `.data` counts towards no input's version.
    unversioned = module.graph.find_nodes(op="call_function", target=_get_data)
    written = {k for k, fake in fakes.items() if unversioned or (not fake.is_inference() and fake._version)}
    if not written or len(fakes) < 2:
        return None
    static = {k for k, fake in fakes.items() if torch.SymInt not in map(type, (*fake.shape, *fake.stride()))}
    overlaps = overlap_test({k: span_of(examples[k]) if k in static else None for k in fakes}, written)
    traced = {slot: _storage(examples[slot]) for slot in fakes}
    changed = {traced[slot] for slot in written}

    def storages_overlap(inputs: Sequence[Any]) -> bool:
        storages = {(was, inputs[slot].untyped_storage()) for slot, was in traced.items()}
        return write_overlaps((x.data_ptr(), x.nbytes(), was in changed) for was, x in storages)

    first = min(fakes)
    return lambda inputs: (
        type(inputs[first]) is FakeTensor or not overlaps(inputs) or not storages_overlap(inputs)
    )


def _has_memory(value: Any) -> bool:
    """Under DistributedDataParallel, Dynamo compiles each part of a graph on fakes, and calls it on them."""
    if not isinstance(value, torch.Tensor) or not torch._C._has_storage(value):
        return False
    return isinstance(value, FakeTensor) or value.data_ptr() != 0


def guarded(
    compiled: Callable[..., Any], is_foreseen: Test, module: fx.GraphModule, options: Options
) -> Callable[..., Any]:
    """Runs Dynamo's graph eagerly for the calls that fail the test."""
    eager = uncompiled(module, "a graph changes an argument whose memory another argument reaches", options)
    return lambda *inputs: compiled(*inputs) if is_foreseen(inputs) else eager(*inputs)
