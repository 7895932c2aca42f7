"""`precision=` allows each layer what a quantised format explains, and no more."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from models.case import copy_in, seeded
from models.outliers import IDS, MODEL
from models.quantised_ports import GROUPS, PORTS, Port, configured, faults_for, per_tensor, planted
from sampling import one_in
from torch import nn
from torchao import quantization as ao

import lastbit as lb


@pytest.mark.parametrize("name", one_in(3, PORTS, 1))
def test_a_right_port_passes_and_each_fault_fails_at_its_layer(name):
    port, precision = PORTS[name].of(MODEL), PORTS[name].precision
    report = lb.compare_models(port, MODEL, IDS, precision=precision)
    assert report and report.isolated and report.precision.startswith(precision), report
    for fault in faults_for(port[2].mix.weight):
        if (name, fault) not in (("int8 dynamic", "128 for 127"), ("mxfp4", "a scale 10% off")):  # below their noise
            with planted(port[2].mix, fault):
                report = lb.compare_models(port, MODEL, IDS, precision=precision)
            assert (report.verdict, report.differing) == ("fail", ("2.mix",)), (fault, report)


@pytest.mark.parametrize("name", ["int8 dynamic", "int4 groups"])
def test_layers_without_weights_keep_a_floats_allowance(name):
    port = PORTS[name].of(MODEL)
    port[2].act.approximate, port[3].norm.eps = "tanh", 1e-3
    assert lb.compare_models(port, MODEL, IDS, precision=PORTS[name].precision).differing == ("2.act", "3.norm")


def test_a_port_whose_float_layers_agree_is_spared_the_runs_that_measure_noise():
    calls = Counter()

    def counted(name, model):
        return lambda ids: calls.update([name]) or model(ids)

    port = PORTS["int8 weights"].of(MODEL)
    assert lb.compare_models(counted("port", port), counted("original", MODEL), IDS, precision="int8")
    assert calls == {"port": 3, "original": 4}


class PlainNorm(nn.Module):
    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


def test_beside_quantised_layers_a_float_one_is_allowed_the_rounding_that_it_magnifies():
    original = seeded(lambda: nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64, elementwise_affine=False), nn.Tanh()))
    original[0].bias.data += 100  # the norm cancels it
    port = copy_in(original, "float32")
    port[0].weight.data, port[1] = per_tensor(port[0].weight.data), PlainNorm().eval()
    x = torch.randn(2, 32, 64, generator=torch.Generator().manual_seed(0))
    report = lb.compare_models(port, original, (x,), precision="int8")
    norm = next(row for row in report.layers if row.expected == "1")
    assert report and 3e-6 < norm.difference < norm.rounding, report


def test_a_port_may_be_quantised_and_in_bfloat16():
    port = PORTS["int8 weights"].of(copy_in(MODEL, "bfloat16"))
    assert lb.compare_models(port, MODEL, IDS, precision=torch.int8)
    with planted(port[1].down, "a scale 10% off"):
        assert lb.compare_models(port, MODEL, IDS, precision="int8").differing == ("1.down",)


@pytest.mark.parametrize(("name", "precision"), [("int8 weights", None), ("int4 groups", "int8"), ("mxfp4", "mxfp8")])
def test_a_finer_format_explains_nothing_and_the_report_names_one_that_shows(name, precision):
    report = lb.compare_models(PORTS[name].of(MODEL), MODEL, IDS, precision=precision)
    assert (report.verdict, report.first) == ("fail", "1.mix")
    assert (f"precision={PORTS[name].precision!r}" in str(report)) == name.startswith("int")


def test_convolutions_and_tables_may_be_quantised():
    convnet = seeded(lambda: nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3)))
    image = torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    for model, inputs in ((convnet, (image,)), (MODEL, IDS)):
        port = copy_in(model, "float32")
        port[0].weight.data = per_tensor(port[0].weight.data)
        assert lb.compare_models(port, model, inputs, precision="int8")
        port[0].weight.data *= 1.05
        assert lb.compare_models(port, model, inputs, precision="int8").differing == ("0",)


@pytest.mark.parametrize("format", ["float8_e5m2", "mxint8", "mxfp6_e3m2", "mxfp4"])
def test_functions_whose_weights_cannot_be_seen(format):
    rng = np.random.default_rng(0)
    weights, x = rng.normal(0, 0.1, (3, 96, 96)).astype(np.float32), rng.normal(size=(24, 96)).astype(np.float32)

    def model(weights):
        def call(x):
            for k, weight in enumerate(weights):
                x = lb.tap(f"tanh{k}", np.tanh(lb.tap(f"product{k}", x @ weight.T)))
            return x

        return call

    rounded = lb.quantize(weights, format)
    assert lb.compare_models(model(rounded), model(weights), (x,), precision=format)
    rounded[1] *= 1.3
    assert lb.compare_models(model(rounded), model(weights), (x,), precision=format).differing == ("product1",)


def test_the_originals_capture_carries_the_allowance(tmp_path):
    original, right, wrong = (tmp_path / f"{name}.safetensors" for name in ("original", "right", "wrong"))
    port = PORTS["int8 dynamic"].of(MODEL)
    lb.capture(MODEL, IDS, precision="int8").save(original)
    lb.capture(port, IDS).save(right)
    with planted(port[2].up, "a scale 10% off"):
        lb.capture(port, IDS).save(wrong)
    assert lb.compare_models(right, original) and lb.compare_models(port, original, IDS, precision="int8")
    done = subprocess.run([sys.executable, "-m", "lastbit", "diff", original, wrong], capture_output=True, text=True)
    assert done.returncode == 1 and "The first to differ is 2.up" in done.stdout
    assert "precision='int8'" in str(lb.compare_models(right, lb.capture(MODEL, IDS)))
    with pytest.raises(ValueError, match=r"take it with capture\(..., precision='int4'\)"):
        lb.compare_models(port, original, IDS, precision="int4")


def test_a_few_tokens_are_enough_though_one_row_of_weights_is_an_outlier():
    model, ids = copy_in(MODEL, "float32"), (IDS[0][:1, :3],)
    model[1].down.weight.data[5, 9] = 30
    port = PORTS["int8 weights"].of(model)
    assert lb.compare_models(port, model, ids, precision="int8")
    with planted(port[2].up, "a scale 10% off"):
        assert lb.compare_models(port, model, ids, precision="int8").differing == ("2.up",)


def test_clipping_the_largest_weights_of_a_loud_input_is_no_wrong_zero_point():
    model = seeded(lambda: nn.Sequential(nn.Linear(64, 4096), nn.Tanh()))
    weight = model[0].weight.data
    weight[::9, 3] = weight.max()  # a symmetric grid clips its upper end only
    x = torch.randn(1, 40, 64, generator=torch.Generator().manual_seed(0))
    x[..., 3], x[..., 40] = 20, -20
    report = lb.compare_models(PORTS["int4 groups"].of(model), model, (x,), precision="int4")
    assert report, report


def test_beside_a_massive_input_one_scale_may_round_all_other_rows_to_zero():
    model = seeded(lambda: nn.Sequential(nn.Linear(128, 128, bias=False), nn.Tanh()))
    model[0].weight.data[3, 7] = 100
    x = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))
    x[0, 7] = 3000
    assert lb.compare_models(PORTS["int8 per tensor"].of(model), model, (x,), precision="int8")


@pytest.mark.parametrize("format", ["float8_e4m3fn", "nvfp4"])
def test_small_weights_may_have_no_scale_for_the_tensor(format):
    model = copy_in(MODEL, "float32")
    model[1].up.weight.data *= 0.1
    port = copy_in(model, "float32")
    port[1].up.weight.data = lb.quantize(port[1].up.weight.data, format)
    assert lb.compare_models(port, model, IDS, precision=format)
    port[1].up.weight.data *= 2
    assert lb.compare_models(port, model, IDS, precision=format).differing == ("1.up",)


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*(deprecated|reduce_range)")
def test_torchs_own_dynamic_quantisation_has_inputs_of_7_bits():
    port = torch.ao.quantization.quantize_dynamic(MODEL, {nn.Linear})
    assert lb.compare_models(port, MODEL, IDS, precision="int8")
    port[2].up.set_weight_bias(port[1].up.weight(), port[2].up.bias())
    assert lb.compare_models(port, MODEL, IDS, precision="int8").differing == ("2.up",)


@pytest.mark.parametrize(("bits", "advice"), [(6, "pass precision='int4'"), (2, "Compare its float form")])
def test_other_widths_get_advice_that_can_be_followed(bits, advice):
    port = Port("", configured(ao.IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), GROUPS))).of(MODEL)
    assert advice in str(lb.compare_models(port, MODEL, IDS))
    assert bool(lb.compare_models(port, MODEL, IDS, precision="int4")) == (bits > 4)


@pytest.mark.parametrize("precision", ["int3", "fp8", "", 8, ["int8"]])
def test_an_unknown_precision_lists_the_known_ones(precision):
    with pytest.raises(ValueError, match=r"precision must be one of float64, .* for a quantised port, int8, int4"):
        lb.compare_models(MODEL, MODEL, IDS, precision=precision)
