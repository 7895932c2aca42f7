"""Describes each of one thread's operators: what it read, who wrote that, and what it wrote."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..._frameworks.torch.plans import Plans
from ..._logs.format import Form, Operator, Role
from . import compat
from .calls import Call, text_of
from .hashing import BLANK, Digest, Layout, layout_of, plain_parts
from .memory import Memory
from .places import Places
from .writer import NO_SOURCE, Row, Writer

T = TypeVar("T")
_MOST_FORMS = 1 << 14
_MOST_STATES = 1 << 12
_PLAIN = {Tensor, torch.nn.Parameter}
_SEQUENCES = list, tuple
_READ, _WRITTEN, _GENERATOR, _REPLACED = map(int, Role)  # an enum's members are slow to look up


@dataclass(slots=True)
class Pending:
    """What a call read, before it ran.

    Attributes:
        states: The generators that it may draw from, each with the row of its state.
        written: Whether all that it read had been written. For a copy, it may say so of each element.
    """

    rows: list[Row]
    states: Sequence[tuple[torch.Generator, Row]] = ()
    written: bool | np.ndarray = True


@dataclass(slots=True)
class _Held:
    """A plain tensor, which lies from the byte `start` of its storage up to `stop`."""

    x: Tensor
    form: int
    layout: Layout
    offset: int
    start: int
    stop: int
    is_whole: bool
    memory: Memory


class Stream:
    """One thread's part of one log. Autograd's threads share it, and take its lock.

    Attributes:
        step: That of the calls which its writer holds.
        calm: Stands for a run of calls between which nothing else can write a tensor, while there is one.
    """

    def __init__(self, writer: Writer, attribute: str) -> None:
        self.writer = writer
        self.places = Places(writer.places.add)
        self.lock = threading.RLock()
        self.step = 0
        self.calm: object = None
        self._attribute = attribute  # under which a storage keeps its `Memory`
        self._name = object()  # storages hold this, and not the stream
        self._forms: Plans[tuple[int, Layout]] = Plans(_MOST_FORMS)
        self._operators: dict[Operator, int] = {}
        self._drawers: dict[Digest, int] = {}  # the call that left a generator in each state
        self._drawn: list[Row] = []  # the states from which the next call has drawn

    def _held(self, values: Iterable[Any], found: list[_Held]) -> list[_Held]:
        for x in values:
            if type(x) in _PLAIN and x.layout is torch.strided and not (x.is_nested or x.is_quantized):
                self._hold(x, found)
            elif isinstance(x, _SEQUENCES):
                self._held(x, found)
            elif isinstance(x, Tensor):
                for part in plain_parts(x):
                    self._hold(part, found)
        return found

    def _hold(self, x: Tensor, found: list[_Held]) -> None:
        try:
            if not x.data_ptr() or x.is_meta:  # it is empty, or one of autograd's zero tensors
                return
        except RuntimeError:  # a transform's wrapper has no memory
            return
        key = x.dtype, x.shape, x.stride()
        form, layout = self._forms.get(key) or self._new_form(*key)
        storage = x.untyped_storage()
        size = storage.nbytes()
        offset: int = x.storage_offset()  # type: ignore[assignment]  # it is no symbol here
        start = offset * layout.itemsize
        if not 0 < layout.extent <= size - start:  # sharding may have freed its storage
            return
        memory = getattr(storage, self._attribute, None)
        if memory is None:
            memory = Memory()
            setattr(storage, self._attribute, memory)
        found.append(_Held(x, form, layout, offset, start, start + layout.extent, layout.bytes == size, memory))

    def _new_form(self, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, Layout]:
        number = self.writer.forms.add(Form(str(dtype).removeprefix("torch."), list(shape), list(strides)))
        return self._forms.keep((dtype, shape, strides), (number, layout_of(dtype, shape, strides)))

    def note_blank(self, x: object) -> None:
        for held in self._held([x], []):
            held.memory.clear(blank=True)

    def note_entry(self, x: object, place: int) -> None:
        for held in self._held([x], []):
            held.memory.clear(blank=False)
            held.memory.owner = self._name
            held.memory.entered = place + 1

    def is_unseen(self, x: Tensor, args: Iterable[object]) -> bool:
        """Whether a result is new, and no logged call has written it."""
        found = [held.memory for held in self._held([x], []) if held.memory.owner is None]
        return bool(found) and not any(held.memory is found[0] for held in self._held(args, []))

    def begin(self, call: Call) -> Pending:
        """Hash the inputs."""
        pending = Pending([])
        hashes = call.operator.kind != "readout"
        for held in self._held(call.reads, []):
            memory = held.memory
            hashed = hashes
            if memory.has_blanks and not (flags := memory.written_in(held.x)).all():
                hashed = False
                pending.written = flags.copy() if call.copies else not call.moves
                if memory.is_untouched() and any(held.x is x for x in call.updates):
                    continue  # a kernel's buffer for its result
            is_own = memory.owner is self._name
            source = memory.writer_of(held.start, held.stop) if is_own else NO_SOURCE
            digest = self._digest_to_read(held) if hashed else BLANK
            pending.rows.append((_READ, hashed, held.form, held.offset, source, is_own and memory.entered, digest))
        if call.replaces:
            for held in self._held(call.replaces, []):
                old = held.memory.writer_of_just(held.start, held.stop)
                if held.memory.owner is self._name and old != NO_SOURCE:
                    pending.rows.append((_REPLACED, False, held.form, held.offset, old, 0, BLANK))
        if call.draws:
            pending.states = self._states(call.generator)
        return pending

    def _digest_to_read(self, held: _Held) -> Digest:
        """NumPy and others' kernels leave no sign of a write, so a tensor is hashed anew unless all has been calm."""
        if self.calm is None:
            return held.layout.digest(held.x, False)
        view = self.calm, held.form, held.offset
        if held.memory.last_hashed != view:
            held.memory.last_digest = held.layout.digest(held.x, False)
            held.memory.last_hashed = view
        return held.memory.last_digest

    def draw_ahead(self, work: Callable[[], T], generator: torch.Generator | None) -> T:
        """Make a draw that belongs to the next call."""
        states = self._states(generator)
        result = work()
        self._note_draws(states)
        return result

    def _states(self, given: torch.Generator | None) -> list[tuple[torch.Generator, Row]]:
        return [(each, self._state_of(each)) for each in _generators(given)]

    def _note_draws(self, states: Sequence[tuple[torch.Generator, Row]]) -> None:
        for generator, before in states:
            if (after := self._state_of(generator)[-1]) != before[-1]:
                self._drawn.append(before)
                if len(self._drawers) >= _MOST_STATES:
                    del self._drawers[next(iter(self._drawers))]
                self._drawers[after] = self.writer.count

    def _state_of(self, generator: torch.Generator) -> Row:
        with compat.without_modes(), compat.without_functorch():
            (held,) = self._held([generator.get_state()], [])
        digest = held.layout.on_cpu(held.x, False)
        return _GENERATOR, True, held.form, 0, self._drawers.get(digest, NO_SOURCE), 0, digest

    def finish(self, call: Call, pending: Pending, place: int, result: object) -> None:
        """Hash what the call wrote, and add it to the log."""
        rows = pending.rows
        writer = self.writer
        if pending.states or self._drawn:
            self._note_draws(pending.states)
            rows += self._drawn
            self._drawn = []
        self._add_results(rows, call, call.writes(result), pending.written)
        if call.workspace:
            self._add_results(rows, call, call.workspace(result), False)
        if rows:
            operator = self._operators.get(call.operator)
            if operator is None:
                operator = self._operators[call.operator] = writer.operators.add(call.operator)
            writer.add(operator, writer.settings.number(text_of(call.settings) if call.settings else ""), place, rows)

    def _add_results(self, rows: list[Row], call: Call, tensors: object, written: bool | np.ndarray) -> None:
        are_ready = written is True and call.operator.kind != "collective"
        for held in self._held((tensors,), []):
            memory = held.memory
            if memory.has_blanks or written is not True:
                memory.mark(held.x, held.is_whole, written)
            source = memory.writer_of(held.start, held.stop) if memory.owner is self._name else NO_SOURCE
            memory.note_writer(self._name, held.start, held.stop, held.is_whole, self.writer.count)
            hashed = are_ready and not (call.is_late and held.x.is_cpu)
            digest = held.layout.digest(held.x, True) if hashed else BLANK
            memory.last_hashed = (self.calm, held.form, held.offset) if hashed else None
            memory.last_digest = digest
            rows.append((_WRITTEN, hashed, held.form, held.offset, source, 0, digest))


def _generators(given: torch.Generator | None) -> list[torch.Generator]:
    if given is not None:
        return [given]
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *on_gpu]
