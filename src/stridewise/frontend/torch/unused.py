"""The parts of a backward graph that eager skips, since they serve only results that nobody used.

AOTAutograd runs them on zeros. That leaves zeros where eager leaves None, and NaN where a slope is infinite.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from stridewise.frontend.torch.library import is_impure
from stridewise.frontend.torch.listing import Listing, Ref, leaves


class _Pass(threading.local):
    """No context variable would do, since PyTorch runs a backward graph in the context of its caller."""

    arrived: tuple[bool, ...] = ()  # Whether each result of the forward graph has a gradient.


CURRENT = _Pass()
JOINS = (torch.ops.aten.add.Tensor, torch.ops.aten.cat.default)
"""The ops by which autograd brings the gradients of several uses together."""


def skipped_values(listing: Listing, arrived: tuple[bool, ...]) -> set[int]:
    """The numbers of those that come from missing gradients, and from no other."""
    if len(arrived) != len(listing.gradients):
        return set()
    is_live = dict(zip(listing.gradients, arrived, strict=True))
    for number, (target, args, kwargs, *_) in enumerate(listing.instructions, len(listing.inputs)):
        sources = [is_live.get(arg.number) for arg in leaves((args, kwargs)) if type(arg) is Ref]
        if set(sources) - {None} and not _reads_only_a_shape(target):
            is_live[number] = any(sources) or (target in JOINS and None in sources) or is_impure(target)
    return {number for number, live in is_live.items() if not live}


def _reads_only_a_shape(target: Any) -> bool:
    name = getattr(target, "_opname", "")
    return name.endswith("_like") or name.startswith(("new_", "sym_"))
