"""Small models of many kinds, each exporter's form of them, and faults to plant in them."""

import copy
import io
import warnings
from contextlib import redirect_stdout

import onnx
import onnxruntime as ort
import torch
import transformers
from models.case import seeded
from torch import nn

from lastbit._tree import leaves


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(16), nn.Linear(16, 40), nn.GELU(), nn.Linear(40, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 16), nn.Linear(16, 6)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.lstm = nn.Linear(8, 12), nn.LSTM(12, 16, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(32, 10, batch_first=True), nn.Linear(10, 4)

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.inner(x))[0])[0])


def _library(kind, **settings):
    def build():
        model = getattr(transformers, kind)
        return model(model.config_class(initializer_range=0.1, **settings))

    return build


IDS = torch.randint(3, 30, (2, 12), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": IDS, "attention_mask": (torch.arange(12) < torch.tensor([[12], [8]])).long()}
IMAGE = {"pixel_values": randn(2, 3, 32, 32)}
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_WORDS = _SMALL | {"vocab_size": 30}
_SPEECH = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48, "num_mel_bins": 8}
_SPEECH |= {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "max_source_positions": 10}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": 30}
_STAGES = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}

# How to build each model, and its inputs by name.
MODELS = {
    "BERT": (_library("BertModel", **_WORDS), TEXT),
    "GPT-2": (_library("GPT2LMHeadModel", n_embd=32, n_layer=2, n_head=4, vocab_size=30), {"input_ids": IDS}),
    "Llama": (_library("LlamaForCausalLM", **_WORDS, num_key_value_heads=2), TEXT),
    "T5": (_library("T5ForConditionalGeneration", **_T5), TEXT | {"decoder_input_ids": IDS[:, :5]}),
    "ViT": (_library("ViTModel", **_SMALL, image_size=32, patch_size=8), IMAGE),
    "ResNet": (_library("ResNetForImageClassification", **_STAGES, layer_type="basic", num_labels=7), IMAGE),
    "ConvNeXt": (_library("ConvNextModel", **_STAGES, num_stages=2, layer_scale_init_value=0.5), IMAGE),
    "Whisper": (lambda: _library("WhisperModel", **_SPEECH)().encoder, {"input_features": randn(2, 8, 20)}),
    "torch's encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 2),
        {"src": randn(2, 9, 32)},
    ),
    "LSTM": (Recurrent, {"x": randn(2, 7, 8)}),
}


def built(name):
    build, inputs = MODELS[name]
    return seeded(build), inputs


class _Flat(nn.Module):
    """An exporter needs plain tensors. So a user wraps the model, and its layers' names gain a prefix."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args):
        result = self.model(**dict(zip(self.names, args, strict=True)))
        return tuple(_tensors(result))


def _tensors(result):
    for _, x in leaves(result):
        if isinstance(x, torch.Tensor):
            yield x
        for layer in getattr(x, "layers", ()):
            yield from (layer.keys, layer.values)


def wrapped(model, inputs):
    return _Flat(model, list(inputs)).eval()


def to_onnx(model, inputs, path, exporter, **options):
    """`exporter` is "dynamo" or "TorchScript"."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        arguments = tuple(inputs.values())
        torch.onnx.export(model, arguments, path, dynamo=exporter == "dynamo", input_names=list(inputs), **options)
    if exporter == "dynamo" and not options.get("external_data", True):
        graph = onnx.load(path)
        graph.graph.ClearField("value_info")  # ONNX Runtime's quantiser trips over the shapes of Gemm's weights
        onnx.save(graph, path)
    return path


def without_names(path):
    """As many converters leave a graph."""
    model = onnx.load(path)
    outputs = {"", *(x.name for x in model.graph.output)}
    inner = [name for node in model.graph.node for name in node.output if name not in outputs]
    new = {name: f"v{k}" for k, name in enumerate(inner)}
    for node in model.graph.node:
        for field in ("name", "metadata_props"):
            node.ClearField(field)
        for names in (node.input, node.output):
            names[:] = [new.get(name, name) for name in names]
    model.graph.ClearField("value_info")
    return model


def optimised(path, level):
    """The graph that the runtime makes, with its fused operators."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.{level}.onnx", 3
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    ort.InferenceSession(path, options)
    return options.optimized_model_filepath


def with_wrong_weights(model, *names):
    """A copy, in which each weight of these layers is about 2% off."""
    wrong = copy.deepcopy(model)
    for name in names:
        for weight in wrong.get_submodule(name).parameters(recurse=False):
            weight.data *= 1 + 0.02 * randn(*weight.shape)
    return wrong
