"""An ONNX model is compared in each of its forms, as the runtime computes it, and in the user's names."""

import shutil

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from models.case import copy_in, seeded
from models.exports import IDS, Net, to_onnx, with_wrong_weights
from onnx import numpy_helper

import lastbit as lb

NET, INPUTS, FEEDS = seeded(Net), (IDS,), {"ids": IDS.numpy()}
WRONG = with_wrong_weights(NET, "blocks.1.up", "blocks.2.norm")
OPTIMISED = "optimised graph is wrong"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The right and the wrong model by each exporter. Dynamo's keeps its weights in a file of their own."""
    folder = tmp_path_factory.mktemp("exports")
    options = {
        "dynamo": {"external_data": True, "dynamic_shapes": ({0: "batch", 1: "length"},)},
        "TorchScript": {"opset_version": 17, "dynamic_axes": {"ids": {0: "batch", 1: "length"}}},
    }
    return {
        (exporter, name): to_onnx(
            model, {"ids": IDS}, folder / f"{exporter}-{name}.onnx", exporter, **options[exporter]
        )
        for exporter in options
        for name, model in (("right", NET), ("wrong", WRONG))
    }


def session(path, **settings):
    options = ort.SessionOptions()
    for key, value in settings.items():
        options.add_session_config_entry(f"optimization.{key}", value)
    return ort.InferenceSession(path, options)


def called_by_a_function(path):
    own = session(path)
    return lambda ids: own.run(None, {"ids": np.asarray(ids)})[0]


FORMS = {
    "Path": lambda path: path,
    "str": str,
    "session": session,
    "session of bytes": lambda path: session(onnx.load(path).SerializeToString()),
    "ModelProto": onnx.load,
    "function": called_by_a_function,
    "capture": lambda path: lb.capture(path, INPUTS),
}


@pytest.mark.parametrize("exporter", ["dynamo", "TorchScript"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_on_either_side(files, exporter, form):
    right, wrong = (FORMS[form](files[exporter, name]) for name in ("right", "wrong"))
    for report in (lb.compare_models(right, NET, INPUTS), lb.compare_models(NET, right, INPUTS)):
        assert report and report.scope == "17 layers and 1 output in float32", report
    for report in (lb.compare_models(wrong, NET, INPUTS), lb.compare_models(NET, wrong, INPUTS)):
        assert (report.verdict, report.first) == ("fail", "blocks.1.up") and OPTIMISED not in str(report), report
    isolated = lb.compare_models(NET, wrong, INPUTS, isolate=True)
    assert isolated.differing == ("blocks.1.up", "blocks.2.norm")
    if form != "capture":
        assert lb.compare_models(wrong, NET, INPUTS, isolate=True).differing == isolated.differing
        assert lb.compare_models(right, NET, INPUTS, isolate=True).isolated


def test_one_export_against_another(files):
    assert files["dynamo", "right"].with_suffix(".onnx.data").stat().st_size > 10_000
    assert lb.compare_models(files["dynamo", "right"], files["TorchScript", "right"], FEEDS)
    report = lb.compare_models(files["dynamo", "wrong"], files["TorchScript", "right"], FEEDS, isolate=True)
    assert report.differing == ("blocks.1.up", "blocks.2.norm")


@pytest.mark.parametrize("exporter", ["dynamo", "TorchScript"])
def test_a_capture_holds_what_hooks_see_and_what_the_runtime_returns(files, exporter, tmp_path):
    path, ids, seen = files[exporter, "right"], IDS[:1, :7], {}
    model = copy_in(NET, "float32")
    for name, module in list(model.named_modules())[1:]:
        module.register_forward_hook(lambda _, args, x, name=name: seen.update({name: x.detach().numpy()}))
    model(ids)
    taken = lb.capture(path, (ids,))
    *layers, output = taken.activations
    assert layers == list(seen)
    for name in layers:
        np.testing.assert_allclose(taken.activations[name], seen[name], atol=1e-5)
    assert np.array_equal(taken.activations[output], session(path).run(None, {"ids": ids.numpy()})[0])
    taken.save(tmp_path / "port.safetensors")
    assert lb.compare_models(tmp_path / "port.safetensors", WRONG, (ids,)).first == "blocks.1.up"


@pytest.mark.parametrize("isolate", [None, True])
def test_a_fault_of_the_optimised_graph_alone(files, isolate):
    hasty = session(files["TorchScript", "right"], enable_gelu_approximation="1")
    assert abs(hasty.run(None, FEEDS)[0] - NET(IDS).detach().numpy()).max() > 1e-5
    for who, models in (("actual", (hasty, NET)), ("expected", (NET, hasty))):
        report = lb.compare_models(*models, INPUTS, isolate=isolate)
        assert report.verdict == "fail" and report.first.startswith("output"), report
        assert report.notes[0].startswith(f"Only {who}'s {OPTIMISED}") and "The cause is" not in str(report)


def test_optimisations_are_not_blamed_for_a_fault_after_the_last_layer(files):
    hasty = session(files["TorchScript", "right"], enable_gelu_approximation="1")
    report = lb.compare_models(hasty, lambda ids: NET(ids) * 1.0001, INPUTS)
    assert (report.verdict, report.first) == ("fail", "output") and OPTIMISED not in str(report)


def test_a_session_is_left_as_it_was(files, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.log_severity_level = 3
    own = ort.InferenceSession(files["TorchScript", "right"], options)
    saved, run, before = (tmp_path / "optimised.onnx").read_bytes(), ort.InferenceSession.run, own.run(None, FEEDS)
    assert lb.compare_models(own, NET, INPUTS, isolate=True)
    assert (tmp_path / "optimised.onnx").read_bytes() == saved and ort.InferenceSession.run is run
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    assert np.array_equal(own.run(None, FEEDS), before)


def test_a_session_whose_file_was_replaced_or_deleted(files, tmp_path):
    path = tmp_path / "model.onnx"
    for first, second in (("right", "wrong"), ("wrong", "right")):
        own = session(shutil.copy(files["TorchScript", first], path))
        shutil.copy(files["TorchScript", second], path)
        with pytest.raises(ValueError, match="has changed since this session was made"):
            lb.compare_models(own, NET, INPUTS)
    path.unlink()
    report = lb.compare_models(own, NET, INPUTS)
    assert report.verdict == "fail" and "Only the outputs were compared" in str(report)
    assert "model.onnx does not exist" in str(report)


@pytest.mark.parametrize("inputs", [(IDS.numpy(),), {"ids": IDS.int()}, IDS, {"ids": IDS, "unused": 1}])
def test_inputs_come_in_any_framework_by_place_or_by_name(files, inputs):
    assert lb.compare_models(files["dynamo", "right"], lb.capture(NET, INPUTS), inputs)


def test_a_graph_in_float16(tmp_path):
    half = copy_in(NET, "float16")
    report = lb.compare_models(to_onnx(half, {"ids": IDS}, tmp_path / "right.onnx", "TorchScript"), NET, INPUTS)
    assert report and report.precision == "float16", report
    wrong = to_onnx(with_wrong_weights(half, "blocks.1.up"), {"ids": IDS}, tmp_path / "wrong.onnx", "TorchScript")
    assert lb.compare_models(wrong, NET, INPUTS).differing == ("blocks.1.up",)


WEIGHTS = np.random.default_rng(0).normal(0, 0.4, (2, 8, 8)).astype(np.float32)
ROUNDS = """
<ir_version: 10, opset_import: ["": 18, "own": 1]>
rounds (float[5, 8] x, bool again) => (float[5, 8] y) {
    three = Constant <value = int64 {3}> ()
    last = Loop (three, , x) <body = body (int64 i, bool on, float[5, 8] old) => (bool still, float[5, 8] new) {
        still = Identity (on)
        new = own.Step (old, first)
    }>
    y = If (again) <
        then_branch = yes () => (float[5, 8] more) { more = own.Step (last, second) },
        else_branch = no () => (float[5, 8] same) { same = Identity (last) }
    >
}
<domain: "own", opset_import: ["": 18]>
Step (x, weight) => (y) { product = MatMul (x, weight)  y = Tanh (product) }
"""


@pytest.mark.parametrize(("wrong", "again", "first"), [(0, True, "round"), (1, True, "extra"), (1, False, None)])
def test_layers_inside_loops_branches_and_functions(wrong, again, first):
    def original(x, again):
        for _ in range(3):
            x = lb.tap("round", np.tanh(x @ WEIGHTS[0]))
        return lb.tap("extra", np.tanh(x @ WEIGHTS[1])) if again else x

    model, weights = onnx.parser.parse_model(ROUNDS), WEIGHTS.copy()
    weights[wrong] *= 1.01
    model.graph.initializer.extend(map(numpy_helper.from_array, weights, ("first", "second")))
    report = lb.compare_models(model, original, (WEIGHTS[1, :5], np.array(again)))
    assert report.first == first and not report.unpaired_expected, report
