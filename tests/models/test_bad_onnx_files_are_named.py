"""A damaged or unsupported ONNX file, or a wrong input, gets an error that names the cause."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from sampling import one_in

import lastbit as lb

RNG = np.random.default_rng(0)
WEIGHT, X = RNG.normal(size=(12, 12)).astype(np.float32), RNG.normal(size=(3, 12)).astype(np.float32)
INPUTS = {"x": X, "rows": np.array([2, 0])}
TEXT = """
<ir_version: 10, opset_import: ["": 18, "vendor": 1]>
small (float[batch, 12] x, int64[count] rows) => (float[count, 12] y) {
    product = MatMul (x, weight)
    picked = Gather (product, rows)
    y = Tanh (picked)
}
"""


def original(x, rows):
    return np.tanh(lb.tap("product", x @ WEIGHT)[rows])


def graph(text=TEXT):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "weight"))
    return model


@pytest.fixture
def path(tmp_path):
    """A model with its weights in weights.bin."""
    path = tmp_path / "model.onnx"
    onnx.save(graph(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def refused(model, error, words, inputs=INPUTS):
    expected = lb.capture(original, INPUTS)
    calls = lambda: lb.capture(model, inputs), lambda: lb.compare_models(model, expected, inputs)
    for call in (*calls, lambda: lb.compare_models(expected, model, inputs)):
        with pytest.raises(error, match=words):
            call()


def test_the_whole_file_is_read_from_any_folder_and_under_any_name(path, monkeypatch):
    assert lb.compare_models(path, original, INPUTS)
    monkeypatch.chdir(path.parent)
    assert lb.compare_models(path.rename("download").name, original, INPUTS)


WHOLE = graph().SerializeToString()
CONTENTS = {
    "empty": (b"", "is empty"),
    "cut in its weights": (WHOLE[:-200], "cut short"),
    "a web page": (b"<!DOCTYPE html><html>Not found</html>", "no ONNX model"),
    "zeros": (bytes(4096), "no ONNX model"),
    "a checkpoint": (b"PK\x03\x04" + RNG.bytes(500), "no ONNX model"),
    "a pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    "the runtime's format": (b"\x14\0\0\0ORTM" + bytes(40), r"\.ort format"),
    "an operator of a vendor's": (graph(TEXT.replace("Tanh", "vendor.Swirl")), "Swirl.*register its library"),
    "an unknown operator": (graph(TEXT.replace("Tanh", "Swirl")), "Swirl.*opset that has this operator"),
    "a future opset": (graph(TEXT.replace("18", "99")), "99.*upgrade onnxruntime"),
    "a future version": (graph(TEXT.replace("version: 10", "version: 99")), "IR version.*upgrade onnxruntime"),
    "a value that nothing makes": (graph(TEXT.replace("(picked)", "(lost)")), "lost"),
    "no kernel": (
        graph(
            TEXT.replace("y = Tanh (picked)", "w = Cast <to = 16> (picked) t = Tan (w) y = Cast <to = 1> (t)").replace(
                "18", "22"
            )
        ),
        "Tan",
    ),
}


@pytest.mark.parametrize("case", CONTENTS)
def test_contents(case, path, capfd):
    contents, words = CONTENTS[case]
    path.write_bytes(contents if isinstance(contents, bytes) else contents.SerializeToString())
    refused(path, ValueError, f"model.onnx.*{words}")
    assert capfd.readouterr() == ("", "")


def test_a_file_cut_at_any_byte(path):
    whole = graph()
    del whole.opset_import[1]
    data = whole.SerializeToString()
    for length in one_in(7, range(1, len(data))):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="cut short"):
            lb.capture(path, INPUTS)


def test_a_changed_byte_gives_a_report_or_an_error_that_names_the_model(path):
    expected, outcomes = lb.capture(original, INPUTS), set()
    start = WHOLE.index(WEIGHT.tobytes())
    for place in one_in(5, [*range(start), *range(start + WEIGHT.nbytes, len(WHOLE))]):
        for change in (0x01, 0x80):
            path.write_bytes(WHOLE[:place] + bytes([WHOLE[place] ^ change]) + WHOLE[place + 1 :])
            try:
                outcomes.add(lb.compare_models(path, expected, INPUTS).verdict)
            except ValueError as error:
                assert "model.onnx" in str(error) or "ONNX" in str(error), (place, error)
                outcomes.add("refused")
    assert {"pass", "refused"} <= outcomes


def test_missing_files(path):
    refused(path.with_name("other.onnx"), FileNotFoundError, "other.onnx does not exist")
    (folder := path.with_name("folder.onnx")).mkdir()
    refused(folder, FileNotFoundError, "is a folder")
    refused(path.parent, ValueError, "is a folder; pass the .onnx")


def test_external_data(path):
    weights = path.with_name("weights.bin")
    refused(
        onnx.load(path, load_external_data=False), ValueError, "keeps its weights in weights.bin.*use the model's path"
    )
    weights.write_bytes(weights.read_bytes()[:-1])
    refused(path, ValueError, "weights.bin, the external data of .* is cut short")
    weights.write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    refused(path, ValueError, "weights.bin is a Git LFS pointer")
    weights.unlink()
    refused(path, FileNotFoundError, "keeps its weights in weights.bin, which is missing")


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"x": X}, r"also needs rows \[count\]"),
        ({"x": X, "row": INPUTS["rows"]}, "also needs rows .* has x, row"),
        ((X, INPUTS["rows"], X), "takes 2 inputs .* got 3"),
        ((X[:, :5], INPUTS["rows"]), r"takes x \[batch, 12\], but got the shape \[3, 5\]"),
        ((X, X[0]), "takes rows as int64, which can't hold the float32"),
        ((X, np.array([7])), "can't run the model on these inputs.*out of data bounds"),
        ({"x": "some text", "rows": INPUTS["rows"]}, "takes x"),
    ],
)
def test_wrong_inputs(path, inputs, words, capfd):
    refused(path, ValueError, words, inputs)
    assert capfd.readouterr() == ("", "")
    refused(ort.InferenceSession(path), ValueError, words, inputs)


@pytest.mark.parametrize("library", ["onnx", "onnxruntime"])
def test_without_the_extra(path, library):
    code = f"import sys; sys.modules[{library!r}] = None; import lastbit; lastbit.capture({str(path)!r}, ())"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: lastbit needs {library} ") and "`onnx` extra" in error
