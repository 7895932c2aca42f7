"""`matmul`, `vecdot`, `matvec` and `vecmat`, as correctly rounded products."""

from typing import TYPE_CHECKING

import numpy as np

from .._arithmetic.products.axes import Labels
from .._engines.cpu.ufuncs.errors import INVALID, OVERFLOW
from .calls import Call, real_dtype, view_at, words_at
from .loops import Loop

if TYPE_CHECKING:
    from .._operations.products import Product

_CONJUGATING = "vecdot", "vecmat"  # their first operand


class ProductLoop(Loop):
    """NumPy gives each distinct axis's length, and then each operand's steps: first along the batch, then its own."""

    def __init__(self, ufunc: np.ufunc, types: str, labels: Labels) -> None:
        """`labels` leave out the batch, which is "b". The summed axis is "k"."""
        super().__init__(ufunc, types)
        self._labels = labels
        self._distinct = list(dict.fromkeys(labels.x + labels.y))

    def load(self) -> None:
        from .._arithmetic.formats import FLOATS
        from .._engines.cpu.ufuncs.small_products import link_product
        from .._operations.products import Product

        dtype = real_dtype(self.dtypes[-1]).name
        x, y, out = self._labels
        # For whether each operand has a batch. One that is shared is packed once.
        self._products = {
            (left, right): Product(dtype, "b" * left + x, "b" * right + y, "b" * (left or right) + out)
            for left in (False, True)
            for right in (False, True)
        }
        if self.dtypes[-1].kind == "f":
            self.link(link_product(self._labels, FLOATS[dtype]))

    def operands(self, call: Call) -> list[np.ndarray]:
        batch, *lengths = words_at(call.lengths, 1 + len(self._distinct))
        sizes = dict(zip(self._distinct, lengths, strict=True))
        steps = words_at(call.steps, 3 + len("".join(self._labels)))
        views, own = [], 3
        for k, address in enumerate(words_at(call.pointers, 3)):
            labels = self._labels[k]
            shape = [batch, *(sizes[label] for label in labels)]
            views.append(view_at(address, shape, [steps[k], *steps[own : own + len(labels)]], self.dtypes[k]))
            own += len(labels)
        return views

    def run(self, call: Call) -> int:
        x, y, out = self.operands(call)
        if not out.size:
            return 0
        batched = [len(out) > 1 and operand.strides[0] != 0 for operand in (x, y)]
        product = self._products[batched[0], batched[1]]
        left, right = (operand if own else operand[0] for operand, own in zip((x, y), batched, strict=True))
        result = self._complex(product, left, right) if out.dtype.kind == "c" else product.run(left, right)
        errors = 0 if np.isfinite(result).all() else self._errors(product, left, right, result)
        np.add(result, 0, out=out)  # NumPy's sums start at +0, so none is −0
        return errors

    def _complex(self, product: "Product", x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Each part is one real product, along a summed axis of twice the length."""
        across = -x.imag if self.ufunc.__name__ in _CONJUGATING else x.imag
        left = np.concatenate([x.real, across], product.x.index("k"))
        real, imaginary = (
            product.run(left, np.concatenate(halves, product.y.index("k")))
            for halves in ((y.real, -y.imag), (y.imag, y.real))
        )
        result = np.empty(real.shape, x.dtype)
        result.real = real
        result.imag = imaginary
        return result

    def _errors(self, product: "Product", x: np.ndarray, y: np.ndarray, result: np.ndarray) -> int:
        """A NaN or an infinity is an error unless its row or its column had one."""

        def inherited(test: np.ufunc) -> np.ndarray:
            found = np.zeros(result.shape, bool)
            for operand, labels in ((x, product.x), (y, product.y)):
                lines = test(operand).any(labels.index("k"))
                found |= np.expand_dims(lines, [k for k, label in enumerate(product.out) if label not in labels])
            return found

        had_nan = inherited(np.isnan)
        invalid = np.isnan(result) & ~had_nan
        overflow = np.isinf(result) & ~had_nan & ~inherited(np.isinf)
        return INVALID * bool(invalid.any()) | OVERFLOW * bool(overflow.any())
