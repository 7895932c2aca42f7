"""Small models of transformers have one gradient, however their examples are batched and padded."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from sampling import LONG, one_in
from splits.common import assert_any_split
from torch import nn

LENGTHS = [7, 3, 7, 5, 1]
SPLITS = [[5], [1] * 5, [2, 3]] if LONG else [[5], [1, 3, 1]]
WORDS = 40
DECODER = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, DECODER | {"tie_word_embeddings": True}),
    "mixtral": (transformers.AutoModelForCausalLM, DECODER | {"num_local_experts": 4}),
    "gemma2": (transformers.AutoModelForCausalLM, DECODER | {"head_dim": 4, "sliding_window": 4}),
    "gpt2": (
        transformers.AutoModelForCausalLM,
        {"vocab_size": WORDS, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}
        | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    ),
    "bert": (transformers.AutoModelForMaskedLM, ENCODER | {"vocab_size": WORDS, "max_position_embeddings": 8}),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {
            "vocab_size": WORDS,
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 32,
            "num_layers": 3,
            "num_heads": 2,
            "dropout_rate": 0.0,
        },
    ),
    "vit": (transformers.AutoModelForImageClassification, ENCODER | {"image_size": 8, "patch_size": 4}),
}


def build(name, dtype, **options):
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(name, **settings), **options).to(dtype).train()
    with torch.no_grad():
        for x in model.parameters():
            x.add_(torch.randn_like(x) * 0.1)
    return model


def check(name, model, autocast=False, splits=SPLITS):
    torch.manual_seed(1)
    words = torch.randint(1, WORDS, (len(LENGTHS), max(LENGTHS)))
    real = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    images = torch.randn(len(LENGTHS), 3, 8, 8).to(next(model.parameters()).dtype)

    def loss_of(examples):
        length = max(LENGTHS[examples])
        ids, mask = words[examples, :length], real[examples, :length]
        inputs = {"input_ids": ids * mask, "attention_mask": mask}
        labels = (ids * 7 % WORDS).masked_fill(~mask, -100)
        if name == "t5":
            inputs["decoder_input_ids"] = ids * 3 % WORDS
        if name == "vit":
            inputs, labels = {"pixel_values": images[examples]}, ids[:, 0] % 2
        with torch.autocast("cpu", torch.bfloat16) if autocast else nullcontext():
            logits = model(**inputs).logits.float()
        return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum") / sum(LENGTHS)

    in_16_bits = autocast or images.itemsize == 2
    assert_any_split(model, loss_of, splits, 0.05 if in_16_bits else 1e-5)


@pytest.mark.parametrize("dtype", one_in(2, [torch.bfloat16, torch.float32]), ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_each_model(name, dtype):
    check(name, build(name, dtype))


@pytest.mark.parametrize("name", MODELS if LONG else ["t5", "mixtral"])
def test_with_attention_and_experts_in_separate_operators(name):
    experts = {"experts_implementation": "eager"} if name == "mixtral" else {}
    check(name, build(name, torch.bfloat16, attn_implementation="eager", **experts))


@pytest.mark.parametrize("name", MODELS if LONG else ["gpt2", "t5"])
def test_under_autocast(name):
    check(name, build(name, torch.float32), autocast=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", MODELS if LONG else ["llama", "t5"])
def test_with_checkpoints(name, reentrant):
    model = build(name, torch.bfloat16)
    model.config.use_cache = False
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    check(name, model)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x.float())) * 2).to(x.dtype)


def test_float32_adapters_on_a_frozen_model():
    model = build("llama", torch.bfloat16).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_proj = LoRA(layer.self_attn.q_proj)
        layer.mlp.down_proj = LoRA(layer.mlp.down_proj)
    check("llama", model)
