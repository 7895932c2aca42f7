"""Determinants, and their derivatives where torch's would be wrong."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ....._operations.functions import Function
from ...table import route
from ..direct import is_followed, is_recorded
from . import engine
from .factors import factor
from .host import for_each, on_host

aten = torch.ops.aten
_LOG = Function("float64", "log")
_LOG_OF_TWO = 0.6931471805599453
_SMALL = 100  # times eps: below that, torch takes a determinant for that of a singular matrix


def _determinants(x: Tensor) -> tuple["engine.Determinants", Tensor, Tensor]:
    """With the factors and pivots that torch's derivatives expect: for a contiguous real matrix, its transpose's."""
    lu = factor(x)
    saved = factor(x.mT) if x.is_contiguous() and not x.is_complex() else lu
    return engine.multiply_diagonals(lu.rows, lu.pivots), for_each(saved.rows, x), for_each(saved.pivots, x)


@on_host("_linalg_det")
def _det(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    found, factors, pivots = _determinants(x)
    return for_each(found.values, x), factors, pivots


@on_host("_linalg_slogdet")
def _slogdet(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    found, factors, pivots = _determinants(x)
    logarithms = _LOG(found.moduli) + found.exponents * _LOG_OF_TWO
    return for_each(found.signs, x), for_each(logarithms, x), factors, pivots


def _by_columns(x: Tensor) -> Tensor:
    """So that a gradient does not depend on the layout, autograd sees every matrix laid out like this."""
    return x.mT.contiguous().mT


@route("linalg_slogdet.default")
def _slogdet_by_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    return aten._linalg_slogdet(_by_columns(x))[:2] if x.ndim > 1 else NotImplemented


@route("linalg_det.default", complex=True)
def _det_with_derivatives(x: Tensor) -> Tensor:
    if x.ndim < 2:
        return NotImplemented
    values, factors = _recorded(x)
    if x.is_meta or not (is_recorded([x]) or is_followed([x])):
        return values
    singular = (factors.diagonal(0, -2, -1) == 0).any(-1) & x.isfinite().all((-2, -1))
    return _from_both_sides(x, singular) if torch.func.debug_unwrap(singular).any() else values


def _from_both_sides(x: Tensor, singular: Tensor) -> Tensor:
    """torch's derivative is the determinant times an inverse, and so is wrongly zero at a singular matrix.

    Along a matrix of rank 1, the determinant is a straight line. So it is the mean of its values at two steps, one each
    way, and so are its derivatives. A step along the null vectors raises the rank.
    """
    chosen = singular[..., None, None]
    left, values, right = torch.linalg.svd(x.detach().where(chosen, 0))
    second_least = values[..., None, -2:][..., :1]
    length = second_least.where(second_least > 0, 1) / 2  # so that no singular value is repeated
    step = left[..., -1:] * right[..., -1:, :] * length
    ahead = _recorded((x + step).where(chosen, x))[0]
    behind = _recorded((x - step).where(chosen, 0))[0]
    mean = (ahead + behind) / 2
    zero = mean - mean.detach()
    return zero.where(zero == 0, 0).where(singular, ahead)  # it is NaN after an overflow


def _recorded(x: Tensor) -> tuple[Tensor, Tensor]:
    """The determinants, and the factors."""
    x = _by_columns(x)
    values, factors, _ = aten._linalg_det(x)
    if values.grad_fn is not None and not is_followed([x]):
        values.grad_fn.register_hook(partial(_for_higher_derivatives, x))
    return values, factors


def _for_higher_derivatives(x: Tensor, theirs: object, incoming: Sequence[Tensor | None]) -> tuple[Tensor] | None:
    """A gradient that is to be differentiated. Under a dispatch mode torch would always take it from an SVD, whose own
    derivative is NaN if singular values repeat, as the identity's do. So do as torch does outside one."""
    gradient = incoming[0]
    if gradient is None or not torch.is_grad_enabled() or x.shape[-1] < 2:
        return None
    small = (_recorded(x.detach())[0].abs() < _SMALL * torch.finfo(x.dtype).eps)[..., None, None]
    regular = x.where(~small, torch.eye(x.shape[-1], dtype=x.dtype, device=x.device))
    found = torch.linalg.inv_ex(regular).inverse.mH * (gradient * _recorded(regular)[0].conj())[..., None, None]
    if small.any():
        rest = x.where(small, 0)
        found = torch.autograd.grad(aten._linalg_det(rest)[0], rest, gradient, create_graph=True)[0].where(small, found)
    return (found,)
