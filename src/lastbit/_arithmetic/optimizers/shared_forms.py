"""Expressions that several dialects evaluate in the same order, and the coefficients that they read."""

from collections.abc import Callable

from . import algorithms
from .rule import Named, Numbers, Operand, Ops, Options
from .scalars import Scalar


def weights(beta: float, suffix: str = "") -> Numbers:
    """An average's weights. 1 − β is rounded in the type that `beta` has: a Scalar's format, or else float64."""
    return {f"keep{suffix}": beta, f"fresh{suffix}": 1 - beta}


def blend(mean: Operand, x: Operand, keep: Operand, fresh: Operand) -> Operand:
    """A running average as a weighted sum."""
    return keep * mean + fresh * x


def approach(mean: Operand, x: Operand, fresh: Operand) -> Operand:
    """A running average as a step toward the new value."""
    return mean + (x - mean) * fresh


def blend_moments(s: Named, g: Operand, c: Named) -> None:
    s.exp_avg = blend(s.exp_avg, g, c.keep1, c.fresh1)
    s.exp_avg_sq = blend(s.exp_avg_sq, g * g, c.keep2, c.fresh2)


def approach_moments(s: Named, g: Operand, c: Named) -> None:
    s.exp_avg = approach(s.exp_avg, g, c.fresh1)
    s.exp_avg_sq = approach(s.exp_avg_sq, g * g, c.fresh2)


def advance_variance(o: Options, s: Named, g: Operand, c: Named) -> Operand:
    """Advance RMSprop's averages, and return what goes under its root."""
    s.square_avg = blend(s.square_avg, g * g, c.keep, c.fresh)
    if not o.centered:
        return s.square_avg
    s.grad_avg = blend(s.grad_avg, g, c.keep, c.fresh)
    return s.square_avg - s.grad_avg * s.grad_avg


def peak(ops: Ops, o: Options, s: Named, square: Operand) -> Operand:
    """The second moment that Adam divides by: under AMSGrad, the largest so far."""
    if not o.amsgrad:
        return square
    s.max_exp_avg_sq = ops.maximum(s.max_exp_avg_sq, square)
    return s.max_exp_avg_sq


def adam_rate(lr: Scalar, power1: Scalar, power2: Scalar, sqrt: Callable[[Scalar], Scalar] = Scalar.sqrt) -> Scalar:
    """The learning rate with both bias corrections folded in."""
    return lr * sqrt(1 - power2) / (1 - power1)


def nadam_schedule(beta1: Scalar, exponent: float) -> Scalar:
    """Nadam's momentum, which rises from half of β₁ to all of it."""
    return beta1 * (1 - 0.5 * type(beta1).single(0.96).pow(exponent))


def nadam_terms(mu: Scalar, following: Scalar, product: Scalar, power2: Scalar) -> Numbers:
    """The weights and bias corrections of Nadam's two terms."""
    return {
        "gradient_weight": 1 - mu,
        "gradient_correction": 1 - product,
        "moment_weight": following,
        "moment_correction": 1 - product * following,
        "correction": 1 - power2,
    }


class KernelAdam(algorithms.Adam):
    """Adam as TensorFlow's kernel has it."""

    formula = {"epsilon_place": "uncorrected"}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        approach_moments(s, g, c)
        return p - s.exp_avg * c.rate / (ops.sqrt(peak(ops, o, s, s.exp_avg_sq)) + c.epsilon)


class KernelAdadelta(algorithms.Adadelta):
    """Adadelta as TensorFlow's kernel has it."""

    estimates_root = True

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.square_avg = blend(s.square_avg, g * g, c.keep, c.fresh)
        delta = ops.sqrt(s.acc_delta + c.epsilon) * ops.rsqrt(s.square_avg + c.epsilon) * g
        s.acc_delta = blend(s.acc_delta, delta * delta, c.keep, c.fresh)
        return p - delta * c.lr


class VelocitySGD(algorithms.SGD):
    """SGD whose buffer sums the steps, not the gradients."""

    formula = {"buffer": "steps"}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        step = g * c.lr
        if not o.momentum:
            return p - step
        s.momentum_buffer = s.momentum_buffer * c.momentum - step
        return p + (s.momentum_buffer * c.momentum - step if o.nesterov else s.momentum_buffer)
