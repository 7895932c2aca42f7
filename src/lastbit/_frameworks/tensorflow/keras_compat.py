"""Every private name of Keras 3 that lastbit uses. Reading one that has gone raises; overriding one needs a check."""

from typing import Any


class DecaysInItsStep:
    """Switches off Keras's weight decay, which would round to nearest and so be undone. It precedes Keras's class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(super(), "_apply_weight_decay"):
            raise RuntimeError("this Keras has no _apply_weight_decay, so weights would decay twice; upgrade lastbit")
        super().__init__(*args, **kwargs)

    def _apply_weight_decay(self, variables: Any) -> None:
        pass


class AveragesByItself:
    """Sends Keras's update of its moving averages to `update_averages`. It precedes Keras's class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(super(), "_update_model_variables_moving_average"):
            raise RuntimeError("this Keras updates its averages where lastbit cannot see; upgrade lastbit")
        super().__init__(*args, **kwargs)

    def _update_model_variables_moving_average(self: Any, variables: Any) -> None:
        self.update_averages(variables, self._model_variables_moving_average)


def decays(optimizer: Any, variable: Any) -> bool:
    return optimizer._use_weight_decay(variable)


def variable_index(optimizer: Any, variable: Any) -> int:
    return optimizer._get_variable_index(variable)


def adam_state(optimizer: Any, index: int) -> dict[str, Any]:
    peak = {"max_exp_avg_sq": optimizer._velocity_hats[index]} if optimizer.amsgrad else {}
    return {"exp_avg": optimizer._momentums[index], "exp_avg_sq": optimizer._velocities[index], **peak}


def rate_or_schedule(optimizer: Any) -> Any:
    return optimizer._learning_rate
