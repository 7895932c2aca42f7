"""Phrases and figures that the checks' reports share."""

UNCHECKED = "Not checked: "
"""Starts each note on arrays that the user passed or returned, but that are out of reach. It rules out a pass."""

_FEWEST_DIGITS = 4
"""Fewer look like a guess."""
_MOST_DIGITS = 17
"""So many tell any two float64 values apart."""
_SPARE_DIGITS = 2


def amount(fraction: float) -> str:
    """A relative size, as a percentage unless it is tiny."""
    if fraction < 0.001:
        return f"{fraction:.0e}"
    return f"{fraction:.1%}" if fraction < 0.1 else f"{fraction:.0%}"


def element_name(name: str | None, index: tuple[int, ...] | None) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else str(name)


def digits_to_show(a: complex, b: complex) -> int:
    """Enough significant digits to show how two values differ."""
    differing = (n for n in range(_FEWEST_DIGITS, _MOST_DIGITS) if f"{a:.{n}g}" != f"{b:.{n}g}")
    return next(differing, _FEWEST_DIGITS) + _SPARE_DIGITS


def shortest(value: float, blur: float) -> str:
    """The value in as few digits as keep it within `blur`."""
    roundings = (float(f"{value:.{n}g}") for n in range(1, _MOST_DIGITS + 1))
    return f"{next(x for x in roundings if abs(x - value) <= blur):.12g}"
