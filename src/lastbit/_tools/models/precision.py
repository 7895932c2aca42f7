"""What `precision=` may name: a float format that every layer rounds to, or one that products are quantised to."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._api.arguments import name_of
from ..._arithmetic.formats import BLOCKS, FLOATS
from ..._frameworks.layers import Scales

_FLOATS = ("float64", "float32", "tf32", "float16", "bfloat16")
_FLOAT8 = [name for name, row in FLOATS.items() if row.bits == 8 and row.signed]
QUANTISED = ("int8", "int4", *_FLOAT8, *BLOCKS)

_AS_INT4 = ("int4", "int5", "int6", "int7")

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
        raise ValueError(
            f"precision must be one of {', '.join(_FLOATS)}, not {precision!r}; "
            f"or, for a quantised port, {', '.join(QUANTISED)}"
        )
    return Precision(name)


def unallowed(given: str | None, shown: list[Scales]) -> str | None:
    """A format that a port can be seen to use, and that the given one does not allow for."""
    allowed = (*_AS_INT4, "int8") if given == "int4" else (given,)
    return min((scales.format for scales in shown if scales.format not in allowed), default=None)


def advice_on(given: str | None, shown: list[Scales]) -> Iterator[str]:
    """What to do about a port that is quantised, and differs."""
    if format := unallowed(given, shown):
        name = "int4" if format in _AS_INT4 else format
        if name in QUANTISED:
            yield f"Actual is quantised to {format}. To allow for that, pass precision={name!r}."
        else:
            yield f"Actual is quantised to {format}, which precision= can't allow for. Compare its float form."
    elif given:
        yield "If that layer is quantised, check its scales, the axis that they run along, and its zero points."
        if any(scales.inputs == "calibrated" for scales in shown):
            yield "A calibrated range fails too if it is several times wider or narrower than this input needs."
        if any(scales.everywhere for scales in shown):
            yield "Actual quantises values between its layers too. That ruins an attention mask: leave those in floats."
