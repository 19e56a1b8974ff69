"""Rules for softmax, the norms and the likelihood loss, forward and backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.frontend import composites, layers
from stridewise.frontend.composites import Term
from stridewise.frontend.layers import Rows
from stridewise.frontend.torch.rules import Site, Unsupported, axes_of, rule, wide
from stridewise.frontend.torch.values import Tensor
from stridewise.ir.dtypes import I64
from stridewise.ir.index import positions
from stridewise.ir.layout import Shape

_NONE, _MEAN = 0, 1  # Among ATen's codes for a loss's reduction.


def _rows(site: Site, x: Tensor, dims: Any) -> Rows:
    return Rows(site.graph, x.shape, axes_of(dims, x.ndim))


rule("_softmax")(lambda site, x, dim, _: layers.softmax(site.term(x), _rows(site, x, dim)))
rule("_safe_softmax")(lambda site, x, dim, _: layers.softmax(site.term(x), _rows(site, x, dim), safe=True))
rule("_log_softmax")(lambda site, x, dim, _: layers.log_softmax(site.term(x), _rows(site, x, dim)))


@rule("logsumexp")
def logsumexp(site: Site, x: Tensor, dims: Sequence[int], _: bool) -> Term:
    return layers.logsumexp(site.own(x, wide(site.dtype)), _rows(site, x, dims))


@rule("_softmax_backward_data")
def softmax_backward(site: Site, grad: Tensor, output: Tensor, dim: int, _: Any) -> Term:
    rows, g, y = _rows(site, grad, dim), site.term(grad), site.term(output)
    return y * (g - rows.spread(rows.fold("add", g * y)))


@rule("_log_softmax_backward_data")
def log_softmax_backward(site: Site, grad: Tensor, output: Tensor, dim: int, _: Any) -> Term:
    rows, g = _rows(site, grad, dim), site.term(grad)
    return g - site.term(output).apply("exp") * rows.spread(rows.fold("add", g))


# Norms


def _trailing(site: Site, x: Tensor, normalized: Shape) -> Rows:
    if 0 in x.shape:
        raise Unsupported
    return Rows(site.graph, x.shape, tuple(range(x.ndim - len(normalized), x.ndim)))


@rule("native_layer_norm")
def layer_norm(
    site: Site, x: Tensor, normalized: Shape, weight: Any, bias: Any, eps: float
) -> tuple[Term, ...]:
    standard, mean, scale = layers.standardize(site.term(x), _trailing(site, x, normalized), eps)
    return layers.affine(standard, weight and site.term(weight), bias and site.term(bias)), mean, scale


def _saved_mean(site: Site, x: Term, rows: Rows, mean: Tensor) -> Term:
    """PyTorch's tracer may round it to 16 bits where eager does not, which can swamp the deviations."""
    return rows.mean(x) if mean.dtype.is_half else _per_row(site, rows, mean)


def _per_row(site: Site, rows: Rows, statistic: Tensor) -> Term:
    shape = tuple(rows.shape[axis] for axis in rows.others.axes)
    return Term(site.graph, site.graph.reshape(site.own(statistic).node, shape))


@rule("native_layer_norm_backward")
def layer_norm_backward(
    site: Site, grad: Tensor, x: Tensor, normalized: Shape, mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> tuple[Term, ...]:
    def full(tensor: Tensor) -> Term:
        return site.term(tensor, wide(x.dtype), x.shape)

    rows, g = _trailing(site, x, normalized), full(grad)
    standard = (full(x) - rows.spread(_saved_mean(site, full(x), rows, mean))) * full(scale)
    inner = layers.affine(g, weight and full(weight), None)
    centred = inner - rows.spread(rows.mean(inner)) - standard * rows.spread(rows.mean(inner * standard))
    return centred * full(scale), rows.others.fold("add", g * standard), rows.others.fold("add", g)


def _channels(site: Site, x: Tensor) -> Rows:
    if 0 in x.shape:
        raise Unsupported
    return Rows(site.graph, x.shape, (1,)).others


@rule("_native_batch_norm_legit_no_training")
def batch_norm(site: Site, x: Tensor, *parameters: Any) -> tuple[Term | None, ...]:
    *per_channel, _, eps = parameters
    weight, bias, mean, variance = (p and site.own(p, wide(x.dtype)) for p in per_channel)
    channels = Rows(site.graph, x.shape, (1,)).others
    result = layers.batch_norm(site.term(x), channels, mean, variance, weight, bias, eps)
    if site.device.type == "cpu":  # Only a GPU saves the statistics for the backward pass.
        return result, None, None
    return result, mean, 1 / (variance + eps).apply("sqrt")


@rule("_native_batch_norm_legit_functional")
def training_batch_norm(site: Site, x: Tensor, *parameters: Any) -> tuple[Term | None, ...]:
    *per_channel, is_training, momentum, eps = parameters
    weight, bias, old_mean, old_variance = (p and site.own(p, wide(x.dtype)) for p in per_channel)
    if not is_training:
        return *batch_norm(site, x, *per_channel, momentum, eps), old_mean, old_variance
    rows, value = _channels(site, x), site.own(x)
    mean = rows.mean(value)
    variance, unbiased = (
        Term(site.graph, composites.variance(site.graph, value.node, rows.axes, None, lost))
        for lost in (0, 1)
    )
    return (
        layers.batch_norm(value, rows, mean, variance, weight, bias, eps),
        mean,
        1 / (variance + eps).apply("sqrt"),
        mean * momentum + old_mean * (1 - momentum),
        unbiased * momentum + old_variance * (1 - momentum),
    )


@rule("native_batch_norm_backward")
def batch_norm_backward(site: Site, grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> tuple[Term, ...]:
    running_mean, running_variance, saved_mean, saved_scale, is_training, eps, _ = rest
    rows, value, g = _channels(site, x), site.own(x), site.own(grad)
    if is_training:
        mean, scale = _saved_mean(site, value, rows, saved_mean), site.own(saved_scale)
    else:
        mean, scale = site.own(running_mean), 1 / (site.own(running_variance) + eps).apply("sqrt")
    centred = value - rows.spread(mean)
    slope = g - rows.spread(rows.mean(g)) - centred * rows.spread(rows.mean(g * centred) * scale * scale)
    gain = rows.spread(layers.affine(scale, weight and site.own(weight), None))
    return (slope if is_training else g) * gain, rows.fold("add", g * centred) * scale, rows.fold("add", g)


@rule("native_group_norm_backward")
def group_norm_backward(
    site: Site, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *rest: Any
) -> tuple[Term, ...]:
    """It sums over each channel of each sample first, so that all three gradients share one pass."""
    (batch, channels, area, groups, _), graph = rest, site.graph
    if 0 in x.shape:
        raise Unsupported
    shape = (batch, groups, channels // groups, area)
    rows, planes = Rows(graph, shape, (2, 3)), Rows(graph, shape, (3,))
    members, samples = Rows(graph, shape[:3], (2,)), Rows(graph, shape[:3], (0,))
    value, g = (Term(graph, graph.reshape(site.own(tensor).node, shape)) for tensor in (x, grad))
    centred, r = value - rows.spread(_saved_mean(site, value, rows, mean)), site.own(scale)
    gain = layers.affine(members.spread(r), weight and samples.spread(_per_row(site, samples, weight)), None)
    offset, tilt = (members.mean(planes.mean(each) * gain) for each in (g, g * centred))
    slope = g * planes.spread(gain) - rows.spread(offset) - centred * rows.spread(tilt * r * r)
    by_weight = planes.fold("add", g * centred) * members.spread(r)
    per_sample = (graph.reshape(each.node, (batch, channels)) for each in (by_weight, planes.fold("add", g)))
    return slope, *(Term(graph, graph.reduce("add", each, (0,))) for each in per_sample)


# Negative log-likelihood


def _targets(
    site: Site, x: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[Rows, Term, Term, Term]:
    """The rows of classes, each row's class, and its weight, which is 0 if the row is ignored."""
    if 0 in x.shape or (x.ndim == 1 and target.ndim):
        raise Unsupported
    rows, given = _rows(site, x, min(x.ndim - 1, 1)), site.own(target, I64)
    skipped = given.equals(ignored)
    chosen = layers.checked_class(given.replace(skipped, 0), rows)
    if weight:
        weights = Term(site.graph, site.graph.gather(site.own(weight, wide(x.dtype)).node, [chosen.node]))
    else:
        weights = site.term(1, wide(x.dtype), target.shape)
    return rows, chosen, weights.replace(skipped, 0), skipped


@rule("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    site: Site, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int
) -> tuple[Term, Term]:
    rows, chosen, weights, skipped = _targets(site, x, target, weight, ignored)
    losses = (-rows.pick(site.own(x), chosen) * weights).replace(skipped, 0)
    if reduction == _NONE and target.ndim:
        return losses, site.term(0, shape=())
    batch = _rows(site, target, None)
    total, total_weight = batch.fold("add", losses), batch.fold("add", weights)
    return total / total_weight if reduction == _MEAN else total, total_weight


@rule("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    site: Site,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Term:
    rows, chosen, weights, skipped = _targets(site, x, target, weight, ignored)
    slope = -site.term(grad, shape=target.shape)
    if reduction == _MEAN:
        slope /= site.term(total, shape=target.shape)
    classes = Term(site.graph, site.graph.iota(x.shape, positions(x.shape)[rows.axes[0]]))
    return rows.spread((slope * weights).replace(skipped, 0)).replace(classes.differs(rows.spread(chosen)), 0)
