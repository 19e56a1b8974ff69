"""Matrix products: generated, with their epilogues, wherever that beats PyTorch's library."""

from __future__ import annotations

import functools
from typing import Any

import torch

from stridewise import targets
from stridewise.frontend.composites import Term
from stridewise.frontend.products import Library, matrix_product
from stridewise.frontend.torch.rules import Site, Unsupported, rule
from stridewise.frontend.torch.values import Tensor


@functools.cache
def _library_is_narrow() -> bool:
    """MKL keeps to 256-bit vectors on AMD's cores, and so to half of what those with AVX-512 can do."""
    is_zen = targets.runs_here("avx512") and targets.lookup("cpu").cpu.startswith("znver")
    return is_zen and bool(torch.backends.mkl.is_available())  # type: ignore[no-untyped-call]


@rule("mm bmm")
def product(site: Site, a: Tensor, b: Tensor) -> Term:
    library = Library(site.device.type != "cpu", _library_is_narrow())
    if why := site.products.refusal(a.layout, b.layout, library):
        raise Unsupported(why)
    return Term(site.graph, matrix_product(site.graph, a.node, b.node, b.layout, site.products.on_cpu))


@rule("addmm baddbmm")
def product_with_bias(site: Site, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Term:
    if (beta, alpha) != (1, 1):
        raise Unsupported
    return product(site, a, b) + site.term(bias)
