"""Operations as the text that exported graphs store."""

from ast import literal_eval
from dataclasses import asdict
from functools import lru_cache

from .base import OPERATIONS, Operation

_VERSION = 2
# Version 1 is a tuple of a class's name and its fields' values, in this order.
_CAST = "dtype source mode saturate alg random_bits grid"
_VERSION_1 = {
    "Round": ("cast", _CAST),
    "RoundBlocks": ("mx", f"{_CAST} axis part"),
    "RoundScaledBlocks": ("nvfp4", f"{_CAST} axis part"),
    "Reduce": ("reduce", "dtype name axes keepdims correction"),
    "JointNorm": ("global_norm", "dtype ranks"),
    "PrefixSums": ("cumsum", "dtype axis"),
    "Normalize": ("normalize", "dtype axis"),
}


def to_text(operation: Operation) -> str:
    """A field that a later release adds needs a default, which is what older graphs get."""
    return repr((_VERSION, operation.stored_name, asdict(operation)))


@lru_cache(maxsize=1024)
def from_text(text: str) -> Operation:
    version, name, fields = literal_eval(text)
    if (
        version != _VERSION
        or name not in OPERATIONS
        or not fields.keys() <= OPERATIONS[name].__dataclass_fields__.keys()
    ):
        raise ValueError(f"this graph's {name!r} operation is from a later lastbit; upgrade lastbit to run it")
    return OPERATIONS[name](**fields)


@lru_cache(maxsize=1024)
def from_version_1(text: str) -> tuple[str, int]:
    """Today's text for an operation of version 1, and which of its results that gave."""
    old_name, *values = literal_eval(text)
    name, keys = _VERSION_1[old_name]
    fields = dict(zip(keys.split(), values, strict=True))
    if (part := fields.pop("part", "values")) != "values":
        fields["parts"] = True
    return repr((_VERSION, name, fields)), int(part == "elements")
