"""Small models of transformers' and torch's own, against copies with other kernels or other settings."""

from functools import partial

import numpy as np
import torch
import transformers
from models.case import Case, copy_in, seeded
from torch import nn

import lastbit as lb

_RNG = np.random.default_rng(1)
IDS = _RNG.integers(3, 90, size=(2, 20))
TEXT = {"input_ids": IDS, "attention_mask": (np.arange(20) < np.array([[20], [13]])).astype(np.int64)}
SEQUENCES = _RNG.normal(size=(3, 10, 32)).astype(np.float32)
SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80, "vocab_size": 90}
_MODELS = {
    "GPT2": ("GPT2LMHeadModel", {"n_embd": 48, "n_layer": 2, "n_head": 4, "vocab_size": 90}, {"input_ids": IDS}),
    "Llama": ("LlamaForCausalLM", SMALL | {"num_key_value_heads": 2}, TEXT),
    "Bert": ("BertForSequenceClassification", SMALL, TEXT),
    "ViT": ("ViTModel", SMALL | {"image_size": 16, "patch_size": 4}, (_RNG.normal(size=(2, 3, 16, 16)),)),
    "T5": (
        "T5ForConditionalGeneration",
        {"d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 2, "num_heads": 4, "vocab_size": 90},
        TEXT | {"decoder_input_ids": IDS[:, :7]},
    ),
}


def pretrained_like(kind, settings, **changes):
    """Weights of the size that training gives, so that attention is not uniform."""
    model = getattr(transformers, kind)
    return seeded(lambda: model(model.config_class(**{"initializer_range": 0.1} | settings | changes)))


def of_transformers(family, dtype, kernel="eager", models=_MODELS, **changes):
    kind, settings, inputs = models[family]
    expected = pretrained_like(kind, settings, attn_implementation="eager")
    actual = pretrained_like(kind, settings, attn_implementation=kernel, **changes)
    actual.load_state_dict(expected.state_dict(), strict=False)
    return copy_in(actual, dtype), expected, inputs


def _with_cache(dtype):
    """The last token, after a cache of the others, which each call extends."""
    actual, expected, _ = of_transformers("Llama", dtype, "sdpa")
    ids = torch.from_numpy(IDS)

    def stepwise():
        return actual(ids[:, -1:], past_key_values=actual(ids[:, :-1]).past_key_values).logits

    return stepwise, lambda: expected(ids).logits[:, -1:], ()


def _encoder(dtype, **changes):
    def build(**options):
        layer = nn.TransformerEncoderLayer(32, 4, 64, **{"batch_first": True, "activation": "gelu"} | options)
        return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    return copy_in(seeded(partial(build, **changes)), dtype), seeded(build), (SEQUENCES,)


def _recurrent(dtype, order="ifgo"):
    lstm = seeded(lambda: nn.LSTM(32, 16, batch_first=True))
    w, u, b, c = (x.detach().to(getattr(torch, dtype)) for x in lstm.parameters())

    def port(x):
        x, states = torch.from_numpy(x).to(w.dtype), []
        h = cell = x.new_zeros(3, 16)
        for step in x.unbind(1):
            gate = dict(zip(order, (step @ w.T + b + h @ u.T + c).chunk(4, -1), strict=True))
            cell = gate["f"].sigmoid() * cell + gate["i"].sigmoid() * gate["g"].tanh()
            states.append(h := lb.tap("state", gate["o"].sigmoid() * cell.tanh()))
        return torch.stack(states, 1)

    return port, lstm, (SEQUENCES,)


def _shared(dtype, steps=4):
    """One block, applied again and again."""
    block = seeded(lambda: nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.LayerNorm(32)))
    return copy_in(nn.Sequential(*[block] * steps).eval(), dtype), nn.Sequential(*[block] * 4).eval(), (SEQUENCES,)


def _loss(dtype, smoothing=0.0):
    net = seeded(lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 5)))
    port, labels = copy_in(net, dtype), torch.arange(30) % 5

    def actual(x):
        logits = port(x.to(getattr(torch, dtype))).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)

    return actual, lambda x: -net(x).flatten(0, 1).log_softmax(-1)[range(30), labels].mean(), torch.tensor(SEQUENCES)


def _against_numpy(dtype):
    net = seeded(lambda: nn.Sequential(nn.Linear(32, 512), nn.Softplus(), nn.Linear(512, 8)))
    w, b, v, c = (x.detach().double().numpy() for x in net.parameters())
    return copy_in(net, dtype), lambda x: lb.tap("h", np.logaddexp(x @ w.T + b, 0)) @ v.T + c, (SEQUENCES,)


def _compiled(dtype):
    actual, expected, inputs = _shared(dtype)
    return torch.compile(actual, backend="aot_eager"), expected, inputs


_LEFT = IDS, TEXT["attention_mask"][:, ::-1]
_FAULTS = [
    ("GPT2", {"activation_function": "gelu"}, "transformer.h.0.mlp.act"),
    ("GPT2", {"activation_function": "quick_gelu"}, "transformer.h.0.mlp.act"),
    ("GPT2", {"scale_attn_by_inverse_layer_idx": True}, "transformer.h.1.attn.c_proj"),
    ("GPT2", {"n_head": 2}, "transformer.h.0.attn.c_proj"),
    ("Llama", {"rms_norm_eps": 1e-3}, "model.layers.0.input_layernorm"),
    ("Llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}}, "model.rotary_emb"),
    ("Bert", {"layer_norm_eps": 1e-5}, "bert.embeddings.LayerNorm"),
    ("Bert", {"hidden_act": "relu"}, "bert.encoder.layer.0.intermediate.intermediate_act_fn"),
    ("T5", {"relative_attention_max_distance": 20}, "encoder.block.0.layer.0.SelfAttention.relative_attention_bias"),
]
CASES = [
    *(Case(f"{family}: a copy", partial(of_transformers, family)) for family in _MODELS),
    *(Case(f"{family}: SDPA", partial(of_transformers, family, kernel="sdpa")) for family in list(_MODELS)[:4]),
    Case("Llama: SDPA, padded on the left", lambda dtype: (*of_transformers("Llama", dtype, "sdpa")[:2], _LEFT)),
    Case("Llama: no cache", partial(of_transformers, "Llama", use_cache=False)),
    Case("Llama: a step with a cache", _with_cache),
    Case("Bert: hidden states too", partial(of_transformers, "Bert", output_hidden_states=True)),
    Case("torch's encoder", _encoder),
    Case("LSTM by hand", _recurrent),
    Case("shared block", _shared),
    Case("shared block, compiled", _compiled),
    Case("a loss", _loss),
    Case("against NumPy in float64", _against_numpy),
    *(Case(f"{family}: {set_}", partial(of_transformers, family, **set_), (at,)) for family, set_, at in _FAULTS),
    Case(
        "Llama: padded on the left, GELU",
        lambda dtype: (*of_transformers("Llama", dtype, "sdpa", hidden_act="gelu")[:2], _LEFT),
        ("model.layers.0.mlp.act_fn",),
    ),
    Case("torch's encoder, norm first", partial(_encoder, norm_first=True), ("layers.0.self_attn",)),
    Case("torch's encoder, batch second", partial(_encoder, batch_first=False), ("layers.0.self_attn",)),
    Case("LSTM by hand, gates in another order", partial(_recurrent, order="igfo"), ("output[0]",)),
    Case("shared block, once too few", partial(_shared, steps=3), ("0.2#4", "0.0#4", "output")),
    Case("a loss, smoothed", partial(_loss, smoothing=0.5), ("output",)),
]
