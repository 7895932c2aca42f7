"""Decoding against one pass, and padded runs against unpadded ones."""

import copy
from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models.case import copy_in
from models.library_models import SMALL, pretrained_like
from sampling import one_in
from transformers import StaticCache
from transformers.models.llama import modeling_llama

import lastbit as lb

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

IDS = torch.from_numpy(np.random.default_rng(2).integers(3, 90, size=(2, 20)))
ONE = IDS[:1]
LENGTHS = (20, 13)
SCORED = {"output_logits": True, "return_dict_in_generate": True}
FAULT = "model.layers.1.mlp.up_proj"


@cache
def llama(dtype="float32", wrong=()):
    settings = SMALL | {"num_key_value_heads": 2, "attn_implementation": "eager"}
    return changed(copy_in(pretrained_like("LlamaForCausalLM", settings), dtype), wrong)


def changed(model, names):
    model = copy.deepcopy(model)
    for name in names:
        model.get_submodule(name).weight.data *= 1.2
    return model


def decode(model, ids=IDS, sizes=(16, 1, 1, 1, 1), off=0, **options):
    """Each call's result."""
    results, start = [], 0
    for size in sizes:
        past = results[-1].past_key_values if results else None
        positions = torch.arange(start, start + size)[None] + off * bool(start)
        results.append(model(ids[:, start : start + size], past_key_values=past, position_ids=positions, **options))
        start += size
    return results


def logits(results):
    return torch.cat([result.logits for result in results], 1)


def padded(side, positions=False, lengths=LENGTHS):
    mask = torch.arange(20) < torch.tensor(lengths)[:, None]
    ids = IDS * mask
    if side == "left":
        ids, mask = (torch.stack([row.roll(20 - n) for row, n in zip(x, lengths, strict=True)]) for x in (ids, mask))
    more = {"position_ids": (mask.cumsum(1) - 1).clamp(0)} if positions else {}
    return {"input_ids": ids, "attention_mask": mask.long(), **more}


def alone(model, lengths=LENGTHS):
    return [model(row[None, :n]) for row, n in zip(IDS, lengths, strict=True)]


def generate(model, input_ids=ONE[:, :16], **options):
    return model.generate(input_ids, max_new_tokens=4, do_sample=False, pad_token_id=0, **options)


def whole(model):
    return model(IDS)


SHAPES = {
    "a prefill, then token by token": (lambda m: logits(decode(m)), whole),
    "token by token": (lambda m: logits(decode(m, sizes=[1] * 20)), whole),
    "chunks against other chunks": (
        lambda m: decode(m, sizes=(7, 7, 6))[-1],
        lambda m: logits(decode(m, sizes=[5] * 4)),
    ),
    "the last step, with its cache": (lambda m: decode(m)[-1], whole),
    "a list of steps": (lambda m: [result.logits[:, -1] for result in decode(m)], lambda m: whole(m).logits),
    "logits for the last position": (lambda m: m(IDS, logits_to_keep=1), whole),
    "a loop without a cache": (lambda m: [m(IDS[:, :n]).logits[:, -1] for n in (18, 19, 20)], whole),
    "a prefix": (lambda m: m(IDS[:, :9]), whole),
    "as many tokens as heads": (lambda m: decode(m, sizes=(1, 1))[-1], lambda m: m(IDS[:, :2])),
    "a batch against one": (lambda m: m(**padded("right")), lambda m: m(IDS[1:, :13])),
    "padded on the right": (lambda m: m(**padded("right")), alone),
    "padded on the left": (lambda m: m(**padded("left", positions=True)), alone),
    "padded on the left, positions from 0": (lambda m: m(**padded("left")), alone),
    "left against right": (lambda m: m(**padded("left", positions=True)), lambda m: m(**padded("right"))),
    "left against right, by one token": (
        lambda m: m(**padded("left", positions=True, lengths=(20, 19))),
        lambda m: m(**padded("right", lengths=(20, 19))),
    ),
    "one token on the left, positions from 0": (
        lambda m: m(**padded("left", lengths=(20, 19))),
        lambda m: alone(m, (20, 19)),
    ),
    "generating with and without a cache": (generate, lambda m: generate(m, use_cache=False)),
    "generating in a batch and alone": (lambda m: generate(m, **padded("left")), lambda m: generate(m, IDS[1:, :13])),
    "generating in a batch and in turn": (
        lambda m: generate(m, **padded("left"), **SCORED),
        lambda m: [generate(m, row[None, :n], **SCORED) for row, n in zip(IDS, LENGTHS, strict=True)],
    ),
}


def compare(shape, actual, expected, swap=False, **options):
    own, other = SHAPES[shape][:: -1 if swap else 1]
    return lb.compare_models(lambda: own(actual), lambda: other(expected), (), **options)


@pytest.mark.parametrize(("k", "shape"), one_in(3, enumerate(SHAPES)))
def test_the_parts_that_both_runs_have_are_compared(k, shape):
    report = compare(shape, llama(), llama(), swap=k % 2)
    assert report, report
    assert sum(row.status == "agrees" for row in report.layers) >= 25, report
    assert "shapes differ" not in str(report), report
    report = compare(shape, llama(wrong=(FAULT,)), llama(), swap=not k % 2)
    assert (report.verdict, report.first, report.pattern) == ("fail", FAULT, "factor"), report


@pytest.mark.parametrize("shape", one_in(2, ["padded on the left", "a prefill, then token by token"]))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_isolation_writes_into_the_shared_positions(shape, dtype):
    faults = ("model.layers.0.self_attn.v_proj", FAULT)
    report = compare(shape, llama(dtype, faults), llama(), isolate=True)
    assert report.differing == faults, report
    report = compare(shape, llama(dtype), llama(), isolate=True)
    assert report and report.isolated, report


@pytest.mark.parametrize("dtype", one_in(2, ["float32", "bfloat16"]))
@pytest.mark.parametrize("off", [0, 1])
def test_positions_that_are_off_by_one_blame_the_rotary_layer(off, dtype):
    model, original = llama(dtype), llama()
    past = model(ONE[:, :16]).past_key_values
    past.layers = [copy.copy(layer) for layer in past.layers]
    for layer in past.layers:
        layer.keys, layer.values = layer.keys.detach(), layer.values.detach()

    def last_four():
        own = copy.deepcopy(past)
        steps = range(16, 20)
        return logits(
            model(ONE[:, k, None], past_key_values=own, position_ids=torch.tensor([[k + off]])) for k in steps
        )

    for port in (last_four, lambda: logits(decode(model, ONE, off=off))):
        report = lb.compare_models(port, lambda: original(ONE).logits, ())
        assert (report.verdict, report.first) == (("fail", "model.rotary_emb") if off else ("pass", None)), report
        assert ("4 of 20 positions" in str(report).splitlines()[0]) == (port is last_four)


def test_generate():
    model, wrong = llama(), llama(wrong=(FAULT,))
    ids = generate(model)
    report = lb.compare_models(lambda: generate(model, **SCORED), lambda: model(ids), ())
    assert report and "lm_head" in [row.expected for row in report.layers], report
    assert lb.compare_models(lambda: generate(wrong), lambda: model(ids), ()).first == FAULT
    report = lb.compare_models(lambda: generate(model), lambda: model(ids).logits, ())
    assert report.verdict == "inconclusive" and "output_logits" in str(report), report


def test_each_step_of_a_loop_without_a_cache_is_compared():
    report = compare("generating with and without a cache", llama(), llama())
    assert "Lined up 19 positions by their tokens, of 19 in actual's 4 calls and 70 in" in str(report), report


def test_a_cache_whose_positions_are_unknown_is_not_compared():
    settings = SMALL | {"num_key_value_heads": 2, "sliding_window": 6}
    for model, options in (
        (pretrained_like("MistralForCausalLM", settings), dict),
        (llama(), lambda: {"past_key_values": StaticCache(llama().config, 20)}),
    ):
        ids = generate(model)
        port = partial(lambda m, made: generate(m, **made(), **SCORED), model, options)
        report = lb.compare_models(port, partial(model, ids), ())
        assert report and "output.cache.layers[0].keys" in report.unpaired_expected, report


def test_a_stale_cache_is_found_at_its_first_step():
    model = llama()

    def stale():
        results = []
        for k in range(16, 20):
            past = copy.deepcopy(known.past_key_values)
            results.append(model(ONE[:, k, None], past_key_values=past, position_ids=torch.tensor([[k]])))
        return logits(results)

    with torch.no_grad():
        known = model(ONE[:, :16])
    report = lb.compare_models(stale, lambda: model(ONE).logits, ())
    assert report.first == "model.layers.0.self_attn.o_proj", report
    assert "3 of 4 positions" in report.hint and "expected's position 17 of sequence 0" in report.hint
    assert "actual's position 0 of sequence 0 in call 2" in report.hint


def test_what_is_taken_for_padding_is_named():
    model, ids = llama(), ONE.clone()
    ids[0, :3] = 5
    report = lb.compare_models(lambda: logits(decode(model, ids)), lambda: model(ids).logits, ())
    assert report and "17 of 20 positions" in report.scope and "Not compared: 3 positions" in str(report), report


def test_other_tokens_are_no_pass():
    model, other = llama(), ONE.clone()
    other[0, 17] = 1
    report = lb.compare_models(lambda: logits(decode(model, other))[:, 2:], lambda: model(ONE).logits, ())
    assert report.verdict == "inconclusive" and "tokens that the other lacks" in str(report), report


@pytest.mark.parametrize("pattern", ["offset", "scales"])
def test_padding_hides_no_form_of_error(pattern):
    model, name = pretrained_like("BertModel", SMALL), "encoder.layer.1.output.LayerNorm"
    port = copy.deepcopy(model)
    port.get_submodule(name).bias.data += torch.linspace(-1, 1, 48)
    if pattern == "scales":
        port.get_submodule(name).weight.data *= torch.linspace(0.5, 1.5, 48)
    report = lb.compare_models(port, model, padded("right"))
    assert (report.first, report.pattern) == (name, pattern), report


def test_a_forgotten_mask_is_found():
    model = pretrained_like("BertModel", SMALL)
    inputs = padded("right")
    expected = lb.capture(model, (IDS[1:, :13],))
    report = lb.compare_models(model, expected, inputs)
    assert report and "output.pooler_output" in [row.expected for row in report.layers], report
    assert "different inputs" not in str(report)
    assert lb.compare_models(model, expected, (inputs["input_ids"],)).first == "encoder.layer.0.attention.self"


@cache
def t5():
    settings = {"d_model": 48, "d_kv": 12, "d_ff": 80, "num_layers": 2, "num_heads": 4, "vocab_size": 90}
    return pretrained_like("T5ForConditionalGeneration", settings, decoder_start_token_id=2)


@pytest.mark.parametrize("length", one_in(2, [6, 9]))
def test_an_encoder_and_its_decoder_are_lined_up_apart(length):
    model, source, target = t5(), ONE[:, :length], IDS[1:, :6]

    def compared(port, masked=True):
        def stepwise():
            ids = torch.nn.functional.pad(source, (0, 3))
            known = {"encoder_outputs": port.encoder(ids, attention_mask=ids > 0)}
            known["attention_mask"] = ids > 0 if masked else None
            results = []
            for token in target.split(1, 1):
                past = results[-1].past_key_values if results else None
                results.append(port(**known, decoder_input_ids=token, past_key_values=past))
            return logits(results)

        return lb.compare_models(stepwise, lambda: model(source, decoder_input_ids=target), ())

    report = compared(model)
    assert report and f"at {length + 6} of {length + 9} positions" in report.scope, report
    for name in ("encoder.block.1.layer.0.SelfAttention.v", "decoder.block.1.layer.1.EncDecAttention.k"):
        assert compared(changed(model, [name])).first == name
    assert compared(model, masked=False).first == "decoder.block.0.layer.1.EncDecAttention.o"


def test_an_encoder_and_its_decoder_generate():
    model, source, fault = t5(), IDS[1:, :13], "decoder.block.1.layer.0.SelfAttention.v"
    one_pass = partial(model, source, decoder_input_ids=generate(model, source))
    for port, original, positions in (
        (lambda m: generate(m, **padded("right"), **SCORED), one_pass, 13 + 4),
        (lambda m: generate(m, source), lambda: generate(model, source, use_cache=False), 4),
    ):
        report = lb.compare_models(partial(port, model), original, ())
        assert report and f"at {positions} of" in report.scope, report
        assert lb.compare_models(partial(port, changed(model, [fault])), original, ()).first == fault


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_interleaved_rope_passes_with_its_cache(dtype, monkeypatch):
    port, original, order = copy.deepcopy(llama(dtype)), llama(), torch.arange(12).view(2, 6).T.flatten()
    for block in port.model.layers:
        for product in (block.self_attn.q_proj, block.self_attn.k_proj):
            product.weight.data = product.weight.data.view(-1, 12, 48)[:, order].reshape(-1, 48)

    def rotate(q, k, cos, sin):
        cos, sin = (x[:, None, :, order] for x in (cos, sin))
        return (x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin for x in (q, k))

    def interleaved(ids, spoil=lambda keys: keys):
        with monkeypatch.context() as patch:
            patch.setattr(modeling_llama, "apply_rotary_pos_emb", rotate)
            result = port(ids)
        result.past_key_values.layers[1].keys = spoil(result.past_key_values.layers[1].keys)
        return result

    report = lb.compare_models(interleaved, original, (IDS,))
    assert report and "in another order" in str(report), report
    assert "Func" not in report.table() and str(report).count("model.embed_tokens") == 1
    for spoil in (lambda keys: keys.flip(2), lambda keys: keys * 1.2):
        report = lb.compare_models(lambda ids, spoil=spoil: interleaved(ids, spoil), original, (IDS,))
        assert report.verdict == "fail" and "layers.1" in report.first.replace("[", "."), report


RNG = np.random.default_rng(3)
TABLE, W = RNG.normal(size=(9, 16)).astype(np.float32), (RNG.normal(size=(2, 2, 16, 16)) / 4).astype(np.float32)


def recurrent(ids, sizes, fused=False, wrong_at=None):
    """Two blocks that sum their past, in chunks of these sizes. Each tap is used once in each block."""
    sums, results, start = np.zeros((2, len(ids), 1, 16), np.float32), [], 0
    for size in sizes:
        x = lb.tap("rows" if fused else "embedding", TABLE[ids[:, start : start + size]])
        for block, (u, v) in enumerate(W):
            if fused:
                a, b = np.split(lb.tap("uv", x @ np.hstack([u, v])), 2, -1)
            else:
                a, b = lb.tap("u", x @ u), lb.tap("v", x @ v)
            past = sums[block] + a.cumsum(1)
            sums[block] = past[:, -1:]
            error = (np.arange(start, start + size) == wrong_at)[:, None] * np.float32(block)
            x = lb.tap("mixed" if fused else "block", np.tanh(past / 2) + b + error)
        results.append(x)
        start += size
    return np.concatenate(results, 1)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=6), st.integers(1, 3), st.booleans(), st.randoms())
def test_any_chunks_of_repeating_tokens_hide_no_position(sizes, batch, isolate, random):
    length = sum(sizes)
    ids = np.array([[k, *(random.randrange(3, 6) for _ in range(length - 1))] for k in range(batch)])
    for wrong_at in (None, random.randrange(length)):
        report = lb.compare_models(
            lambda ids, at=wrong_at: recurrent(ids, sizes, True, at),
            lambda ids: recurrent(ids, [length]),
            (ids,),
            isolate=isolate,
        )
        assert report.differing == (() if wrong_at is None else ("block#2",)), report
        assert wrong_at is not None or (report and len(report.layers) == 8), report


def test_a_convolution_without_its_padding_is_no_other_shape():
    padding, none = (torch.nn.Sequential(torch.nn.Conv1d(16, 16, 3, padding=n)).eval() for n in (1, 0))
    none.load_state_dict(padding.state_dict())
    assert lb.compare_models(none, padding, (W[0],)).pattern == "shape"
