"""One step of a cell: as a product and a formula, or as separate operators for whatever must follow them.

Each step is a node of its own for autograd. So a weight's gradient is rounded at each step, and added to what the
weight has had so far, from this layer or any other.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ....._arithmetic.formulas.graph import working
from ....._frameworks.torch.unseen import as_operator
from ... import compat
from ...fusion import Term
from ...fusion.side_by_side import SideBySide
from ..common import dtype_name, positive_zeros, widen
from ..direct import Repeated, backward_is_followed, is_followed, is_recorded, multiply, total
from .cells import Cell, Gates

Terms = Sequence[Term]
State = Sequence[Tensor]
Step = Callable[[Tensor, State], list[Tensor]]
"""From the input's projection and the state, the new state."""

_UP_TO_FLOAT32 = frozenset([torch.float32, torch.bfloat16, torch.float16])


def _wide(terms: Terms) -> list[Term]:
    return [x.to(working(x.dtype)) for x in terms]


@SideBySide
def _forward(cell: Cell, hidden_dtype: str, carried: Terms, inputs: Terms, hidden: Terms) -> list[Terms]:
    """Each part of the new state, and the kept values. The last of those is left out if a state holds it."""
    new, kept = cell.forward(Gates(_wide(inputs)), Gates(_wide(hidden)), _wide(carried)[0] if carried else None)
    state = [new[0].to(hidden_dtype), *(x.to(carried[0].dtype) for x in new[1:])]
    is_held = any(kept[-1] is x for x in (*carried, state[0]))
    return [*([x] for x in state), kept[:-1] if is_held else kept]


@SideBySide
def _backward(cell: Cell, dtype: str, kept: Terms, held: Terms, of_kept: Terms, *of_state: Terms) -> list[Terms]:
    """The gradients of the two projections, the second only if it differs, and that of the carried state."""
    values = [*kept, *held]
    found = cell.backward(_wide([x for [x] in of_state]), values, _padded(of_kept, len(values)))
    of_carried = [] if found.carried is None else [found.carried.to(of_state[-1][0].dtype)]
    return [[x.to(dtype) for x in found.inputs], [x.to(dtype) for x in found.hidden], of_carried]


def _followed_backward(cell: Cell, dtype: torch.dtype, width: int, matrices: Sequence[Any]) -> list[Any]:
    """As `_backward`, by operators."""
    kept, held, of_kept = (() if x is None else x.split(width, 1) if x.shape[1] > width else [x] for x in matrices[:3])
    values = [*kept, *held]
    found = cell.backward([widen(x) for x in matrices[3:]], values, _padded(of_kept, len(values)))
    of_inputs = torch.cat(list(found.inputs), 1) if found.inputs[1:] else found.inputs[0]
    of_hidden = torch.cat(list(found.hidden), 1) if found.hidden else of_inputs
    return [of_inputs.to(dtype), of_hidden.to(dtype), found.carried]


def _padded(gradients: Sequence[Any], count: int) -> list[Any]:
    return [*gradients, *[None] * (count - len(gradients))]


class _Operands(NamedTuple):
    """Of a step, in the order in which autograd would hand them their gradients.

    Attributes:
        inputs: The input's projection.
        hidden: The hidden state; or with no `matrix`, its projection.
        matrix: The hidden weight's transpose.
    """

    carried: Tensor | None
    inputs: Tensor
    bias: Tensor | None
    hidden: Tensor
    matrix: Tensor | None


def _run(cell: Cell, product: Repeated, hidden_dtype: torch.dtype, operands: _Operands) -> list[Any]:
    """With the modes off. The input's projection is never −0, so the sign of a zero in the other is lost."""
    carried, inputs, bias, hidden, matrix = operands
    if matrix is not None:
        hidden = product(hidden, matrix)
    if bias is not None:
        hidden.add_(bias)
    return _forward((cell, dtype_name(hidden_dtype)), inputs.shape[1] // cell.gates, (carried, inputs, hidden))


class _Loop:
    """What the backward passes of a layer's steps share."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self._product = Repeated()
        self._next: int | None = None

    def product_at(self, number: int) -> Repeated:
        """The weight's packed form lasts only while one pass goes back through the steps."""
        product = self._product if number == self._next else Repeated()
        self._product = product if number else Repeated()
        self._next = number - 1
        return product


class _Function(torch.autograd.Function):
    """Besides the state, it returns the kept values in one tensor, through which a higher derivative flows back."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], loop: _Loop, number: int, *tensors: Any) -> tuple[Any, ...]:
        operands = _Operands(*tensors)
        with compat.without_modes():
            *state, kept = as_operator("lastbit.recurrent_step", partial(run, operands), operands)
        width = state[0].shape[1]
        held = None
        if kept is None or kept.shape[1] < loop.cell.kept * width:
            held = state[0] if operands.carried is None else operands.carried
        ctx.save_for_backward(kept, held, None if operands.matrix is None else operands.hidden, operands.matrix)
        ctx.set_materialize_grads(False)
        ctx.loop = loop
        ctx.number = number
        ctx.shape = state[0].shape
        ctx.state_dtypes = [x.dtype for x in state]
        ctx.dtype = operands.inputs.dtype
        ctx.biased = operands.bias is not None
        return *state, kept

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if backward_is_followed(gradients) or (saved[-1] is not None and compat.is_autocast_on()):
            return None, None, None, *_gradients(ctx, saved, gradients, followed=True)
        with compat.without_modes():
            work = partial(_gradients, ctx, saved, gradients, followed=False)
            return None, None, None, *as_operator("lastbit.recurrent_step_backward", work, [gradients, saved])


def _gradients(ctx: Any, saved: Sequence[Any], gradients: Sequence[Any], followed: bool) -> list[Tensor | None]:
    """One for each of `_Operands`."""
    kept, held, hidden, matrix = saved
    *of_state, of_kept = gradients
    for place, dtype in enumerate(ctx.state_dtypes):
        if of_state[place] is None:  # adding −0 changes nothing
            of_state[place] = (held if kept is None else kept).new_full(ctx.shape, -0.0, dtype=dtype)
    matrices = kept, held, of_kept, *of_state
    if followed:
        of_inputs, of_hidden, of_carried = _followed_backward(ctx.loop.cell, ctx.dtype, ctx.shape[1], matrices)
    else:
        of_inputs, of_hidden, of_carried = _backward((ctx.loop.cell, dtype_name(ctx.dtype)), ctx.shape[1], matrices)
        of_hidden = of_inputs if of_hidden is None else of_hidden
    if matrix is None:
        return [of_carried, of_inputs, None, of_hidden, None]
    through = _through_linear_followed if followed else _through_linear
    return [of_carried, of_inputs, *through(ctx, of_hidden, hidden, matrix)]


def _through_linear(ctx: Any, gradient: Tensor, hidden: Tensor, matrix: Tensor) -> list[Tensor | None]:
    bias_wanted, hidden_wanted, matrix_wanted = ctx.needs_input_grad[-3:]
    product = ctx.loop.product_at(ctx.number)
    of_bias = total(gradient, over=(-2,)).view(-1) if bias_wanted else None
    of_hidden = positive_zeros(product(gradient, matrix.t())) if hidden_wanted else None
    of_matrix = multiply(gradient.t(), hidden).t() if matrix_wanted else None
    if of_matrix is not None and not ctx.number:  # a sum of zeros is +0 if any of them is
        positive_zeros(of_matrix)
    return [of_bias, of_hidden, of_matrix]


def _through_linear_followed(ctx: Any, gradient: Tensor, hidden: Tensor, matrix: Tensor) -> list[Tensor | None]:
    """The derivatives of `addmm` and of `mm` take the two matrices in opposite orders."""
    bias_wanted, hidden_wanted, matrix_wanted = ctx.needs_input_grad[-3:]
    of_hidden = gradient.mm(matrix.t()) if hidden_wanted and ctx.biased else None
    of_matrix = gradient.t().mm(hidden).t() if matrix_wanted else None
    if hidden_wanted and not ctx.biased:
        of_hidden = gradient.mm(matrix.t())
    return [gradient.sum(0) if bias_wanted else None, of_hidden, of_matrix]


class _FusedSteps:
    """The steps of one direction of a layer."""

    def __init__(self, cell: Cell, weight: Tensor, bias: Tensor | None) -> None:
        self._loop = _Loop(cell)
        self._weight = weight
        self._bias = bias
        self._product = Repeated()
        self._count = 0

    def __call__(self, inputs: Tensor, state: State) -> list[Tensor]:
        cell = self._loop.cell
        carried = None if cell.carried is None else state[cell.carried]
        if compat.is_autocast_on():  # which casts a weight once for all its uses
            operands = _Operands(carried, inputs, None, linear(state[0], self._weight, self._bias), None)
        else:
            with compat.without_modes():
                operands = _Operands(carried, inputs, self._bias, state[0], self._weight.t())
        run = partial(_run, cell, self._product, state[0].dtype)
        if not is_recorded(operands):
            with compat.without_modes():
                return as_operator("lastbit.recurrent_step", partial(run, operands), operands)[:-1]
        self._count += 1
        return list(_Function.apply(run, self._loop, self._count - 1, *operands)[:-1])


def _followed_step(cell: Cell, weight: Tensor, bias: Tensor | None, inputs: Tensor, state: State) -> list[Tensor]:
    inputs = widen(inputs)
    hidden = widen(linear(state[0], weight, bias))
    new, _ = cell.forward(inputs, hidden, None if cell.carried is None else widen(state[cell.carried]))
    return [x.to(old.dtype) for x, old in zip(new, state, strict=True)]


def _is_regular(cell: Cell, inputs: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the tensors fit together with no broadcasting or promotion. Otherwise torch's operators judge them."""
    tensors = [inputs, weight, *state]
    if len(state) != cell.parts or any(x.ndim != 2 or not x.numel() for x in tensors):
        return False
    width = cell.gates * state[-1].shape[1]
    if inputs.shape[1] != width or weight.shape != (width, state[0].shape[1]) or len(state[0]) != len(state[-1]):
        return False
    if bias is not None:
        tensors.append(bias)
    dtypes = {x.dtype for x in tensors}
    dtypes_fit = dtypes <= _UP_TO_FLOAT32 and (len(dtypes) == 1 or compat.is_autocast_on())
    return dtypes_fit and len({x.device for x in tensors}) == 1 and (bias is None or bias.shape == (width,))


def step_for(cell: Cell, inputs: Tensor, state: State, weights: Sequence[Tensor], bias: Tensor | None) -> Step:
    """For the input's projections, the first state, and the hidden weight, and then that of any projection."""
    followed = is_followed([inputs, *state, *weights, bias]) or not _is_regular(cell, inputs, state, weights[0], bias)
    return partial(_followed_step, cell, weights[0], bias) if followed else _FusedSteps(cell, weights[0], bias)
