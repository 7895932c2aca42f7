"""Samples from a tiny Llama on transformers' own thread, and on one of ours. As a program, it prints a fingerprint."""

import threading

import torch
import transformers
from reproducible import models

import lastbit as lb
from lastbit.torch import reproducible

PROMPTS = [[5, 6, 7], [8, 9], [3, 1, 4, 1, 5]]
TOKENS = 4


def llama():
    torch.manual_seed(0)
    return models.llama().eval()


def in_a_batch(model, prompts=PROMPTS):
    """Each prompt's tokens, and their log-probabilities."""
    torch.manual_seed(0)
    sampling = transformers.GenerationConfig(do_sample=True, top_k=0, max_new_tokens=TOKENS, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32, return_logprobs=True)
    results = model.generate_batch(prompts, sampling, batching).values()
    return [(result.generated_tokens, result.logprobs) for result in results]


def alone(model):
    torch.manual_seed(0)
    settings = {"do_sample": True, "max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(torch.tensor(PROMPTS[:1]), **settings)
    return lb.fingerprint([result.sequences, result.logits])


def on_a_thread(model):
    found = []
    thread = threading.Thread(target=lambda: found.append(alone(model)))
    thread.start()
    thread.join()
    return found[0]


@reproducible()
def fingerprints():
    model = llama()
    return f"{lb.fingerprint(torch.tensor(in_a_batch(model)))} {on_a_thread(model)}"


if __name__ == "__main__":
    print(fingerprints())
