"""Describes each of one thread's operators: what it read, who wrote that, and what it wrote."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._frameworks.torch.access import PLAIN
from ..._logs.format import Form, Operator, Role
from . import compat
from .hashing import BLANK, Digest, Layout, layout_of, plain_parts
from .memory import Memory, Part
from .places import Places
from .signatures import Operands
from .writer import Row, Writer

_LONGEST_SETTING = 200
_MOST_FORMS = 1 << 14
_MOST_STATES = 1 << 12
_SIMPLE = {int, float, bool, str, complex, torch.dtype, type(None)}


@dataclass(slots=True)
class Pending:
    """A call whose inputs have been hashed.

    Attributes:
        states: The generators that it may draw from, each with the row of its state before.
        reads_blank: Whether it read memory that was never written.
    """

    operands: Operands
    rows: list[Row]
    states: Sequence[tuple[torch.Generator, Row]]
    reads_blank: bool


class _Held:
    """A plain tensor, and where it lies."""

    __slots__ = ("form", "layout", "memory", "offset", "part", "size", "storage", "x")

    def __init__(self, x: Tensor, form: int, layout: Layout, attribute: str) -> None:
        self.x = x
        self.form = form
        self.layout = layout
        self.storage = x.untyped_storage()
        self.size = self.storage.nbytes()
        self.offset = int(x.storage_offset())
        start = self.offset * x.itemsize
        self.part: Part = start, start + layout.extent
        self.memory: Memory | None = getattr(self.storage, attribute, None)


class Stream:
    """One thread's part of one log. Autograd's threads share it, and take its lock.

    Attributes:
        step: That of the calls which its writer holds.
    """

    def __init__(self, writer: Writer, attribute: str) -> None:
        self.writer = writer
        self.places = Places(writer.places.add)
        self.lock = threading.RLock()
        self.step = 0
        self._attribute = attribute  # under which a storage keeps its `Memory`
        self._forms: dict[object, tuple[int, Layout]] = {}
        self._operators: dict[Operator, int] = {}
        self._drawers: dict[Digest, int] = {}  # the call that left a generator in each state

    def _held(self, values: Iterable[object]) -> list[_Held]:
        found = []
        for value in values:
            if isinstance(value, Tensor):
                is_usual = type(value) in PLAIN and value.is_cpu and value.layout is torch.strided
                is_usual = is_usual and not (value.is_nested or value.is_quantized) and value.data_ptr() != 0
                for x in (value,) if is_usual else plain_parts(value):
                    key = x.dtype, x.shape, x.stride()
                    held = _Held(x, *(self._forms.get(key) or self._new_form(*key)), self._attribute)
                    if held.part[1] <= held.size and x.numel():  # sharding may have freed its storage
                        found.append(held)
            elif isinstance(value, list | tuple):
                found += self._held(value)
        return found

    def _new_form(self, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, Layout]:
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        number = self.writer.forms.add(Form(str(dtype).removeprefix("torch."), list(shape), list(strides)))
        found = self._forms[dtype, shape, strides] = number, layout_of(dtype, shape, strides)
        return found

    def _new_memory(self, held: _Held, blank: bool = False) -> Memory:
        memory = held.memory = Memory(self, blank)
        setattr(held.storage, self._attribute, memory)
        return memory

    def note_blank(self, x: object) -> None:
        for held in self._held([x]):
            self._new_memory(held, blank=True)

    def note_entry(self, x: object) -> None:
        for held in self._held([x]):
            self._new_memory(held).entered = self.places.here() + 1

    def begin(self, operands: Operands, draws: bool, replaces: bool, hashes: bool) -> Pending:
        """Hash the inputs. With `replaces`, note whose results the call will write over."""
        rows = []
        reads_blank = False
        for held in self._held(operands.reads):
            memory = held.memory
            source = None
            entered = 0
            written = True
            if memory is not None:
                written = memory.is_written(held.x, held.size)
                reads_blank |= not written
                if memory.is_untouched() and any(held.x is x for x in operands.updates):
                    continue  # a kernel's buffer for its result
                if memory.owner is self:
                    source = memory.writer_of(held.part)
                    entered = memory.entered
            hashed = written and hashes
            digest = held.layout.digest(held.x, False) if hashed else BLANK
            rows.append(
                Row(Role.READ, hashed, held.form, held.offset, -1 if source is None else source, entered, digest)
            )
        for held in self._held(operands.fills) if replaces else ():
            if held.memory and held.memory.owner is self and (old := held.memory.writer_of_just(held.part)) is not None:
                rows.append(Row(Role.REPLACED, False, held.form, held.offset, old, 0, BLANK))
        states = [(each, self._state_of(each)) for each in _generators(operands.generator)] if draws else ()
        return Pending(operands, rows, states, reads_blank)

    def _state_of(self, generator: torch.Generator) -> Row:
        with compat.without_modes(), compat.without_functorch():
            (held,) = self._held([generator.get_state()])
        digest = held.layout.on_cpu(held.x, False)
        return Row(Role.GENERATOR, True, held.form, 0, self._drawers.get(digest, -1), 0, digest)

    def finish(self, pending: Pending, operator: Operator, place: int, results: object, blanks: object = ()) -> None:
        """Hash what the call wrote, and add it to the log. `blanks` are results that it may not have written whole."""
        rows = pending.rows
        number = self.writer.count
        for generator, before in pending.states:
            if (after := self._state_of(generator).digest) != before.digest:
                rows.append(before)
                if len(self._drawers) >= _MOST_STATES:
                    del self._drawers[next(iter(self._drawers))]
                self._drawers[after] = number
        hashes = operator.kind != "collective"
        for held in self._held([results]):
            self._note_write(held, number, True)
            digest = held.layout.digest(held.x, True) if hashes else BLANK
            rows.append(Row(Role.WRITTEN, hashes, held.form, held.offset, -1, 0, digest))
        for held in self._held([blanks]) if blanks else ():
            self._note_write(held, number, False)
            rows.append(Row(Role.WRITTEN, False, held.form, held.offset, -1, 0, BLANK))
        if rows:
            if operator not in self._operators:
                self._operators[operator] = self.writer.operators.add(operator)
            settings = self.writer.settings.number(_text_of(pending.operands.settings))
            self.writer.add(self._operators[operator], settings, place, rows)

    def _note_write(self, held: _Held, number: int, written: bool) -> None:
        memory = held.memory or self._new_memory(held)
        memory.mark(held.x, held.size, written)
        memory.note_writer(self, held.part, number, held.x.nbytes == held.size)


def _generators(given: torch.Generator | None) -> list[torch.Generator]:
    if given is not None:
        return [given]
    on_gpu = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *on_gpu]


def _text_of(settings: Mapping[str, object]) -> str:
    """Each name and value, with tabs between them."""
    return "\t".join([f"{name}={_shortened(_value(value))}" for name, value in settings.items()]) if settings else ""


def _value(x: Any) -> str:
    """Never an address, which each run has its own of."""
    if type(x) in _SIMPLE:
        return repr(x)
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(_value, x))}]"
    if isinstance(x, np.generic):
        return repr(x.item())
    return repr(x) if isinstance(x, int | float | Enum) else type(x).__name__


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_SETTING:
        return text
    return f"{text[:_LONGEST_SETTING]}... #{sha256(text.encode(errors='replace')).hexdigest()[:12]}"
