"""`grid_sample` for images. Autograd differentiates these steps, and adds up their gradients in the order given."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from ..table import route
from .common import in_float32, result_dtype
from .direct import is_followed, is_recorded

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75


def _in_pixels(coordinates: Tensor, size: int, aligned: bool) -> Tensor:
    """-1 and 1 are the outer pixels' centres if the corners are aligned, and otherwise their far edges."""
    centre = size / 2 - 0.5
    return coordinates * (centre if aligned else size / 2) + centre


def _reflected(places: Tensor, size: int, aligned: bool) -> Tensor:
    start = 0.0 if aligned else -0.5
    span = float(size - 1 if aligned else size)
    if not span:
        return torch.zeros_like(places)
    distance = (places - start).abs()
    rest = distance.fmod(span)
    goes_back = (distance / span).floor().fmod(2) == 1
    return torch.where(goes_back, span + start - rest, rest + start)


def _padded(places: Tensor, size: int, padding: int, aligned: bool) -> Tensor:
    """Brought inside the image, unless it has zeros around it."""
    if padding == _REFLECTION:
        places = _reflected(places, size, aligned)
    return places if padding == _ZEROS else places.clamp(0, size - 1)


def _pixels(images: Tensor, x: Tensor, y: Tensor, weights: Tensor | int = 1) -> Tensor:
    """At whole coordinates, times their weights. One that is outside has a weight of 0."""
    batch, channels, height, width = images.shape
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    rows, columns = (torch.where(inside, places.long(), 0) for places in (y, x))
    places = (rows * width + columns).flatten(2).expand(batch, channels, -1)
    found = images.flatten(2).gather(2, places).view(batch, channels, *x.shape[2:])
    return found * torch.where(inside, weights, 0)


def _in_turn(terms: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, terms)


def _bilinear(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    left, top = x.floor(), y.floor()
    right, bottom = left + 1, top + 1
    corners = [
        (left, top, (right - x) * (bottom - y)),
        (right, top, (x - left) * (bottom - y)),
        (left, bottom, (right - x) * (y - top)),
        (right, bottom, (x - left) * (y - top)),
    ]
    return _in_turn(_pixels(images, *corner) for corner in corners)


def _cubic(neighbours: list[Tensor], fraction: Tensor) -> Tensor:
    """Keys's interpolation, at a fraction of the way from the second of four neighbours to the third."""
    a = _CUBIC_SLOPE
    near = torch.stack([fraction, 1.0 - fraction])
    far = torch.stack([fraction + 1.0, 2.0 - fraction])
    outer = ((a * far - 5 * a) * far + 8 * a) * far - 4 * a
    inner = ((a + 2) * near - (a + 3)) * near * near + 1
    first, last = outer.unbind()
    weights = first, *inner.unbind(), last
    return _in_turn(value * weight for value, weight in zip(neighbours, weights, strict=True))


def _bicubic(images: Tensor, x: Tensor, y: Tensor, padding: int, aligned: bool) -> Tensor:
    height, width = images.shape[2:]
    left, top = x.floor(), y.floor()
    across, down = x - left, y - top
    columns = [_padded(left + offset, width, padding, aligned) for offset in range(-1, 3)]
    rows = [_padded(top + offset, height, padding, aligned) for offset in range(-1, 3)]
    return _cubic([_cubic([_pixels(images, column, row) for column in columns], across) for row in rows], down)


@route("grid_sampler grid_sampler_2d")
@in_float32
def _sample_grid(images: Tensor, grid: Tensor, interpolation: int, padding: int, aligned: bool) -> Tensor:
    if images.ndim != 4:
        return NotImplemented
    if interpolation not in range(3) or padding not in range(3) or grid.ndim != 4 or grid.shape[-1] != 2:
        raise ValueError(f"a grid of {grid.shape} cannot be sampled in modes {interpolation} and {padding}")
    batch, channels, height, width = images.shape
    dtype = result_dtype([images, grid])
    images = images.to(dtype)
    grid = grid.to(dtype).view(batch, 1, *grid.shape[1:])
    if is_recorded([grid]) or is_followed([grid]):  # its gradient is found for each channel, and then summed
        grid = grid.expand(-1, channels, -1, -1, -1)
    x = _in_pixels(grid[..., 0], width, aligned)
    y = _in_pixels(grid[..., 1], height, aligned)
    if interpolation == _BICUBIC:
        return _bicubic(images, x, y, padding, aligned)
    x = _padded(x, width, padding, aligned)
    y = _padded(y, height, padding, aligned)
    return _bilinear(images, x, y) if interpolation == _BILINEAR else _pixels(images, x.round(), y.round())
