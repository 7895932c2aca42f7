"""Compiles the kernels of matrix products for each kind of card, and reads the result. No GPU is needed."""

import re
import subprocess
from itertools import product

import pytest
from sampling import one_in
from triton import knobs
from triton.backends.compiler import GPUTarget

from lastbit._arithmetic.formats import BFLOAT16, FLOAT32, FLOAT64, FLOATS
from lastbit._engines.gpu.products import (
    by_expansions,
    by_float64,
    by_residues,
    by_streaming,
    doubts,
    patterns,
    trial,
    widths,
)
from lastbit._engines.gpu.products.blocks import Access

# The shared memory that one program may have, in KiB.
CARDS = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# As in test_code_is_strict.py.
LOOSE = re.compile(r"\S*\.(?:approx|ftz)\b\S*|\bdiv\.full\S*|\b(?:add|sub|mul|mad)\.f(?:32|64)\S*")
# The assembler may put a few words aside, so that one more program fits on a multiprocessor.
FEW_BYTES = 64


def compiled(kernel, card, folder, most_spilled=FEW_BYTES):
    """Its PTX, once it is known to be strict and to fit."""
    result = kernel.compile(GPUTarget("cuda", card, 32))
    (file := folder / "kernel.cubin").write_bytes(result.asm["cubin"])
    usage = subprocess.run([knobs.nvidia.cuobjdump.path, "-res-usage", file], capture_output=True, text=True).stdout
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= most_spilled
    assert result.metadata.shared <= CARDS[card] * 1024
    assert not LOOSE.findall(result.asm["ptx"])
    return result.asm["ptx"]


@pytest.mark.parametrize(("shape", "card"), one_in(3, product(by_residues.SHAPES, CARDS)), ids=str)
def test_bytes_are_multiplied_on_tensor_cores(shape, card, tmp_path):
    code = compiled(by_residues.byte_products(shape, by_residues.steps_for(card // 10)), card, tmp_path, 8)
    assert re.search(r"mma\S*\.s32\.s8\.s8|tcgen05\.mma\S*kind::i8", code)
    assert "cp.async" in code
    assert "st.global.v4" in code
    assert code.count("prmt") <= 128  # which packs the results, and so no operand is taken apart into bytes


@pytest.mark.parametrize(("shape", "card"), one_in(9, product(by_float64.SHAPES, CARDS), 3), ids=str)
def test_float64_tiles_spill_nothing(shape, card, tmp_path):
    code = compiled(by_float64.plain_sums(shape), card, tmp_path, 0)
    assert "cp.async" in code
    assert re.search(r"mma\.sync\S*\.f64\.f64\.f64\.f64" if card in (80, 90) else r"\.f64", code)


def readers():
    for source, along, aligned in product((BFLOAT16, FLOAT32, FLOATS["float16"]), (True, False), (True, False)):
        access = Access(source, along, aligned)
        yield by_residues.pack_residues, access
        yield by_float64.pack_float64, access
        yield by_expansions.pack_scaled, access._replace(format=FLOAT64) if source == FLOAT32 else access
        for height in (1, 2, 4):
            yield by_streaming.stream_sums, access._replace(along=True), access, height, source
        yield by_streaming.stream_sums, access, access, 4, None


def others():
    for source in (BFLOAT16, FLOAT32, FLOATS["float16"]):
        for make in (by_residues.join_residues, by_float64.round_sums, by_streaming.round_estimates):
            yield make, source
        yield widths.sample_results, source, source
        yield widths.choose_width, source
        yield trial.trial_values, source
        yield doubts.deep_sums, source, source, source
        for columns in (16, 512):
            yield doubts.single_sums, source, source, source, columns
        for x_along, y_along in product((True, False), repeat=2):
            yield patterns.pattern_sums, Access(source, x_along), Access(source, y_along), source
    yield doubts.single_sums, FLOAT64, FLOAT64, FLOAT64, 512
    for depth in (1, 2):
        yield by_expansions.scaled_sums, FLOAT64, depth


@pytest.mark.parametrize(("variant", "card"), one_in(101, product(readers(), CARDS), 3))
def test_aligned_operands_are_read_in_vectors(variant, card, tmp_path):
    make, *options = variant
    code = compiled(make(*options), card, tmp_path)
    assert not options[0].aligned or "ld.global.v" in code


@pytest.mark.parametrize(("variant", "card"), one_in(61, product(others(), CARDS), 3))
def test_the_other_kernels_are_strict_and_fit(variant, card, tmp_path):
    make, *options = variant
    compiled(make(*options), card, tmp_path)
