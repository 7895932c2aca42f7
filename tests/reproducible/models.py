"""Small models from transformers, which train to the same bits anywhere.

python -m reproducible.models   # prints each run's fingerprint in the mode, and some without it
"""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import transformers as hf

import lastbit as lb
from lastbit.torch import AdamW, reproducible

STORED = Path(__file__).with_suffix(".json")
STEPS, WORDS = 20, 96
_ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _ENCODER | {"vocab_size": WORDS, "num_key_value_heads": 2, "attention_dropout": 0.1}


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER))


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 160}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=WORDS, bos_token_id=1, eos_token_id=2, **sizes))


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(vocab_size=WORDS, max_position_embeddings=32, **_ENCODER))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes))


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, output_router_logits=True, **_DECODER))


def mamba2():
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 16}
    return hf.Mamba2ForCausalLM(hf.Mamba2Config(vocab_size=WORDS, num_hidden_layers=2, **sizes))


def qwen3_next():
    linear = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    layers = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "linear_num_value_heads": 4}
    return hf.Qwen3NextForCausalLM(hf.Qwen3NextConfig(**linear, **experts, **layers, **_DECODER))


def vit():
    settings = {"image_size": 16, "patch_size": 4, "num_labels": 5, "hidden_dropout_prob": 0.1}
    return hf.ViTForImageClassification(hf.ViTConfig(**settings, **_ENCODER))


def resnet():
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1], "num_labels": 5}
    return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))


def batch_for(model, device):
    if model.main_input_name == "pixel_values":
        images = torch.randn(4, 3, 16, 16, dtype=next(model.parameters()).dtype, device=device)
        return {"pixel_values": images, "labels": torch.randint(5, (4,), device=device)}
    ids = torch.randint(3, WORDS, (3, 12), device=device)
    real = torch.arange(12, device=device) < torch.randint(6, 13, (3, 1), device=device)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~real, -100)}


def train(build, dtype=torch.float32, optimizer=torch.optim.AdamW, autocast=False, device="cpu"):
    """The losses, and the fingerprint of the model and the optimizer's state."""
    torch.manual_seed(0)
    with torch.device(device):
        model = build().to(dtype).train()
    steps, losses = optimizer(model.parameters(), lr=3e-3), []
    for _ in range(STEPS):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(**batch_for(model, device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        steps.step()
        steps.zero_grad()
        losses.append(loss.item())
    return losses, lb.fingerprint([model, steps.state_dict()["state"], losses])


PLAIN = {build.__name__: partial(train, build) for build in (llama, gpt2, bert, t5, mixtral, vit, resnet)}
RUNS = PLAIN | {
    "llama in bfloat16, with lastbit's AdamW": partial(train, llama, torch.bfloat16, AdamW),
    "resnet in float16, with SGD": partial(train, resnet, torch.float16, partial(torch.optim.SGD, momentum=0.9)),
    "gpt2 under the CPU's autocast, fused": partial(
        train, gpt2, optimizer=partial(torch.optim.AdamW, fused=True), autocast=True
    ),
}


def fingerprints(names, stock=False):
    with nullcontext() if stock else reproducible():
        return {name: RUNS[name]()[1] for name in names}


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    print(json.dumps({"reproducible": fingerprints(RUNS), "stock": fingerprints(PLAIN, stock=True)}))
