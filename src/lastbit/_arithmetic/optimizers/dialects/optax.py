"""optax, outside `jax.jit`. Hyper-parameters are Python floats, which take the array's dtype when they meet it."""

# ruff: noqa: RUF012

from ...formats import BFLOAT16, FLOAT32, FLOAT64, Format
from .. import shared_forms
from ..rule import Named, Numbers, Ops, Options, Rule, Settings, Value
from ..scalars import Scalar


def _correction(T: type[Scalar], beta: float, t: int, name: str) -> Numbers:
    correction = T(1 - T.of(FLOAT64 if T.format == FLOAT64 else FLOAT32)(beta).pow(t))
    return {name: correction, f"inverse_{name}": 1 / correction}


def _corrected(o: Options, x: Value, c: Named, name: str) -> Value:
    """XLA turns a division by a scalar into a multiplication, except in bfloat16 and for one element."""
    return x / getattr(c, name) if o.divides else x * getattr(c, f"inverse_{name}")


class _Optax(Rule):
    dialect, framework, learning_rate = "optax", "jax", None

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"step": -lr, "momentum": h.momentum, "epsilon": h.epsilon, "zero": 0.0, **shared_forms.weights(h.rho)}


class SGD(_Optax):
    optimizer = "sgd"

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        if o.momentum:
            s.momentum_buffer = g + c.momentum * s.momentum_buffer
            g = g + c.momentum * s.momentum_buffer if o.nesterov else s.momentum_buffer
        return p + c.step * g


class Adagrad(_Optax):
    optimizer, estimates_root = "adagrad", True
    _defaults = {"epsilon": 1e-7}
    formula = {"epsilon_place": "inside"}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        s.sum = g * g + s.sum
        return p + c.step * (ops.select_positive(s.sum, ops.rsqrt(s.sum + c.epsilon), c.zero) * g)


class RMSprop(_Optax):
    optimizer, estimates_root = "rmsprop", True
    _defaults = {"epsilon": 1e-8}
    formula = {"epsilon_place": "inside", "buffer": "steps"}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        step = c.step * (ops.rsqrt(shared_forms.blended_variance(o, s, g, c) + c.epsilon) * g)
        if o.momentum:
            step = s.momentum_buffer = step + c.momentum * s.momentum_buffer
        return p + step


class Adadelta(_Optax):
    optimizer = "adadelta"
    _defaults = {"rho": 0.9, "epsilon": 1e-6, "weight_decay": 0.0}

    def _decay(self, ops: Ops, o: Options, p: Value, g: Value, c: Named) -> tuple[Value, Value]:
        return p, g + c.decay * p

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        s.square_avg = shared_forms.blend(s.square_avg, g * g, c.keep, c.fresh)
        delta = ops.sqrt(s.acc_delta + c.epsilon) / ops.sqrt(s.square_avg + c.epsilon) * g
        s.acc_delta = shared_forms.blend(s.acc_delta, delta * delta, c.keep, c.fresh)
        return p + c.step * delta


class Adam(_Optax):
    optimizer = "adam"
    _defaults = {"epsilon": 1e-8}
    formula = {"peak": "corrected", "decay": "before"}

    def options(self, settings: Settings, size: int | None = None, format: Format = FLOAT32) -> Options:
        return super().options(settings)._replace(divides=size == 1 or format == BFLOAT16)

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        first = {**shared_forms.weights(h.beta1, "1"), **_correction(T, h.beta1, t, "correction1")}
        second = {**shared_forms.weights(h.beta2, "2"), **_correction(T, h.beta2, t, "correction2")}
        return {**first, **second, "step": -lr, "epsilon": h.epsilon}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        shared_forms.blend_moments(s, g, c)
        square = shared_forms.peak(ops, o, s, _corrected(o, s.exp_avg_sq, c, "correction2"))
        direction = self._numerator(o, g, s, c) / (ops.sqrt(square) + c.epsilon)
        return p + c.step * (direction + c.decay * p if o.decay else direction)

    def _numerator(self, o: Options, g: Value, s: Named, c: Named) -> Value:
        return _corrected(o, s.exp_avg, c, "correction1")


class AdamW(Adam):
    optimizer = "adamw"
    _defaults = {"epsilon": 1e-8, "weight_decay": 1e-4}


class Adamax(Adam):
    optimizer = "adamax"
    formula = {"epsilon_place": "in_maximum"}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        s.exp_avg = shared_forms.blend(s.exp_avg, g, c.keep1, c.fresh1)
        s.exp_inf = ops.maximum(ops.abs(g) + c.epsilon, c.keep2 * s.exp_inf)
        return p + c.step * (self._numerator(o, g, s, c) / s.exp_inf)


class Nadam(Adam):
    optimizer = "nadam"
    _defaults = {"epsilon": 1e-8, "weight_decay": 0.0}
    formula = {"schedule": "constant", "decay": "before"}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {**super()._coefficients(T, h, lr, t, carried), **_correction(T, h.beta1, t + 1, "next_correction1")}

    def _numerator(self, o: Options, g: Value, s: Named, c: Named) -> Value:
        ahead = _corrected(o, s.exp_avg, c, "next_correction1")
        return shared_forms.blend(ahead, _corrected(o, g, c, "correction1"), c.keep1, c.fresh1)


RULES = (SGD(), Adagrad(), RMSprop(), Adadelta(), Adam(), AdamW(), Adamax(), Nadam())
