"""The rules for the operators that end the backward formulas of layers: products, convolutions and normalizations."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...mode.arguments import map_tensors
from ...mode.operators import convolution, normalization
from .moves import selection
from .shards import whole
from .terms import Product, Shape, Term, kept_shape, reshaping, summing
from .unrounded import Call, Unrounded, is_given, rounded, rule

aten = torch.ops.aten


@rule(aten.mm.default, aten.bmm.default)
def _product(call: Call, x: Tensor, y: Tensor) -> Any:
    if not call.is_on_given:
        return NotImplemented
    product = Product(rounded(x).mT, rounded(y))
    return call.result([Term(product, has_weights=call.has_weights)], product.shape)


@rule(aten.mv.default)
def _product_with_vector(call: Call, x: Tensor, y: Tensor) -> Any:
    if not call.is_on_given:
        return NotImplemented
    product = Product(rounded(x).mT, rounded(y).unsqueeze(1))
    term = Term(product, has_weights=call.has_weights)
    return call.result([term.then(reshaping(product.shape, [len(x)]))], [len(x)])


@rule(aten._grouped_mm.default)
def _grouped_product(call: Call, x: Tensor, y: Tensor, ends: Tensor | None = None, *rest: Any) -> Any:
    """Two matrices give the experts' weights their gradients. The other forms give those of tokens."""
    if ends is None:
        return _product(call, x, y)
    if not (call.is_on_given and x.ndim == y.ndim == 2):
        return NotImplemented
    x = whole(rounded(x)).mT
    y = whole(rounded(y))
    shape = len(ends), x.shape[1], y.shape[1]
    spans = pairwise([0, *whole(ends).tolist()])
    terms = [
        Term(Product(x[start:stop], y[start:stop])).then(selection(shape, 0, expert))
        for expert, (start, stop) in enumerate(spans)
    ]
    return call.result(terms, shape)


def _results(call: Call, weight: Sequence[Term], bias: Sequence[Term], shapes: Sequence[Shape], dtype: Any) -> Any:
    """For an operator whose last argument says which it must find of the input's, weight's and bias's gradients."""
    gradient, *settings, wanted = call.args
    first = None
    if wanted[0]:
        first = call.operator(rounded(gradient), *settings, [True, False, False])[0]

    def unrounded(place: int, terms: Sequence[Term]) -> Unrounded | None:
        if not wanted[place]:
            return None
        return Unrounded(terms, lambda: call.run()[place].to(dtype), shapes[place - 1], dtype, gradient.device)

    return first, unrounded(1, weight), unrounded(2, bias)


def _summed(source: Callable[[], Tensor], shape: Shape, axes: Sequence[int], result: Shape) -> list[Term]:
    step = summing(shape, axes)
    return [Term(source, (step, reshaping(kept_shape(shape, step.axes), result)))]


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


@rule(aten.convolution_backward.default)
def _convolution(call: Call, gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> Any:
    if not is_given(gradient):
        return NotImplemented
    *settings, wanted = rest
    values = whole(rounded(gradient))
    groups = settings[-1]
    by_group = reshaping((groups, len(weight) // groups, weight[0].numel()), weight.shape)
    of_weight = []
    if wanted[1]:
        operands = convolution.weight_operands(values, whole(x), weight, settings)
        of_weight = [Term(partial(_made, make)).then(by_group) for make in operands]
    channels = values.shape[1:2]
    of_bias = _summed(lambda: values, values.shape, _all_but_channels(values), channels)
    return _results(call, of_weight, of_bias, [weight.shape, channels], weight.dtype)


def _made(make: Callable[[], tuple[Tensor, Tensor]]) -> Product:
    return Product(*make())


def _normalization(call: Call, operands: Sequence[Tensor], axes: Sequence[int], shape: Shape, like: Tensor) -> Any:
    """The operands are the gradient, the input, its mean and its scale. The weights have this shape."""
    gradient = operands[0]
    of_weight = _summed(partial(normalization.weight_terms, *operands), gradient.shape, axes, shape)
    of_bias = _summed(lambda: gradient, gradient.shape, axes, shape)
    return _results(call, of_weight, of_bias, [shape, shape], like.dtype)


@rule(aten.native_layer_norm_backward.default)
def _layer_norm(call: Call, gradient: Tensor, x: Tensor, shape: Shape, mean: Tensor, scale: Tensor, *rest: Any) -> Any:
    if not is_given(gradient):
        return NotImplemented
    weight, bias, _ = rest
    operands = [whole(each) for each in (rounded(gradient), x, mean, scale)]
    return _normalization(call, operands, range(x.ndim - len(shape)), shape, bias if weight is None else weight)


@rule(aten.native_group_norm_backward.default)
def _group_norm(call: Call, gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, *rest: Any) -> Any:
    if not is_given(gradient):
        return NotImplemented
    weight, batch, channels, size, groups, _ = rest
    images = [whole(each).reshape(batch, groups, channels // groups, size) for each in (rounded(gradient), x)]
    statistics = [whole(each)[..., None, None] for each in (mean, scale)]
    return _normalization(call, images + statistics, [0, 3], [channels], x if weight is None else weight)


@rule(aten.native_batch_norm_backward.default)
def _batch_norm(call: Call, gradient: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    """It trains only as an instance norm, whose channels are those of all the examples."""
    if not is_given(gradient):
        return NotImplemented
    *settings, _ = rest
    statistics = normalization.statistics_by_channel(x, *map_tensors(whole, settings))
    operands = [whole(rounded(gradient)), whole(x), *statistics]
    return _normalization(call, operands, _all_but_channels(x), x.shape[1:2], x if weight is None else weight)
