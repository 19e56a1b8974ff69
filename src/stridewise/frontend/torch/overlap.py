"""Whether a call writes to memory that another of its tensors reaches. Nothing in PyTorch guards that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch


def span_of(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    reach = sum([(extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return (reach + 1) * tensor.element_size() if tensor.numel() else 0


def overlap_test(
    spans: Mapping[int, int | None], written: Collection[int]
) -> Callable[[Sequence[Any]], bool]:
    """A test of a call's inputs. `spans` has each tensor's slot, with its `span_of` unless that varies."""
    tensors = [(slot, span, slot in written) for slot, span in spans.items() if span != 0]

    def overlaps(inputs: Sequence[Any]) -> bool:
        return write_overlaps(
            [
                (x.data_ptr(), span or span_of(x), writes)
                for slot, span, writes in tensors
                if (x := inputs[slot]) is not None  # A gradient may be.
            ]
        )

    return overlaps


def write_overlaps(ranges: Iterable[tuple[int, int, bool]]) -> bool:
    """Whether a written range meets another. Each is a start, a length, and whether it is written."""
    end = written_end = 0
    for start, span, writes in sorted(ranges):
        if start < (end if writes else written_end):
            return True
        end = max(end, start + span)
        if writes:
            written_end = start + span
    return False
