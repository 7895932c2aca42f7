"""Model-labelled ports that were written after the limits were set. Their misses then shaped the run in float32."""

from functools import cache, partial

import flax.linen as linen
import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch
import torch.nn.functional as F
from flax import nnx
from models.case import Case, copy_in, seeded, weights_of
from models.library_models import of_transformers
from torch import nn

import lastbit as lb

_RNG = np.random.default_rng(7)
TOKENS = _RNG.normal(size=(3, 14, 40)).astype(np.float32)
IMAGES = _RNG.uniform(size=(2, 4, 12, 12)).astype(np.float32)


class Encoder(nn.Module):
    """Learned positions, two blocks with the norm last, and a mean over the tokens."""

    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(14, 40) / 2)
        self.attention = nn.ModuleList(nn.MultiheadAttention(40, 5, batch_first=True) for _ in range(2))
        self.mlp = nn.ModuleList(nn.Sequential(nn.Linear(40, 72), nn.GELU(), nn.Linear(72, 40)) for _ in range(2))
        self.norms, self.head = nn.ModuleList(nn.LayerNorm(40) for _ in range(4)), nn.Linear(40, 6)

    def forward(self, x):
        x = x + self.positions
        for k in range(2):
            x = self.norms[2 * k](x + self.attention[k](x, x, x, need_weights=False)[0])
            x = self.norms[2 * k + 1](x + self.mlp[k](x))
        return self.head(x.mean(1))


encoder = cache(lambda: seeded(Encoder, 3))


def _projections(w, k, fault):
    """Kernels and biases for queries, keys, values and the output, with an axis for the heads."""
    matrices, biases = (np.split(w[f"attention.{k}.in_proj_{kind}"], 3) for kind in ("weight", "bias"))
    if k and fault == "heads interleaved":
        matrices[2] = matrices[2].reshape(8, 5, 40).swapaxes(0, 1).reshape(40, 40)
    parts = [(m.T.reshape(40, 5, 8), b.reshape(5, 8)) for m, b in zip(matrices, biases, strict=True)]
    parts = [parts[0], parts[2], parts[1]] if k and fault == "keys and values swapped" else parts
    return [*parts, (w[f"attention.{k}.out_proj.weight"].T.reshape(5, 8, 40), w[f"attention.{k}.out_proj.bias"])]


def keras_encoder(dtype, fault=None):
    w, layers, policy = weights_of(encoder()), keras.layers, dtype.replace("bf", "mixed_bf")

    def loaded(layer, name, x):
        y = layer(x)
        layer.set_weights([w[f"{name}.weight"].T, w[f"{name}.bias"] * (fault != f"no bias in {name}")])
        return y

    tokens = keras.Input((14, 40))
    x = tokens + w["positions"]
    for k in range(2):
        here = fault if k else None
        norm = partial(layers.LayerNormalization, epsilon=1e-3 if here == "default epsilon" else 1e-5, dtype=policy)
        attention = layers.MultiHeadAttention(5, 8, dtype=policy)
        mixed = attention(x, x, use_causal_mask=here == "causal")
        attention.set_weights([array for part in _projections(w, k, fault) for array in part])
        x = loaded(norm(), f"norms.{2 * k}", mixed if here == "no residual" else layers.Add(dtype=policy)([x, mixed]))
        h = loaded(layers.Dense(72, "silu" if here == "SiLU" else "gelu", dtype=policy), f"mlp.{k}.0", x)
        h = loaded(layers.Dense(40, dtype=policy), f"mlp.{k}.2", h)
        x = loaded(norm(), f"norms.{2 * k + 1}", layers.Add(dtype=policy)([x, h]))
    x = x[:, 0] if fault == "first token for the mean" else layers.GlobalAveragePooling1D(dtype=policy)(x)
    return keras.Model(tokens, loaded(layers.Dense(6, dtype=policy), "head", x)), encoder(), (TOKENS,)


def linen_encoder(dtype, fault=None, wrap=lambda f: f):
    w = {name: jnp.asarray(x) for name, x in weights_of(encoder()).items()}

    class Port(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = (x + (w["positions"][::-1] if fault == "positions reversed" else w["positions"])).astype(dtype)
            for k in range(2):
                here = fault if k else None
                norm = partial(linen.LayerNorm, 1e-6 if here == "default epsilon" else 1e-5, dtype)
                x = norm()(x + linen.MultiHeadDotProductAttention(5, dtype, name=f"mha{k}")(x))
                h = linen.gelu(linen.Dense(72, dtype=dtype)(x), approximate=here == "default GELU")
                x = norm()(x + (0.9 if here == "branch scaled" else 1) * linen.Dense(40, dtype=dtype)(h))
            return linen.Dense(6, dtype=dtype)(x.sum(1) if fault == "sum for the mean" else x.mean(1))

    names = ["mlp.0.0", "mlp.0.2", "mlp.1.0", "mlp.1.2", "head"]
    params = {f"Dense_{k}": {"kernel": w[f"{n}.weight"].T, "bias": w[f"{n}.bias"]} for k, n in enumerate(names)}
    for k, n in enumerate([0, 1, 3, 2] if fault == "norms swapped" else range(4)):
        params[f"LayerNorm_{k}"] = {"scale": w[f"norms.{n}.weight"], "bias": w[f"norms.{n}.bias"]}
    for k in range(2):
        parts = zip(("query", "key", "value", "out"), _projections(weights_of(encoder()), k, fault), strict=True)
        params[f"mha{k}"] = {name: {"kernel": kernel, "bias": bias} for name, (kernel, bias) in parts}
    return wrap(partial(Port().apply, {"params": params})), encoder(), (TOKENS,)


def _unet():
    return nn.Sequential(
        nn.Conv2d(4, 16, 3, padding=1),
        nn.GroupNorm(4, 16),
        nn.SiLU(inplace=True),
        nn.Conv2d(16, 16, 3, 2, 1, groups=16),
        nn.Hardswish(),
        nn.Conv2d(16, 24, 3, padding=2, dilation=2),
        nn.LeakyReLU(0.2),
        nn.PixelShuffle(2),
        nn.Conv2d(6, 3, 1),
        nn.Sigmoid(),
    )


unet = cache(lambda: seeded(_unet, 4))


def nnx_unet(dtype, fault=None):
    w, rngs = weights_of(unet()), nnx.Rngs(0)

    def convolution(k, before, **options):
        kernel = w[f"{k}.weight"].transpose(2, 3, 1, 0)
        fill = {"kernel_init": lambda *_: jnp.asarray(kernel), "bias_init": lambda *_: jnp.asarray(w[f"{k}.bias"])}
        return nnx.Conv(before, kernel.shape[3], kernel.shape[:2], dtype=dtype, rngs=rngs, **fill, **options)

    def shuffle(x):
        x = x.reshape(2, 6, 6, 2, 2, 6) if fault == "shuffled as TensorFlow does" else x.reshape(2, 6, 6, 6, 2, 2)
        order = (0, 1, 3, 2, 4, 5) if fault == "shuffled as TensorFlow does" else (0, 1, 4, 2, 5, 3)
        return lb.tap("shuffle", x.transpose(order).reshape(2, 12, 12, 6))

    fill = {"scale_init": lambda *_: jnp.asarray(w["1.weight"]), "bias_init": lambda *_: jnp.asarray(w["1.bias"])}
    epsilon = 1e-6 if fault == "default epsilon" else 1e-5
    model = nnx.Sequential(
        lambda x: x.transpose(0, 2, 3, 1),
        convolution(0, 4, padding="CIRCULAR" if fault == "circular padding" else 1),
        nnx.GroupNorm(16, 8 if fault == "eight groups" else 4, epsilon=epsilon, dtype=dtype, rngs=rngs, **fill),
        nnx.silu,
        convolution(3, 16, strides=2, padding="SAME" if fault == "SAME" else 1, feature_group_count=16),
        lambda x: lb.tap("swish", nnx.silu(x) if fault == "soft swish" else nnx.hard_swish(x)),
        convolution(5, 16, kernel_dilation=1 if fault == "no dilation" else 2),
        lambda x: lb.tap("leaky", nnx.leaky_relu(x, 0.01 if fault == "default slope" else 0.2)),
        shuffle,
        convolution(8, 6),
        nnx.sigmoid,
    )
    return model, unet(), (IMAGES,)


def gru(dtype, fault=None):
    model = seeded(lambda: nn.GRU(40, 24, batch_first=True), 5)
    w, u, b, c = (x.detach().numpy() for x in model.parameters())
    order = np.arange(72) if fault == "gates in torch's order" else np.r_[24:48, :24, 48:72]
    layer = keras.layers.GRU(
        24,
        return_sequences=True,
        recurrent_activation="hard_sigmoid" if fault == "hard sigmoid" else "sigmoid",
        dtype=dtype.replace("bf", "mixed_bf"),
    )
    layer.build(TOKENS.shape)
    layer.set_weights([w[order].T, u[order].T, np.stack([b[order], c[order]])])
    return layer, model, (TOKENS,)


def rewritten(dtype, style, fault=None):
    """A perceptron, against the same with its weights held in another way."""
    model = seeded(lambda: nn.Sequential(*(m for n in (40, 96, 96) for m in (nn.Linear(n, 96), nn.ReLU()))), 6)
    port = copy_in(model, "float32")
    with torch.no_grad():
        if style == "units permuted":
            order = torch.randperm(96, generator=torch.Generator().manual_seed(0))
            port[0].weight[:], port[0].bias[:] = port[0].weight[order], port[0].bias[order]
            port[2].weight[:] = port[2].weight[:, order]
        if style == "units rescaled":
            scale = torch.linspace(0.2, 5, 96)
            port[0].weight[:], port[0].bias[:] = port[0].weight * scale[:, None], port[0].bias * scale
            port[2].weight /= scale
        if fault == "one row lost":
            port[4].weight[17] = 0
        if fault == "weights in int8":
            step = port[2].weight.abs().max() / 127
            port[2].weight[:] = (port[2].weight / step).round() * step
    port = copy_in(port, dtype)

    def sharded(x):
        x = torch.as_tensor(x).to(port[0].weight.dtype)
        for layer in port[::2]:
            parts = [F.linear(a, b) for a, b in zip(x.chunk(4, -1), layer.weight.chunk(4, -1), strict=True)]
            x = lb.tap("sum", sum(parts) + layer.bias * (4 if fault == "bias in each shard" else 1)).relu()
        return x

    return sharded if style == "sharded" else port, model, (TOKENS,)


_IDS = _RNG.integers(4, 70, size=(2, 30))
_TEXT = {"input_ids": _IDS, "attention_mask": (np.arange(30) < np.array([[22], [30]])).astype(np.int64)}
_BASE = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 112,
    "vocab_size": 70,
}
_GROUPED, _PIXELS = _BASE | {"num_key_value_heads": 2, "pad_token_id": 0}, (_RNG.normal(size=(2, 3, 32, 32)),)
_BART = {"d_model": 32, "vocab_size": 70} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 56))
}
_MODELS = {
    "Qwen2": ("Qwen2ForCausalLM", _GROUPED, _TEXT),
    "Qwen3": ("Qwen3ForCausalLM", _GROUPED | {"head_dim": 16}, _TEXT),
    "Mistral": ("MistralForCausalLM", _GROUPED, _TEXT),
    "Gemma": ("GemmaForCausalLM", _GROUPED | {"head_dim": 16}, _TEXT),
    "GPTNeoX": ("GPTNeoXForCausalLM", _BASE, _TEXT),
    "OPT": ("OPTForCausalLM", _BASE | {"ffn_dim": 112, "word_embed_proj_dim": 64, "init_std": 0.1}, _TEXT),
    "Roberta": ("RobertaForMaskedLM", _BASE, _TEXT),
    "Albert": ("AlbertModel", _BASE | {"embedding_size": 24}, _TEXT),
    "DistilBert": (
        "DistilBertModel",
        {"dim": 48, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "vocab_size": 70},
        _TEXT,
    ),
    "Bart": ("BartForConditionalGeneration", _BART | {"init_std": 0.1}, _TEXT),
    "CLIP": ("CLIPVisionModel", _BASE | {"image_size": 32, "patch_size": 8}, _PIXELS),
    "DeiT": ("DeiTModel", _BASE | {"image_size": 32, "patch_size": 8}, _PIXELS),
}
_CONVOLUTIONAL = {
    "ConvNext": ("ConvNextModel", {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [2, 2]}, _PIXELS),
    "RegNet": ("RegNetModel", {"hidden_sizes": [16, 32], "depths": [1, 2], "groups_width": 8}, _PIXELS),
}
library = partial(of_transformers, models=_MODELS | _CONVOLUTIONAL)
_SETTINGS = [
    ("Qwen2", {"rms_norm_eps": 1e-5}, "model.layers.0.input_layernorm"),
    ("Qwen2", {"hidden_act": "gelu"}, "model.layers.0.mlp.act_fn"),
    ("Qwen3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, "model.rotary_emb"),
    ("Mistral", {"sliding_window": 16}, "model.layers.0.self_attn.o_proj"),
    ("Gemma", {"hidden_act": "gelu_python"}, "model.layers.0.mlp.act_fn"),
    ("GPTNeoX", {"use_parallel_residual": False}, "gpt_neox.layers.0.post_attention_layernorm"),
    ("OPT", {"activation_function": "gelu"}, "model.decoder.layers.0.activation_fn"),
    ("Roberta", {"pad_token_id": 0}, "roberta.embeddings.position_embeddings"),
    ("Albert", {"num_attention_heads": 2}, "encoder.albert_layer_groups.0.albert_layers.0.attention.dense"),
    ("Bart", {"scale_embedding": True}, "model.encoder.embed_tokens"),
    ("CLIP", {"hidden_act": "gelu"}, "encoder.layers.0.mlp.activation_fn"),
    ("ConvNext", {"hidden_act": "relu"}, "encoder.stages.0.layers.0.act"),
]
_ATTENTION = ("attention.1",)
_FAULTS = {
    keras_encoder: {
        "heads interleaved": _ATTENTION,
        "keys and values swapped": _ATTENTION,
        "causal": _ATTENTION,
        "default epsilon": ("norms.2",),
        "no residual": ("norms.2",),
        "SiLU": ("mlp.1.1",),
        "no bias in mlp.0.2": ("mlp.0.2",),
        "no bias in norms.1": ("norms.1",),
        "first token for the mean": ("head",),
    },
    linen_encoder: {
        "positions reversed": ("attention.0",),
        "heads interleaved": _ATTENTION,
        "default epsilon": ("norms.2",),
        "default GELU": ("mlp.1.1", "mlp.1.2"),
        "branch scaled": ("norms.3",),
        "norms swapped": ("norms.2",),
        "sum for the mean": ("head",),
    },
    nnx_unet: {
        "circular padding": ("0",),
        "eight groups": ("1",),
        "default epsilon": ("1",),
        "SAME": ("3",),
        "soft swish": ("4",),
        "no dilation": ("5",),
        "default slope": ("6",),
        "shuffled as TensorFlow does": ("7",),
    },
    gru: {"gates in torch's order": ("output[0]",), "hard sigmoid": ("output[0]",)},
}
_REWRITES = [
    ("sharded", "bias in each shard", "0"),
    ("units permuted", "one row lost", "4"),
    ("", "weights in int8", "2"),
]
CASES = [
    *(Case(f"{family}: a copy", partial(library, family)) for family in _MODELS | _CONVOLUTIONAL),
    *(Case(f"{family}: SDPA", partial(library, family, kernel="sdpa")) for family in _MODELS),
    *(Case(build.__name__, build) for build in _FAULTS),
    *(
        Case(f"{build.__name__}, as the original", lambda d, f=build: (copy_in(f(d)[1], d), f("float32")[0], f(d)[2]))
        for build in _FAULTS
    ),
    Case("linen_encoder, jit", partial(linen_encoder, wrap=jax.jit)),
    Case("linen against Keras", lambda dtype: (linen_encoder(dtype)[0], keras_encoder("float32")[0], (TOKENS,))),
    Case("Keras against linen", lambda dtype: (keras_encoder(dtype)[0], linen_encoder("float32")[0], (TOKENS,))),
    *(Case(style, partial(rewritten, style=style)) for style in ("units permuted", "units rescaled", "sharded")),
    *(Case(f"{family}: {set_}", partial(library, family, **set_), (at,)) for family, set_, at in _SETTINGS),
    *(
        Case(f"{build.__name__}, {fault}", partial(build, fault=fault), at)
        for build, faults in _FAULTS.items()
        for fault, at in faults.items()
    ),
    *(Case(f"{how} {fault}", partial(rewritten, style=how, fault=fault), (at,)) for how, fault, at in _REWRITES),
]
