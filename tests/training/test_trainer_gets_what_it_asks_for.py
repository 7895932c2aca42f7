"""`trainer_optimizer`, beside the optimizer that a real `Trainer` makes."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import lastbit as lb
import lastbit.torch as lt


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=40, attention_bias=True, **sizes)).bfloat16()


def arguments(folder, **more):
    settings = {"learning_rate": 3e-4, "adam_beta1": 0.8, "adam_beta2": 0.95, "adam_epsilon": 1e-6, "weight_decay": 0.2}
    return TrainingArguments(folder, seed=11, use_cpu=True, report_to="none", disable_tqdm=True, **settings | more)


@pytest.mark.parametrize(
    ("optim", "extra", "kind"),
    [
        ("adamw_torch_fused", None, lt.AdamW),
        ("adamw_torch", None, lt.AdamW),
        ("sgd", "momentum=0.7", lt.SGD),
        ("rmsprop", "alpha=0.9", lt.RMSprop),
        ("adagrad", None, lt.Adagrad),
        ("adafactor", None, lt.LowPrecision),
    ],
)
def test_it_has_each_of_trainers_settings(optim, extra, kind, tmp_path):
    model, args = llama(), arguments(tmp_path, optim=optim, optim_args=extra)
    model.lm_head.requires_grad_(False)
    before = torch.get_rng_state()
    ours = lt.trainer_optimizer(model, args)
    assert torch.equal(torch.get_rng_state(), before)
    assert type(ours) is kind
    assert [group["weight_decay"] for group in ours.param_groups] == [0.2, 0]
    for own, theirs in zip(ours.param_groups, Trainer(model, args).create_optimizer().param_groups, strict=True):
        assert list(map(id, own["params"])) == list(map(id, theirs["params"]))
        assert {name: own[name] for name in theirs if name != "params"} == {
            name: x for name, x in theirs.items() if name != "params"
        }
        assert own.get("seed", own.get("low_precision_seed")) == 11


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_8bit", "adafactor"])
def test_trainer_resumes_to_the_same_bits(optim, tmp_path):
    data = [{"input_ids": row, "labels": row} for row in (torch.arange(8 * 6) * 7 % 40).view(8, 6)]
    args = arguments(tmp_path, optim=optim, max_steps=4, save_steps=2, per_device_train_batch_size=2, warmup_steps=1)
    found = [lb.fingerprint(llama())]
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        optimizer = lt.trainer_optimizer(model := llama(), args)
        assert not getattr(optimizer, "whole", False)
        Trainer(model, args, train_dataset=data, optimizers=(optimizer, None)).train(checkpoint)
        found.append(lb.fingerprint(model))
    assert found[0] != found[1] == found[2]


def test_options_and_refusals(tmp_path):
    model, args = llama(), arguments(tmp_path)
    group = lt.trainer_optimizer(model, args, seed=1, rounding="kahan").param_groups[0]
    assert (group["seed"], group["rounding"]) == (1, "kahan")
    args.optim = "adamw_bnb_8bit"
    group = lt.trainer_optimizer(model, args).param_groups[0]
    assert (group["state_dtype"], group["betas"], args.optim) == ("8bit", (0.8, 0.95), "adamw_bnb_8bit")
    with pytest.raises(TypeError, match="a module and TrainingArguments"):
        lt.trainer_optimizer(model.parameters(), args)
