"""Gives each step the same examples, with the same random numbers, on any split."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle, islice
from typing import Any, TypeVar

import torch
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler, Sampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import seed_worker

from .examples import CPU, Collator, Example, Place, Repeats, fresh
from .seeds import Generators
from .split import Split

T = TypeVar("T")


@dataclass
class _Epoch:
    """What a loader's sampler and dataset share, as accelerate tells only one of them the epoch's number.

    Attributes:
        step: How many examples each step takes from the loader, over all ranks.
        followers: The user's sampler and dataset.
    """

    seed: int
    step: int
    drop_last: bool
    followers: tuple[Any, ...]
    number: int = 0

    def set(self, number: int) -> None:
        self.number = number
        for follower in self.followers:
            if hasattr(follower, "set_epoch"):
                follower.set_epoch(number)

    def length(self, examples: int) -> int:
        steps, rest = divmod(examples, self.step)
        return self.step * (steps + bool(rest and not self.drop_last))

    def in_whole_steps(self, source: Iterable[T]) -> Iterator[T]:
        """Fills the last step with the first items, or drops it.

        Trainer does so only for the last micro-batch of each rank, and so by an amount that depends on the split.
        """
        generators = Generators(CPU, self.seed, self.number, "order")
        with generators:
            items = iter(source)
            first = step = list(islice(items, self.step))
        while len(step) == self.step:
            yield from step
            with generators:
                step = list(islice(items, self.step))
        if step and not self.drop_last:
            yield from islice(chain(step, cycle(first)), self.step)


class _Places(Sampler[Place]):
    def __init__(self, sampler: Any, epoch: _Epoch) -> None:
        self._sampler = sampler
        self._epoch = epoch
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size = epoch.step

    def __len__(self) -> int:
        return self._epoch.length(len(self._sampler))

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)

    def __iter__(self) -> Iterator[Place]:
        """In the order that Trainer would shuffle them."""
        epoch = self._epoch
        if type(self._sampler) in (RandomSampler, LengthGroupedSampler):
            self._sampler.generator = torch.Generator().manual_seed(epoch.seed + epoch.number)
        visits: Counter[object] = Counter()
        for index in epoch.in_whole_steps(self._sampler):
            yield Place(epoch.seed, epoch.number, index, visits[index])
            visits[index] += 1


class _Indexed(Dataset[Any]):
    """Reads each example alone, under its own seed."""

    def __init__(self, dataset: Any, epoch: _Epoch) -> None:
        self._dataset = dataset
        self._epoch = epoch
        self._repeats = Repeats("the dataset")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._dataset[index]

    def __getitems__(self, places: list[Place]) -> list[Example]:
        return [Example(place, self._repeats.checked(partial(self._read, place))) for place in places]

    def _read(self, place: Place) -> Any:
        with Generators(CPU, place):
            return self._dataset[place.index]

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch)


class Stream(IterableDataset[Example]):
    """Every rank reads all of it. Its workers bring single examples, as whole micro-batches would set their order."""

    def __init__(self, loader: DataLoader[Any], epoch: _Epoch) -> None:
        self._epoch = epoch
        self._to_skip = 0
        self._skipped_epochs = 0
        self._source: Any = loader.dataset
        if loader.num_workers:
            self._source = DataLoader(loader.dataset, None, collate_fn=fresh, **_worker_options(loader))

    def __len__(self) -> int:
        """Trainer takes a TypeError for an unknown length."""
        return self._epoch.length(len(self._source))

    def set_epoch(self, epoch: int) -> None:
        self._epoch.set(epoch + self._skipped_epochs)

    def skip(self, micro_batches: int, split: Split) -> None:
        """Trainer resumes a stream of unknown length in its first epoch, however many the run has had."""
        self._to_skip = micro_batches * self._epoch.step // split.micro_batches

    def __iter__(self) -> Iterator[Example]:
        epoch = self._epoch
        to_skip, self._to_skip = self._to_skip, 0
        while True:
            count = 0
            for count, value in enumerate(epoch.in_whole_steps(self._values()), 1):
                if count > to_skip:
                    yield Example(Place(epoch.seed, epoch.number, count, visit=0), value)
            if not 0 < count <= to_skip:
                return
            to_skip -= count
            self._skipped_epochs += 1
            epoch.set(epoch.number + 1)

    def _values(self) -> Iterator[Any]:
        """Copies, since a tensor that a worker has sent holds a file open."""
        for value in self._source:  # which may draw as it starts, so it must not start before the first is asked for
            yield fresh(value)


def stream_of(loader: Any) -> Stream | None:
    """In a loader that accelerate has prepared."""
    dataset = loader.dataset
    if isinstance(dataset, IterableDatasetShard):
        dataset = dataset.dataset
    return dataset if isinstance(dataset, Stream) else None


def _worker_options(loader: DataLoader[Any]) -> dict[str, Any]:
    names = "num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"
    seeds_by_rank = getattr(loader.worker_init_fn, "func", None) is seed_worker
    own = {"worker_init_fn": None if seeds_by_rank else loader.worker_init_fn}
    return {name: getattr(loader, name) for name in names} | own


def rebuilt(loader: DataLoader[Any], settings: Any, split: Split) -> DataLoader[Any]:
    """In the place of the loader that a trainer hands to accelerate."""
    batches = loader.batch_sampler
    if type(batches) is not BatchSampler:
        raise ValueError(
            "a batch sampler chooses each micro-batch's examples, so they would depend on the split; "
            "give the DataLoader a batch_size and a sampler, or choose another train_sampling_strategy"
        )
    step = batches.batch_size * split.micro_batches * split.ranks  # GRPO's batches are larger than its micro-batches
    seed = settings.seed if settings.data_seed is None else settings.data_seed
    drop_last = batches.drop_last or settings.dataloader_drop_last  # Trainer does not pass that on for a stream
    epoch = _Epoch(seed, step, drop_last, (batches.sampler, loader.dataset))
    options: dict[str, Any] = {"batch_size": batches.batch_size, "pin_memory": loader.pin_memory}
    if isinstance(loader.dataset, IterableDataset):
        collator = Collator(loader.collate_fn, may_draw=not split.is_any, read=None)
        return DataLoader(Stream(loader, epoch), collate_fn=collator, **options)
    dataset = _Indexed(loader.dataset, epoch)
    collator = Collator(loader.collate_fn, may_draw=not split.is_any, read=dataset.__getitems__)
    sampler = _Places(batches.sampler, epoch)
    return DataLoader(dataset, sampler=sampler, collate_fn=collator, **options, **_worker_options(loader))
