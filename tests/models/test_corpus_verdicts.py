"""`make test` takes a sample. `python tests/models/rates.py` prints the rates that the docs give."""

import runpy
from functools import partial
from pathlib import Path

import pytest
from models import corpus, held_out, held_out_later
from sampling import LONG, one_in

import lastbit as lb

EXAMPLES = Path(__file__).parents[2] / "examples"
# These faults are smaller than bfloat16's noise.
HIDDEN = {
    "decoder: JAX, RoPE's angles in bfloat16",
    "convnet: linen, GELU by tanh",
    "a loss, smoothed",
}
# JAX compiles each operation once for each shape and dtype, which takes most of the time.
QUICK = [case for case in corpus.CASES if not any(word in case.name for word in ("JAX", "NNX", "linen", "taps"))]
QUICK = [case for case in QUICK if not case.name.startswith(("decoder: interleaved", "decoder: scaled"))]
IN_JAX = [case for case in corpus.CASES if case not in QUICK]
PLAIN_JAX = [case for case in IN_JAX if case.name.startswith("decoder: JAX") and (case.at or "led q" in case.name)]
ALWAYS = [case for case in QUICK if "padded" in case.name or "norms folded" in case.name]
QUICK = [case for case in QUICK if case not in ALWAYS]
RUNS = [
    *((case, dtype) for case in ALWAYS for dtype in ("float32", "bfloat16")),
    *((case, "float32") for case in [*one_in(2, QUICK), *(IN_JAX if LONG else PLAIN_JAX[::2])]),
    *((case, "bfloat16") for case in [*one_in(2, QUICK, 1), *(IN_JAX if LONG else [])]),
]


def test_each_set_is_large_enough():
    for cases in (corpus.CASES, held_out.CASES):
        wrong = sum(case.at is not None for case in cases)
        assert min(wrong, len(cases) - wrong) >= 40
    assert HIDDEN.issubset(case.name for case in corpus.CASES)


@pytest.mark.parametrize(("case", "dtype"), RUNS, ids=lambda x: getattr(x, "name", x))
def test_verdict(case, dtype):
    report = case.run(dtype)
    if case.at is None:
        assert report, report
    elif dtype == "bfloat16" and case.name in HIDDEN and report:
        assert "Compare in float32 too" in str(report)
    else:
        assert report.verdict in ("fail", "imprecise") and report.first in case.at, report


if LONG:

    @pytest.mark.parametrize("case", held_out.CASES, ids=lambda case: case.name)
    def test_held_out(case):
        report = case.run("float32")
        assert report.first in (case.at or [None]), report
        assert case.at or (report and case.run("bfloat16"))

    @pytest.mark.parametrize("case", [case for case in held_out_later.CASES if not case.at], ids=lambda case: case.name)
    def test_more_right_ports(case):
        assert case.run("float32") and case.run("bfloat16")

    @pytest.mark.parametrize("example", ["port_distilgpt2_to_jax.py", "port_resnet50_to_keras.py"])
    def test_real_weights(example):
        names = runpy.run_path(str(EXAMPLES / example))
        original, port, inputs = names["load"]()
        expected = lb.capture(original, inputs)
        assert lb.compare_models(port(), expected, inputs)
        assert lb.compare_models(names["load"]("bfloat16")[1](), expected, inputs)
        found = {fault: lb.compare_models(port(fault), expected, inputs).first for fault in names["FAULTS"]}
        assert found == names["FAULTS"]

    def test_real_weights_that_are_fused_and_then_quantised(tmp_path):
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        original, public, inputs = runpy.run_path(str(EXAMPLES / "port_minilm_to_onnx.py"))["load"]()
        path, name = tmp_path / "int8.onnx", "encoder.layer.4.output.dense"
        quantize_dynamic(optimize_model(str(public), "bert").model, path, extra_options={"DefaultTensorType": 1})
        assert (report := lb.compare_models(path, original, inputs, precision="int8")), report
        original.get_submodule(name).weight.data *= 1.5
        assert lb.compare_models(path, original, inputs, precision="int8").differing == (name,)

    def test_real_weights_in_onnx(tmp_path):
        names = runpy.run_path(str(EXAMPLES / "port_minilm_to_onnx.py"))
        original, public, inputs = names["load"]()
        for form, path in names["forms"](original, public, inputs, tmp_path).items():
            compare = partial(lb.compare_models, expected=original, inputs=inputs, precision=names["PRECISIONS"][form])
            assert compare(path) and compare(path, isolate=True)
            for fault in names["FAULTS"][form].values():
                wrong = names["planted"](path, fault)
                assert compare(wrong).differing == compare(wrong, isolate=True).differing == (fault.module,)
