"""What `precision=` may name: a float format that every layer rounds to, or one that products are quantised to."""

from typing import Any, NamedTuple

from ..._api.arguments import name_of
from ..._arithmetic.formats import BLOCKS, FLOATS

_FLOATS = ("float64", "float32", "tf32", "float16", "bfloat16")
_FLOAT8 = [name for name, row in FLOATS.items() if row.bits == 8 and row.signed]
QUANTISED = ("int8", "int4", *_FLOAT8, *BLOCKS)

# With a zero point, an unsigned format has a signed one's steps.
_OTHER_NAMES = {"uint8": "int8", "uint4": "int4", "qint8": "int8", "quint8": "int8", "float8": "float8_e4m3fn"}


class Precision(NamedTuple):
    floats: str
    quantised: str | None = None


def read_precision(precision: Any) -> Precision:
    """From a name, or any framework's dtype. The layers' own dtypes may still show a coarser float."""
    name = "float64" if precision is None else name_of(precision)
    name = _OTHER_NAMES.get(name, name)
    if name in QUANTISED:
        return Precision("float64", name)
    if name not in _FLOATS:
        raise ValueError(f"precision must be one of {', '.join(_FLOATS + QUANTISED)}, not {precision!r}")
    return Precision(name)
