"""Neither a near tie nor a cast of the constants may hide a fault, or fail a right port."""

import copy
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from models.case import copy_in
from models.library_models import SMALL, pretrained_like

import lastbit as lb

IDS = np.random.default_rng(0).integers(3, 90, size=(1, 2048))
SHORT = (IDS[:, :96].reshape(2, 48),)


@cache
def mixtral():
    model = pretrained_like("MixtralForCausalLM", SMALL, num_key_value_heads=2, num_local_experts=8)
    with torch.no_grad():  # two experts that float32 tells apart, and bfloat16 seldom does
        router = model.model.layers[0].mlp.gate.weight
        router[1] = router[0] * (1 + 2**-12)
    return model, lb.capture(model, SHORT)


def mixtral_with(fault):
    port = copy_in(mixtral()[0], "bfloat16")
    with torch.no_grad():
        fault(port)
    return port


def test_a_right_port_passes_though_a_router_ties():
    port, expected = mixtral_with(lambda _: None), mixtral()[1]
    report = lb.compare_models(port, expected, SHORT)
    assert report and "Rounding decided near ties" in str(report), report
    report = lb.compare_models(lb.capture(port, SHORT), expected)
    assert report.verdict == "inconclusive" and report.first.endswith("mlp.gate")


@pytest.mark.parametrize(
    ("fault", "layer", "gross"),
    [
        (lambda x: x.lm_head.weight.zero_(), "lm_head", True),
        (lambda x: x.lm_head.weight.copy_(x.lm_head.weight.roll(1, 0)), "lm_head", True),
        (lambda x: x.lm_head.weight[3].fill_(torch.nan), "lm_head", True),
        (lambda x: x.model.layers[1].mlp.experts.down_proj.mul_(1.1), "model.layers.1.mlp.experts", False),
    ],
)
def test_a_fault_after_a_tie_fails(fault, layer, gross):
    port, expected = mixtral_with(fault), mixtral()[1]
    report = lb.compare_models(port, expected, SHORT)
    assert (report.verdict, report.first) == ("fail", layer), report
    report = lb.compare_models(lb.capture(port, SHORT), expected)
    assert report.verdict == ("fail" if gross else "inconclusive"), report
    assert (f"fail at {layer}" if gross else "Its result [2] differs") in str(report)


X = np.random.default_rng(1).normal(size=(64, 8)).astype(np.float32)
X[0, :2] = 9


def routed(nudge=0.0, choose=lambda scores: scores.argmax(-1), heeds_tap=True):
    def model(x):
        choice = choose(lb.tap("scores", x * (1 + np.float32(nudge) * np.eye(8, dtype=np.float32)[1])))
        shown = lb.tap("choice", choice)
        return lb.tap("mixed", x * X[shown if heeds_tap else choice]) + 1

    return model


def test_only_a_tie_that_the_scores_show_is_passed_over():
    def second_best_once(scores):
        return np.where(np.arange(64) == 5, scores.argsort(-1)[:, -2], scores.argmax(-1))

    assert lb.compare_models(routed(2e-7), routed(), (X,))
    assert not lb.compare_models(routed(2e-7, second_best_once), routed(), (X,))
    assert lb.compare_models(routed(2e-7, heeds_tap=False), routed(), (X,))  # the same scores give the same choice
    assert lb.compare_models(routed(2e-7), routed(), (X,), isolate=False).verdict == "inconclusive"


def test_lost_digits_do_not_hide_a_wrong_output():
    def model(x, dtype=np.float32, factor=1):
        return factor * np.sin(lb.tap("narrow", (3 * x).astype(dtype).astype(np.float32)))

    assert lb.compare_models(lambda x: model(x, ml_dtypes.bfloat16), model, (X,)).verdict == "imprecise"
    report = lb.compare_models(lambda x: model(x, ml_dtypes.bfloat16, -1), model, (X,))
    assert (report.verdict, report.first) == ("fail", "output") and "narrow differs earlier" in str(report)


def test_an_error_that_comes_by_another_branch_is_no_second_fault():
    def model(x, offset):
        noisy = lb.tap("noisy", (lb.tap("first", x * np.float32(1.1)) + np.float32(offset)) - np.float32(offset))
        return noisy * lb.tap("clean", np.cos(x))

    small = X[1:] / 2**10
    assert lb.compare_models(lambda x: model(x, 2**14), lambda x: model(x, 0), (small,)).first == "noisy"


def test_outputs_that_show_nothing_are_no_pass():
    for blank in (0.0, np.inf):
        report = lb.compare_models(lambda x, y=blank: x * 0 + y, lambda x, y=blank: np.full_like(x, y), (X,))
        assert report.verdict == "inconclusive" and "no finite value but zero" in str(report)
    report = lb.compare_models(lambda x: (x[:, :3] ** 3, -x), lambda x: {"logits": x[:, :4] ** 2, "state": -x}, (X,))
    assert report.verdict == "inconclusive" and "(64, 3) and (64, 4)" in str(report)


def test_frequencies_in_16_bits_are_named_on_a_long_input(tmp_path):
    original = pretrained_like("LlamaForCausalLM", SMALL, hidden_size=16, num_attention_heads=2, num_hidden_layers=1)
    port = copy_in(original, "bfloat16")
    assert lb.compare_models(port, original, (IDS[:, :128],))

    lb.capture(original, (IDS,)).save(expected := tmp_path / "expected")
    lb.capture(port, (IDS,)).save(tmp_path / "actual")
    for report in (lb.compare_models(port, original, (IDS,)), lb.compare_models(tmp_path / "actual", expected)):
        assert (report.verdict, report.first) == ("imprecise", "model.rotary_emb"), report
        assert "keep those buffers in float32" in report.hint

    wide = copy_in(original, "float32")
    wide.model.rotary_emb.bfloat16()
    assert lb.compare_models(wide, expected, (IDS,)).first == "model.rotary_emb"

    port.model.rotary_emb = copy.deepcopy(original.model.rotary_emb)
    assert lb.compare_models(port, expected, (IDS,))
    assert "those buffers" in lb.compare_models(tmp_path / "actual", port, (IDS,)).hint
    port.model.rotary_emb.inv_freq *= 1.0003  # far less than a step of bfloat16
    report = lb.compare_models(port, expected, (IDS,))
    assert (report.verdict, report.first) == ("fail", "model.rotary_emb"), report


def test_a_large_time_step_magnifies_the_rounding_of_frequencies_that_are_made_in_the_call():
    from diffusers.models.embeddings import Timesteps

    original = torch.nn.Sequential(Timesteps(64, flip_sin_to_cos=False, downscale_freq_shift=0)).eval()

    def port(steps, half=32):
        angles = steps[:, None].astype(np.float32) * (1e4 ** (-np.arange(32) / half)).astype(np.float32)
        return lb.tap("0", np.hstack([np.sin(angles), np.cos(angles)]))

    steps = (np.array([999, 500, 20]),)
    assert (report := lb.compare_models(port, original, steps)), report
    assert lb.compare_models(lambda x: port(x, half=31.99), original, steps).verdict == "fail"
