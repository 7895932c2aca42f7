"""`precision=` allows a quantised ONNX graph what its own kind of quantisation explains, and no more."""

import numpy as np
import onnx
import pytest
import torch
from models.case import seeded
from models.exports import built, to_onnx, wrapped
from models.outliers import IDS, MODEL
from models.quantised_graphs import PRODUCTS, QUANTISERS, changed, faults_for
from sampling import LONG, one_in
from torch import nn

import lastbit as lb

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of torch's quicker exporter


def exported(model, inputs, path):
    torch.onnx.export(model, inputs, path, dynamo=False, input_names=["x"], output_names=["output"])
    return path


def weight_of(path, layer):
    return next(node.input[1] for node in onnx.load(path).graph.node if node.name.startswith(f"/{layer}/"))


def quantised(source, name, feeds=None):
    target = source.with_name(f"{name}.onnx")
    if not target.exists():
        others = np.random.default_rng(0).integers(50, size=(4, *IDS[0].shape))
        QUANTISERS[name].write(source, target, [{"x": x} for x in (others if feeds is None else feeds)])
    return target


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return exported(MODEL, IDS, tmp_path_factory.mktemp("graphs") / "float.onnx")


@pytest.mark.parametrize("name", one_in(3, QUANTISERS))
def test_a_right_graph_passes_and_each_fault_fails_at_its_layer(source, name):
    path, precision = quantised(source, name), QUANTISERS[name].precision
    report = lb.compare_models(path, MODEL, IDS, precision=precision)
    assert report and report.isolated and report.precision == precision, report
    port = onnx.load(path)
    faults = faults_for(port, weight_of(source, "2/mix"))
    assert len(faults) >= 2
    if name == "static channels":
        del faults["a wrong zero point"]  # four codes are below the noise of its calibrated inputs
    for fault in list(faults)[not LONG :]:
        report = lb.compare_models(changed(port, *faults[fault]), MODEL, IDS, precision=precision)
        assert (report.verdict, report.differing) == ("fail", ("2.mix",)), (fault, report)


def test_the_original_may_be_a_graph_too(source):
    port = onnx.load(quantised(source, "dynamic"))
    assert lb.compare_models(port, source, IDS, precision="int8")
    fault = faults_for(port, weight_of(source, "1/down"))["a scale 10% off"]
    assert lb.compare_models(changed(port, *fault), source, IDS, precision="int8").differing == ("1.down",)


@pytest.mark.parametrize("name", ["dynamic", "static", "4 bits"])
def test_without_a_precision_the_report_says_which_to_pass(source, name):
    report = lb.compare_models(quantised(source, name), MODEL, IDS)
    assert report.verdict == "fail" and f"precision={QUANTISERS[name].precision!r}" in str(report)
    assert report.hint is None


def test_a_wrong_zero_point_is_called_that(source):
    port = onnx.load(quantised(source, "dynamic"))
    wrong = changed(port, *faults_for(port, weight_of(source, "1/down"))["a wrong zero point"])
    assert "zero points" in lb.compare_models(wrong, MODEL, IDS, precision="int8").hint


class Residual(nn.Module):
    """Its norm's gains are as unlike as a trained one's."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
        self.norm.weight.data[0] = 30

    def forward(self, x):
        return self.act(self.norm(self.conv(x)) + x)


def test_a_range_that_was_calibrated_on_far_larger_values_is_named_as_a_cause(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)))
    rows = np.random.default_rng(0).normal(size=(5, 2, 16, 32)).astype(np.float32)
    inputs = (torch.from_numpy(rows[0]),)
    port = quantised(exported(model, inputs, tmp_path / "float.onnx"), "static products", 30 * rows[1:])
    report = lb.compare_models(port, model, inputs, precision="int8")
    assert (report.verdict, report.first) == ("fail", "0") and "A calibrated range fails too" in str(report)


class Gated(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x + x)


@pytest.mark.parametrize("name", ["dynamic", "static"])
def test_norms_and_relus_may_be_folded_before_quantising(tmp_path, name):
    model = seeded(lambda: nn.Sequential(Residual(), Residual()))
    images = np.random.default_rng(0).normal(size=(5, 1, 16, 12, 12)).astype(np.float32)
    inputs = (torch.from_numpy(images[0]),)
    source = exported(model, inputs, tmp_path / "float.onnx")
    port = onnx.load(quantised(source, name, images[1:]))
    report = lb.compare_models(port, model, inputs, precision="int8")
    assert report and all(row.status == "agrees" for row in report.layers), report
    wrong = changed(port, *faults_for(port, weight_of(source, "1/conv"))["twice the scale"])
    assert lb.compare_models(wrong, model, inputs, precision="int8").differing in (("1.conv",), ("1.norm",))


def test_a_value_that_stays_in_its_module_is_no_layer_though_it_passes_through_codes(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Linear(32, 32), Gated(), nn.Linear(32, 32)))
    rows = np.random.default_rng(0).normal(size=(5, 2, 16, 32)).astype(np.float32)
    inputs = (torch.from_numpy(rows[0]),)
    port = quantised(exported(model, inputs, tmp_path / "float.onnx"), "static", rows[1:])
    assert list(lb.capture(port, inputs).activations) == ["0", "1", "2", "output"]
    assert lb.compare_models(port, model, inputs, precision="int8")


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.massive, self.norm = nn.Embedding(50, 256), nn.Embedding(50, 256), nn.LayerNorm(256)
        self.head = nn.Linear(256, 16)

    def forward(self, ids):
        return self.head(self.norm(self.table(ids) + self.massive(ids)))


def test_a_sum_that_no_layer_returns_is_rounded_on_its_way_to_a_norm(tmp_path):
    """As in DistilBERT, one value is so large that the sum's grid leaves little of the other term."""
    model = seeded(PostNorm)
    model.table.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    model.massive.weight.data.zero_()[3, 7] = 250
    model.norm.weight.data.fill_(3)
    port = quantised(exported(model, IDS, tmp_path / "float.onnx"), "static")
    report = lb.compare_models(port, model, IDS, precision="int8")
    assert report and {row.expected: row for row in report.layers}["norm"].difference > 0.2, report


# The layer that each model's fourth product with weights is named by.
FOURTH = {
    "GPT-2": "transformer.h.0.mlp.c_proj",
    "Llama": "model.layers.0.self_attn.o_proj",
    "ResNet": "resnet.encoder.stages.0.layers.1.layer.0.normalization",
}


@pytest.mark.parametrize("name", FOURTH if LONG else ["GPT-2", "ResNet"])
def test_the_quantiser_drops_the_modules_that_the_newer_exporter_records(tmp_path, name):
    model, inputs = built(name)
    source = to_onnx(wrapped(model, inputs), inputs, tmp_path / "float.onnx", "dynamo", external_data=False)
    port, graph = onnx.load(quantised(source, "dynamic")), onnx.load(source).graph
    report = lb.compare_models(port, model, inputs, precision="int8")
    assert report and all(row.status == "agrees" for row in report.layers), report
    assert not [name for name in report.unpaired_actual if "quant" in name]
    stored = {x.name for x in graph.initializer}
    weights = [x.input[1] for x in graph.node if x.op_type in PRODUCTS and x.input[1] in stored]
    wrong = changed(port, *faults_for(port, weights[3])["twice the scale"])
    assert lb.compare_models(wrong, model, inputs, precision="int8").differing == (FOURTH[name],)
