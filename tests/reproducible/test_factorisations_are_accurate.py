"""Against mpmath, on matrices that are hard in each way, the mode errs no more than twice as much as torch, or by a few
roundings."""

from functools import cache

import mpmath
import pytest
import torch
from reproducible.matrices import DEFICIENT, DTYPES, families, uniform
from sampling import one_in
from torch import linalg

from lastbit.torch import reproducible

mp = mpmath.mp.clone()
mp.prec = 200
SQUARE, TALL, WIDE = (6, 6), (7, 5), (5, 7)


def exactly(x):
    return mp.matrix(x.tolist())


def distance(x, truth):
    """Relative to the truth's norm, unless that is zero."""
    x = x if isinstance(x, mp.matrix) else exactly(x)
    return float(mp.mnorm(x - truth, "f") / (mp.mnorm(truth, "f") or 1))


def skew(q):
    return distance(exactly(q).H * exactly(q), mp.eye(q.shape[1]))


def hermitian(x):
    return x.tril(-1) + x.tril(-1).mH + x.diagonal().real.diag()


def sides_for(x):
    return uniform(len(x), 2, dtype=x.dtype, seed=5)


@cache
def true_svd(x):
    scale = mp.mnorm(exactly(x), "f") or 1
    u, values, vh = mp.svd(exactly(x) / scale)
    return u, values * scale, vh


def true_pinv(x):
    u, values, vh = true_svd(x)
    cutoff = values[0] * torch.finfo(x.dtype).eps * max(x.shape)
    return vh.H * mp.diag([1 / value if value > cutoff else 0 for value in values]) * u.H


# Each of these yields some errors.


def lu(x):
    order, lower, upper = map(exactly, linalg.lu(x))
    yield distance(order * lower * upper, exactly(x))


def qr(x):
    q, r = linalg.qr(x, "complete")
    yield distance(exactly(q) * exactly(r), exactly(x))
    yield skew(q)


def svd(x):
    u, values, vh = linalg.svd(x)
    yield distance(exactly(u[:, : len(values)]) * mp.diag(values.tolist()) * exactly(vh[: len(values)]), exactly(x))
    yield distance(values, true_svd(x)[1])
    yield skew(u)
    yield skew(vh)


def eigh(x):
    values, vectors = linalg.eigh(x)
    truth = exactly(hermitian(x))
    scale = mp.mnorm(truth, "f") or 1
    yield distance(exactly(vectors) * mp.diag(values.tolist()) * exactly(vectors).H, truth)
    yield distance(values, mp.eigh(truth / scale, eigvals_only=True) * scale)
    yield skew(vectors)


def pinv(x):
    yield distance(linalg.pinv(x), true_pinv(x))
    yield distance(linalg.lstsq(x, sides_for(x), driver="gelsd").solution, true_pinv(x) * exactly(sides_for(x)))


def solve(x):
    truth = mp.inverse(exactly(x))
    yield distance(linalg.inv(x), truth)
    yield distance(linalg.solve(x, sides_for(x)), truth * exactly(sides_for(x)))
    sign, logarithm = linalg.slogdet(x)
    determinant = mp.det(exactly(x))
    yield float(abs(sign.item() - mp.sign(determinant)))
    yield float(abs(logarithm.item() - mp.log(abs(determinant))) / max(abs(logarithm.item()), 1))


def cholesky(x):
    x = hermitian(x)
    x = x + x.abs().sum(1).diag()
    factor = linalg.cholesky(x)
    yield distance(exactly(factor) * exactly(factor).H, exactly(x))
    yield distance(torch.cholesky_inverse(factor), mp.inverse(exactly(x)))


def matrix_exp(x):
    for scale in (1, 8) if x.abs().max() < 4 else ():
        yield distance(linalg.matrix_exp(x * scale), mp.expm(exactly(x * scale)))


CASES = [(measure, shape) for measure in (lu, qr, svd, pinv) for shape in (SQUARE, TALL, WIDE)]
CASES += [(measure, SQUARE) for measure in (eigh, solve, cholesky, matrix_exp)]


@pytest.mark.parametrize(("measure", "shape"), CASES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_is_as_accurate_as_torchs(measure, shape, dtype):
    eps = torch.finfo(dtype).eps
    is_narrow = eps > 1e-10
    for name, x in one_in(2, families(*shape, dtype).items(), DTYPES.index(dtype) // 2 + shape[0] + is_narrow):
        if name in DEFICIENT and measure in (solve, cholesky):
            continue
        with reproducible():
            ours = list(measure(x))
        # In float64, an inverse's error is a few roundings times the condition number, and torch's may cancel by luck.
        is_amplified = measure in (pinv, solve, cholesky) and name in ("ill-conditioned", "graded")
        slack = 50 if is_amplified and not is_narrow else 2
        for own, theirs in zip(ours, measure(x), strict=True):
            assert own <= (2 * eps if is_narrow else 8 * eps) or own <= slack * theirs, name


@pytest.mark.parametrize("flipped", [False, True])
def test_a_graded_matrix_keeps_its_small_singular_values(mode, flipped):
    grades = torch.tensor([2.0 ** (-20 * i) for i in range(7)], dtype=torch.float64)
    x = (uniform(7, 7) * grades[:, None]).triu().tril(1)
    x = x.flip(0, 1).T if flipped else x
    for found, truth in zip(linalg.svdvals(x).tolist(), true_svd(x)[1], strict=True):
        assert abs(found / truth - 1) < 2**-50


def test_diagonal_matrices_are_left_exact(mode):
    values = torch.tensor([3e150, -0.1, 0.0, 7e-100, 5.0, 5.0], dtype=torch.float64)
    assert torch.equal(linalg.eigvalsh(values.diag()), values.sort().values)
    assert torch.equal(linalg.svdvals(values.diag()), values.abs().sort(descending=True).values)
    assert torch.equal(linalg.eigh(torch.eye(9)).eigenvectors, torch.eye(9))


def test_a_determinant_does_not_overflow_on_its_way(mode):
    values = torch.tensor([2.0**1000] * 3 + [3 * 2.0**-1000] * 3 + [-(2.0**-1070)], dtype=torch.float64)
    assert linalg.det(values.diag()).item() == -27 * 2.0**-1070
    assert linalg.slogdet(values[:3].diag()).logabsdet.item() == pytest.approx(3000 * mpmath.log(2), rel=1e-15)


def _stubborn(count, size):
    x, exponents = uniform(count, size, size), (uniform(count, size, size, seed=1) * 500).round()
    yield x.ldexp(exponents)
    yield x.ldexp(exponents).tril(-1).triu(-1)  # whose sweeps underflow
    yield torch.eye(size) + (x * 4).round().tril().triu(-1) * 2.0**-52
    yield x.round()


@pytest.mark.parametrize("size", [2, 3, 9])
def test_the_iterations_converge(mode, size):
    for x in _stubborn(500, size):
        u, values, vh = linalg.svd(x)
        assert ((u * values[:, None] @ vh - x).abs().amax((1, 2)) <= 2**-47 * values[:, 0]).all()
        x = x.tril() + x.tril(-1).mT
        values, vectors = linalg.eigh(x)
        gaps = (vectors * values[:, None] @ vectors.mT - x).abs().amax((1, 2))
        assert (gaps <= 2**-47 * values.abs().amax(1)).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("shape", [(9, 9), (9, 4), (4, 9)])
def test_each_vectors_largest_element_is_positive(mode, shape, dtype):
    x = uniform(5, *shape, dtype=dtype)
    for vectors in (linalg.svd(x, full_matrices=False).U, linalg.eigh(x @ x.mH).eigenvectors):
        largest = vectors.gather(1, vectors.abs().argmax(1, keepdim=True))
        assert torch.equal(largest, largest.abs().to(dtype))


def test_of_equal_elements_the_first_is(mode):
    assert linalg.eigh(torch.tensor([[2.0, 1], [1, 2]])).eigenvectors.sign().tolist() == [[1, 1], [-1, 1]]
