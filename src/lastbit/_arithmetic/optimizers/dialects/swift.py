"""Swift for TensorFlow (swift-apis b7a9e56). Scalars are Floats, and dividing multiplies by the reciprocal."""

from ...formats import FLOAT32
from .. import algorithms, shared_forms
from ..rule import Named, Numbers, Operand, Ops, Options, Rule, Settings
from ..scalars import Scalar


def _move(p: Operand, numerator: Operand, divisor: Operand, c: Named) -> Operand:
    return p - numerator * (c.one / (divisor + c.epsilon)) * c.lr


class _Swift(Rule):
    dialect, framework = "swift", None
    _defaults = {"epsilon": 1e-8}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        Float = T.of(FLOAT32)
        moments = {**shared_forms.weights(Float(h.beta1), "1"), **shared_forms.weights(Float(h.beta2), "2")}
        rate = self._rate(Float(lr), Float(h.beta1), Float(h.beta2), t)
        return {**moments, "lr": rate, "momentum": Float(h.momentum), "epsilon": Float(h.epsilon), "one": 1.0}

    def _rate(self, lr: Scalar, beta1: Scalar, beta2: Scalar, t: int) -> Scalar:
        return lr


class SGD(_Swift, shared_forms.VelocitySGD):
    learning_rate = 0.01
    _defaults = {"epsilon": None}


class Adagrad(_Swift, algorithms.Adagrad):
    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.sum = s.sum + g * g
        return _move(p, g, ops.sqrt(s.sum), c)


class Adam(_Swift, algorithms.Adam):
    _defaults = {"amsgrad": None}
    formula = {"epsilon_place": "uncorrected"}

    def _rate(self, lr: Scalar, beta1: Scalar, beta2: Scalar, t: int) -> Scalar:
        return shared_forms.adam_rate(lr, beta1.pow(t), beta2.pow(t))

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        shared_forms.blend_moments(s, g, c)
        return _move(p, s.exp_avg, ops.sqrt(s.exp_avg_sq), c)


class Adamax(_Swift, algorithms.Adamax):
    learning_rate = 0.002

    def _rate(self, lr: Scalar, beta1: Scalar, beta2: Scalar, t: int) -> Scalar:
        return lr / (1 - beta1.pow(t))

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.exp_avg = shared_forms.blend(s.exp_avg, g, c.keep1, c.fresh1)
        s.exp_inf = ops.maximum(c.keep2 * s.exp_inf, ops.abs(g))
        return _move(p, s.exp_avg, s.exp_inf, c)


RULES = (SGD(), Adagrad(), Adam(), Adamax())
