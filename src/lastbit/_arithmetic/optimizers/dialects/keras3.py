"""keras.optimizers, run eagerly on TensorFlow. Hyper-parameters that it casts go by way of float32."""

from collections.abc import Callable
from typing import Any

from ...formats import FLOAT32
from .. import algorithms, shared_forms
from ..rule import Named, Numbers, Operand, Ops, Options, Rule, Settings
from ..scalars import Scalar, scalar_type


def adam_coefficients(h: Settings, lr: Any, power1: Any, power2: Any, sqrt: Callable = Scalar.sqrt) -> Numbers:
    """The rate and the powers of the betas are scalars, or for `lastbit.keras`, tensors that may be traced."""
    rate = shared_forms.adam_rate(lr, power1, power2, sqrt)
    return {"lr": lr, "rate": rate, "fresh1": 1 - h.beta1, "fresh2": 1 - h.beta2, "epsilon": h.epsilon}


class _Keras3(Rule):
    dialect, framework = "keras3", "tensorflow"
    _defaults = {"epsilon": 1e-7, "weight_decay": 0.0}
    formula = {"decay": "before"}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {
            "lr": T.single(lr),
            "momentum": T.single(h.momentum) if self.optimizer == "sgd" else h.momentum,
            "epsilon": h.epsilon,
            **shared_forms.weights(h.rho),
        }

    def _decay_coefficient(self, T: type[Scalar], h: Settings, lr: float) -> float:
        return T.single(h.weight_decay)

    def _decay(self, ops: Ops, o: Options, p: Operand, g: Operand, c: Named) -> tuple[Operand, Operand]:
        return p - p * c.decay * c.lr, g


class SGD(_Keras3, shared_forms.VelocitySGD):
    learning_rate = 0.01
    _defaults = {"epsilon": None}
    formula = {"decay": "before", "buffer": "steps"}


class Adagrad(_Keras3, algorithms.Adagrad):
    formula = {"decay": "before", "epsilon_place": "inside"}

    def initial_state(self, h: Settings) -> Numbers:
        return {"sum": float(scalar_type(FLOAT32, True, None)(h.initial_accumulator))}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.sum = s.sum + g * g
        return p - c.lr * g / ops.sqrt(s.sum + c.epsilon)


class RMSprop(_Keras3, algorithms.RMSprop):
    formula = {"decay": "before", "epsilon_place": "inside", "buffer": "steps"}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        step = c.lr * g / ops.sqrt(shared_forms.advance_variance(o, s, g, c) + c.epsilon)
        if o.momentum:
            step = s.momentum_buffer = c.momentum * s.momentum_buffer + step
        return p - step


class Adadelta(_Keras3, algorithms.Adadelta):
    _defaults = {"rho": 0.95}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.square_avg = shared_forms.blend(s.square_avg, g * g, c.keep, c.fresh)
        delta = ops.sqrt(s.acc_delta + c.epsilon) * g / ops.sqrt(s.square_avg + c.epsilon)
        s.acc_delta = shared_forms.blend(s.acc_delta, delta * delta, c.keep, c.fresh)
        return p - c.lr * delta


class Adam(_Keras3, shared_forms.KernelAdam):
    formula = {"decay": "before", "epsilon_place": "uncorrected"}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return adam_coefficients(h, T.single(lr), T.single(h.beta1).pow(t), T.single(h.beta2).pow(t))


class AdamW(Adam):
    optimizer = "adamw"
    _defaults = {"weight_decay": 0.004}


class Adamax(_Keras3, algorithms.Adamax):
    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        correction = 1 - T.single(h.beta1).pow(t)
        return {
            "lr": T.single(lr),
            "correction": correction,
            "fresh1": 1 - h.beta1,
            "keep2": h.beta2,
            "epsilon": h.epsilon,
        }

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.exp_avg = shared_forms.approach(s.exp_avg, g, c.fresh1)
        s.exp_inf = ops.maximum(c.keep2 * s.exp_inf, ops.abs(g))
        return p - c.lr * s.exp_avg / (c.correction * (s.exp_inf + c.epsilon))


class Nadam(_Keras3, algorithms.Nadam):
    formula = {"decay": "before", "schedule": "fast"}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        beta1, beta2 = T.single(h.beta1), T.single(h.beta2)
        product = carried["mu_product"] = T(carried["mu_product"]) * h.beta1 * (1 - 0.5 * T(0.96).pow(t))
        terms = shared_forms.nadam_terms(
            shared_forms.nadam_schedule(beta1, t), shared_forms.nadam_schedule(beta1, t + 1), product, beta2.pow(t)
        )
        return {**terms, "lr": T.single(lr), "fresh1": 1 - beta1, "fresh2": 1 - beta2, "epsilon": h.epsilon}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        shared_forms.approach_moments(s, g, c)
        ahead = c.moment_weight * s.exp_avg / c.moment_correction + c.gradient_weight * g / c.gradient_correction
        return p - ahead * c.lr / (ops.sqrt(s.exp_avg_sq / c.correction) + c.epsilon)


RULES = (SGD(), Adagrad(), RMSprop(), Adadelta(), Adam(), AdamW(), Adamax(), Nadam())
