"""In 32 bits or fewer, the GPU settles a softmax itself, or else says that it cannot."""

import math
import subprocess
import sys

import mpmath
import pytest
import torch
from functions import samples
from sampling import one_in

import lastbit as lb
from lastbit._frameworks import framework_named

BOTH = [lb.softmax, lb.log_softmax]


def neighbours(number, dtype):
    """The values on each side of a number."""
    near = torch.tensor(float(number), dtype=torch.float64).to(dtype)
    other = torch.nextafter(near, near.new_tensor(math.inf if near.item() <= number else -math.inf))
    return sorted([near.item(), other.item()])


@mpmath.workprec(600)
def beside_a_tie(function, dtype, start, bits):
    """Two rows that begin with `start`, whose last element's results lie on each side of a tie, within 2**-bits of it
    or a little nearer; and those results, rounded."""
    total = mpmath.fsum(map(mpmath.exp, start))
    power = mpmath.exp(start[-1])
    is_log = function is lb.log_softmax
    # Further elements can only lower the result.
    upper = neighbours(mpmath.log(power / total) if is_log else power / total, dtype)[0]
    lower = neighbours(upper - abs(mpmath.mpf(upper)) * 2**-30, dtype)[0]
    tie = (mpmath.mpf(lower) + upper) / 2
    missing = power / (mpmath.exp(tie) if is_log else tie) - total
    close = (total - 1 if is_log else total) * mpmath.mpf(2) ** -bits
    row = list(start)
    while True:
        too_small, too_large = neighbours(mpmath.log(missing), dtype)
        if mpmath.exp(too_large) - mpmath.exp(too_small) < close:
            return torch.tensor([[*row, too_small], [*row, too_large]], dtype=dtype), [upper, lower]
        row.append(too_small)
        missing -= mpmath.exp(too_small)


CASES = [
    (torch.float32, [0, -1]),
    (torch.bfloat16, [0, 0, -3]),
    (torch.float16, [-2, 0]),
    (torch.float32, [-95, 0]),
    (torch.float32, [0, -0.5, -95]),
    (torch.bfloat16, [-0.75, 0]),
]


@pytest.mark.parametrize(
    ("function", "dtype", "start"),
    [(function, *case) for turn, function in enumerate(BOTH) for case in one_in(2, CASES, turn)],
)
def test_a_third_word_settles_what_two_cannot(gpu, function, dtype, start):
    rows, expected = beside_a_tie(function, dtype, start, 105)
    assert gpu.agrees(function, rows)[:, len(start) - 1].tolist() == expected


def test_a_tie_that_only_a_far_element_breaks(gpu):
    """1/1024 is half of this format's least subnormal, as 2**-25 is of float16's."""
    rows = torch.full((2, 1025), 448.0)
    rows[:, -1] = torch.tensor([-448, 256])
    assert not gpu.agrees(lb.softmax, rows.to(torch.float8_e4m3fn)).float().any()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter would take hours")
def test_the_exact_tie_of_float16(gpu):
    assert not lb.softmax(torch.zeros(2**25, dtype=torch.float16, device="cuda")).any()


@pytest.mark.parametrize("function", BOTH)
@pytest.mark.parametrize("dtype", one_in(3, ["float16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3fnuz"]))
def test_no_ordinary_kind_of_row_stays_in_doubt(gpu, function, dtype):
    gpu.agrees(function, framework_named("torch").from_numpy(samples.rows(dtype, 4)))


@pytest.mark.parametrize("function", BOTH)
def test_a_row_beyond_three_words_is_loud(gpu, function):
    rows, expected = beside_a_tie(function, torch.float32, [0, -1], 150)
    assert function(rows)[:, 1].tolist() == expected
    if gpu.real:  # the assertion ends a process's use of the GPU
        call = f"import torch, lastbit; lastbit.{function.__name__}(torch.tensor({rows.tolist()}).cuda()).cpu()"
        ran = subprocess.run([sys.executable, "-c", call], capture_output=True, text=True, check=False)
        assert ran.returncode
        assert "too near a tie" in ran.stderr + ran.stdout
    else:
        with gpu.engine(), pytest.raises(Exception, match=r"too near a tie.*CPU tensor"):
            function(rows)


@pytest.mark.parametrize(("function", "dtype"), [(lb.softmax, torch.bfloat16), (lb.log_softmax, torch.float32)])
def test_a_graph_can_hold_it(gpu, function, dtype):
    rows, _ = beside_a_tie(function, dtype, [0, -1], 100)
    static, results = gpu.move(torch.zeros_like(rows)), []
    with gpu.engine():
        if gpu.real:
            function(static)
        replay = gpu.capture(lambda: results.append(function(static)))
        static.copy_(rows)
        replay()
    gpu.same(results[0], function(rows))
