"""Short runs of real trainers. As a script under torchrun, it prints the fingerprints of those that it is given."""

import json
import os
import random
import sys
import tempfile
from unittest.mock import patch

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor

import lastbit as lb
import lastbit.torch as lt

RESULTS = "fingerprints:"
WORDS = 40
STEP = 12  # examples
EXAMPLES = 29  # so an epoch's last step is short
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokenizer(side="right"):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(WORDS)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "eos_token": "w1", "mask_token": "w2"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, padding_side=side, **special)


def texts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, WORDS, (4 + n * 5 % 9,), generator=generator).tolist() for n in range(EXAMPLES)]


def spelled(ids):
    return " ".join(f"w{n}" for n in ids)


def llama(**more):
    torch.manual_seed(0)
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = hf.LlamaConfig(num_attention_heads=2, initializer_range=0.2, **SIZES | special | more)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def bert(kind, **more):
    torch.manual_seed(0)
    return kind(hf.BertConfig(num_attention_heads=2, **SIZES | NO_DROPOUT | more))


def causal(settings, side="right", kind=hf.Trainer, model=None, rows=None):
    rows = rows or [{"input_ids": ids, "labels": [-100, *ids[1:]]} for ids in texts()]
    return kind(model or llama(), hf.TrainingArguments(**settings), hf.DataCollatorForSeq2Seq(tokenizer(side)), rows)


def padded_on_the_left(settings):
    return causal(settings, "left")


def sharded(settings, **sizes):
    """accelerate's own FSDP needs a GPU, but transformers can shard a model as it loads it."""
    folder = [settings["output_dir"]]
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    torch.distributed.broadcast_object_list(folder)
    llama().save_pretrained(folder[0])
    torch.distributed.barrier()
    config = hf.distributed.DistributedConfig(**sizes)
    return causal(settings, model=hf.LlamaForCausalLM.from_pretrained(folder[0], distributed_config=config))


def under_fsdp(settings):
    return sharded(settings, fsdp_size=2)


def tensor_parallel(settings):
    steps = STEP // settings["per_device_train_batch_size"]
    with patch("accelerate.parallelism_config.ParallelismConfig._validate_accelerator"):  # it wants GPUs
        return sharded(settings | {"gradient_accumulation_steps": steps}, tp_size=2)


def with_dropout(settings):
    return causal(settings, model=llama(attention_dropout=0.3))


def classifier(settings):
    rows = [{"input_ids": ids, "labels": ids[0] % 3} for ids in texts()]
    model = bert(hf.BertForSequenceClassification, num_labels=3)
    return hf.Trainer(model, hf.TrainingArguments(**settings), hf.DataCollatorWithPadding(tokenizer()), rows)


def regression(settings):
    rows = [{"input_ids": ids, "labels": ids[0] / WORDS} for ids in texts()]
    model = bert(hf.BertForSequenceClassification, num_labels=1)
    return hf.Trainer(model, hf.TrainingArguments(**settings), hf.DataCollatorWithPadding(tokenizer()), rows)


def tagger(settings):
    """Its loss is a mean over a micro-batch's labels."""
    rows = [{"input_ids": ids, "labels": [n % 3 for n in ids]} for ids in texts()]
    model = bert(hf.BertForTokenClassification, num_labels=3)
    collator = hf.DataCollatorForTokenClassification(tokenizer())
    return hf.Trainer(model, hf.TrainingArguments(**settings), collator, rows)


def masked_at_random(settings):
    collator = hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.5)
    rows = [{"input_ids": ids} for ids in texts()]
    return hf.Trainer(bert(hf.BertForMaskedLM), hf.TrainingArguments(**settings), collator, rows)


def by_trl(name, settings, rows, **more):
    import datasets
    import trl

    arguments = getattr(trl, f"{name}Config")(**{"bf16": False} | settings)
    rows = datasets.Dataset.from_list(rows)
    return getattr(trl, f"{name}Trainer")(
        llama(), args=arguments, train_dataset=rows, processing_class=tokenizer(), **more
    )


def sft(settings, **more):
    return by_trl("SFT", settings, [{"input_ids": ids} for ids in texts()], **more)


def lora(settings):
    import peft

    return sft(settings | {"bf16": True}, peft_config=peft.LoraConfig(r=2))


def dpo(settings):
    rows = [
        {"prompt": spelled(x[:2]), "chosen": " " + spelled(x[2:]), "rejected": " " + spelled(x[:3])} for x in texts()
    ]
    return by_trl("DPO", settings, rows, ref_model=llama())


def sum_of_ids(completion_ids, **_):
    return [sum(ids) / WORDS for ids in completion_ids]


def grpo(settings, name="GRPO", reward=sum_of_ids):
    sampling = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.9}
    return by_trl(name, sampling | settings, [{"prompt": spelled(ids)} for ids in texts()], reward_funcs=reward)


def rloo_for_two_steps(settings):
    """Each time, it samples the texts of two steps."""
    return grpo(settings | {"generation_batch_size": 2 * STEP, "beta": 0.0}, "RLOO")


def with_ranked_rewards(settings):
    return grpo(settings, reward=lambda completions, **_: [sorted(completions).index(text) for text in completions])


def sampling_with_dropout(settings):
    trainer = grpo(settings)
    trainer.model.model.layers[0].self_attn.attention_dropout = 0.3
    return trainer


def noisy_row(ids):
    """It draws from each of the three global generators."""
    ids = [*ids, random.randrange(3, WORDS), int(np.random.randint(3, WORDS)), int(torch.randint(3, WORDS, ()))]
    return {"input_ids": ids, "labels": ids}


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.texts = texts()

    def __len__(self):
        return EXAMPLES

    def __getitem__(self, index):
        return noisy_row(self.texts[index])


class NoisyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return map(noisy_row, texts()[worker.id :: worker.num_workers] if worker else texts())


def augmented(settings):
    return causal(settings, rows=Noisy())


def streamed(settings):
    return causal(settings, rows=NoisyStream())


class Weighted(hf.Trainer):
    def _get_train_sampler(self, _=None):
        return torch.utils.data.WeightedRandomSampler(range(1, EXAMPLES + 1), EXAMPLES)


def weighted(settings):
    return causal(settings, kind=Weighted)


class WhiteningOverRanks(hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        scores = model(**inputs).logits[:, 0, 0].float()
        return (scores - self.accelerator.gather(scores.detach()).mean()).square().mean()


def whitened_over_ranks(settings):
    return causal(settings, kind=WhiteningOverRanks)


def answers(settings, **padding):
    rows = [{"input_ids": ids, "start_positions": 1, "end_positions": ids[0] % 4} for ids in texts()]
    collator = hf.DataCollatorWithPadding(tokenizer(), **padding)
    return hf.Trainer(bert(hf.BertForQuestionAnswering), hf.TrainingArguments(**settings), collator, rows)


def answers_of_one_length(settings):
    return answers(settings, padding="max_length", max_length=16)


def settings_for(folder, batch, **more):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": STEP // (batch * ranks),
        "max_steps": 4,
        "learning_rate": 0.01,
        "use_cpu": True,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    } | more


def weights(model):
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in model.state_dict().items()}


def fingerprint(make, batch, split="any", **more):
    with tempfile.TemporaryDirectory() as folder, lt.reproducible():
        trainer = lt.prepare_trainer(make(settings_for(folder, batch, **more)), split)
        trainer.train()
        return lb.fingerprint(weights(trainer.model))


def outcome(name, batch, split, more):
    try:
        return fingerprint(globals()[name], batch, split, **more)
    except ValueError as refusal:
        return str(refusal)


if __name__ == "__main__":
    found = [outcome(name, batch, split, more) for name, batch, split, more in json.loads(sys.argv[1])]
    if os.environ["RANK"] == "0":
        print(RESULTS, json.dumps(found), flush=True)
    torch.distributed.destroy_process_group()
