"""The settings and state that an optimizer has in every dialect. State tensors have torch's names."""

from .rule import BELOW_ONE, UP_TO_ONE, Numbers, Rule, Settings


def _zeros(**kept: object) -> Numbers:
    return {name: 0.0 for name, on in kept.items() if on}


class SGD(Rule):
    optimizer = "sgd"
    _defaults = {"momentum": 0.0, "nesterov": False}

    def initial_state(self, h: Settings) -> Numbers:
        return _zeros(momentum_buffer=h.momentum)


class Adagrad(Rule):
    optimizer = "adagrad"
    _defaults = {"initial_accumulator": 0.1}

    def initial_state(self, h: Settings) -> Numbers:
        return {"sum": h.initial_accumulator}


class RMSprop(Rule):
    optimizer, _ranges = "rmsprop", {"rho": UP_TO_ONE}
    _defaults = {"rho": 0.9, "momentum": 0.0, "centered": False, "initial_accumulator": 0.0}

    def initial_state(self, h: Settings) -> Numbers:
        return {"square_avg": h.initial_accumulator, **_zeros(momentum_buffer=h.momentum, grad_avg=h.centered)}


class Adadelta(Rule):
    optimizer, _ranges = "adadelta", {"rho": UP_TO_ONE}

    def initial_state(self, h: Settings) -> Numbers:
        return {"square_avg": 0.0, "acc_delta": 0.0}


class _Moments(Rule):
    _defaults = {"beta1": 0.9, "beta2": 0.999}
    _ranges = {"beta1": BELOW_ONE, "beta2": BELOW_ONE}

    def initial_state(self, h: Settings) -> Numbers:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0, **_zeros(max_exp_avg_sq=h.amsgrad)}


class Adam(_Moments):
    optimizer = "adam"
    _defaults = {"amsgrad": False}


class Adamax(_Moments):
    optimizer = "adamax"

    def initial_state(self, h: Settings) -> Numbers:
        return {"exp_avg": 0.0, "exp_inf": 0.0}


class Nadam(_Moments):
    optimizer = "nadam"

    def initial_carried(self, h: Settings) -> Numbers:
        return {"mu_product": 1.0}
