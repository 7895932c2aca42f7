"""tf.compat.v1.train. Hyper-parameters are float32 tensors, cast to the variable's dtype."""

from typing import ClassVar

from ...formats import FLOAT32
from .. import algorithms, shared_forms
from ..rule import Named, Numbers, Operand, Ops, Options, Rule, Settings
from ..scalars import Scalar


class _TF1(Rule):
    dialect, framework = "tf1", "tensorflow"


class SGD(_TF1, algorithms.SGD):
    learning_rate = None

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"lr": T.single(lr), "momentum": T.single(h.momentum)}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        if not o.momentum:
            return p - g * c.lr
        buffer = s.momentum_buffer = s.momentum_buffer * c.momentum + g
        return p - (g * c.lr + buffer * c.momentum * c.lr if o.nesterov else buffer * c.lr)


class Adagrad(_TF1, algorithms.Adagrad):
    learning_rate, estimates_root = None, True

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"lr": T.single(lr)}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.sum = s.sum + g * g
        return p - g * c.lr * ops.rsqrt(s.sum)


class RMSprop(_TF1, algorithms.RMSprop):
    learning_rate: ClassVar[float | None] = None
    _defaults = {"epsilon": 1e-10, "initial_accumulator": 1.0}
    formula = {"epsilon_place": "inside", "buffer": "steps"}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        rate = {"lr": T.single(lr), "momentum": T.single(h.momentum)}
        return {**rate, **shared_forms.weights(T.single(h.rho)), "epsilon": T.single(h.epsilon)}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        variance = s.square_avg = shared_forms.approach(s.square_avg, g * g, c.fresh)
        if o.centered:
            s.grad_avg = shared_forms.approach(s.grad_avg, g, c.fresh)
            variance = variance - s.grad_avg * s.grad_avg
        step = g * c.lr / ops.sqrt(variance + c.epsilon)
        if o.momentum:
            step = s.momentum_buffer = s.momentum_buffer * c.momentum + step
        return p - step


class Adadelta(_TF1, shared_forms.KernelAdadelta):
    _defaults = {"rho": 0.95, "epsilon": 1e-8}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"lr": T.single(lr), **shared_forms.weights(T.single(h.rho)), "epsilon": T.single(h.epsilon)}


class Adam(_TF1, shared_forms.KernelAdam):
    _defaults = {"epsilon": 1e-8, "amsgrad": None}

    def initial_carried(self, h: Settings) -> Numbers:
        return {"beta1_power": 1.0, "beta2_power": 1.0}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        power1 = carried["beta1_power"] = T.of(FLOAT32)(carried["beta1_power"]) * h.beta1
        power2 = carried["beta2_power"] = T.of(FLOAT32)(carried["beta2_power"]) * h.beta2
        return {
            "fresh1": 1 - T.single(h.beta1),
            "fresh2": 1 - T.single(h.beta2),
            "rate": shared_forms.adam_rate(T.single(lr), T(power1), T(power2)),
            "epsilon": T.single(h.epsilon),
        }


RULES = (SGD(), Adagrad(), RMSprop(), Adadelta(), Adam())
