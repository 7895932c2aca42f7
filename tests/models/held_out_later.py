"""Model-labelled ports from after isolation was written. Don't tune on them, or the docs' rates mislead."""

from functools import partial

import numpy as np
import torch
from models.case import Case, copy_in
from models.library_models import of_transformers

_RNG = np.random.default_rng(11)
_TEXT = {"input_ids": _RNG.integers(4, 80, size=(2, 28))}
_PIXELS = (_RNG.normal(size=(2, 3, 32, 32)),)
_BASE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 80, "pad_token_id": 0}
_PLAIN = _BASE | {"intermediate_size": 96}
_GROUPED = _PLAIN | {"num_key_value_heads": 2}
_ROUTED = _GROUPED | {"num_experts": 8, "num_experts_per_tok": 2}
_MODELS = {
    "Phi": ("PhiForCausalLM", _GROUPED, _TEXT),
    "Phi3": ("Phi3ForCausalLM", _GROUPED, _TEXT),
    "Olmo2": ("Olmo2ForCausalLM", _GROUPED, _TEXT),
    "Gemma2": ("Gemma2ForCausalLM", _GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 16}, _TEXT),
    "Granite": ("GraniteForCausalLM", _GROUPED | {"attention_multiplier": 0.25, "residual_multiplier": 0.22}, _TEXT),
    "Cohere": ("CohereForCausalLM", _GROUPED, _TEXT),
    "Starcoder2": ("Starcoder2ForCausalLM", _GROUPED, _TEXT),
    "Bloom": ("BloomForCausalLM", _BASE, _TEXT),
    "Electra": ("ElectraModel", _PLAIN | {"embedding_size": 32}, _TEXT),
    "Mamba": ("MambaForCausalLM", {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 80}, _TEXT),
    "Olmoe": ("OlmoeForCausalLM", _ROUTED, _TEXT),
    "Qwen3Moe": ("Qwen3MoeForCausalLM", _ROUTED | {"moe_intermediate_size": 48, "norm_topk_prob": True}, _TEXT),
    "Dinov2": ("Dinov2Model", _BASE | {"image_size": 32, "patch_size": 8}, _PIXELS),
    "Siglip": ("SiglipVisionModel", _PLAIN | {"image_size": 32, "patch_size": 8}, _PIXELS),
    "ResNet": ("ResNetModel", {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}, _PIXELS),
}
library = partial(of_transformers, models=_MODELS)


def changed(family, layer, change, dtype):
    """A copy, with one of its layers changed."""
    port, original, inputs = library(family, "float32")
    with torch.no_grad():
        change(port.get_submodule(layer))
    return copy_in(port, dtype), original, inputs


_ATTENTION, _MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
_SETTINGS = [
    ("Phi", {"hidden_act": "gelu"}, f"{_MLP}.activation_fn"),
    ("Phi", {"layer_norm_eps": 1e-6}, "model.layers.0.input_layernorm"),
    ("Phi3", {"sliding_window": 24}, f"{_ATTENTION}.o_proj"),
    ("Olmo2", {"rms_norm_eps": 1e-6}, f"{_ATTENTION}.q_norm"),
    ("Gemma2", {"attn_logit_softcapping": None}, f"{_ATTENTION}.o_proj"),
    ("Gemma2", {"final_logit_softcapping": None}, "output.logits"),
    ("Gemma2", {"query_pre_attn_scalar": 18}, f"{_ATTENTION}.o_proj"),
    ("Granite", {"residual_multiplier": 0.25}, "model.layers.0.post_attention_layernorm"),
    ("Cohere", {"logit_scale": 0.06}, "output.logits"),
    ("Starcoder2", {"hidden_act": "quick_gelu"}, f"{_MLP}.act"),
    ("Bloom", {"apply_residual_connection_post_layernorm": True}, "transformer.h.0.self_attention"),
    ("Electra", {"layer_norm_eps": 1e-6}, "embeddings.LayerNorm"),
    ("Olmoe", {"norm_topk_prob": True}, f"{_MLP}.gate"),
    ("Qwen3Moe", {"hidden_act": "gelu"}, f"{_MLP}.experts.act_fn"),
    ("Dinov2", {"hidden_act": "gelu_new"}, "encoder.layer.0.mlp.activation_fn"),
    ("Siglip", {"layer_norm_eps": 1e-5}, "encoder.layers.0.layer_norm1"),
]
_CHANGES = [
    ("Phi", "model.layers.1.self_attn.dense", "no bias", lambda x: x.bias.zero_()),
    ("Phi3", "model.layers.1.mlp.gate_up_proj", "halves swapped", lambda x: x.weight.copy_(x.weight.roll(96, 0))),
    ("Olmo2", "model.layers.1.mlp.down_proj", "1% too large", lambda x: x.weight.mul_(1.01)),
    ("Cohere", "model.layers.1.self_attn.v_proj", "in float8", lambda x: x.to(torch.float8_e4m3fn).float()),
    ("Starcoder2", "model.layers.1.mlp.c_fc", "a column lost", lambda x: x.weight[:, 9].zero_()),
    ("Mamba", "backbone.layers.1.mixer.x_proj", "rows reversed", lambda x: x.weight.copy_(x.weight.flip(0))),
    ("Qwen3Moe", "model.layers.1.mlp.experts", "an expert lost", lambda x: x.down_proj[3].zero_()),
    ("ResNet", "embedder.embedder.normalization", "Keras's epsilon", lambda x: setattr(x, "eps", 1e-3)),
]
CASES = [
    *(Case(f"{family}: a copy", partial(library, family)) for family in _MODELS),
    *(
        Case(f"{family}: SDPA", partial(library, family, kernel="sdpa"))
        for family in ("Phi", "Phi3", "Olmo2", "Granite", "Cohere", "Electra", "Olmoe", "Qwen3Moe", "Siglip")
    ),
    *(Case(f"{family}: {set_}", partial(library, family, **set_), (at,)) for family, set_, at in _SETTINGS),
    *(Case(f"{family}: {fault}", partial(changed, family, at, how), (at,)) for family, at, fault, how in _CHANGES),
]
