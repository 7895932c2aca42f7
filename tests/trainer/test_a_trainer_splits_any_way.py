"""`prepare_trainer`, with the real trainers of transformers and TRL."""

import json
import random
from functools import cache, partial
from itertools import islice

import pytest
import torch
import transformers as hf
from sampling import LONG, one_in
from scale.processes import run_python
from torch.nn import functional as F
from trainer import runs
from trainer.runs import STEP, settings_for

import lastbit as lb
import lastbit.torch as lt
from lastbit._torch.trainer import sampling_compat, trl_compat
from lastbit._torch.trainer.split import Split

fingerprint = cache(runs.fingerprint)
MAKERS = [runs.causal, runs.padded_on_the_left, runs.classifier, runs.regression, runs.tagger]
MAKERS += [runs.answers_of_one_length, runs.weighted]
OF_TRL = [runs.sft, runs.lora, runs.dpo, runs.grpo]


@pytest.mark.parametrize("make", MAKERS + OF_TRL)
def test_the_size_of_a_micro_batch_changes_no_bit(make):
    assert len({fingerprint(make, batch) for batch in ((1, 3, 4, STEP) if LONG else (3, STEP))}) == 1


def test_the_side_of_the_padding_changes_no_bit():
    assert fingerprint(runs.padded_on_the_left, 3) == fingerprint(runs.causal, STEP)


def test_fixed_micro_batches_keep_their_own_bits():
    assert fingerprint(runs.causal, 4, "fixed") != fingerprint(runs.causal, STEP, "fixed")


def on_ranks(ranks, jobs):
    launcher = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"
    text = json.dumps([(make.__name__, *rest) for make, *rest in jobs])
    status, output = run_python(*launcher, runs.__file__, text)
    assert status == 0, output[-4000:]
    return json.loads(output.rpartition(runs.RESULTS)[2].splitlines()[0])


def test_three_ranks_equal_one():
    any_split = [runs.causal, runs.sft, runs.dpo, runs.streamed]
    fixed = [runs.with_dropout, runs.grpo]
    if LONG:
        any_split += [runs.classifier, runs.tagger, runs.lora, runs.augmented, runs.rloo_for_two_steps, runs.grpo]
        fixed += [runs.masked_at_random]
    jobs = [(make, 2, "any", {}) for make in any_split] + [(make, 2, "fixed", {}) for make in fixed]
    alone = [fingerprint(make, STEP) for make in any_split] + [fingerprint(make, 2, "fixed") for make in fixed]
    refused = [(runs.whitened_over_ranks, 1, "any", {}), (runs.with_ranked_rewards, 2, "any", {})]
    refused += [(runs.sampling_with_dropout, 2, "fixed", {})]
    *found, of_whitening, of_rewards, of_dropout = on_ranks(3, jobs + refused)
    assert found == alone
    assert "one at a time" in of_whitening and "other rewards" in of_rewards and "disable_dropout" in of_dropout


def test_a_sharded_model_equals_a_whole_one():
    jobs = [(runs.under_fsdp, 3, "any", {}), (runs.tensor_parallel, 4, "any", {})]
    assert on_ranks(2, jobs) == [fingerprint(runs.causal, STEP)] * 2


@pytest.mark.parametrize(
    "make", one_in(2, [runs.causal, runs.classifier, runs.regression, runs.tagger, runs.sft, runs.dpo])
)
def test_a_step_is_that_of_stock_trainer_on_one_large_batch(make, tmp_path):
    """With plain SGD and no clipping, a step shows the gradient's scale."""

    def step(batch, prepare):
        plain = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
        trainer = make(settings_for(tmp_path, batch, **plain))
        for model in filter(None, [trainer.model, getattr(trainer, "ref_model", None)]):
            model.float()
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
        prepare(trainer).train()
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before

    with lt.reproducible():
        ours, stock = step(3, lt.prepare_trainer), step(STEP, lambda trainer: trainer)
    assert stock.norm() > 0 and (ours - stock).norm() < 1e-4 * stock.norm()


@pytest.mark.parametrize(
    ("make", "split"), [(runs.augmented, "any"), (runs.streamed, "any"), (runs.with_dropout, "fixed")]
)
def test_a_run_resumes_in_a_later_epoch(make, split, tmp_path):
    def train(batch, start=None):
        settings = settings_for(tmp_path, batch, max_steps=7, save_strategy="steps", save_steps=4)
        trainer = lt.prepare_trainer(make(settings), split)
        trainer.train(start)
        return lb.fingerprint(trainer.model.state_dict())

    with lt.reproducible():
        assert train(4) == train(6 if split == "any" else 4, str(tmp_path / "checkpoint-4"))


def test_grpos_sampler_and_trainer_get_the_same_log_probabilities(tmp_path):
    sampled, trained = [], []
    with lt.reproducible():
        trainer = lt.prepare_trainer(runs.grpo(settings_for(tmp_path, STEP, max_steps=1)))
        generate, score = trainer.model.generate, trainer._get_per_token_logps_and_entropies

        def watched_generate(*args, **kwargs):
            out = generate(*args, **kwargs, output_logits=True, return_dict_in_generate=True)
            tokens = out.sequences[:, -len(out.logits) :, None]
            every = (torch.stack(out.logits, 1) / trainer.temperature).log_softmax(-1)
            sampled.extend(every.gather(-1, tokens).squeeze(-1)[tokens.squeeze(-1) > 1].tolist())
            return out.sequences

        def watched_score(model, ids, mask, count, *args, **kwargs):
            found = score(model, ids, mask, count, *args, **kwargs)
            if len(ids) == STEP:
                assert not mask[:, 0].all()
                trained.extend(found[0][ids[:, -count:] > 1].tolist())
            return found

        trainer.model.generate = watched_generate
        trainer._get_per_token_logps_and_entropies = watched_score
        trainer.train()
    assert len(trained) > 30 and sorted(trained) == sorted(sampled)


@pytest.mark.parametrize("support", [False, True])
@pytest.mark.parametrize("most_logits", [30, 1 << 20])
def test_the_plain_output_layer_means_what_trls_does(support, most_logits, monkeypatch):
    from trl.kernels.chunked_logprob import OPTIONAL_OUTPUTS, ChunkedLogProbFunction

    monkeypatch.setattr(trl_compat, "_MOST_LOGITS", most_logits)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(7, 5), (12, 5), (12,)]]
    targets = torch.randint(5, (7,))
    ids = torch.stack([targets, targets + 5, torch.full_like(targets, -1)], 1)
    settings = targets, 0.7, 4, 3.0, 1.5, OPTIONAL_OUTPUTS, ids if support else None, ids, 10
    found = []
    for apply in (trl_compat._apply, ChunkedLogProbFunction.apply):
        results = apply(*inputs, *settings)
        loss = sum(x.square().sum() for x in results if x.requires_grad)
        found.append([*results, *torch.autograd.grad(loss, inputs)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


class OwnCount(hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs, num_items_in_batch=(inputs["labels"] >= 0).sum()).loss


class MeanOfMeans(hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits[inputs["labels"] >= 0].square().mean()


class ByProduct(hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        logits = model(**inputs).logits.flatten()
        return logits @ logits


class WithLoss(torch.nn.Linear):
    def __init__(self, loss):
        super().__init__(4, 3)
        self.loss = loss

    def forward(self, x, labels):
        return {"loss": self.loss(super().forward(x), labels)}


def with_loss(loss, settings):
    torch.manual_seed(0)
    rows = [{"x": torch.randn(4), "labels": n % 3} for n in range(STEP)]
    return hf.Trainer(WithLoss(loss), hf.TrainingArguments(**settings), train_dataset=rows)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, labels: F.cross_entropy(x, labels, reduction="sum") / len(x),
        lambda x, labels: F.cross_entropy(x, labels, reduction="none").nanmean(),
        lambda x, labels: F.multi_margin_loss(x, labels) + F.poisson_nll_loss(x, torch.ones_like(x)),
        lambda x, labels: F.mse_loss(x, torch.ones_like(x), reduce=False)[:, 0].mean(),
    ],
)
def test_other_ways_to_write_a_mean(loss):
    assert len({fingerprint(partial(with_loss, loss), batch) for batch in (1, 3, STEP)}) == 1


class OwnGenerator(runs.Noisy):
    generator = random.Random(0)

    def __getitem__(self, index):
        return runs.noisy_row([self.generator.randrange(3, runs.WORDS)])


class OwnLoader(hf.Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 4, collate_fn=self.data_collator)


class DrawingInStep(hf.Trainer):
    def training_step(self, model, inputs, count):
        inputs["input_ids"][:, 0] = random.randrange(3, runs.WORDS)
        return super().training_step(model, inputs, count)


def with_noise(settings):
    return runs.causal(settings | {"neftune_noise_alpha": 1.0})


def with_experts(settings):
    config = hf.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, output_router_logits=True, **runs.SIZES)
    return runs.causal(settings, model=hf.MixtralForCausalLM(config))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda settings: runs.causal(settings, kind=MeanOfMeans), "mean of the micro-batches' means"),
        (lambda settings: runs.causal(settings, kind=OwnCount), "a sum that is averaged"),
        (lambda settings: runs.causal(settings, kind=ByProduct), "ends in no sum or mean"),
        (partial(with_loss, lambda x, labels: F.cross_entropy(x, labels) + x.norm()), "but in norm"),
        (partial(with_loss, lambda x, _: F.l1_loss(x, x.detach() + 1, size_average=False)), "a sum that is averaged"),
        (lambda settings: runs.causal(settings | {"auto_find_batch_size": True}), "auto_find_batch_size"),
        (runs.with_dropout, "dropout"),
        (runs.masked_at_random, "the data collator draws"),
        (with_noise, "the model or its loss draws"),
        (with_experts, "router_aux_loss_coef"),
        (runs.answers, "may read the padding"),
        (partial(with_loss, lambda x, _: (x - x.detach().mean(0)).square().mean()), "The loss may use other examples"),
        (partial(with_loss, lambda x, _: (x / x.detach().max()).square().mean()), "The loss may use other examples"),
        (lambda settings: runs.causal(settings, rows=OwnGenerator()), "the dataset gives other values"),
        (lambda settings: runs.causal(settings, kind=OwnLoader), "self.accelerator.prepare"),
        (lambda settings: runs.causal(settings, kind=DrawingInStep), "training_step draws"),
        (lambda settings: runs.causal(settings | {"train_sampling_strategy": "batch_rebalance"}), "a batch sampler"),
    ],
)
def test_what_depends_on_the_split_is_refused_before_any_step(make, cause, tmp_path):
    trainer = make(settings_for(tmp_path, 4))
    before = lb.fingerprint(trainer.model.state_dict())
    with pytest.raises((ValueError, RuntimeError), match=cause), lt.reproducible():
        lt.prepare_trainer(trainer).train()
    assert lb.fingerprint(trainer.model.state_dict()) == before


def test_padding_that_first_comes_in_a_later_step_is_checked_there(tmp_path):
    trainer = runs.answers(settings_for(tmp_path, 4, train_sampling_strategy="sequential"))
    for row in trainer.train_dataset[:STEP]:
        row["input_ids"] = row["input_ids"][:4]
    with pytest.raises(ValueError, match="may read the padding"), lt.reproducible():
        lt.prepare_trainer(trainer).train()
    assert trainer.state.global_step == 1


def test_a_statistic_that_is_zero_at_first_is_found_later(tmp_path):
    trainer = with_loss(lambda x, labels: F.cross_entropy(x - x.detach().mean(0), labels), settings_for(tmp_path, 4))
    for parameter in trainer.model.parameters():
        torch.nn.init.zeros_(parameter)
    with pytest.raises(ValueError, match="one at a time"), lt.reproducible():
        lt.prepare_trainer(trainer).train()
    assert trainer.state.global_step == 3


def test_the_check_leaves_no_trace_in_the_logs(tmp_path):
    with lt.reproducible():
        trainer = lt.prepare_trainer(runs.sft(settings_for(tmp_path, 4, max_steps=1, logging_steps=1)))
        tokens = sum(batch["attention_mask"].sum() for batch in islice(trainer.get_train_dataloader(), STEP // 4))
        trainer.train()
    assert trainer.state.log_history[0]["num_tokens"] == tokens


def examples_of(make, batch, folder, epoch=0, **more):
    loader = lt.prepare_trainer(make(settings_for(folder, batch, **more))).get_train_dataloader()
    loader.set_epoch(epoch)
    torch.manual_seed(batch)  # which must not matter
    return [tuple(row[row >= 0].tolist()) for each in loader for row in each["labels"]]


@pytest.mark.parametrize("make", [runs.augmented, runs.streamed])
def test_a_dataset_draws_anew_for_each_example_and_epoch(make, tmp_path):
    first, second = (examples_of(make, 4, tmp_path, epoch) for epoch in (0, 1))
    assert len(first) == 3 * STEP and {row[:-3] for row in first} == set(map(tuple, runs.texts()))
    assert len({row[-3:] for row in first[: runs.EXAMPLES] + second[: runs.EXAMPLES]}) == 2 * runs.EXAMPLES
    assert examples_of(make, 3, tmp_path, dataloader_drop_last=True) == first[: 2 * STEP]
    by_workers = [examples_of(make, batch, tmp_path, dataloader_num_workers=2) for batch in (2, 6)]
    assert by_workers[0] == by_workers[1]


def test_tokens_are_sampled_with_their_probabilities():
    probabilities = torch.tensor([0, 0.5, 0, 0.125, 0.375, 0]).expand(4000, -1)
    with sampling_compat._DrawsByPlace(Split(True, 1, 1, 0, 1, 1), seed=0):
        counts = torch.multinomial(probabilities, num_samples=1).flatten().bincount(minlength=6)
    deviations = (probabilities[0] * (1 - probabilities[0]) * len(probabilities)).sqrt()
    assert ((counts - probabilities.sum(0)).abs() <= 4 * deviations).all()


def test_a_notebook_may_prepare_evaluate_and_train_again(tmp_path):
    trainer = runs.causal(settings_for(tmp_path, 4, max_steps=1))
    with lt.reproducible():
        before = trainer.evaluate(trainer.train_dataset)["eval_loss"]
        for _ in range(2):
            assert lt.prepare_trainer(trainer) is trainer
            assert trainer.train().training_loss == pytest.approx(before, rel=0.2)
        assert trainer.evaluate(trainer.train_dataset)["eval_loss"] < before
    with pytest.raises(ValueError, match="prepared with split='any'"):
        lt.prepare_trainer(trainer, "fixed")
    with pytest.raises(TypeError, match="not a LlamaForCausalLM"):
        lt.prepare_trainer(trainer.model)
