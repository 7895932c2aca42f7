"""Makes TRL's GRPO, RLOO and distillation sample the same texts, and train on them in the same order, on any ranks.

It wraps some of their private methods.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain, product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .check import Schedule
from .rerun_compat import without_trace
from .seeds import Generators, seed_for
from .split import Split

Method = Callable[..., Any]
Batch = dict[str, Any]
"""Most values have a row for each text. The others are shared."""

_SAMPLE = "_generate_and_score_completions"
_TURN = "_generate_single_turn"
_SCORE = "_calculate_rewards"
_OF_PROMPTS = "prompt_ids", "prompt_mask"  # which are padded on the left
# The likeliest token's weight, as a whole number. The weights of 2^22 tokens then add up within 64 bits.
_FULL_WEIGHT = 2.0**40


def samples(trainer: object) -> bool:
    return hasattr(trainer, _SAMPLE) and hasattr(trainer, _TURN)


class _DrawsByPlace(TorchFunctionMode):
    """For each token, every rank draws one number for each text of all ranks, and uses those of its own texts."""

    def __init__(self, split: Split, seed: int) -> None:
        super().__init__()
        self._split = split
        self._generator = np.random.default_rng(seed)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_next_token = function is torch.multinomial and kwargs == {"num_samples": 1} and args[0].ndim == 2
        if is_next_token and args[0].isfinite().all():  # torch has the error for the rest
            return self._draw(args[0].float())
        return function(*args, **kwargs or {})

    def _draw(self, probabilities: Tensor) -> Tensor:
        of_all = self._generator.random((self._split.ranks, len(probabilities), 1))
        fractions = torch.from_numpy(of_all[self._split.rank]).to(probabilities.device)
        ends = (probabilities * (_FULL_WEIGHT / probabilities.amax(1, keepdim=True))).long().cumsum(1)
        totals = ends[:, -1:]
        return torch.searchsorted(ends, (fractions * totals).long().minimum(totals - 1), right=True)


class Sampling:
    """For one step. The schedule, which lasts longer, says which of its rewards are checked.

    Attributes:
        micro_batches: This rank's, so far.
    """

    def __init__(self, trainer: Any, split: Split, schedule: Schedule) -> None:
        self.micro_batches: list[Batch] = []
        self._trainer = trainer
        self._split = split
        self._schedule = schedule
        self._turns = 0

    def prepare_inputs(self, method: Method, prompts: Any) -> Batch:
        """TRL shuffles each rank's texts, and then sorts each step's by length. `_deal` shuffles all ranks' instead."""
        trainer = self._trainer
        idle = ["shuffle_sequence_dict"] if self._split.is_any else ["shuffle_sequence_dict", "permute_sequence_dict"]
        modules = {sys.modules.get(kind.__module__) for kind in type(trainer).__mro__}
        wrappers: dict[str, Method] = {_SAMPLE: self._sample, _TURN: self._turn}
        if self._split.ranks > 1 and hasattr(trainer, _SCORE):
            wrappers[_SCORE] = self._score
        with ExitStack() as patches:
            for module, name in product(modules, idle):
                if hasattr(module, name):
                    patches.enter_context(patch.object(module, name, lambda batch, *_: batch))
            for name, wrapper in wrappers.items():
                patches.enter_context(patch.object(trainer, name, partial(wrapper, getattr(trainer, name))))
            self.micro_batches.append(method(prompts))
        return self.micro_batches[-1]

    def examples(self) -> list[Batch]:
        """Each text of `micro_batches`, as a micro-batch of its own."""
        return [_alone(batch, row) for batch in self.micro_batches for row in range(self._split.size)]

    def _seed(self, *purpose: object) -> int:
        earlier_examples = len(self.micro_batches) * self._split.size * self._split.ranks
        return seed_for(self._trainer.args.seed, self._trainer.state.global_step, earlier_examples, *purpose)

    def _turn(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        self._turns += 1
        with _DrawsByPlace(self._split, self._seed("turn", self._turns)):
            return method(*args, **kwargs)

    def _sample(self, method: Method, prompts: Any) -> Batch:
        self._turns = 0
        with Generators(self._trainer.args.device, self._seed("rewards")) as generators:
            batch = method(prompts)
        if self._split.ranks > 1 and any(self._split.from_each_rank(generators.have_drawn)):
            raise ValueError(
                "dropout, a reward function or rollout_func draws from a global generator while the texts are sampled, "
                "so they would depend on the ranks; set disable_dropout=True, seed those draws from each text, or use "
                "one rank"
            )
        return self._deal(batch)

    def _score(self, method: Callable[..., Tensor], *columns: list[Any]) -> Tensor:
        """TRL scores each rank's texts apart, and gathers the rewards. They must be those that one rank would get."""
        rewards = method(*columns)
        if not self._schedule.is_due(is_padded=False):
            return rewards
        of_ranks = self._split.from_each_rank(columns)
        whole = [list(chain(*parts)) for parts in zip(*of_ranks, strict=True)]
        with without_trace(self._trainer):
            together = method(*whole)[: len(whole[0])]
        apart = rewards.unflatten(0, (-1, len(columns[0])))[:: self._split.processes_per_rank].flatten(0, 1)
        if not torch.allclose(apart, together, rtol=0, atol=0, equal_nan=True):
            raise ValueError(
                "a reward function gives other rewards when it is called again with the texts of all ranks, so they "
                "depend on the split; score each text alone, seed any random numbers from the text, or use one rank"
            )
        return rewards

    def _deal(self, own: Batch) -> Batch:
        """The ranks take the micro-batches in turn, as they do from a loader."""
        split = self._split
        pad_id = self._trainer._tokenizer.pad_token_id
        whole = _joined(split.from_each_rank(_moved(own, torch.device("cpu"))), pad_id)
        order = np.random.default_rng(self._seed("order")).permutation(len(whole["prompt_ids"]))
        rows = order.reshape(-1, split.ranks, split.size)[:, split.rank].reshape(-1)
        return _moved(_rows(whole, rows.tolist()), self._trainer.accelerator.device)


def _moved(batch: Batch, device: torch.device) -> Batch:
    return {name: x.to(device) if isinstance(x, Tensor) else x for name, x in batch.items()}


def _rows(batch: Batch, rows: list[int]) -> Batch:
    def taken(x: Any) -> Any:
        if isinstance(x, list):
            return [x[row] for row in rows]
        return x[rows] if isinstance(x, Tensor) and x.ndim else x

    return {name: taken(x) for name, x in batch.items()}


def _alone(batch: Batch, row: int) -> Batch:
    """Without its prompt's padding, as each rank pads the prompts to another length to sample from them."""
    text = _rows(batch, [row])
    start = int(text["prompt_mask"][0].argmax())
    return text | {name: text[name][:, start:] for name in _OF_PROMPTS}


def _joined(batches: list[Batch], pad_id: int) -> Batch:
    """A rank whose prompts have no images has no such list."""
    whole = {name: x for batch in batches for name, x in batch.items()}
    for name, x in whole.items():
        if isinstance(x, list):
            whole[name] = [item for batch in batches for item in batch.get(name, [None] * len(x))]
        elif isinstance(x, Tensor) and x.ndim:
            parts = [batch[name] for batch in batches]
            shape = np.max([part.shape for part in parts], 0).tolist()
            whole[name] = torch.cat([_padded(name, part, shape, pad_id) for part in parts])
    return whole


def _padded(name: str, x: Tensor, shape: list[int], pad_id: int) -> Tensor:
    """As TRL pads a tensor of this name."""
    widths = []
    for axis in reversed(range(1, x.ndim)):
        missing = shape[axis] - x.shape[axis]
        widths += [missing, 0] if name in _OF_PROMPTS else [0, missing]
    return F.pad(x, widths, value={"prompt_ids": pad_id, "completion_ids": pad_id, "sampling_mask": -1}.get(name, 0))
