"""A run of a float model as if it were quantised, which shows how far a format moves each layer.

A product's input is really rounded. Its weights are only read, since rounding them all would take many passes' time.
Their error adds a random linear function of the input to the result, and so does adding such a function to the input.
"""

from collections import deque
from collections.abc import Container
from dataclasses import replace
from math import hypot
from typing import Any, NamedTuple

import numpy as np

from ..._arithmetic.formats import INTEGERS
from ..._frameworks.layers import ROW, Scales, Site
from .calling import Caller
from .layer import Layer, Noise, is_float
from .losses import Loss, loss_in, on_grid, rms, usual_loss
from .noise import is_whole, rounding_errors
from .quantised import offsets_of, slope_of
from .recording import Run, outputs_of
from .resemblance import family
from .sums import sums

_SPREAD = 1.5  # errors that pass through many layers differ by this much from one rounding of them to another
_RECENT = 4  # layers' results, among which a product's input is sought
_LOPSIDED = 0.1  # of the weights' errors may be their mean, as a symmetric grid clips its upper end only
_LOPSIDED_COLUMN = 0.05  # or the mean of one input's alone, whose weights are often the largest in their groups

# A range that was calibrated on other inputs may be this many times wider than this input's, or only this part of it.
# Outliers, so many times the root mean square, then lose a share of their excess. A slice's limit allows it whole.
_HEADROOM = 1.5
_LEAST_RANGE = 1 / 3
_OUTLIER = 4
_CLIPPED = 1 / 8


def _coarsest(shown: list[Scales]) -> Scales:
    groups = [scales.weights for scales in shown]
    return Scales(
        shown[0].format,
        None if None in groups else max(filter(None, groups)),
        max((scales.inputs for scales in shown), key=("float", "rows", "tensor", "calibrated").index),
        any(scales.spare_bit for scales in shown),
        any(scales.everywhere for scales in shown),
        spare_input_bit=any(scales.spare_input_bit for scales in shown),
    )


class _Scheme(NamedTuple):
    """How a port's products are quantised, and its tables, unless they are known not to be."""

    products: Scales
    tables: Scales | None


def _scheme(format: str, shown: list[Scales]) -> _Scheme:
    """The coarsest that the port shows in this format. If it shows none, the coarsest in common use."""
    usual = Scales(format, ROW if format == "int4" else None, "tensor", is_assumed=True)
    products = [scales for scales in shown if scales.format == format and not scales.is_table]
    tables = [scales for scales in shown if scales.format in (format, "int8") and scales.is_table]
    if not products:
        return _Scheme(usual, usual)
    tables = [scales for scales in tables if scales.format == format] or tables
    return _Scheme(_coarsest(products), _coarsest(tables) if tables else None)


class _Convolution(NamedTuple):
    weight: Any
    input_rms: float
    result: np.ndarray


_Losses = dict[tuple[int, Scales], tuple[Any, Loss]]
"""By a weight's id, which stays its own since the weight is kept too."""


class Simulation:
    """Gives a model's recorded layers the noise of a quantised format."""

    def __init__(self, call: Caller, layers: list[Layer], format: str, shown: list[Scales]) -> None:
        self._call, self._layers, self._scheme = call, layers, _scheme(format, shown)
        self._losses: _Losses = {}
        self._last: tuple[frozenset[int], list[Layer]] | None = None

    def layers(self, reset: frozenset[int] = frozenset()) -> list[Layer]:
        """`reset` has the indices of the layers that pass no error on. A layer that none reaches stays as it was."""
        if self._last is None or self._last[0] != reset:
            run = _Quantiser(self._call, self._layers, reset, self._scheme, self._losses)
            self._call(run, run.outputs)
            format, noises = self._scheme.products.format, [run.noises.get(id(layer.values)) for layer in self._layers]
            both = zip(self._layers, noises, strict=True)
            self._last = reset, [replace(x, noise=noise, quantised=format) if noise else x for x, noise in both]
        return self._last[1]


class _Quantiser(Run):
    """Measures how far each result is from the recorded one.

    Where a framework shows no operands, any result may be a product's input, and any but a norm's or an activation's
    may be a product's own.
    """

    takes_operands = True

    def __init__(
        self, call: Caller, layers: list[Layer], reset: Container[int], scheme: _Scheme, losses: _Losses
    ) -> None:
        super().__init__(call.watchers, "float64")
        (self._scales, self._tables), self._reset, self._losses = scheme, reset, losses
        self._layers = {(label, x.is_output): x for x in layers for label in (x.label, *x.aliases)}
        self._rng = np.random.default_rng(0)
        self._sees_operands = False
        self._table: Loss | None = None
        self._after_reset = True
        self._offset: float | None = None
        self._recent: deque[Any] = deque(maxlen=_RECENT)
        self._after_unseen_steps = False  # such as attention's, which a port may round as it does the layers
        self._convolved: tuple[Any, float] | None = None
        self._unfolded: _Convolution | None = None
        self.noises: dict[int, Noise | None] = {}

    def _is_from_unseen_steps(self, x: Any) -> bool:
        """Whether the port may have rounded steps that no layer returns, such as a residual sum, to get this."""
        return self._scales.everywhere and not any(x is result for result in self._recent)

    def operand(self, x: Any, weight: Any) -> Any:
        if weight is None:
            return self.enter(x) if self._is_from_unseen_steps(x) else x
        if (values := self.read("", x)) is None or not values.ndim:
            return x
        self._sees_operands = True
        self._after_unseen_steps = self._is_from_unseen_steps(x)
        if not is_float(values.dtype):  # it looks up rows of a table
            self._table = self._tables and self._loss_in(weight, self._tables)
        if not _is_roundable(values):
            return x
        loss = self._loss_in(weight, self._scales)
        channels = 1 if values.ndim == len(weight.shape) > 2 else -1  # a convolution has them first
        rows = np.moveaxis(values, channels, -1).astype(np.float32, copy=False)
        if channels == 1 and self._scales.weights is None:
            self._convolved = weight, rms(rows)
        if self._reset and channels == -1 and loss.rms and self._scales.format in INTEGERS:
            lengths = np.sqrt(np.vecdot(rows, rows))
            shares = np.hypot(_LOPSIDED * rows.sum(-1), _LOPSIDED_COLUMN * lengths)
            self._offset = loss.size * loss.rms * float(np.median(shares))
        rows = self._as_input(rows) + self._weight_error(rows, loss)
        return self._like(x, np.asarray(np.moveaxis(rows, -1, channels), values.dtype, order="C"))

    def _loss_in(self, weight: Any, scales: Scales) -> Loss:
        if (key := (id(weight), scales)) not in self._losses:
            values = self.read("", weight)
            self._losses[key] = weight, usual_loss(scales) if values is None else loss_in(values, scales)
        return self._losses[key][1]

    def take(self, site: Site, x: Any, values: np.ndarray) -> Any:
        table, offset, self._table, self._offset = self._table, self._offset, None, None
        before, self._unfolded = self._unfolded, self._convolved and _Convolution(*self._convolved, values.copy())
        self._convolved = None
        layer = self._layers.get((site.name + site.part, False))
        if layer is None or layer.values.shape != values.shape or id(layer.values) in self.noises:
            return x
        if not is_float(values.dtype):
            return self._like(x, layer.values.copy()) if layer.index in self._reset else x
        is_blind = not self._sees_operands
        is_plain = is_blind and family(site.kind) in ("norm", "activation") and not self._scales.everywhere
        own = self._rounded(values, table or (usual_loss(self._scales) if is_blind and not is_plain else None))
        if before and "BatchNorm" in site.kind and before.result.shape == values.shape:
            own = own + self._folded_error(before, values)
        self._measure(layer, layer.values if is_plain and self._after_reset else own, offset)
        self._after_reset = layer.index in self._reset
        new = self._passed_on(layer.values if self._after_reset else own, self._after_reset)
        self._after_unseen_steps = False
        self._recent.append(self._like(x, np.array(new, values.dtype, order="C")))
        return self._recent[-1]

    def enter(self, x: Any) -> Any:
        values = self.read("", x)
        if values is None or not self._scales.everywhere or not _is_roundable(values):
            return x
        return self._like(x, self._as_input(values.astype(np.float32)).astype(values.dtype))

    def outputs(self, result: Any) -> None:
        for name, x in outputs_of(result):
            layer, values = self._layers.get((name, True)), self.read(name, x)
            if layer and layer.is_float and values is not None and layer.values.shape == values.shape:
                self._measure(layer, self._rounded(values, None if self._sees_operands else usual_loss(self._scales)))

    def _measure(self, layer: Layer, values: np.ndarray, offset: float | None = None) -> None:
        """An output that is a layer's result has that layer's noise."""
        change, noise = sums(layer.values, values, masks=True), None
        if change.largest:
            spread = 1 if self._reset and not self._after_unseen_steps else _SPREAD
            slices = tuple(axis[0] * spread**2 for axis in change.slices)
            offset = None if offset is None else hypot(offset, np.median(offsets_of(layer.values, values)))
            slope = abs(slope_of(change)[0])
            noise = Noise(float(change.whole[0]) * spread**2, change.largest * spread, slope, slices, offset=offset)
        self.noises.setdefault(id(layer.values), noise)

    def _rounded(self, values: np.ndarray, loss: Loss | None) -> np.ndarray:
        """A result with its own errors: those of the weights that made it, and of its own grid."""
        if not (loss or self._scales.everywhere) or not _is_roundable(values):
            return values
        wide = values.astype(np.float32)
        own = self._as_input(wide) if self._scales.everywhere else wide
        return own + self._weight_error(wide, loss) if loss else own

    def _folded_error(self, convolution: _Convolution, normed: np.ndarray) -> np.ndarray | float:
        """A port may fold a batch norm into the weights first. One scale then serves channels of very unlike gains."""
        weight = self.read("", convolution.weight)
        if weight is None or len(weight) != normed.shape[1]:
            return 0.0
        axes = (0, *range(2, normed.ndim))
        before, after = (x.std(axes, np.float64) for x in (convolution.result, normed))
        gains = np.divide(after, before, out=np.zeros_like(after), where=before > 0).astype(np.float32)
        loss = loss_in(weight.reshape(len(weight), -1) * gains[:, None], self._scales)
        size = loss.size * loss.rms * convolution.input_rms * weight[0].size ** 0.5
        return size * self._rng.standard_normal(normed.shape, np.float32)

    def _passed_on(self, values: np.ndarray, is_reset: bool) -> np.ndarray:
        """A result as the next layer takes it."""
        needed = is_reset if self._scales.everywhere else not self._sees_operands
        return self._as_input(values.astype(np.float32)) if needed and _is_roundable(values) else values

    def _as_input(self, x: np.ndarray) -> np.ndarray:
        format, inputs = self._scales.format, self._scales.inputs
        if inputs == "float":
            return x
        sizes = abs(x)
        peaks = sizes.max(-1 if inputs == "rows" else None, keepdims=True)
        if format not in INTEGERS:
            return on_grid(x, format, peaks)
        # Integer kernels take 8-bit inputs. Another grid would round each value otherwise, but for those near zero.
        step = peaks / INTEGERS["int8"].max * (1 + self._scales.spare_input_bit)
        if inputs == "calibrated":
            bound = max(_OUTLIER * rms(x), float(peaks.max()) * _LEAST_RANGE)
            step, x = step * _HEADROOM, x + _CLIPPED * (x.clip(-bound, bound) - x)
        rounded = x + step * rounding_errors(x.shape, self._rng)
        is_kept = sizes >= step / 2
        return np.asarray(rounded * is_kept)

    def _weight_error(self, x: np.ndarray, loss: Loss) -> np.ndarray:
        """An integer's error is alike for all weights, so it spreads over the row. A float's follows the weight."""
        width = x.shape[-1]
        turns = np.exp(2j * np.pi * self._rng.random(width // 2 + 1)).astype(np.complex64)
        turns[0] = turns[-1] = 1
        signs = self._rng.choice(np.array([-1, 1], np.float32), (2, width))
        spectrum = np.fft.rfft(x * signs[0], norm="ortho")  # with the default norm, NumPy widens to float64
        error = np.fft.irfft(spectrum * turns, width, norm="ortho")  # a random rotation
        if self._scales.format not in INTEGERS:
            error = (error + x * signs[1]) * 0.5**0.5
        return np.asarray(loss.size * error + (loss.factor - 1) * x)


def _is_roundable(values: np.ndarray) -> bool:
    """Masks and indices are not."""
    return is_float(values.dtype) and values.ndim > 0 and not is_whole(values) and bool(np.isfinite(values).all())
