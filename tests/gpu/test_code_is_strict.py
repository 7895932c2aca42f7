"""The interpreter never runs a GPU's code, so read that code for what would change the bits. No GPU is needed."""

import re

import pytest
import torch
from sampling import one_in

import lastbit as lb
import lastbit.torch as lbt
from lastbit._torch.mode.fusion import fused

# Without a rounding mode, the assembler may fuse a product with a sum.
LOOSE = re.compile(r"\S*\.(?:approx|ftz)\b\S*|\bdiv\.full\S*|\b(?:add|sub|mul|mad)\.f(?:32|64)\S*")


def ptx(kernel, capability):
    from triton.backends.compiler import GPUTarget

    return kernel.compile(GPUTarget("cuda", capability, 32)).asm["ptx"]


def step(kind, dtype, **options):
    def run(x):
        x = x.to(dtype)
        x.grad = torch.ones_like(x)
        kind([x], **options).step()

    return run


@pytest.fixture
def kernels_of(gpu, monkeypatch):
    def kernels(function, size):
        from lastbit._frameworks.torch import gpu_queue

        found = []
        with gpu.engine(), monkeypatch.context() as patch:
            patch.setattr(gpu_queue.Queue, "launch", lambda queue, kernel, *words: found.append(kernel))
            function(torch.ones(size, device=gpu.device))
        assert found
        return found

    return kernels


STRICT = [
    (lambda x: lb.stochastic_cast(x, "float8_e4m3fn", 0), 8, ["ld.global.v4"]),
    (lambda x: lb.global_norm([x]), 64, ["ld.global.v4", "sqrt.rn.f64"]),
    (lambda x: lb.mean(x.double().view(-1, 64), 0), 4096, ["div.rn.f64"]),
    (step(lbt.AdamW, torch.bfloat16), 8, ["st.global.v4", "div.rn.f32", "sqrt.rn.f32", "fma.rn.f32"]),
    (step(lbt.Adam, torch.float64, dialect="optax"), 1, ["div.rn.f64", "sqrt.rn.f64"]),
    (step(lbt.AdamW, torch.bfloat16, state_dtype="8bit", capturable=True), (1, 32), ["st.global.v4", "div.rn.f64"]),
    (lambda x: lbt.reproducible()(torch.fft.rfft)(x), 38, ["mul.rn.f64", "add.rn.f64"]),
]


@pytest.mark.parametrize(
    ("function", "size", "expected", "capability"),
    [(*case, capability) for turn, case in enumerate(STRICT) for capability in one_in(2, [80, 90], turn)],
)
def test_no_approximate_flushing_or_fusable_instruction(kernels_of, function, size, expected, capability):
    code = "".join(ptx(kernel, capability) for kernel in kernels_of(function, size))
    assert f".target sm_{capability}" in code
    assert not LOOSE.findall(code)
    assert [name for name in expected if name not in code] == []


@pytest.mark.parametrize("function", [lb.math.sin, lambda x: lb.math.pow(x, 0.3)])
def test_functions_use_no_approximate_instruction(kernels_of, function, monkeypatch):
    from lastbit._frameworks.torch import gpu_queue

    monkeypatch.setattr(gpu_queue.Queue, "settle_on_host", lambda *_: None)
    code = "".join(ptx(kernel, 90) for kernel in kernels_of(function, 64))
    assert "fma.rn.f64" in code
    assert not LOOSE.findall(code)


@pytest.mark.parametrize(
    ("function", "size", "capability"),
    one_in(
        7,
        [
            (function, size, capability)
            for capability, size in ((90, 2**15), (80, (600, 1024)), (90, (16, 64)), (80, 2**15))
            for function in (
                lb.cumsum,
                lambda x: lb.vecdot(x, x.bfloat16()),
                lambda x: lb.cumsum(x.double(), 0, "float16"),
                lambda x: lb.normalize(x.double(), 0),
                lambda x: lb.std(x.half(), -1, where=x > 0),
            )
        ],
    ),
)
def test_spreads_dots_and_scans_use_no_approximate_instruction(kernels_of, function, size, capability):
    codes = [ptx(kernel, capability) for kernel in kernels_of(function, size)]
    assert "ld.global.v" in codes[0]
    assert not LOOSE.findall("".join(codes))


def test_a_softmax_is_strict_and_keeps_its_assertion(kernels_of):
    *earlier, last = (ptx(kernel, 90) for kernel in kernels_of(lb.log_softmax, 64))
    assert last.count("call.uni") == 1
    assert "__assertfail" in last
    assert "fma.rn.f64" in earlier[0]
    assert not LOOSE.findall("".join([*earlier, last]))


@pytest.mark.parametrize("capability", one_in(2, [90, 80]))
def test_a_formula_takes_the_steps_that_it_was_given(kernels_of, capability):
    formula = fused(lambda x, number: (x * x + number, (x / 3).sqrt().to("bfloat16"), x.to("float64") * number + 0))
    [kernel] = kernels_of(lambda x: formula(x, 0.1), 8)
    code = ptx(kernel, capability)
    assert not LOOSE.findall(code)
    assert "fma." not in code
    for name in ("mul.rn.f32", "add.rn.f32", "div.rn.f32", "sqrt.rn.f32", "mul.rn.f64", "add.rn.f64"):
        assert code.count(name) == 4, name  # once for each of a thread's elements


@pytest.mark.parametrize(("over", "capability"), [((-1,), 90), ((-2,), 80)])
def test_a_formula_with_sums_is_strict_and_a_warp_reads_neighbours(kernels_of, over, capability):
    from triton.backends.compiler import GPUTarget

    formula = fused(lambda x: (x - x.max()) * (x * x).mean().rsqrt())
    [kernel] = kernels_of(lambda x: formula(x.half(), over=over), (8, 8))
    compiled = kernel.compile(GPUTarget("cuda", capability, 32)).asm
    assert not LOOSE.findall(compiled["ptx"])
    assert "div.rn.f64" in compiled["ptx"]
    layouts = set(re.findall(r"tt\.load .*ptr<i16>, (#\w+)>", compiled["ttgir"]))
    assert layouts
    for name in layouts:
        assert re.search(rf"{name} = .*sizePerThread = \[1, 1\], threadsPerWarp = \[1, 32\]", compiled["ttgir"])


def test_segment_sums_use_no_approximate_instruction(kernels_of):
    code = "".join(ptx(kernel, 90) for kernel in kernels_of(lambda x: lb.segment_sum(x, x.long(), 2), 8))
    assert "add.rn.f64" in code
    assert not LOOSE.findall(code)


@pytest.mark.parametrize("dtype", one_in(4, [torch.bfloat16, torch.float16, torch.float32, torch.float64]), ids=str)
def test_exact_gradients_use_no_approximate_instruction(kernels_of, dtype):
    from lastbit._torch.gradients import kernels
    from lastbit._torch.gradients.sums import Sums

    def every_kernel(x):
        sums = Sums(x.to(dtype))
        sums.add(Sums(sums.high))
        sums.add(sums)
        sums.round_into(sums.high, 3)
        sums._settle(x.long()[:1], None, sums.high, 3)
        kernels.checksum(sums.high)

    code = "".join(ptx(kernel, 90) for kernel in kernels_of(every_kernel, 8))
    assert ("ld.global.v2" if dtype is torch.float64 else "ld.global.v4") in code
    assert not LOOSE.findall(code)


def test_a_graphs_tables_travel_as_arguments(kernels_of, monkeypatch):
    from lastbit._frameworks.torch import gpu_queue

    monkeypatch.setattr(gpu_queue.Queue, "capturing", lambda queue: True)
    [kernel] = kernels_of(lambda x: gpu_queue.Queue(x.device).upload([1, 2]), 1)
    assert ptx(kernel, 90).count("st.global") == 128


def test_only_the_rule_fuses(kernels_of):
    [kernel] = kernels_of(step(lbt.Adam, torch.float32, dialect="keras3"), 1)
    assert "fma." not in ptx(kernel, 90)


def test_a_group_shares_one_block_of_noise(kernels_of):
    [kernel] = kernels_of(lambda x: lb.stochastic_cast(x, "bfloat16", 0), 8)
    assert 10 < len(re.findall(r"mul\.(?:hi|wide)\.u32", ptx(kernel, 90))) < 30


def test_a_group_at_an_odd_offset_shares_two_blocks(kernels_of):
    [kernel] = kernels_of(lambda x: lb.stochastic_cast(x, "bfloat16", 0, offset=3), 8)
    assert "ld.global.v4" in (code := ptx(kernel, 90))
    assert 20 < len(re.findall(r"mul\.(?:hi|wide)\.u32", code)) < 60


def test_fusion_would_fail_the_check(kernels_of, monkeypatch):
    from lastbit._engines.gpu import triton_compat

    [kernel] = kernels_of(step(lbt.Adam, torch.float32, dialect="keras3"), 1)
    monkeypatch.setattr(triton_compat, "_STRICT", {"enable_fp_fusion": True})
    assert LOOSE.findall(ptx(kernel, 90))
