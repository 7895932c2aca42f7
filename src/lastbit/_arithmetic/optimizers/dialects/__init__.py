"""Each library's update rules, operation by operation. `rule.Rule` says how an engine runs one."""

from typing import Literal

from ..rule import Rule
from . import keras2, keras3, optax, swift, tf1, torch

Dialect = Literal["torch", "tf1", "keras2", "keras3", "optax", "swift"]

DIALECTS: dict[str, dict[str, Rule]] = {
    module.RULES[0].dialect: {rule.optimizer: rule for rule in module.RULES}
    for module in (torch, tf1, keras2, keras3, optax, swift)
}


def all_rules() -> list[Rule]:
    return [rule for rules in DIALECTS.values() for rule in rules.values()]


def optimizer_names() -> list[str]:
    return list(dict.fromkeys(rule.optimizer for rule in all_rules()))


def rule_for(dialect: str, optimizer: str) -> Rule:
    """The rule of an optimizer, named in lower case, in one dialect."""
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        raise ValueError(f"dialect must be one of {', '.join(DIALECTS)}, not {dialect!r}")
    if optimizer not in DIALECTS[dialect]:
        others = ", ".join(name for name, rules in DIALECTS.items() if optimizer in rules)
        raise ValueError(f"the {dialect} dialect has no {optimizer}; use one of {others}")
    return DIALECTS[dialect][optimizer]
