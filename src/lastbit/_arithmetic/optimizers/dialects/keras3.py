"""keras.optimizers, run eagerly on TensorFlow. Hyper-parameters that it casts go by way of float32."""

# ruff: noqa: RUF012

from ...formats import FLOAT32
from .. import shared_forms
from ..rule import Named, Numbers, Ops, Options, Rule, Settings, Value
from ..scalars import Scalar, scalar_type


class _Keras3(Rule):
    dialect, framework = "keras3", "tensorflow"
    _extra = {"epsilon": 1e-7, "weight_decay": 0.0}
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

    def _decay(self, ops: Ops, o: Options, p: Value, g: Value, c: Named) -> tuple[Value, Value]:
        return p - p * c.decay * c.lr, g


class SGD(_Keras3):
    optimizer, learning_rate = "sgd", 0.01
    _defaults = {"epsilon": None}
    formula = {"decay": "before", "buffer": "steps"}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        return shared_forms.velocity_sgd(o, p, g, s, c)


class Adagrad(_Keras3):
    optimizer = "adagrad"
    formula = {"decay": "before", "epsilon_place": "inside"}

    def initial_state(self, settings: Settings) -> Numbers:
        return {"sum": float(scalar_type(FLOAT32, True, None)(settings.initial_accumulator))}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        s.sum = s.sum + g * g
        return p - c.lr * g / ops.sqrt(s.sum + c.epsilon)


class RMSprop(_Keras3):
    optimizer = "rmsprop"
    formula = {"decay": "before", "epsilon_place": "inside", "buffer": "steps"}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        step = c.lr * g / ops.sqrt(shared_forms.blended_variance(o, s, g, c) + c.epsilon)
        if o.momentum:
            step = s.momentum_buffer = c.momentum * s.momentum_buffer + step
        return p - step


class Adadelta(_Keras3):
    optimizer = "adadelta"
    _defaults = {"rho": 0.95}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        s.square_avg = shared_forms.blend(s.square_avg, g * g, c.keep, c.fresh)
        delta = ops.sqrt(s.acc_delta + c.epsilon) * g / ops.sqrt(s.square_avg + c.epsilon)
        s.acc_delta = shared_forms.blend(s.acc_delta, delta * delta, c.keep, c.fresh)
        return p - c.lr * delta


class Adam(_Keras3):
    optimizer = "adam"
    formula = {"decay": "before", "epsilon_place": "uncorrected"}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        rate = shared_forms.adam_rate(T.single(lr), T.single(h.beta1).pow(t), T.single(h.beta2).pow(t))
        return {"lr": T.single(lr), "rate": rate, "fresh1": 1 - h.beta1, "fresh2": 1 - h.beta2, "epsilon": h.epsilon}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        return shared_forms.kernel_adam(ops, o, p, g, s, c)


class AdamW(Adam):
    optimizer = "adamw"
    _defaults = {"weight_decay": 0.004}


class Adamax(_Keras3):
    optimizer = "adamax"

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        correction = 1 - T.single(h.beta1).pow(t)
        return {
            "lr": T.single(lr),
            "correction": correction,
            "fresh1": 1 - h.beta1,
            "keep2": h.beta2,
            "epsilon": h.epsilon,
        }

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        s.exp_avg = shared_forms.approach(s.exp_avg, g, c.fresh1)
        s.exp_inf = ops.maximum(c.keep2 * s.exp_inf, ops.abs(g))
        return p - c.lr * s.exp_avg / (c.correction * (s.exp_inf + c.epsilon))


class Nadam(_Keras3):
    optimizer = "nadam"
    formula = {"decay": "before", "schedule": "fast"}

    def initial_carried(self, settings: Settings) -> Numbers:
        return {"mu_product": 1.0}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        beta1, beta2 = T.single(h.beta1), T.single(h.beta2)
        product = carried["mu_product"] = T(carried["mu_product"]) * h.beta1 * (1 - 0.5 * T(0.96).pow(t))
        terms = shared_forms.nadam_terms(
            shared_forms.nadam_schedule(beta1, t), shared_forms.nadam_schedule(beta1, t + 1), product, beta2.pow(t)
        )
        return {**terms, "lr": T.single(lr), "fresh1": 1 - beta1, "fresh2": 1 - beta2, "epsilon": h.epsilon}

    def _update(self, ops: Ops, o: Options, p: Value, g: Value, s: Named, c: Named) -> Value:
        shared_forms.approach_moments(s, g, c)
        ahead = c.moment_weight * s.exp_avg / c.moment_correction + c.gradient_weight * g / c.gradient_correction
        return p - ahead * c.lr / (ops.sqrt(s.exp_avg_sq / c.correction) + c.epsilon)


RULES = (SGD(), Adagrad(), RMSprop(), Adadelta(), Adam(), AdamW(), Adamax(), Nadam())
