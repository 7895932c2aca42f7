"""With isolate=True, one difference neither hides nor causes the next."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import torch
from models import convnets, decoders, held_out
from models.case import copy_in, seeded
from models.library_models import IDS, SMALL, pretrained_like
from sampling import one_in
from torch import nn

import lastbit as lb

X = np.random.default_rng(0).normal(size=(48, 32)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(4, 32, 32)).astype(np.float32) / 6


def spoiled(model, dtype, changes):
    port = copy_in(model, dtype)
    with torch.no_grad():
        for name, change in changes.items():
            weight = port.get_submodule(name).weight
            weight.copy_(change(weight.clone()))
    return port


FAULTS = {
    "blocks.0.attention.k": lambda w: w.flip(0),
    "blocks.0.down": lambda w: w * torch.nan,
    "blocks.1.norm2": lambda w: w * 1.03,
    "blocks.1.gate": lambda w: w * 0,
    "head": lambda w: w.roll(1, 0),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_planted_fault_is_listed_and_no_parent(dtype):
    original, inputs = decoders.original(), (decoders.IDS,)
    port = spoiled(original, dtype, FAULTS)
    for expected in (original, lb.capture(original, inputs)):
        report = lb.compare_models(port, expected, inputs, isolate=True)
        assert (report.verdict, report.differing) == ("fail", tuple(FAULTS)) and report.isolated, report
    assert lb.compare_models(port, original, inputs, isolate=False).differing == ("blocks.0.attention.k",)
    report = lb.compare_models(copy_in(original, dtype), original, inputs, isolate=True)
    assert report and report.isolated and report.differing == ()


def test_in_place_layers_leave_the_expected_values_alone():
    original, inputs = convnets.original(), (convnets.IMAGES,)
    expected = lb.capture(original, inputs)
    before = {name: x.copy() for name, x in expected.activations.items()}
    port = spoiled(original, "float32", {"stem": lambda w: w.flip(2), "second_norm": lambda w: -w})
    assert lb.compare_models(port, expected, inputs, isolate=True).differing == ("stem", "second_norm")
    assert all((x == before[name]).all() for name, x in expected.activations.items())


class InPlace(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.act, self.memory = nn.Linear(32, 32), activation, nn.GRU(32, 16)
        self.last, self.other = nn.Linear(16, 8), nn.Linear(16, 8)

    def forward(self, x):
        self.act(h := self.first(x))
        states, final = self.memory(h)
        return self.last(states), self.other(final)


def test_a_dropped_result_in_place_and_a_tuple():
    original = seeded(lambda: InPlace(nn.ReLU(inplace=True)))
    port = seeded(lambda: InPlace(nn.SiLU(inplace=True)))
    assert lb.compare_models(port, original, (X,), isolate=True).differing == ("act",)
    port.memory.bias_hh_l0.data += 1
    assert lb.compare_models(port, original, (X,), isolate=True).differing == ("act", "memory")


def stream(x, wrong=(), numpy=np, prefix="layer"):
    """Its residual stream is no layer's result."""
    for k, w in enumerate(W):
        h = lb.tap(f"{prefix}{k}.up", x @ (w.T if k in wrong else w))
        x = x + lb.tap(f"{prefix}{k}.down", numpy.tanh(h) @ w.T)
    return x


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap])
def test_taps_in_a_stream(wrap):
    port = wrap(lambda x: stream(x, (0, 2), jnp, "block"))
    assert lb.compare_models(port, stream, (X,), isolate=True).differing == ("layer0.up", "layer2.up")


def test_a_reshape_after_a_wrong_layer_does_not_hide_it():
    def port(x):
        return lb.tap("flat", lb.tap("up", x @ W[0] * 1.001).reshape(-1)).reshape(48, 32) @ W[1]

    report = lb.compare_models(port, lambda x: lb.tap("h", x @ W[0]) @ W[1], (X,), isolate=True)
    assert report.differing == ("h",), report


def test_a_sum_after_a_wrong_layer_does_not_take_its_partner():
    def port(x):
        return lb.tap("down", lb.tap("stream", lb.tap("mlp.up", x @ (W[0] + W[2] / 2)) + x / 100) @ W[1]) + 1

    def original(x):
        return lb.tap("y", (lb.tap("up", x @ W[0]) + x / 100) @ W[1]) + 1

    report = lb.compare_models(port, original, (X,), isolate=True)
    assert report.differing == ("up",) and report.layers[0].actual == "mlp.up", report


def test_a_port_that_drops_its_taps_results_still_passes():
    def deep(x):
        for k in range(24):
            lb.tap(f"h{k}", x := torch.tanh(x @ torch.tensor(W[k % 4]).to(x.dtype)) + x / 2)
        return x

    assert lb.compare_models(lambda x: deep(x.bfloat16()), deep, (torch.tensor(X),))


@pytest.mark.parametrize(
    ("port", "wrong"),
    [
        (lambda: convnets.in_keras("float32", "kernel flipped"), ("first",)),
        (lambda: convnets.in_keras("float32", "kernel flipped", fold=True), ("first_norm",)),
        (lambda: convnets.in_torch("float32", fold=True, second=convnets._zero_one), ("second",)),
        (lambda: decoders.in_jax("float32", "GELU for SiLU", "interleaved"), ("blocks.1.act",)),
        (lambda: decoders.in_jax("float32", "embeddings scaled", "scaled queries"), ("embed",)),
        (lambda: held_out.keras_encoder("float32", "no residual"), ("norms.2",)),
    ],
)
def test_other_layouts_and_forms_after_a_fault_are_not_listed(port, wrong):
    report = lb.compare_models(*port(), isolate=True)
    assert report.differing == wrong, report


def test_another_form_is_known_in_a_block_where_its_effect_is_within_the_limit():
    def model(x, scale=1.0):
        for k, gain in enumerate((1.0, 1.0, 0.001)):
            query = lb.tap(f"block{k}.query", scale * (x @ W[k]))
            x = lb.tap(f"block{k}.sum", np.tanh(x + gain * query / scale))
        return x @ W[3]

    report = lb.compare_models(lambda x: model(x, 0.35), model, (X,), precision="int8")
    assert report and [row.status for row in report.layers if "query" in row.expected] == ["undone"] * 3, report


def test_a_capture_cannot_be_isolated(tmp_path):
    lb.capture(stream, (X,)).save(path := tmp_path / "port")
    with pytest.raises(ValueError, match="actual is a capture, which cannot run"):
        lb.compare_models(path, stream, (X,), isolate=True)
    with pytest.raises(TypeError, match="isolate must be"):
        lb.compare_models(stream, stream, (X,), isolate="yes")
    with pytest.raises(AssertionError, match=r"layer3\.up"):
        lb.testing.assert_same_model(lambda x: stream(x, (1, 3)), path, (X,), isolate=True)


def test_a_model_that_refuses_the_expected_values_keeps_its_verdict():
    def checked(x):
        h = lb.tap("h", abs(x))
        assert (h >= 0).all(), "a negative value"
        return h

    report = lb.compare_models(checked, lambda x: lb.tap("h", x * 1), (X,), isolate=True)
    assert (report.verdict, report.isolated) == ("fail", False) and "a negative value" in str(report)


class Mixture(nn.Module):
    """No layer returns its choice."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(32, 64), nn.Parameter(torch.randn(64, 32))

    def forward(self, x):
        return x * self.experts[self.gate(x).topk(4).indices].sum(-2)


@pytest.mark.parametrize("seed", one_in(3, range(6)))
def test_a_hidden_tie_does_not_fail_a_right_port(seed):
    original = seeded(
        lambda: nn.Sequential(nn.Linear(32, 32), Mixture(), nn.Linear(32, 32), Mixture(), nn.Tanh()), seed
    )
    report = lb.compare_models(copy_in(original, "bfloat16"), original, (X[:12],))
    assert report, report


ROUTERS = {
    "DeepseekV3ForCausalLM": (
        {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "first_k_dense_replace": 0}
        | {"moe_intermediate_size": 32, "kv_lora_rank": 16, "q_lora_rank": 24, "v_head_dim": 12},
        "gate",
        {"topk_group": 3, "routed_scaling_factor": 2.4},
    ),
    "PhimoeForCausalLM": ({"num_local_experts": 8}, "router", {"router_jitter_noise": 0.1}),
    "Qwen2MoeForCausalLM": (
        {"num_experts": 16, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48},
        "gate",
        {"norm_topk_prob": True},
    ),
}


@pytest.mark.parametrize("kind", one_in(2, ROUTERS))
def test_a_routers_ties_pass_and_its_faults_fail(kind):
    """They choose by groups with a bias, by a threshold, and by the scores alone."""
    settings, router, faults = ROUTERS[kind]
    original = pretrained_like(kind, SMALL | settings, num_key_value_heads=4, pad_token_id=0)
    inputs, name = (np.random.default_rng(1).integers(3, 90, size=(2, 48)),), f"model.layers.1.mlp.{router}"
    expected = lb.capture(original, inputs)
    report = lb.compare_models(copy_in(original, "bfloat16"), expected, inputs)
    assert report and "near tie" in str(report), report
    for setting, value in faults.items():
        port = copy_in(original, "bfloat16")
        setattr(port.get_submodule(name), setting, value)
        assert lb.compare_models(port, expected, inputs).differing == (name,)
    report = lb.compare_models(spoiled(original, "float32", {name: lambda w: -w}), expected, inputs, isolate=True)
    assert report.differing == (name,) and "near tie" not in str(report), report


def small_net(epsilon=1e-5, approximate="none"):
    layers = nn.Linear(32, 64), nn.LayerNorm(64, epsilon), nn.Linear(64, 64), nn.GELU(approximate), nn.Linear(64, 8)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(("change", "layer"), [({"epsilon": 1e-4}, "1"), ({"approximate": "tanh"}, "3")])
def test_faults_below_a_rounding_of_bfloat16(change, layer):
    original, port = seeded(small_net), copy_in(seeded(lambda: small_net(**change)), "bfloat16")
    assert lb.compare_models(port, original, (X,), isolate=False)
    report = lb.compare_models(port, original, (X,))
    assert report.differing == (layer,) and "Run in float32" in report.hint, report
    assert all(x.dtype == torch.bfloat16 for x in port.parameters())


@pytest.mark.parametrize("scale", [1.0, 0.1, 0.9995, 1.003])
def test_a_norms_weights_that_round_alike_are_no_fault(scale):
    original = seeded(small_net)
    original[1].weight.data[:] = scale
    assert lb.compare_models(copy_in(original, "bfloat16"), original, (X,))


def test_a_norms_weights_that_underflow_are_no_fault():
    original = seeded(small_net)
    original[1].weight.data[:3], original[1].bias.data[:3] = 1e-9, 0
    assert lb.compare_models(copy_in(original, "float16"), original, (X,))


class Offset(nn.Module):
    """Its weight is no layer's, and one channel of it outweighs the others."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(32, 256), nn.RMSNorm(256)
        self.offset = nn.Parameter(41.3 * torch.eye(256)[3:4])

    def forward(self, x):
        return self.norm(self.first(x) + self.offset) + 1


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_rounded_weight_before_a_norm_is_no_other_epsilon(dtype):
    original = seeded(Offset)
    assert lb.compare_models(copy_in(original, dtype), original, (X,))


def test_keras_is_left_in_its_dtype():
    def model(dtype, epsilon):
        norm = keras.layers.LayerNormalization(epsilon=epsilon, dtype=dtype, name="norm")
        return keras.Sequential([keras.Input((32,)), norm])

    port = model("mixed_bfloat16", 1e-3)
    assert lb.compare_models(port, model("float32", 1e-5), (X,)).differing == ("norm",)
    assert port.layers[0].compute_dtype == "bfloat16"


def test_a_llama_with_its_cache():
    original = pretrained_like("LlamaForCausalLM", SMALL)
    wrong = {"model.layers.0.self_attn.v_proj": lambda w: w.T, "model.layers.1.mlp.up_proj": lambda w: w * 1.001}
    assert lb.compare_models(spoiled(original, "float32", wrong), original, (IDS,), isolate=True).differing == (*wrong,)
