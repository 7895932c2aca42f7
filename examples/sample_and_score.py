"""Samples from a language model in a padded batch, then scores each text alone, in one pass.

Reinforcement learning does this at each step, and takes any gap between the two log-probabilities for a change of
policy.

    pip install transformers
    python examples/sample_and_score.py
"""

import argparse
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lastbit as lb
from lastbit.torch import reproducible

PROMPTS = [
    "Why is the sky blue?",
    "Write a short poem about a lighthouse keeper who has never seen the sea by day.",
    "What is 17 times 23? Show your work.",
    "Name a fruit.",
]


@torch.no_grad()
def largest_gap(name: str, dtype: torch.dtype, device: str, tokens: int) -> tuple[float, str]:
    """The largest gap in a token's log-probability, and a fingerprint of the samples and their scores."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)  # its set-up does arithmetic too
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt").to(
        device
    )
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    out = model.generate(**batch, **lengths, do_sample=True, output_logits=True, return_dict_in_generate=True)
    samples = out.sequences[:, -tokens:]
    while_sampling = torch.stack(out.logits, 1).log_softmax(-1).gather(2, samples[..., None])[..., 0]

    alone = []
    for prompt, real, sample in zip(batch["input_ids"], batch["attention_mask"], samples, strict=True):
        logits = model(torch.cat([prompt[real == 1], sample])[None]).logits[0, -tokens - 1 : -1]
        alone.append(logits.float().log_softmax(-1).gather(1, sample[:, None])[:, 0])
    return (torch.stack(alone) - while_sampling).abs().max().item(), lb.fingerprint([samples, while_sampling])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=32, help="how many to sample for each prompt")
    options = parser.parse_args()
    for label, context in (("stock torch", nullcontext()), ("reproducible()", reproducible())):
        with context:
            gap, fingerprint = largest_gap(options.model, getattr(torch, options.dtype), options.device, options.tokens)
        print(f"{label:<15} largest gap in log-probability: {gap:<9.3g} fingerprint: {fingerprint}", flush=True)


if __name__ == "__main__":
    main()
