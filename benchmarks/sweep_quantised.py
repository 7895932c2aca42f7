"""Counts the verdicts of `compare_models` on quantised forms of pretrained models, right and with planted faults.

Each fault goes into a layer drawn at random, and counts as named only if that layer alone differs.

Usage: sweep_quantised.py MODEL... [--ports PATTERN] [--faults N] [--exporter NAME]; --help lists the rest.
"""

import argparse
import collections
import logging
import random
import re
import sys
import tempfile
import time
import warnings
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from matplotlib.cbook import get_sample_data
from PIL import Image

import lastbit as lb

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from models import quantised_graphs as graphs
from models import quantised_ports as ports
from models.exports import to_onnx

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "resnet": "microsoft/resnet-18",
    "dinov2": "facebook/dinov2-small",
    "distilbert": "distilbert/distilbert-base-uncased",
}
PUBLISHED = {"minilm": "Xenova/all-MiniLM-L6-v2"}
# Blocks need MatMul nodes. Quantising every value gives a causal mask an infinite scale, so that port is not right.
UNFIT = {"resnet": "bits", "distilgpt2": "bits|static$", "smollm2": "static$"}
TOKENS, PIXELS, CALIBRATIONS = 32, 112, 8
PRODUCTS = ("Linear", "Conv1D", "Conv2d")


def texts(name, rng):
    """Passages of Python's manual."""
    tokenizer, words = hf.AutoTokenizer.from_pretrained(name), " ".join(topics.values()).split()
    while True:
        passages = [" ".join(words[start : start + TOKENS]) for start in rng.sample(range(len(words) - TOKENS), 2)]
        yield dict(tokenizer(passages, truncation=True, max_length=TOKENS, return_tensors="pt"))


def images(rng):
    """Parts of a photograph."""
    photo = Image.open(get_sample_data("grace_hopper.jpg"))
    while True:
        left, top = rng.randrange(200), rng.randrange(200)
        part = np.asarray(photo.crop((left, top, left + 300, top + 300)).resize((PIXELS, PIXELS)), np.float32)
        yield {"pixel_values": torch.from_numpy((part / 255 - 0.45) / 0.225).permute(2, 0, 1)[None].contiguous()}


class Positional(torch.nn.Module):
    """What the exporter takes."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *arrays):
        return self.model(**dict(zip(self.names, arrays, strict=True))).last_hidden_state


class Subject:
    """A model, inputs to compare it on, and others to calibrate it on."""

    def __init__(self, name, seed, exporter, folder):
        self.name, self.exporter, self.folder = name, exporter, folder
        self.model = hf.AutoModel.from_pretrained(MODELS[name], dtype=torch.float32).eval()
        self.model.config.use_cache = False
        takes_text = self.model.main_input_name == "input_ids"
        generators = random.Random(seed), random.Random("calibration")
        own, others = (texts(MODELS[name], rng) if takes_text else images(rng) for rng in generators)
        self.inputs = next(own)
        self.feeds = [{key: x.numpy() for key, x in next(others).items()} for _ in range(CALIBRATIONS)]

    @cached_property
    def products(self):
        """The names of the layers with weights, in the order in which they run."""
        names, layers = [], [x for x in self.model.named_modules() if type(x[1]).__name__ in PRODUCTS]
        hooks = [layer.register_forward_hook(lambda *_, name=name: names.append(name)) for name, layer in layers]
        self.model(**self.inputs)
        for hook in hooks:
            hook.remove()
        return names

    @cached_property
    def graph(self):
        path, names = self.folder / f"{self.name} {self.exporter}.onnx", list(self.inputs)
        if not path.exists():
            model = Positional(self.model, names).eval()
            to_onnx(model, self.inputs, path, self.exporter, output_names=["last_hidden_state"], external_data=False)
        return path

    def weights_in(self, path):
        """The graph's name for the weight of each product."""
        graph = onnx.load(path).graph
        stored = {x.name for x in graph.initializer}
        nodes = [x for x in graph.node if x.op_type in graphs.PRODUCTS and x.input[1] in stored]
        return {name: node.input[1] for name, node in zip(self.products, nodes, strict=False)}


class Sweep:
    def __init__(self, subject, options):
        self.subject, self.options, self.counts = subject, options, collections.Counter()
        self.rng = random.Random(options.seed)

    def compare(self, name, port, precision, fault=None, layer=None):
        start = time.process_time()
        report = lb.compare_models(port, self.subject.model, self.subject.inputs, precision=precision)
        seconds = time.process_time() - start
        if fault is None:
            outcome = "right passes" if report else "FALSE ALARM"
        else:
            outcome = "MISSED" if report else "named" if self.is_named(report, layer) else "MISPLACED"
        self.counts[outcome] += 1
        if fault is None or outcome != "named":
            rows = [row for row in report.layers if row.expected == layer] or report.layers
            row = max(rows, key=lambda row: row.excess)
            where = f", {fault} in {layer}" if fault else ""
            print(f"{name}{where}: {outcome}, {row.excess:.2f} of the limit at {row.expected}, {seconds:.1f} s", end="")
            print(f"; {len(report.differing)} differ: {report.differing[:3]}" if report.differing else "", flush=True)
        if self.options.reports and outcome.isupper():
            print(report)

    @staticmethod
    def is_named(report, layer):
        """A graph folds a batch norm into its convolution, so the two are named by the module that has both."""
        names = (layer, layer.replace(".convolution", ".normalization"), layer.removesuffix(".convolution"))
        return report.verdict == "fail" and len(report.differing) == 1 and report.first in names

    def drawn(self, faults_of):
        """Some kinds of fault, each with a layer that can have it."""
        kinds = list(dict.fromkeys(fault for faults in faults_of.values() for fault in faults))
        for fault in self.rng.sample(kinds, min(len(kinds), self.options.faults)):
            yield fault, self.rng.choice([layer for layer, faults in faults_of.items() if fault in faults])

    def torch_port(self, name, kind):
        port = kind.of(self.subject.model)
        self.compare(name, port, kind.precision)
        layers = ports.linears(port)
        for fault, layer in self.drawn({name: ports.faults_for(x.weight) for name, x in layers.items()}):
            with ports.planted(layers[layer], fault):
                self.compare(name, port, kind.precision, fault, layer)

    def graph(self, name, path, precision, source):
        self.compare(name, path, precision)
        port = onnx.load(path)
        faults = {layer: graphs.faults_for(port, weight) for layer, weight in self.subject.weights_in(source).items()}
        for fault, layer in self.drawn(faults):
            self.compare(name, graphs.changed(port, *faults[layer][fault]), precision, fault, layer)

    def run(self):
        subject, is_wanted = self.subject, re.compile(self.options.ports).search
        for name, kind in ports.PORTS.items():
            if ports.linears(subject.model) and is_wanted(f"torch {name}"):
                self.torch_port(f"torch {name}", kind)
        for name, kind in graphs.QUANTISERS.items():
            if is_wanted(f"onnx {name}") and not re.search(UNFIT.get(subject.name, "^$"), name):
                path = subject.folder / f"{subject.graph.stem} {name}.onnx"
                if not path.exists():
                    kind.write(subject.graph, path, subject.feeds)
                self.graph(f"onnx {name}", path, kind.precision, subject.graph)
        if subject.name in PUBLISHED and is_wanted("published"):
            source, path = (hf_hub_download(PUBLISHED[subject.name], f"onnx/model{x}.onnx") for x in ("", "_quantized"))
            self.graph("published", path, "int8", source)
        print(subject.name, dict(sorted(self.counts.items())), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--ports", default="", help="a pattern for the names of the quantisations")
    parser.add_argument("--faults", type=int, default=3, help="for each quantisation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--exporter", choices=("dynamo", "TorchScript"), default="dynamo")
    parser.add_argument("--keep", type=Path, help="a folder for the graphs, which later runs use again")
    parser.add_argument("--reports", action="store_true", help="print each report that is not the ideal one")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in options.models:
            Sweep(Subject(name, options.seed, options.exporter, options.keep or Path(folder)), options).run()


if __name__ == "__main__":
    main()
