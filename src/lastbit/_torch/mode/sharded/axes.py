"""The axes along which each operator works on pieces apart, so that they may stay cut. They are labelled as for
`einsum`. A rule saves traffic and memory, and no bit depends on it."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

Labels = tuple[Hashable, ...]
"""One for each axis. None stands for one that must be whole."""


class Call(NamedTuple):
    """An operator's call, on tensors that have no values.

    Attributes:
        given: Each argument by its name, with the defaults.
        tensors: Those among them, in order.
    """

    given: dict[str, Any]
    tensors: list[Tensor]
    results: list[Tensor]


class Axes(NamedTuple):
    inputs: list[Labels]
    results: list[Labels]


Rule = Callable[[Call], Axes]
RULES: dict[str, Rule] = {}
"""By the name of an operator's plain form, or of one overload."""


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _unlabelled(x: Tensor) -> Labels:
    return (None,) * x.ndim


def _numbered(x: Tensor) -> Labels:
    return tuple(range(x.ndim))


def broadcast(shape: Sequence[int], target: Sequence[int], labels: Sequence[Hashable]) -> Labels:
    """The labels of a shape that is broadcast to another."""
    axes = range(-len(shape), 0)
    return tuple(labels[axis] if -axis <= len(target) and shape[axis] == target[axis] else None for axis in axes)


# Those that have torch's `pointwise` tag need not be listed.
@_rule(
    "alias detach _conj _neg_view expand copy _to_copy clone fill zero empty_like zeros_like ones_like full_like "
    "masked_fill where lerp complex polar floor_divide rsub hardswish hardswish_backward hardsigmoid_backward "
    "hardtanh_backward hardshrink_backward softshrink_backward leaky_relu leaky_relu_backward elu_backward "
    "softplus_backward mish_backward gelu gelu_backward _prelu_kernel"
)
def elementwise(call: Call) -> Axes:
    result = call.results[0]
    labels = _numbered(result)
    return Axes([broadcast(x.shape, result.shape, labels) for x in call.tensors], [labels] * len(call.results))


# Each element's random number comes from its position in the whole (operators/random.py).
BY_POSITION = (
    "uniform normal log_normal exponential geometric cauchy bernoulli random native_dropout rand_like randn_like "
    "randint_like"
)
_rule(BY_POSITION)(elementwise)


def _along(call: Call, dims: int | Sequence[int] | None, apart: Sequence[Tensor | None] = ()) -> Axes:
    """Some axes must be whole, and a tensor may lack them. None or an empty list means all."""
    rank = max(x.ndim for x in [*call.tensors, *call.results] if all(x is not other for other in apart))
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    whole = {dim % max(rank, 1) for dim in listed}
    kept = tuple(axis for axis in range(rank) if axis not in whole)

    def labels(x: Tensor) -> Labels:
        if any(x is other for other in apart):
            return _unlabelled(x)
        if x.ndim == rank:
            return tuple(None if axis in whole else axis for axis in range(rank))
        return kept if x.ndim == len(kept) else _unlabelled(x)

    return Axes(list(map(labels, call.tensors)), list(map(labels, call.results)))


@_rule(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod "
    "logcumsumexp cummax cummin sort topk kthvalue mode median nanmedian sum nansum mean prod amax amin aminmax max "
    "min argmax argmin all any var std var_mean std_mean linalg_vector_norm norm logsumexp count_nonzero slice_scatter "
    "select select_backward select_scatter unbind split split_with_sizes unsafe_split unsafe_split_with_sizes cat "
    "stack gather scatter scatter_add scatter_reduce glu glu_backward flip roll"
)
def _along_its_axes(call: Call) -> Axes:
    return _along(call, call.given.get("dim", call.given.get("dims")))


@_rule("slice slice_backward")
def _slice(call: Call) -> Axes:
    takes_all = call.tensors[0].shape == call.results[0].shape and call.given["start"] in (None, 0)
    return elementwise(call) if takes_all and call.given["step"] == 1 else _along_its_axes(call)


@_rule("index_select index_add index_copy index_fill")
def _with_index(call: Call) -> Axes:
    return _along(call, call.given["dim"], [call.given["index"]])


@_rule("tril triu")
def _on_matrices(call: Call) -> Axes:
    return _along(call, [-2, -1])


@_rule("constant_pad_nd")
def _padding(call: Call) -> Axes:
    pads = call.given["pad"]
    return _along(call, [-1 - place // 2 for place, pad in enumerate(pads) if pad])


@_rule("native_layer_norm native_layer_norm_backward")
def _layer_norm(call: Call) -> Axes:
    """The weights' gradients have no label, so if they are wanted, nothing stays cut."""
    of_weights = call.results[call.given["output_mask"][0] :] if "output_mask" in call.given else []
    apart = [call.given["weight"], call.given["bias"], *of_weights]
    return _along(call, range(-len(call.given["normalized_shape"]), 0), apart)


@_rule("view.dtype view_as_real view_as_complex")
def _reinterpreted(call: Call) -> Axes:
    x, result = call.tensors[0], call.results[0]
    kept = max(x.ndim, result.ndim) - (x.shape != result.shape)
    labels: list[Labels] = [tuple(axis if axis < kept else None for axis in range(y.ndim)) for y in (x, result)]
    return Axes(labels[:1], labels[1:])


@_rule("permute t transpose")
def _permuted(call: Call) -> Axes:
    x = call.tensors[0]
    order = [dim % x.ndim for dim in call.given.get("dims", range(x.ndim))]
    if "dims" not in call.given and order:
        first, second = call.given.get("dim0", 0), call.given.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return Axes([_numbered(x)], [tuple(order)])


@_rule("embedding")
def _embedding(call: Call) -> Axes:
    ids = _numbered(call.given["indices"])
    return Axes([(None, "features"), ids], [(*ids, "features")])


@_rule("embedding_dense_backward")
def _embedding_backward(call: Call) -> Axes:
    ids = _unlabelled(call.given["indices"])
    return Axes([(*ids, "features"), ids], [(None, "features")])


@_rule("convolution")
def _convolution(call: Call) -> Axes:
    batch = "batch", *_unlabelled(call.tensors[0])[1:]
    return Axes([batch, *map(_unlabelled, call.tensors[1:])], [batch])


def _product(left: str, right: str, result: str, call: Call) -> Axes:
    """A term to add may come before the factors, and an `out=` after them."""
    adds = "beta" in call.given
    term = [broadcast(call.tensors[0].shape, call.results[0].shape, result)] if adds else []
    inputs = [*term, tuple(left), tuple(right), tuple(result)]
    return Axes(inputs[: len(call.tensors)], [tuple(result)])


def multiplications(product: Call) -> int:
    left = product.tensors["beta" in product.given]
    return product.results[0].numel() * left.shape[-1]


PRODUCTS = {
    **dict.fromkeys(["mm", "addmm"], ("mk", "kn", "mn")),
    **dict.fromkeys(["bmm", "baddbmm"], ("bmk", "bkn", "bmn")),
    **dict.fromkeys(["mv", "addmv"], ("mk", "k", "m")),
    "dot": ("k", "k", ""),
}
RULES.update({name: partial(_product, *labels) for name, labels in PRODUCTS.items()})


def is_pointwise(name: str, overload: str) -> bool:
    """By torch's tag, which an in-place or `out=` form may lack."""
    packet = getattr(torch.ops.aten, name, None)
    plain = overload.removesuffix("out").rstrip("_") or "default"
    forms = [getattr(packet, each) for each in (plain, overload) if packet and each in packet.overloads()]
    return any(torch.Tag.pointwise in form.tags for form in forms)
