"""Models of many kinds pass in each exported form, and a fault in them is named at its layer."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
import transformers
from models.exports import IDS, built, optimised, to_onnx, with_wrong_weights, without_names, wrapped
from sampling import LONG

import lastbit as lb

WRONG = {
    "BERT": ["embeddings.position_embeddings", "encoder.layer.1.attention.self.key"],
    "GPT-2": ["transformer.wpe", "transformer.h.1.mlp.c_fc"],
    "Llama": ["model.layers.0.post_attention_layernorm", "model.layers.1.self_attn.q_proj"],
    "T5": [
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
        "decoder.block.1.layer.1.EncDecAttention.k",
    ],
    "ViT": ["layers.0.attention.v_proj", "layers.1.layernorm_after"],
    "ResNet": ["resnet.embedder.embedder.normalization", "classifier.1"],
    "ConvNeXt": ["encoder.stages.0.layers.1.dwconv", "encoder.stages.1.layers.0.pwconv2"],
    "Whisper": ["conv2", "layers.1.fc1"],
    "torch's encoder": ["layers.0.self_attn", "layers.1.norm2"],
    "LSTM": ["lstm", "head"],
}
QUICK = [("GPT-2", "TorchScript"), ("ViT", "TorchScript")]
EVERY = [(name, exporter) for name in WRONG for exporter in ("TorchScript", "dynamo", "torch.export")]
EVERY.remove(("T5", "dynamo"))  # torch can't convert it


def check(port, model, inputs, wrong):
    """The original is given the fault, which spares another export."""
    given = tuple(inputs.values())
    report = lb.compare_models(port, lb.capture(model, inputs), given, isolate=True)
    assert report and "positions" not in report.scope, report
    faulty = lb.capture(with_wrong_weights(model, *wrong), inputs)
    assert lb.compare_models(port, faulty, given).first == wrong[0]
    assert lb.compare_models(port, faulty, given, isolate=True).differing == tuple(wrong)


@pytest.mark.parametrize(("name", "exporter"), EVERY if LONG else QUICK)
def test_model(name, exporter, tmp_path):
    model, inputs = built(name)
    if exporter == "torch.export":
        check(torch.export.export(wrapped(model, inputs), tuple(inputs.values())), model, inputs, WRONG[name])
        return
    path = to_onnx(wrapped(model, inputs), inputs, tmp_path / "model.onnx", exporter)
    check(path, model, inputs, WRONG[name])
    for other_form in (without_names(path), optimised(path, "ALL")):
        check(other_form, model, inputs, WRONG[name][1:])


class Step(torch.nn.Module):
    """A decoder whose cache goes in and out as tensors, as Optimum exports one."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = self.model(ids, past_key_values=cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def test_a_decoder_with_a_cache(tmp_path):
    model, wrong = built("Llama")[0], "model.layers.1.mlp.up_proj"
    with torch.no_grad():
        cache = model(IDS[:, :8]).past_key_values
    past = {
        f"past_key_values.{k}.{part}": x
        for k, layer in enumerate(cache.layers)
        for part, x in (("key", layer.keys), ("value", layer.values))
    }
    axes = {name: {0: "batch", 2: "past"} for name in past} | {"input_ids": {0: "batch", 1: "length"}}
    inputs = {"input_ids": IDS[:, 8:]} | past
    path = to_onnx(Step(model).eval(), inputs, tmp_path / "step.onnx", "TorchScript", dynamic_axes=axes)
    session = ort.InferenceSession(path)

    def decode(input_ids):
        own, steps = [np.zeros((2, 2, 0, 8), np.float32)] * len(past), []
        for ids in np.split(input_ids.numpy(), [9, 10, 11], axis=1):
            logits, *own = session.run(None, dict(zip(inputs, [ids, *own], strict=True)))
            steps.append(logits)
        return np.concatenate(steps, 1)

    whole, step = {"input_ids": IDS}, {"input_ids": IDS[:, 8:], "past_key_values": cache}
    for port, given in ((path, whole), (path, step), (decode, whole)):
        assert (report := lb.compare_models(port, model, given)), report
        assert (report := lb.compare_models(port, with_wrong_weights(model, wrong), given)).first == wrong, report
