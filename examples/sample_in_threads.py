"""Samples from a language model in the two ways that servers do. transformers runs each on a thread of its own.

The fingerprints that it prints are the same on any processor.

    pip install transformers
    python examples/sample_in_threads.py
"""

import argparse
from contextlib import nullcontext
from threading import Thread

import torch
import transformers

import lastbit as lb
from lastbit.torch import reproducible

PROMPTS = ["Why is the sky blue?", "Write a short poem about a lighthouse keeper.", "Name a fruit."]


def sample_in_a_batch(model, tokenizer, prompts: list[list[int]], tokens: int) -> str:
    """Continuous batching. Returns a fingerprint of the tokens and their log-probabilities."""
    sampling = transformers.GenerationConfig(do_sample=True, max_new_tokens=tokens, eos_token_id=tokenizer.eos_token_id)
    # By default its cache takes all free memory, and its size can change which prompts share a batch.
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=16, max_batch_tokens=256, return_logprobs=True, auto_switch_to_flash=False, use_cuda_graph=False
    )
    results = list(model.generate_batch(prompts, sampling, batching).values())
    for result in results:
        if result.error:
            raise RuntimeError(result.error)
        print(repr(tokenizer.decode(result.generated_tokens)))
    return lb.fingerprint([[torch.tensor(each.generated_tokens), torch.tensor(each.logprobs)] for each in results])


def sample_as_a_stream(model, tokenizer, prompt: list[int], tokens: int) -> str:
    """Prints each word as it comes. Returns a fingerprint of the tokens and their logits."""
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    ids = torch.tensor([prompt], device=model.device)
    settings = {"do_sample": True, "max_new_tokens": tokens, "output_logits": True, "return_dict_in_generate": True}
    results = []

    def generate() -> None:
        try:
            results.append(model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **settings))
        finally:
            streamer.end()

    thread = Thread(target=generate)
    thread.start()
    for text in streamer:
        print(text, end="", flush=True)
    print()
    thread.join()
    return lb.fingerprint([results[0].sequences, results[0].logits])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=24, help="how many to sample for each prompt, at most")
    parser.add_argument("--stock", action="store_true", help="run stock torch, whose bits depend on the processor")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    with nullcontext() if options.stock else reproducible():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(options.device)
        batch = sample_in_a_batch(model, tokenizer, prompts, options.tokens)
        stream = sample_as_a_stream(model, tokenizer, prompts[0], options.tokens)
    print(f"generate_batch: {batch}  streaming thread: {stream}")


if __name__ == "__main__":
    main()
