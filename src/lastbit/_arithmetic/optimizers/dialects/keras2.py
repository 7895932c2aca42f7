"""tf_keras.optimizers.legacy. Epsilon is a Python float; the other hyper-parameters are float32 variables."""

from .. import algorithms, shared_forms
from ..rule import Named, Numbers, Operand, Ops, Options, Rule, Settings
from ..scalars import Scalar
from . import tf1


def _moments(T: type[Scalar], h: Settings) -> Numbers:
    return {
        **shared_forms.weights(T.single(h.beta1), "1"),
        **shared_forms.weights(T.single(h.beta2), "2"),
        "epsilon": h.epsilon,
    }


class _Keras2(Rule):
    dialect, framework = "keras2", "tensorflow"
    _defaults = {"epsilon": 1e-7}


class SGD(_Keras2, shared_forms.VelocitySGD):
    learning_rate = 0.01
    _defaults = {"epsilon": None}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"lr": T.single(lr), "momentum": T.single(h.momentum)}


class Adagrad(_Keras2, algorithms.Adagrad):
    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"lr": T.single(lr), "epsilon": h.epsilon}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.sum = s.sum + g * g
        return p - g * c.lr / (ops.sqrt(s.sum) + c.epsilon)


class RMSprop(_Keras2, tf1.RMSprop):
    learning_rate = 0.001
    _defaults = {"initial_accumulator": 0.0}
    formula = {"epsilon_place": "inside_with_momentum", "buffer": "steps"}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {**super()._coefficients(T, h, lr, t, carried), "epsilon": h.epsilon}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        if o.momentum:
            return super()._update(ops, o, p, g, s, c)
        return p - c.lr * g / (ops.sqrt(shared_forms.advance_variance(o, s, g, c)) + c.epsilon)


class Adadelta(_Keras2, shared_forms.KernelAdadelta):
    _defaults = {"rho": 0.95}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"lr": T.single(lr), **shared_forms.weights(T.single(h.rho)), "epsilon": h.epsilon}


class Adam(_Keras2, shared_forms.KernelAdam):
    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        rate = shared_forms.adam_rate(T.single(lr), T.single(h.beta1).pow(t), T.single(h.beta2).pow(t))
        return {**_moments(T, h), "rate": rate}


class Adamax(_Keras2, algorithms.Adamax):
    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {**_moments(T, h), "rate": T.single(lr) / (1 - T.single(h.beta1).pow(t))}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.exp_avg = shared_forms.approach(s.exp_avg, g, c.fresh1)
        s.exp_inf = ops.maximum(c.keep2 * s.exp_inf, ops.abs(g))
        return p - c.rate * (s.exp_avg / (s.exp_inf + c.epsilon))


class Nadam(_Keras2, algorithms.Nadam):
    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        mu, following = (shared_forms.nadam_schedule(T.single(h.beta1), T(step) * 0.004) for step in (t, t + 1))
        product = carried["mu_product"] = T(carried["mu_product"]) * mu
        terms = shared_forms.nadam_terms(mu, following, product, T.single(h.beta2).pow(t))
        return {**_moments(T, h), **terms, "lr": T.single(lr)}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        shared_forms.blend_moments(s, g, c)
        ahead = c.gradient_weight * (g / c.gradient_correction) + c.moment_weight * (s.exp_avg / c.moment_correction)
        return p - c.lr * ahead / (ops.sqrt(s.exp_avg_sq / c.correction) + c.epsilon)


RULES = (SGD(), Adagrad(), RMSprop(), Adadelta(), Adam(), Adamax(), Nadam())
