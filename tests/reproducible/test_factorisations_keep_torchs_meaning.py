"""Errors, derivatives, and bits that depend on nothing but the matrix. test_every_operator.py has torch's float32
samples. Never edit factorisations.json to make a test pass: those bits are promised."""

import json
import math
from contextlib import nullcontext
from itertools import combinations, permutations, product
from pathlib import Path

import pytest
import torch
from oracles.bits import assert_same_bits
from reproducible.matrices import DTYPES, uniform
from sampling import one_in
from torch import inf, linalg, nan, nn, tensor
from torch.utils._pytree import tree_leaves

import lastbit as lb
from lastbit._engines.cpu import threads
from lastbit._engines.cpu.linalg import spectra
from lastbit.torch import reproducible

pytestmark = pytest.mark.filterwarnings("ignore:torch.*is deprecated")


def positive(x):
    return x @ x.mH + torch.eye(x.shape[-1])


def unsigned_svd(x):
    u, values, vh = linalg.svd(x, full_matrices=False)
    return values, u @ vh


def unsigned_eigh(x):
    values, vectors = linalg.eigh(x + x.mH, "U")
    return values, vectors * values[..., None, :].tanh() @ vectors.mH


FUNCTIONS = {
    "inv": linalg.inv,
    "solve": lambda x: linalg.solve(x, x[..., :3].flip(-2)),
    "solve from the right": lambda x: linalg.solve(x, x[..., :3, :].flip(-1), left=False),
    "det": lambda x: linalg.det(x / 2),
    "slogdet": linalg.slogdet,
    "lu": lambda x: linalg.lu(x[..., 1:]),
    "lu_solve": lambda x: linalg.lu_solve(*linalg.lu_factor(x), x.flip(-1), adjoint=True),
    "cholesky": lambda x: linalg.cholesky(positive(x), upper=True),
    "cholesky_solve": lambda x: torch.cholesky_solve(x, linalg.cholesky(positive(x))),
    "cholesky_inverse": lambda x: torch.cholesky_inverse(linalg.cholesky(positive(x))),
    "solve_triangular": lambda x: linalg.solve_triangular(positive(x).mH, x, upper=False),
    "qr": lambda x: linalg.qr(x[..., 2:]),
    "householder_product": lambda x: linalg.householder_product(x / 8, x[..., 0, :3] + 1),
    "eigh": unsigned_eigh,
    "eigvalsh": lambda x: linalg.eigvalsh(x + x.mH),
    "svd": unsigned_svd,
    "tall svd": lambda x: unsigned_svd(x[..., 2:]),
    "wide svd": lambda x: unsigned_svd(x[..., 2:, :].conj()),
    "svdvals": linalg.svdvals,
    "pinv": lambda x: linalg.pinv(x[..., 2:]),
    "lstsq": lambda x: linalg.lstsq(x[..., 2:], x[..., :2]).solution,
    "wide lstsq": lambda x: linalg.lstsq(x[..., 2:, :], x[..., :-2, :2]).solution,
    "matrix_exp": lambda x: linalg.matrix_exp(x / 2),
}


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    results = tree_leaves(function(x))
    parts = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results if y.requires_grad]
    [gradient] = torch.autograd.grad(parts, x, [y.detach().sign() + 0.5 for y in parts])
    return [*(y.detach() for y in results), gradient]


# The bits


def fingerprints():
    """At a size that spans several panels and vectors."""
    with reproducible():
        return {
            name: lb.fingerprint([with_gradient(function, uniform(53, 53, dtype=dtype)) for dtype in DTYPES])
            for name, function in FUNCTIONS.items()
        }


def test_each_has_its_stored_bits():
    assert fingerprints() == json.loads(Path(__file__).with_name("factorisations.json").read_bytes())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_matrix_has_the_same_bits_in_any_batch_and_layout(mode, name):
    for dtype in one_in(2, DTYPES, len(name)):
        x = uniform(4, 7, 7, dtype=dtype) * tensor([1, 2**-12, 9, 1])[:, None, None]
        x[3] = torch.eye(7) + x[3] * 2**-9  # which converges sooner
        together = with_gradient(FUNCTIONS[name], x)
        layouts = x[0], x[1].T.contiguous().T, torch.stack([x[2]] * 2, -1)[..., 0], x[3].conj().resolve_conj().conj()
        for index, matrix in enumerate(layouts):
            alone = with_gradient(FUNCTIONS[name], matrix)
            assert lb.fingerprint(alone) == lb.fingerprint([y[index] for y in together])


@pytest.mark.parametrize("batch", [(), (5,)])
def test_threads_and_strips_change_nothing(mode, monkeypatch, batch):
    x = uniform(*batch, 60, 60)
    expected = [function(x) for function in FUNCTIONS.values()]
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "3")
    monkeypatch.setattr(threads, "GRAIN", 64)
    monkeypatch.setattr(spectra, "_strip_width", lambda *_: 7)
    assert lb.fingerprint([function(x) for function in FUNCTIONS.values()]) == lb.fingerprint(expected)


@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
def test_values_are_the_same_without_their_vectors(mode, context):
    x = uniform(20, 30)
    with context():
        assert_same_bits(linalg.svdvals(x), linalg.svd(x).S)
        assert_same_bits(linalg.eigvalsh(x[:, :20]), linalg.eigh(x[:, :20]).eigenvalues)


def test_a_bad_matrix_leaves_the_rest_of_its_batch_alone(mode):
    x = uniform(3, 5, 5)
    x[1], x[2, 3, 1] = 1, inf
    for function in (linalg.inv_ex, linalg.slogdet, linalg.qr, linalg.svd, linalg.eigh, linalg.pinv, linalg.matrix_exp):
        assert lb.fingerprint([y[0] for y in tree_leaves(function(x))]) == lb.fingerprint(tree_leaves(function(x[0])))


# Values and derivatives


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_torchs(name, dtype):
    x = uniform(2, 6, 6, dtype=dtype)

    def run():
        leaf = x.clone().requires_grad_()
        results = [y for y in tree_leaves(FUNCTIONS[name](leaf)) if y.requires_grad]
        return results, torch.autograd.grad(results, leaf, [y.detach() + 0.5 for y in results])

    with reproducible():
        ours = run()
    torch.testing.assert_close(ours, run(), rtol=1e-9, atol=1e-9)


def with_options(x, sides, first, second):
    """Each function that has options, on batches that broadcast with each other."""
    either = sides if first else sides.mT
    yield linalg.solve(x, either, left=first)
    yield linalg.lu_solve(*linalg.lu_factor(x), either, left=first, adjoint=second)
    yield linalg.solve_triangular(x, either, left=first, upper=second, unitriangular=first)
    yield torch.triangular_solve(sides, x, upper=first, transpose=second, unitriangular=second)
    yield torch.cholesky_solve(sides, linalg.cholesky(positive(x), upper=first), upper=first)
    yield torch.cholesky_inverse(linalg.cholesky(positive(x), upper=first), upper=first)
    yield torch.ormqr(*torch.geqrf(x[0, 0, :, :3]), either[0, 0], left=first, transpose=second)
    yield linalg.qr(x[..., :3], "complete" if first else "r")
    yield linalg.pinv(x, atol=0.5 if second else None, hermitian=first)
    yield linalg.matrix_rank(x, rtol=0.3, hermitian=first)
    lacking = x[..., [0, 1, 1] if second else [0, 1, 2, 0, 1, 2, 0]]
    yield linalg.lstsq(lacking, sides.expand(2, 3, 5, 2), driver="gelsd" if first else "gelss")
    yield linalg.lstsq(x[..., :3], sides.expand(2, 3, 5, 2), driver="gels" if first else "gelsd")


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("options", list(product([False, True], repeat=2)), ids=str)
def test_options_and_broadcasting_are_torchs(options, dtype):
    x, sides = uniform(2, 1, 5, 5, dtype=dtype), uniform(1, 3, 5, 2, dtype=dtype, seed=1)
    with reproducible():
        ours = list(with_options(x, sides, *options))
    torch.testing.assert_close(ours, list(with_options(x, sides, *options)), rtol=1e-9, atol=1e-9)


def det_by_definition(x):
    places = list(range(x.shape[-1]))
    signs = {order: (-1) ** sum(a > b for a, b in combinations(order, 2)) for order in permutations(places)}
    return sum(sign * math.prod(x[..., places, order].unbind(-1)) for order, sign in signs.items())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_singular_matrixs_determinant_has_its_derivatives(mode, dtype):
    x = uniform(5, 3, 3, dtype=dtype)
    x[1, 2], x[2], x[3], x[4] = x[1, 0] * 2, torch.ones(2).diag(1), 1, 0  # of ranks 3, 2, 2, 1 and 0
    direction = uniform(5, 3, 3, dtype=dtype, seed=1)

    def derivatives(det):
        leaf = x.clone().requires_grad_()
        gradients = [torch.autograd.grad(f(leaf), leaf, direction[:, 0, 0])[0] for f in (det, torch.vmap(det))]
        # Later versions raise for a singular matrix in forward mode, with or without the mode.
        return gradients, torch.func.jvp(det, (x,), (direction,)) if torch.__version__ < "2.14.0a0" else None

    torch.testing.assert_close(derivatives(linalg.det), derivatives(det_by_definition))
    together = with_gradient(linalg.det, x)
    assert not together[0][1:].any()
    for index in (0, 1):
        assert lb.fingerprint(with_gradient(linalg.det, x[index])) == lb.fingerprint([y[index] for y in together])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_a_determinant_has_second_derivatives_where_singular_values_repeat(mode, dtype):
    x = torch.stack([torch.eye(3), torch.arange(9.0).view(3, 3), uniform(3, 3) * 1e-6, uniform(3, 3, dtype=dtype)])
    weights, direction = uniform(4, dtype=dtype), uniform(4, 3, 3, dtype=dtype, seed=1)

    def derivatives(det):
        leaf = x.clone().requires_grad_()
        [first] = torch.autograd.grad(det(leaf), leaf, weights, create_graph=True)
        return first, torch.autograd.grad(first, leaf, direction)

    torch.testing.assert_close(derivatives(linalg.det), derivatives(det_by_definition), rtol=1e-9, atol=1e-13)


def test_transforms_reach_them():
    def loss(x):
        return linalg.det(x) + linalg.svdvals(x).sum() + linalg.solve(x, x[0]).sum() + linalg.eigvalsh(x)[0]

    def run():
        x = uniform(3, 4, 4)
        return torch.vmap(torch.func.grad(loss))(x), torch.func.jacfwd(loss)(x[0]), torch.func.hessian(loss)(x[0])

    with reproducible():
        ours = run()
    torch.testing.assert_close(ours, run())


@pytest.mark.parametrize("method", ["matrix_exp", "cayley", "householder"])
def test_an_orthogonal_layer_trains_and_stays_orthogonal(mode, method):
    torch.manual_seed(0)
    layer = nn.utils.parametrizations.orthogonal(nn.Linear(6, 9), orthogonal_map=method)
    before = layer.weight.detach()
    layer(torch.randn(4, 6)).sin().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert not torch.allclose(layer.weight, before, atol=1e-3)
    torch.testing.assert_close(layer.weight.T @ layer.weight, torch.eye(6))


@pytest.mark.parametrize("unit", [1.0, 1j])
def test_a_tiny_matrixs_exponential_has_every_power_that_a_float_holds(mode, unit):
    step = 2.0**-250 * unit
    x = tensor([step] * 5, dtype=torch.complex128 if unit == 1j else torch.float64).diag(1)
    found = linalg.matrix_exp(torch.stack([x, x * 2.0**250]))
    assert found[0, 0].tolist() == [step**degree / math.factorial(degree) for degree in range(6)]
    assert_same_bits(found[0], linalg.matrix_exp(x))
    assert_same_bits(found[1], linalg.matrix_exp(x * 2.0**250))


def test_a_rank_is_written_to_its_out(mode):
    out = torch.zeros(0, dtype=torch.int64)
    linalg.matrix_rank(torch.eye(3).expand(2, 3, 3), out=out)
    assert out.tolist() == [3, 3]


# Errors


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [2, 5, 40])
def test_repeated_rows_are_singular(mode, size, dtype):
    x = uniform(50, size, size, dtype=dtype)
    x[:, -1] = x[:, 0] * 2
    assert (linalg.inv_ex(x).info == size).all()
    assert (linalg.det(x) == 0).all()


def test_in_float32_small_singular_matrices_are_found(mode):
    x = (uniform(300, 5, 4) * 9).round().float()
    assert linalg.lu_factor_ex(x @ x.flip(0).mT).info.all()
    assert linalg.cholesky_ex(x @ x.mT).info.all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_that_is_nearly_singular_or_badly_scaled_is_not(mode, dtype):
    eps = torch.finfo(dtype).eps
    for x in (tensor([[1, 1], [1, 1 + eps]], dtype=dtype), tensor([[1e15, 0.5], [0.5, 1e-15]], dtype=dtype)):
        assert linalg.inv_ex(x).info == linalg.cholesky_ex(x).info == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_nor_is_one_that_only_rounding_has_made_regular(mode, dtype):
    x = uniform(100, 6, 3, dtype=dtype)
    products = x @ x.mH
    found = linalg.inv_ex(torch.cat([products, torch.ones_like(products[:1])]))
    assert found.info.tolist() == [0] * 100 + [2]
    assert_same_bits(found.inverse[7], linalg.inv(products[7]))
    assert linalg.slogdet(products).logabsdet.isfinite().all()
    assert not linalg.lu_factor_ex(products[:, :5]).info.any() and not linalg.lu_factor_ex(products[..., :5]).info.any()
    hilbert = (1 / (torch.arange(42.0).double()[:, None] + torch.arange(1, 43))).to(dtype)
    assert linalg.inv_ex(hilbert).info == linalg.inv_ex(hilbert[:25, :25]).info == 0


def test_nor_is_a_positive_matrix_whose_last_pivot_is_tiny(mode):
    below = 1 + 7 * 2.0**-29  # whose square rounds up, by 15 × 2⁻⁵⁸
    x = tensor([[1, nan], [below, below * below]], dtype=torch.float64)
    assert linalg.cholesky(x)[1, 1] == linalg.cholesky(x.T, upper=True)[1, 1] == math.sqrt(15 * 2.0**-58)


def outcome(call):
    try:
        return [(y.tolist() if y.dtype is torch.int32 else y.isfinite().all().item()) for y in tree_leaves(call())]
    except RuntimeError as error:
        return type(error), str(error).partition("(error code")[0]


def spoiled(size, value):
    x = positive(uniform(2, size, size, dtype=torch.float32))
    x[1, -1, 0] = x[1, 0, -1] = value
    return x


SINGULAR = torch.stack([torch.eye(3), tensor([[1.0, 2, 0], [2, 4, 0], [0, 0, 0]])])
BAD_CALLS = [
    *(linalg.inv, linalg.inv_ex, linalg.slogdet, linalg.matrix_exp),
    *(linalg.cholesky, linalg.cholesky_ex, torch.cholesky, linalg.svd, linalg.svdvals, linalg.eigh, linalg.eigvalsh),
    *(linalg.pinv, linalg.matrix_rank, linalg.cond),
    lambda x: linalg.solve(x, x),
    lambda x: linalg.solve_ex(x, x, check_errors=True),
    lambda x: linalg.inv_ex(x, check_errors=True),
    lambda x: linalg.cholesky_ex(x, upper=True, check_errors=True),
    lambda x: linalg.lu_factor_ex(x).info,
    lambda x: linalg.lu_factor_ex(x, check_errors=True).LU,
    lambda x: linalg.lu_factor(x).LU,
    lambda x: linalg.lstsq(x, x, driver="gels").solution,
    torch.cholesky_inverse,
]


@pytest.mark.parametrize(
    "x", [SINGULAR, SINGULAR[1], -torch.eye(3), spoiled(2, nan), spoiled(4, nan), spoiled(30, nan)], ids=range(6)
)
def test_bad_matrices_get_torchs_errors_and_codes(x):
    for function in BAD_CALLS[: -1 if x.isnan().any() else None]:
        with reproducible():
            ours = [outcome(lambda function=function: function(x)) for _ in range(2)]
        assert ours == [outcome(lambda function=function: function(x))] * 2, BAD_CALLS.index(function)


def test_an_infinity_never_gives_finite_values(mode):
    for function in (linalg.svdvals, linalg.eigvalsh, linalg.matrix_exp, linalg.pinv):
        assert function(spoiled(4, inf))[1].isnan().all()
    with pytest.raises(linalg.LinAlgError, match="Batch element 1"):
        linalg.svd(spoiled(30, inf))
    with pytest.raises(RuntimeError):
        linalg.lstsq(spoiled(4, nan), torch.ones(2, 4, 1))


@pytest.mark.parametrize("wrong", [0, 3])
def test_pivots_out_of_range_are_refused(mode, wrong):
    linalg.lu_solve(torch.eye(2), tensor([1, 2]).int(), torch.eye(2))
    with pytest.raises(RuntimeError, match="Pivots given to lu_solve"):
        linalg.lu_solve(torch.eye(2), tensor([1, wrong]).int(), torch.eye(2))
