"""Matrix products and attention: generated, with their epilogues, wherever that beats PyTorch's library."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from stridewise import targets
from stridewise.frontend.attention import Attention
from stridewise.frontend.composites import Term
from stridewise.frontend.layers import affine
from stridewise.frontend.products import Library
from stridewise.frontend.torch.rules import Site, Unsupported, require_fits, rule
from stridewise.frontend.torch.values import Tensor
from stridewise.ir.graph import Node
from stridewise.ir.layout import Layout
from stridewise.ir.sizes import is_static


@functools.cache
def _library_is_narrow() -> bool:
    """MKL keeps to 256-bit vectors on AMD's cores, and so to half of what those with AVX-512 can do."""
    is_zen = targets.runs_here("avx512") and targets.lookup("cpu").cpu.startswith("znver")
    return is_zen and bool(torch.backends.mkl.is_available())  # type: ignore[no-untyped-call]


def _multiplier(site: Site, a: Layout, b: Layout) -> Callable[..., Node]:
    """`Products.multiply` for this graph. Raises Unsupported if such factors are left to PyTorch."""
    library = Library(site.device.type != "cpu", _library_is_narrow())
    if why := site.products.refusal(a, b, library):
        raise Unsupported(why)
    return functools.partial(site.products.multiply, site.graph, library=library)


@rule("mm bmm")
def product(site: Site, a: Tensor, b: Tensor) -> Term:
    return Term(site.graph, _multiplier(site, a.layout, b.layout)(a.node, b.node, b.layout))


@rule("mv")
def matrix_by_vector(site: Site, a: Tensor, b: Tensor) -> Term:
    graph, column = site.graph, replace(b.layout, shape=(*b.shape, 1), strides=(*b.layout.strides, 0))
    result = _multiplier(site, a.layout, column)(a.node, graph.reshape(b.node, column.shape), column)
    return Term(graph, graph.reshape(result, site.shape))


@rule("addmm baddbmm addmv")
def product_with_bias(site: Site, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Term:
    is_uniform = bias.dtype is a.dtype is site.dtype  # Eager refuses other types, which its fakes promote.
    if not (is_uniform and site.dtype.is_float and is_static((beta, alpha)) and alpha):
        raise Unsupported
    for factor in (beta, alpha):
        require_fits(factor, site.dtype)
    result = affine((product if b.ndim > 1 else matrix_by_vector)(site, a, b), site.term(alpha), None)
    if not beta:  # The bias is then ignored, even if it is NaN.
        return result
    return result + affine(site.term(bias), site.term(beta), None)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    site: Site, query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, mask: Any, scale: Any
) -> tuple[Node, Node]:
    one_transposed = replace(key.layout, shape=key.shape[:-3:-1], strides=key.layout.strides[:-3:-1])
    generate = _multiplier(site, query.layout, one_transposed)
    if dropout:
        raise Unsupported

    def multiply(a: Node, b: Node, transposed: bool) -> Node:
        return generate(a, b, (key if transposed else value).layout, transposed=transposed)

    scale = None if scale is None else site.term(scale, shape=()).node
    mask = mask and site.term(mask, shape=(*query.shape[:-1], key.shape[-2])).node
    layer = Attention(site.graph, multiply, scale, causal, mask)
    return layer.apply(query.shape[:-2], query.node, key.node, value.node)
