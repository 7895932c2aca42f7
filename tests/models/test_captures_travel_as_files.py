import base64
import json
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import lastbit as lb
from lastbit._cli import diff as diff_command
from lastbit._cli import diff_captures
from lastbit._tools.checkpoints.errors import UserError
from lastbit._tools.checkpoints.selection import Filter

STORED = Path(__file__).with_name("capture_v1.safetensors")
X = np.cos(np.arange(96, dtype=np.float32) ** 2).reshape(8, 12)
W = np.sin(np.arange(144, dtype=np.float32) ** 2).reshape(12, 12) / 3


def model(x, scale=1.0, steps=3, name="step"):
    for step in range(steps):
        x = lb.tap(name, np.tanh(x @ W) * np.float32(scale if step == 1 else 1) + np.roll(x, 1))
    return {"y": lb.tap("same", x), "sign": x > 0}


@pytest.fixture
def files(tmp_path):
    def save(file, **options):
        lb.capture(lambda x: model(x, **options), (X,)).save(path := tmp_path / file)
        return path

    return save


def diff(a, b, selection=None, show_all=False, as_json=False, html=None):
    return diff_captures.run(a, b, selection or Filter(), show_all, as_json, html)


def test_a_file_gives_the_report_of_the_model_itself(files):
    for scale in (1.0, 1.001):
        live = lb.compare_models(lambda x, scale=scale: model(x, scale), model, (X,))
        assert live.first == (None if scale == 1 else "step#2")
        assert lb.compare_models(files("b", scale=scale), str(files("a"))) == live
        assert lb.compare_models(files("b", scale=scale), model, (X,)) == live


def test_the_safetensors_library_reads_it(files):
    activations = lb.capture(model, (X,)).activations
    assert list(activations) == ["step", "step#2", "step#3", "same", "output.y", "output.sign"]
    assert np.array_equal(activations["output.y"], model(X)["y"]) and not activations["step"].flags.writeable
    with safe_open(files("a"), "numpy") as file:
        assert json.loads(file.metadata()["lastbit.capture"])["version"] == 1
        assert all(np.array_equal(file.get_tensor(name), activations[name]) for name in ("step#2", "output.sign"))
        assert "same" not in file.keys()  # noqa: SIM118


def test_version_1_keeps_opening():
    """`lb.capture(model, (X,)).save` wrote the file."""
    assert lb.compare_models(model, STORED, (X,))
    assert lb.compare_models(lambda x: model(x, 1.0001), STORED, (X,)).first == "step#2"


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e5m2, np.complex128, np.uint8])
def test_each_dtype_comes_back(dtype, tmp_path):
    def cast(x):
        return lb.tap("__metadata__", abs(9 * x).astype(dtype)), x.sum()

    lb.capture(cast, (X,)).save(tmp_path / "a")
    report = lb.compare_models(cast, tmp_path / "a", (X,))
    assert [row.difference for row in report.layers] == [0, 0, 0]


def test_other_inputs_are_pointed_out(files):
    assert "different inputs" in str(lb.compare_models(model, files("a"), (2 * X,)))


def test_the_command_names_the_first_layer(files, capsys):
    a, b = files("a", steps=60), files("b", steps=60, scale=1.01)
    assert diff(a, a) == 0 and capsys.readouterr().out.startswith("Match. Compared 60 layers and 2 outputs")
    assert diff(a, b) == 1
    short = capsys.readouterr().out
    assert "The first to differ is step#2." in short.splitlines()[0] and "--all" in short and "step#30 " not in short
    assert diff(a, b, show_all=True) == 1 and "step#30 " in capsys.readouterr().out


def test_a_tolerance_lists_layers_in_their_order_and_nothing_else(tmp_path, capsys):
    def nudged(x, ulps):
        x = lb.tap("z", x @ W)
        y = (x @ W).view(np.int32)
        y[0, 0] += ulps
        return lb.tap("a", np.sin(1000 * lb.tap("y", y.view(np.float32)))) @ W

    a, b = tmp_path / "a", tmp_path / "b"
    for ulps, path in enumerate((a, b)):
        lb.capture(lambda x, ulps=ulps: nudged(x, ulps), (X,)).save(path)
    assert diff_command.run(a, b, {"max_ulps": 0}, Filter(), False, None) == 1
    out = capsys.readouterr().out
    assert "The first to differ is y." in out.splitlines()[0] and "noise" not in out and "Not compared" not in out
    assert diff_command.run(a, b, {"max_ulps": 0}, Filter(), True, None) == 1
    assert [row["name"] for row in json.loads(capsys.readouterr().out)["tensors"]] == ["y", "a", "output", "z"]


def test_json_is_strict(files, capsys):
    assert diff(files("a"), files("b", scale=np.nan), as_json=True) == 1
    found = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [found[key] for key in ("version", "match", "verdict", "first")] == [1, False, "fail", "step#2"]
    assert [row["difference"] for row in found["layers"][:2]] == [0, "Infinity"]


def test_a_filter_names_what_it_left_out(files, capsys):
    a, b = files("a"), files("b", scale=1.01)
    assert diff(a, b, Filter(include=["step"])) == 0
    assert "Not compared: step#2, step#3" in capsys.readouterr().out
    assert diff(a, b, Filter(exclude=["step#2"])) == 1 and "first to differ is step#3" in capsys.readouterr().out
    with pytest.raises(UserError, match="leave no layer"):
        diff(a, b, Filter(include=["nothing"]))


def test_the_page_plots_the_divergence_and_keeps_names_as_text(files, tmp_path, capsys):
    name = "<script>[red]\x1b"
    diff(files("a", name=name), files("b", name=name, scale=1.01), html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;[red]\\x1b#2" in page and "\x1b" not in capsys.readouterr().out
    drawing = base64.b64decode(re.search(r'base64,([^"]+)', page)[1]).decode()
    assert "Divergence by layer" in drawing and "what rounding explains" in drawing


def test_other_files_are_told_apart_or_refused(files, tmp_path):
    good, plain, empty = files("a"), tmp_path / "plain", tmp_path / "empty"
    save_file({"x": X}, plain)
    empty.touch()
    assert diff_captures.are_captures(good, good)
    assert not any(diff_captures.are_captures(good, other) for other in (plain, empty, tmp_path, tmp_path / "none"))
    with pytest.raises(ValueError, match="not a capture"):
        lb.compare_models(plain, good)
    data = good.read_bytes()
    for damaged, words in (
        (data[:-9], "truncated or damaged"),
        (data.replace(b'version\\": 1', b'version\\": 2'), "version 2, not 1; upgrade"),
        (data.replace(b"float32", b"float31"), "damaged capture"),
    ):
        plain.write_bytes(damaged)
        with pytest.raises(UserError, match=words):
            diff(good, plain)
    with pytest.raises(OSError, match="does not exist"):
        lb.capture(model, (X,)).save(tmp_path / "missing" / "a")
