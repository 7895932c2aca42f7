import json
from dataclasses import dataclass

import numpy as np
import pytest
from typer.testing import CliRunner

from lastbit._cli import app
from lastbit._tools.checkpoints.formats.torch import unmap_all


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    def refusal(self):
        """The one line of a refusal."""
        assert (self.status, self.out) == (2, "")
        (line,) = self.err.splitlines()
        return line


@pytest.fixture
def lastbit(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        unmap_all()  # as the end of its process would
        return Outcome(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def save(tmp_path):
    """Writes arrays with the safetensors library, and returns the file's path."""
    from safetensors.numpy import save_file

    def write(name, tensors, metadata=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({key: np.array(value, order="C") for key, value in tensors.items()}, path, metadata)
        return path

    return write


@pytest.fixture
def weights():
    rng = np.random.default_rng(0)
    return {
        "embed.weight": rng.standard_normal((6, 5), np.float32),
        "layer.weight": rng.standard_normal((2, 3, 4), np.float32),
        "layer.scale": np.array(0.3, np.float32),
        "layer.empty": np.zeros((0, 3), np.float32),
        "steps": np.array([2**62 + 1, -7]),
        "mask": np.array([True, False]),
    }


@pytest.fixture
def sharded(save, weights, tmp_path):
    """A Hugging Face folder that holds `weights` in two shards."""
    names = list(weights)
    files = {"model-00001-of-00002.safetensors": names[1::2], "model-00002-of-00002.safetensors": names[::2]}
    for file, keys in files.items():
        save(f"hub/{file}", {key: weights[key] for key in keys}, {"format": "pt"})
    index = {"metadata": {"total_size": 1}, "weight_map": {key: file for file, keys in files.items() for key in keys}}
    (tmp_path / "hub/model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "hub/config.json").write_text('{"torch_dtype": "float32", "layers": 1}')
    return tmp_path / "hub"


@pytest.fixture
def traces(tmp_path):
    """The files of two Adam runs that add epsilon in different places."""
    from lastbit import optim

    rng = np.random.default_rng(0)
    start, gradients = rng.standard_normal(20, np.float32), rng.standard_normal((30, 20), np.float32) / 100
    paths = [tmp_path / "torch.json", tmp_path / "keras3.json"]
    for path in paths:
        optim.record(optim.Adam(0.01, epsilon=1e-4, dialect=path.stem), start, gradients).save(path)
    return paths
