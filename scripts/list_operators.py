"""Writes the manual's list of the operators that reproducible() covers, from the table that it runs them by.

python scripts/list_operators.py > docs/operators.md
"""

import textwrap

from lastbit._torch.mode import operators  # noqa: F401
from lastbit._torch.mode.table import TABLE

INTRODUCTION = """\
# Operators in the reproducible mode

`scripts/list_operators.py` writes this page from the table that [`reproducible()`](reproducible.md) runs operators by.
The names are those in `torch.ops.aten`, which an error also uses. Each covers its in-place, `out=` and `_foreach_`
forms.

These are covered too, and need no entry:

- views, and operations on integers and booleans alone, but for those below;
- the operators that torch defines by calls to others, such as `linear`, `matmul`, `einsum`, `conv2d`, `layer_norm` and
  `cross_entropy`.

Anything else is [refused](reproducible.md#operations-that-are-not-covered)."""
KINDS = {
    "exact": ("Exact as they are", "torch's own kernel runs. It moves or compares values, or has an exact result."),
    "rounded": ("Correctly rounded", "lastbit computes the exact result, and rounds it once."),
    "formula": (
        "Fixed formulas",
        "Each is a fixed sequence of the operations above, in float32 or wider, whatever the shape, layout or device. "
        "Where torch's own kernel makes just one IEEE operation, as in a plain `add`, it runs as it is.",
    ),
}


def main() -> None:
    print(INTRODUCTION)
    for kind, (title, meaning) in KINDS.items():
        print(f"\n## {title}\n\n{textwrap.fill(meaning, 120)}\n")
        names = sorted({name.removesuffix(".default") for name, entry in TABLE.items() if entry.kind == kind})
        print(textwrap.fill(", ".join(f"`{name}`" for name in names), 120))


if __name__ == "__main__":
    main()
