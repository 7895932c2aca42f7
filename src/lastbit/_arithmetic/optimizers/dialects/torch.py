"""torch.optim with `foreach=False`, on a CPU with fused multiply-add. Scalars are computed in float64."""

from typing import Any

from ...formats import FLOAT32, FLOAT64, Format
from ...symbolic import Value
from .. import algorithms
from ..rule import Named, Numbers, Operand, Ops, Options, Rule, Settings
from ..scalars import Scalar

# Each of these is one torch kernel, whose result is stored in the tensor's dtype.


def _add(ops: Ops, x: Operand, y: Operand, alpha: Operand) -> Operand:
    return ops.narrow(ops.fma(y, alpha, x))


def _addcdiv(ops: Ops, x: Operand, numerator: Operand, denominator: Operand, value: Operand) -> Operand:
    return ops.narrow(x + value * numerator / denominator)


def _lerp(ops: Ops, o: Options, start: Operand, end: Operand, c: Named) -> Operand:
    return ops.narrow(ops.fma(c.lerp, end - start, end if o.lerp_from_end else start))


def _sqrt(ops: Ops, x: Operand) -> Operand:
    return ops.narrow(ops.sqrt(x))


def _mean_square(ops: Ops, mean: Operand, x: Operand, c: Named) -> Operand:
    return ops.narrow(ops.fma(c.fresh * x, x, ops.narrow(mean * c.keep)))


def _from_end(beta: float) -> bool:
    """Whether `lerp` works back from its end, as it does when its weight, in float32, is a half or more."""
    return 1 - beta >= 0.5 - 2.0**-26


def _averages(T: type[Scalar], first: float, second: float, epsilon: float) -> Numbers:
    weight = T.of(FLOAT64 if T.format == FLOAT64 else FLOAT32)(1 - first)
    lerp = weight - 1 if _from_end(first) else weight
    return {"lerp": lerp, "keep": second, "fresh": 1 - second, "epsilon": T(epsilon)}


# For `capturable=True`, `step_tables` traces the coefficients. So whatever depends on the rate, the step or the scalar
# state meets only Python's operators and these three.


def _pow(T: type[Scalar], x: Any, y: Any) -> Any:
    if isinstance(x, Value) or isinstance(y, Value):
        return (x if isinstance(x, Value) else y).ops.power(x, y)
    return float(T.of(FLOAT64)(x).pow(y))


def _rounded(T: type[Scalar], x: Any) -> Any:
    return x.ops.rounded(x, T.format) if isinstance(x, Value) else float(T(x))


def _at_first_step(t: Any, first: float, later: float) -> Any:
    return t.ops.at_first_step(t, first, later) if isinstance(t, Value) else first if t == 1 else later


class TorchRule(Rule):
    dialect, framework = "torch", "torch"
    flushes, widens, counts_each_variable, estimates_root = False, True, True, True
    _defaults = {"weight_decay": 0.0}
    _private = {"maximize": False, "decoupled_weight_decay": False}

    def _switches(self, h: Settings, size: int | None, format: Format) -> dict[str, bool]:
        averaged = "beta1" in self.defaults or bool(h.centered)
        return {"lerp_from_end": averaged and _from_end(h.rho if h.centered else h.beta1)}

    def _decay_coefficient(self, T: type[Scalar], h: Settings, lr: float) -> float:
        return 1 - lr * h.weight_decay if h.decoupled_weight_decay else T(h.weight_decay)

    def _decay(self, ops: Ops, o: Options, p: Operand, g: Operand, c: Named) -> tuple[Operand, Operand]:
        return (ops.narrow(p * c.decay), g) if o.decoupled_weight_decay else (p, _add(ops, g, p, c.decay))


class SGD(TorchRule, algorithms.SGD):
    estimates_root = False
    _private = {"dampening": 0.0}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        # The first step copies the gradient. Adding it to 0·(−0) does that, down to the sign of a zero.
        keep, fresh = _at_first_step(t, -0.0, h.momentum), _at_first_step(t, 1.0, 1 - h.dampening)
        moving = {"keep": keep, "fresh": _rounded(T, fresh), "momentum": T(h.momentum)} if h.momentum else {}
        return {"step": _rounded(T, -lr), **moving}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        if o.momentum:
            s.momentum_buffer = _add(ops, ops.narrow(s.momentum_buffer * c.keep), g, c.fresh)
            g = _add(ops, g, s.momentum_buffer, c.momentum) if o.nesterov else s.momentum_buffer
        return _add(ops, p, g, c.step)


class Adagrad(TorchRule, algorithms.Adagrad):
    learning_rate = 0.01
    _defaults = {"initial_accumulator": 0.0, "epsilon": 1e-10}
    _private = {"lr_decay": 0.0}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"step": -lr / (1 + (t - 1) * h.lr_decay), "epsilon": T(h.epsilon)}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.sum = ops.narrow(ops.fma(g, g, s.sum))
        return _addcdiv(ops, p, g, ops.narrow(_sqrt(ops, s.sum) + c.epsilon), c.step)


class RMSprop(TorchRule, algorithms.RMSprop):
    learning_rate = 0.01
    _defaults = {"rho": 0.99, "epsilon": 1e-8}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {
            **_averages(T, h.rho, h.rho, h.epsilon),
            "momentum": h.momentum,
            "step": _rounded(T, -lr) if h.momentum else -lr,
        }

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        variance = s.square_avg = _mean_square(ops, s.square_avg, g, c)
        if o.centered:
            s.grad_avg = _lerp(ops, o, s.grad_avg, g, c)
            variance = ops.narrow(ops.fma(-s.grad_avg, s.grad_avg, variance))
        divisor = ops.narrow(_sqrt(ops, variance) + c.epsilon)
        if not o.momentum:
            return _addcdiv(ops, p, g, divisor, c.step)
        s.momentum_buffer = ops.narrow(ops.narrow(s.momentum_buffer * c.momentum) + g / divisor)
        return _add(ops, p, s.momentum_buffer, c.step)


class Adadelta(TorchRule, algorithms.Adadelta):
    learning_rate = 1.0
    _defaults = {"rho": 0.9, "epsilon": 1e-6}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {"keep": h.rho, "fresh": 1 - h.rho, "epsilon": T(h.epsilon), "step": _rounded(T, -lr)}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.square_avg = _mean_square(ops, s.square_avg, g, c)
        above, below = (_sqrt(ops, ops.narrow(mean + c.epsilon)) for mean in (s.acc_delta, s.square_avg))
        delta = ops.narrow(ops.narrow(above / below) * g)
        s.acc_delta = _mean_square(ops, s.acc_delta, delta, c)
        return _add(ops, p, delta, c.step)


class Adam(TorchRule, algorithms.Adam):
    _defaults = {"epsilon": 1e-8}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {
            **_averages(T, h.beta1, h.beta2, h.epsilon),
            "step": -lr / (1 - _pow(T, h.beta1, t)),
            "root_correction": _pow(T, 1 - _pow(T, h.beta2, t), 0.5),
        }

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.exp_avg = _lerp(ops, o, s.exp_avg, g, c)
        square = s.exp_avg_sq = _mean_square(ops, s.exp_avg_sq, g, c)
        if o.amsgrad:
            square = s.max_exp_avg_sq = ops.maximum(s.max_exp_avg_sq, square)
        divisor = ops.narrow(ops.narrow(_sqrt(ops, square) / c.root_correction) + c.epsilon)
        return _addcdiv(ops, p, s.exp_avg, divisor, c.step)


class AdamW(Adam):
    optimizer = "adamw"
    _defaults = {"weight_decay": 0.01}
    formula = {"decay": "before"}

    def settings(self, **given: object) -> Settings:
        return super().settings(**{**given, "decoupled_weight_decay": True})


class Adamax(TorchRule, algorithms.Adamax):
    learning_rate, estimates_root = 0.002, False
    _defaults = {"epsilon": 1e-8}
    formula = {"epsilon_place": "in_maximum"}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {**_averages(T, h.beta1, h.beta2, h.epsilon), "step": -lr / (1 - _pow(T, h.beta1, t))}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.exp_avg = _lerp(ops, o, s.exp_avg, g, c)
        s.exp_inf = ops.narrow(ops.maximum(s.exp_inf * c.keep, ops.abs(g) + c.epsilon))
        return _addcdiv(ops, p, s.exp_avg, s.exp_inf, c.step)


class Nadam(TorchRule, algorithms.Nadam):
    learning_rate = 0.002
    _defaults = {"epsilon": 1e-8}
    _private = {"momentum_decay": 0.004}

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        mu, following = (h.beta1 * (1 - 0.5 * _pow(T, 0.96, step * h.momentum_decay)) for step in (t, t + 1))
        single = T.of(FLOAT32)
        product = _rounded(single, _rounded(single, carried["mu_product"]) * _rounded(single, mu))
        carried["mu_product"] = product
        return {
            **_averages(T, h.beta1, h.beta2, h.epsilon),
            "correction": 1 - _pow(T, h.beta2, t),
            "gradient_step": -lr * (1 - mu) / (1 - product),
            "step": -lr * following / (1 - product * following),
        }

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        s.exp_avg = _lerp(ops, o, s.exp_avg, g, c)
        s.exp_avg_sq = _mean_square(ops, s.exp_avg_sq, g, c)
        divisor = ops.narrow(_sqrt(ops, ops.narrow(s.exp_avg_sq / c.correction)) + c.epsilon)
        return _addcdiv(ops, _addcdiv(ops, p, g, divisor, c.gradient_step), s.exp_avg, divisor, c.step)


RULES = (SGD(), Adagrad(), RMSprop(), Adadelta(), Adam(), AdamW(), Adamax(), Nadam())
