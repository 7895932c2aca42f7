import pytest
import torch
from outputs import corpus, held_out
from outputs.cases import cases_of
from sampling import one_in

# These are smaller than one rounding of the dtype, in every element. In float16, softmax's small element is a
# subnormal that is off by two steps.
HIDDEN = {
    torch.float32: set(),
    torch.float16: {"RMS norm: epsilon", "GELU: by tanh", "softmax: one small element"},
    torch.bfloat16: {"RMS norm: epsilon", "GELU: by tanh", "layer norm: n - 1"},
}
ONLY_IMPRECISE = {"cast to float8: truncated"}
SETTINGS = [(torch.float32, 4), (torch.bfloat16, 4), (torch.float16, 16)]


@pytest.mark.parametrize(("dtype", "step"), SETTINGS)
def test_right_kernels_pass_and_wrong_ones_fail(dtype, step):
    chosen = one_in(step, cases_of(corpus.FAMILIES, dtype), SETTINGS.index((dtype, step)))
    expected = {
        str(case): "pass" if case.is_right else "imprecise" if str(case) in ONLY_IMPRECISE else "fail"
        for case in chosen
        if str(case) not in HIDDEN[dtype]
    }
    assert {str(case): case.check(dtype).verdict for case in chosen if str(case) in expected} == expected


def test_the_held_out_kernels_get_their_verdicts_in_float32():
    for case in one_in(14, cases_of(held_out.FAMILIES, torch.float32), 3):
        assert case.check(torch.float32).verdict == ("pass" if case.is_right else "fail"), str(case)


def test_a_float64_kernel_that_works_in_float32_is_imprecise():
    cases = {str(case): case for case in cases_of(corpus.FAMILIES, torch.float64)}
    names = ["matmul: eager", "matmul: tiles", "attention: eager", "attention: flash", "RMS norm: epsilon"]
    verdicts = [cases[name].check(torch.float64).verdict for name in names]
    assert verdicts == ["pass", "imprecise", "pass", "imprecise", "fail"]


def test_an_opaque_reference_still_tells_right_from_wrong():
    def hidden(reference):
        return lambda *inputs: reference(*(torch.from_numpy(x.numpy(force=True)) for x in inputs))

    names = ("matmul", "softmax", "attention", "layer norm", "convolution", "router", "cross-entropy")
    for case in one_in(3, cases_of([f for f in corpus.FAMILIES if f.name in names], torch.float32)):
        report = case.check(torch.float32, reference=hidden(case.family.reference))
        assert report.verdict == ("pass" if case.is_right else "fail"), (str(case), report)
        assert "could not be run one by one" in str(report)
