"""The PyTorch front end: turns a functional FX graph of ATen ops into a graph.

record, decompose, strides       an FX graph -> a Listing of the ops that we keep
listing                          that Listing, which is what the disk cache holds
importer, extents, values,       a Listing and one call's inputs -> a graph
library, overlap, unused
rules                            the table of rules
pointwise, reductions, views,    the rules
indexing, networks, pooling,
products, random
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from stridewise.frontend.products import Products
from stridewise.frontend.torch import indexing, networks, pointwise, pooling, products, reductions  # noqa: F401 (rules)
from stridewise.frontend.torch.importer import Imported, import_listing
from stridewise.frontend.torch.listing import Listing
from stridewise.frontend.torch.record import record

__all__ = ["Imported", "Listing", "import_graph", "import_listing", "record"]


def import_graph(module: fx.GraphModule, inputs: Sequence[Any]) -> Imported:
    """The graph of a module for these inputs, which give each symbolic size its hint."""
    return import_listing(record(module), inputs, Products())
