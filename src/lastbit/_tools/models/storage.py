"""A capture's file: safetensors, with each distinct array under its layer's name, and the rest as JSON metadata."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..._frameworks.layers import Scales
from ..checkpoints.atomic import write_atomically
from ..checkpoints.errors import UserError, parse_errors
from ..checkpoints.formats import safetensors
from ..checkpoints.formats.opening import open_file
from ..checkpoints.tensor import PIECE, Checkpoint, Tensor
from .layer import Circumstances, Layer, Noise, unit
from .precision import read_precision
from .sums import squeezed

KEY, VERSION = "lastbit.capture", 1
NOISE_KEYS = "* (noise, axis *)*"  # a pattern for the tensors that are no layers


def is_capture(path: Path) -> bool:
    """Reads only the start of the file, where `save` puts the key."""
    try:
        if not path.is_file():
            return False
        with open(path, "rb") as stream:
            return stream.read(64)[8:].startswith(b'{"__metadata__":{"%s":' % KEY.encode())
    except OSError:
        return False


def _pieces(values: np.ndarray) -> Iterator[np.ndarray]:
    flat = values.reshape(-1)
    return (flat[start : start + PIECE] for start in range(0, flat.size, PIECE))


def save(path: Path, layers: list[Layer], run: Circumstances) -> None:
    checkpoint, keys, entries = Checkpoint(path, "safetensors"), dict[int, str](), []

    def store(key: str, values: np.ndarray) -> str:
        if id(values) not in keys:
            while key in checkpoint.tensors or key == "__metadata__":
                key += "'"
            keys[id(values)] = key
            values = values if safetensors.holds(values.dtype) else values.astype(np.float64)
            checkpoint.tensors[key] = Tensor(values.dtype, values.shape, partial(_pieces, values))
        return keys[id(values)]

    for layer in layers:
        entry: dict[str, Any] = {
            name: getattr(layer, name) for name in ("name", "part", "kind", "precision", "aliases", "quantised")
        }
        entry["values"] = store(layer.label, layer.values)
        entry["ancestors"] = None if layer.ancestors is None else f"{layer.ancestors:x}"
        entry["noise"] = layer.noise and vars(layer.noise) | {
            "slices": [store(f"{layer.label} (noise, axis {k})", axis) for k, axis in enumerate(layer.noise.slices)]
        }
        entries.append(entry)
    record = {"version": VERSION, "layers": entries, **vars(run)}
    checkpoint.metadata = {KEY: json.dumps(record)}
    try:
        with write_atomically(path, force=True) as draft:
            safetensors.write(draft, checkpoint)
    except UserError as error:
        raise OSError(str(error)) from error


def keys_in_order(path: Path) -> list[str]:
    """The tensors that hold layers, in the order in which those ran."""
    metadata = open_file(path).metadata
    with parse_errors(path, "capture"):
        return list(dict.fromkeys(str(entry["values"]) for entry in json.loads(metadata[KEY])["layers"]))


def load(path: Path) -> tuple[list[Layer], Circumstances]:
    checkpoint = open_file(path)
    if KEY not in checkpoint.metadata:
        raise UserError(f"{path}: not a capture; write one with lb.capture(model, inputs).save(path)")
    with parse_errors(path, "capture"):
        record = json.loads(checkpoint.metadata[KEY])
        if record["version"] != VERSION:
            raise UserError(f"{path}: a capture of version {record['version']}, not {VERSION}; upgrade lastbit")
        arrays = {key: tensor.read() for key, tensor in checkpoint.tensors.items()}
        layers = [_layer(entry, index, arrays) for index, entry in enumerate(record["layers"])]
        if not any(layer.is_output for layer in layers):
            raise ValueError("it has no output")
        inputs = {str(size): float(mean) for size, mean in record["inputs"].items()}
        padded = (
            np.array(record["padded"], bool).reshape(len(record["padded"]), -1).tolist() if record["padded"] else []
        )
        notes, scales = list(map(str, record["notes"])), [Scales(*each) for each in record.get("scales", [])]
        return layers, Circumstances(notes, bool(record["repeatable"]), inputs, padded, scales)


def _layer(entry: dict[str, Any], index: int, arrays: dict[str, np.ndarray]) -> Layer:
    name, part, kind, precision = (str(entry[key]) for key in ("name", "part", "kind", "precision"))
    layer = Layer(name, part, kind, arrays[entry["values"]], precision, index, aliases=list(map(str, entry["aliases"])))
    if not unit(precision) or not layer.values.size:
        raise ValueError(f"{layer.label} is empty")
    layer.quantised = read_precision(entry.get("quantised")).quantised
    if entry["ancestors"] is not None:
        layer.ancestors = int(entry["ancestors"], 16)
    if noise := entry["noise"]:
        slices = tuple(arrays[key] for key in noise["slices"])
        lengths = zip(slices, squeezed(layer.values.shape), strict=True) if slices else ()
        if any(axis.shape not in ((0,), (length,)) for axis, length in lengths):
            raise ValueError(f"the noise of {layer.label} has another shape")
        square, largest, slope = (float(noise[key]) for key in ("square", "largest", "slope"))
        runs, counted = max(1, int(noise["runs"])), float(noise.get("counted", 1))
        offset = None if noise.get("offset") is None else float(noise["offset"])
        layer.noise = Noise(square, largest, slope, slices, runs, counted, offset)
    return layer
