"""How a trainer's settings split a step, and this process's part in it."""

from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class Split(NamedTuple):
    """
    Attributes:
        is_any: Whether the bits must not depend on `size`.
        size: The examples in a micro-batch.
        micro_batches: Of each rank, in a step.
        ranks: Those that take other data.
        processes_per_rank: With tensor parallelism, several processes are one such rank.
    """

    is_any: bool
    size: int
    micro_batches: int
    rank: int
    ranks: int
    processes_per_rank: int

    @staticmethod
    def of(trainer: Any, is_any: bool) -> "Split":
        processes_per_rank = trainer.get_tp_size()
        return Split(
            is_any=is_any,
            size=trainer.args.per_device_train_batch_size,
            micro_batches=trainer.args.gradient_accumulation_steps,
            rank=trainer.accelerator.process_index // processes_per_rank,
            ranks=trainer.accelerator.num_processes // processes_per_rank,
            processes_per_rank=processes_per_rank,
        )

    @property
    def examples(self) -> int:
        """In a whole step."""
        return self.size * self.micro_batches * self.ranks

    def from_each_process(self, own: T) -> list[T]:
        values = [own] * (self.ranks * self.processes_per_rank)
        if len(values) > 1:
            dist.all_gather_object(values, own)
        return values

    def from_each_rank(self, own: T) -> list[T]:
        return [own] if self.ranks == 1 else self.from_each_process(own)[:: self.processes_per_rank]
