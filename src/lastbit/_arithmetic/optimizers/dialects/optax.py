"""optax, outside `jax.jit`. Hyper-parameters are Python floats, which take the array's dtype when they meet it."""

from ...formats import BFLOAT16, FLOAT32, FLOAT64, Format
from .. import algorithms, shared_forms
from ..rule import Named, Numbers, Operand, Ops, Options, Rule, Settings
from ..scalars import Scalar


def _correction(T: type[Scalar], beta: float, t: int, name: str) -> Numbers:
    correction = T(1 - T.of(FLOAT64 if T.format == FLOAT64 else FLOAT32)(beta).pow(t))
    return {name: correction, f"inverse_{name}": 1 / correction}


def _correct_bias(o: Options, x: Operand, c: Named, name: str) -> Operand:
    """XLA turns a division by a scalar into a multiplication, except in bfloat16 and for one element."""
    return x / getattr(c, name) if o.divides else x * getattr(c, f"inverse_{name}")


class _Optax(Rule):
    dialect, framework, learning_rate = "optax", "jax", None

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"step": -lr, "momentum": h.momentum, "epsilon": h.epsilon, "zero": 0.0, **shared_forms.weights(h.rho)}


class SGD(_Optax, algorithms.SGD):
    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        if o.momentum:
            s.momentum_buffer = g + c.momentum * s.momentum_buffer
            g = g + c.momentum * s.momentum_buffer if o.nesterov else s.momentum_buffer
        return p + c.step * g


class Adagrad(_Optax, algorithms.Adagrad):
    estimates_root = True
    _defaults = {"epsilon": 1e-7}
    formula = {"epsilon_place": "inside"}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.sum = g * g + s.sum
        return p + c.step * (ops.select_positive(s.sum, ops.rsqrt(s.sum + c.epsilon), c.zero) * g)


class RMSprop(_Optax, algorithms.RMSprop):
    estimates_root = True
    _defaults = {"epsilon": 1e-8}
    formula = {"epsilon_place": "inside", "buffer": "steps"}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        step = c.step * (ops.rsqrt(shared_forms.advance_variance(o, s, g, c) + c.epsilon) * g)
        if o.momentum:
            step = s.momentum_buffer = step + c.momentum * s.momentum_buffer
        return p + step


class Adadelta(_Optax, algorithms.Adadelta):
    _defaults = {"rho": 0.9, "epsilon": 1e-6, "weight_decay": 0.0}

    def _decay(self, ops: Ops, o: Options, p: Operand, g: Operand, c: Named) -> tuple[Operand, Operand]:
        return p, g + c.decay * p

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.square_avg = shared_forms.blend(s.square_avg, g * g, c.keep, c.fresh)
        delta = ops.sqrt(s.acc_delta + c.epsilon) / ops.sqrt(s.square_avg + c.epsilon) * g
        s.acc_delta = shared_forms.blend(s.acc_delta, delta * delta, c.keep, c.fresh)
        return p + c.step * delta


class _Moments(_Optax):
    _defaults = {"epsilon": 1e-8}
    formula = {"peak": "corrected", "decay": "before"}

    def _switches(self, h: Settings, size: int | None, format: Format) -> dict[str, bool]:
        return {"divides": size == 1 or format == BFLOAT16}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        first = {**shared_forms.weights(h.beta1, "1"), **_correction(T, h.beta1, t, "correction1")}
        second = {**shared_forms.weights(h.beta2, "2"), **_correction(T, h.beta2, t, "correction2")}
        return {**first, **second, "step": -lr, "epsilon": h.epsilon}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        shared_forms.blend_moments(s, g, c)
        square = shared_forms.peak(ops, o, s, _correct_bias(o, s.exp_avg_sq, c, "correction2"))
        direction = self._numerator(o, g, s, c) / (ops.sqrt(square) + c.epsilon)
        return p + c.step * (direction + c.decay * p if o.weight_decay else direction)

    def _numerator(self, o: Options, g: Operand, s: Named, c: Named) -> Operand:
        return _correct_bias(o, s.exp_avg, c, "correction1")


class Adam(_Moments, algorithms.Adam):
    pass


class AdamW(Adam):
    optimizer = "adamw"
    _defaults = {"weight_decay": 1e-4}


class Adamax(_Moments, algorithms.Adamax):
    formula = {"epsilon_place": "in_maximum"}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.exp_avg = shared_forms.blend(s.exp_avg, g, c.keep1, c.fresh1)
        s.exp_inf = ops.maximum(ops.abs(g) + c.epsilon, c.keep2 * s.exp_inf)
        return p + c.step * (self._numerator(o, g, s, c) / s.exp_inf)


class Nadam(_Moments, algorithms.Nadam):
    _defaults = {"weight_decay": 0.0}
    formula = {"schedule": "constant", "decay": "before"}

    def initial_carried(self, h: Settings) -> Numbers:
        return {}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {**super()._coefficients(T, h, lr, t, carried), **_correction(T, h.beta1, t + 1, "next_correction1")}

    def _numerator(self, o: Options, g: Operand, s: Named, c: Named) -> Operand:
        ahead = _correct_bias(o, s.exp_avg, c, "next_correction1")
        return shared_forms.blend(ahead, _correct_bias(o, g, c, "correction1"), c.keep1, c.fresh1)


RULES = (SGD(), Adagrad(), RMSprop(), Adadelta(), Adam(), AdamW(), Adamax(), Nadam())
