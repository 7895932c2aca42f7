"""Checks three ONNX forms of all-MiniLM-L6-v2 against transformers, and then finds faults planted in each.

python examples/port_minilm_to_onnx.py

They are the public port Xenova/all-MiniLM-L6-v2, torch's export of the model, and ONNX Runtime's int8 form of the port.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnx
import torch
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel, AutoTokenizer

import lastbit as lb

NAME, PORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
TEXT = (
    "The river rose through the night, and by morning the lower fields were under water. Nobody in the village could "
    "remember a wetter spring, though the miller's books told of one in 1894, when the bridge was carried away. "
)
PRECISIONS = {"public port": None, "export": None, "int8": "int8"}


class Fault(NamedTuple):
    """It changes the first such operator in this module of the original."""

    module: str
    op: str
    change: Callable[[onnx.GraphProto, onnx.NodeProto], None]


def constant(place, wrong):
    """Applies `wrong` to the constant at this place among an operator's inputs."""

    def change(graph, node):
        constants = {x.name: x for x in graph.initializer}
        constants |= {x.output[0]: x.attribute[0].t for x in graph.node if x.op_type == "Constant"}
        right = numpy_helper.to_array(constants[node.input[place]])
        node.input[place] = "planted"
        graph.initializer.append(numpy_helper.from_array(wrong(right).astype(right.dtype), "planted"))

    return change


def setting(name, value):
    def change(_, node):
        next(x for x in node.attribute if x.name == name).CopyFrom(onnx.helper.make_attribute(name, value))

    return change


BLOCK = "encoder.layer.3"
FAULTS = {
    "public port": {
        "epsilon of 1e-5": Fault(f"{BLOCK}.output.LayerNorm", "Add", constant(1, lambda x: x + 1e-5)),
        "weight transposed": Fault(f"{BLOCK}.attention.self.key", "MatMul", constant(1, lambda x: x.T)),
        "attention scale 1% off": Fault(f"{BLOCK}.attention.self", "Div", constant(1, lambda x: x * 1.01)),
        "bias left out": Fault(f"{BLOCK}.output.dense", "Add", constant(0, lambda x: x * 0)),
        "positions from 1": Fault("embeddings.position_embeddings", "Gather", constant(0, lambda x: x[1:])),
    },
    "export": {
        "GELU by tanh": Fault(f"{BLOCK}.intermediate.intermediate_act_fn", "Gelu", setting("approximate", "tanh")),
        "epsilon of 1e-5": Fault(f"{BLOCK}.output.LayerNorm", "LayerNormalization", setting("epsilon", 1e-5)),
        "softmax over the queries": Fault(f"{BLOCK}.attention.self", "Softmax", setting("axis", 2)),
    },
    "int8": {
        "a scale 10% off": Fault(f"{BLOCK}.intermediate.dense", "Mul", constant(1, lambda x: x * 1.1)),
        "a zero point 4 off": Fault(f"{BLOCK}.output.dense", "MatMulInteger", constant(3, lambda x: x + 4)),
    },
}


def module_of(node):
    """torch's exporter records it beside the node. The older one, which made the public port, put it in the name."""
    recorded = {entry.key: entry.value for entry in node.metadata_props}.get("pkg.torch.onnx.name_scopes")
    return recorded.split("'")[-4] if recorded else node.name.rpartition("/")[0].strip("/").replace("/", ".")


def planted(path, fault):
    model = onnx.load(path)
    node = next(x for x in model.graph.node if x.op_type == fault.op and module_of(x) == fault.module)
    fault.change(model.graph, node)
    return model


def load():
    """The original, the public port's path, and their inputs: two texts, of which one is padded to 128 tokens."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer([TEXT * 3, TEXT], padding=True, truncation=True, max_length=128, return_tensors="pt")
    return AutoModel.from_pretrained(NAME).eval(), Path(hf_hub_download(PORT, "onnx/model.onnx")), dict(inputs)


def forms(original, public, inputs, folder):
    """The path of each ONNX model."""
    torch.onnx.export(original, (), folder / "export.onnx", kwargs=inputs, verbose=False)
    quantize_dynamic(public, folder / "int8.onnx")
    return {"public port": public, "export": folder / "export.onnx", "int8": folder / "int8.onnx"}


if __name__ == "__main__":
    original, public, inputs = load()
    with tempfile.TemporaryDirectory() as folder:
        for form, path in forms(original, public, inputs, Path(folder)).items():
            report = lb.compare_models(path, original, inputs, precision=PRECISIONS[form])
            print(f"\n{form}: {report.verdict} ({report.scope})")
            for name, fault in FAULTS[form].items():
                report = lb.compare_models(planted(path, fault), original, inputs, precision=PRECISIONS[form])
                print(f"  {name:26}{report.verdict:6}{report.first or '':52}{report.hint or ''}")
