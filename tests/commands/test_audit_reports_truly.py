"""`lastbit audit` shows the frameworks' known faults, and would show lastbit's."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import lastbit as lb
from lastbit._cli.audit import _show_labels
from lastbit._tools.audit import Audit, implementations
from lastbit._tools.audit.implementations import compute

SECTIONS = ["reductions", "growth", "order", "edges", "products", "casts"]


def only(*sections):
    return [word for name in sections for word in ("--section", name)]


def row(report, section, **labels):
    (found,) = [row for row in report["sections"][section]["rows"] if labels.items() <= row.items()]
    return found


def test_numpy_alone(lastbit):
    outcome = lastbit("audit", "--framework", "numpy", "--json", *only(*SECTIONS))
    report = outcome.json
    assert (outcome.status, report["notes"], list(report["sections"])) == (0, [], SECTIONS)
    assert report["frameworks"] == {"numpy": np.__version__}
    for section in report["sections"].values():
        assert all(row["lastbit"]["ok"] for row in section["rows"])
        assert section["findings"] and all("Call lastbit." in finding["instead"] for finding in section["findings"])
    reductions = report["sections"]["reductions"]["rows"]
    assert len(reductions) == 4 * (4 * 3 + 2) and all(row["lastbit"]["value"] <= 0.5 for row in reductions)
    assert row(report, "reductions", operation="sum", dtype="float32", axis="0")["numpy"]["value"] > 4
    assert row(report, "reductions", operation="norm", dtype="bfloat16", axis="0")["numpy"]["text"] == "0.00*"
    assert row(report, "order", dtype="float32", change="stored transposed")["numpy"]["value"] > 0.5
    assert row(report, "edges", input="[1e8, 1, -1e8]")["numpy"] == {"text": "0", "value": 0, "ok": False}


def test_known_faults_of_casts(lastbit):
    report = lastbit("audit", "--json", *only("casts")).json
    twice = row(report, "casts", cast="float64 to bfloat16", input="near ties")
    assert [twice[name]["text"] for name in ("torch", "jax", "tensorflow", "lastbit")] == ["twice"] * 3 + ["right"]
    overflow = row(report, "casts", cast="float32 to float8_e4m3fn", input="465")
    assert [overflow[name]["value"] for name in ("numpy", "torch", "lastbit")] == ["NaN", 448, "NaN"]


def test_functions(lastbit):
    outcome = lastbit("audit", "--framework", "numpy", "--framework", "torch", "--json", *only("functions"))
    section = outcome.json["sections"]["functions"]
    assert outcome.status == 0 and len(section["rows"]) == 14 * 4
    assert all(row["lastbit"]["ok"] and 0.2 < row["lastbit"]["value"] <= 0.5 for row in section["rows"])
    assert all(row["torch"]["value"] < 1000 for row in section["rows"])
    assert row(outcome.json, "functions", function="softmax", dtype="float32")["torch"]["value"] > 1
    assert row(outcome.json, "functions", function="erf", dtype="float32")["numpy"]["text"] == "n/a"
    (advice,) = [finding["instead"] for finding in section["findings"] if finding["problem"].startswith("softmax")]
    assert advice.startswith("Call lastbit.softmax instead. These tests show no need for torch in float16")


def test_no_advice_where_the_framework_is_as_good(lastbit, save):
    # torch adds in float32, which loses the last term, and so meets a tie that the exact sum is just beyond.
    path = save("x.safetensors", {"w": np.array([1, 2**-8, 2**-30], "bfloat16")})
    report = lastbit("audit", path, "--framework", "torch", "--json", *only("reductions")).json
    assert 0.5 < row(report, "reductions", operation="sum")["torch"]["value"] < 0.5001
    assert not [f for f in report["sections"]["reductions"]["findings"] if f["problem"].startswith(("sum", "cumsum"))]


def test_each_framework_is_asked_the_same_question(framework):
    x = np.array([[3.0, 0.0, 2**-40], [4.0, 2.0, 0.0]])
    for operation, axis, expected in [
        ("sum", 0, [7, 2, 2**-40]),
        ("sum", 1, [3 + 2**-40, 6]),
        ("mean", 0, [3.5, 1, 2**-41]),
        ("var", 0, [0.25, 1, 2**-82]),
        ("norm", 0, [5, 2, 2**-40]),
        ("norm", None, 29**0.5),
    ]:
        assert compute(framework.name, operation, [x], axis=axis).tolist() == expected
    assert compute(framework.name, "math.sqrt", [x[1] ** 2]).tolist() == [4, 2, 0]
    assert compute(framework.name, "logsumexp", [x * 1000], axis=-1).tolist() == [3000, 4000]
    assert compute(framework.name, "dot", list(x)) == 12
    assert compute(framework.name, "matmul", [x[:, :2], x[:, :2]]).tolist() == [[9, 0], [20, 4]]
    assert compute(framework.name, "cumsum", [x[1]]).tolist() == [4, 6, 6]


def test_a_file_gives_the_tensors(lastbit, save):
    tensors = {"w": np.float32([[1, 2], [2**-24, 0], [2**-24, 0]]), "bad": np.float32([np.nan]), "ids": [1]}
    arguments = ["audit", save("x.safetensors", tensors), "--framework", "numpy", *only("reductions")]
    report = lastbit(*arguments, "--json").json
    column_sums = row(report, "reductions", operation="sum", axis="0")
    assert (column_sums["dtype"], column_sums["numpy"]["value"], column_sums["lastbit"]["value"]) == ("float32", 1, 0)
    assert report["notes"] == ["bad holds NaN or infinity as float32, so it is left out."]
    assert "sum: numpy is 1.00 ULPs off (float32, axis 0, w)" in lastbit(*arguments).out
    narrow = lastbit(*arguments, "--json", "--dtype", "bf16").json
    assert row(narrow, "reductions", operation="dot")["dtype"] == "bfloat16"
    assert "no finite floating-point" in lastbit(*arguments, "--exclude", "w").refusal()


@pytest.mark.parametrize(
    ("section", "function"),
    [
        *(("reductions", function) for function in ("sum", "mean", "var", "norm", "dot", "cumsum")),
        *((section, "sum") for section in ("growth", "order", "edges")),
        ("products", "matmul"),
        ("casts", "cast"),
        ("functions", "logsumexp"),
    ],
)
def test_a_wrong_lastbit_would_be_caught(section, function, lastbit, save, monkeypatch):
    def cast(x, dtype):
        with np.errstate(all="ignore"):
            return x.astype(np.float32).astype(dtype)

    def dot(x, y):
        return np.cumsum(x * y)[-1]

    others = {"cast": cast, "dot": dot, "norm": np.linalg.norm, "logsumexp": np.logaddexp.reduce}
    monkeypatch.setattr(lb, function, others.get(function) or vars(np)[function])
    path = save("x.safetensors", {"x": np.random.default_rng(0).random((300, 40), np.float32)})
    outcome = lastbit("audit", path, "--framework", "numpy", *only(section))
    assert outcome.status == 1 and "lastbit itself is wrong" in outcome.out


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        ((4, 5), ["w"]),
        ((45,), ["w[0:15]", "w[15:30]", "w[30:45]"]),
        ((7, 2, 2), ["w[0:4]", "w[4:7]"]),
        ((3, 13), ["w[:, 0:5]", "w[:, 5:9]", "w[:, 9:13]"]),
    ],
)
def test_a_large_tensor_is_measured_in_named_blocks(shape, names, monkeypatch):
    monkeypatch.setattr(implementations, "BLOCK", 20)
    tensor = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    blocks = dict(implementations.matrices(Audit([], lambda: [("w", tensor)])))
    assert list(blocks) == names
    w = tensor.reshape(len(tensor), -1).squeeze()
    assert all(np.array_equal(block, eval(name, {"w": w})) for name, block in blocks.items())


def test_progress_says_when_it_compiles():
    import numba

    shown = []
    with _show_labels(SimpleNamespace(name=shown.append), "edges") as label:
        label("sum")
        numba.njit(lambda: 1)()
    assert shown == ["edges", "edges: sum", "edges: sum: compiling (first run only)", "edges: sum"]


def test_a_broken_framework_is_left_out(lastbit, tmp_path, monkeypatch):
    (tmp_path / "jax.py").write_text("raise RuntimeError('jaxlib is too old')")
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("jax", "lastbit._frameworks.jax.audit_ops"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    outcome = lastbit("audit", "--framework", "numpy", "--framework", "jax", "--json", *only("edges"))
    assert (outcome.status, list(outcome.json["frameworks"])) == (0, ["numpy"])
    assert outcome.json["notes"] == ["jax is installed but failed to import, so it is left out: jaxlib is too old"]


def test_bad_options_and_version(lastbit):
    assert "reductions" in lastbit("audit", "--section", "sums").refusal()
    assert "tensorflow" in lastbit("audit", "--framework", "tf").refusal()
    assert "name a FILE" in lastbit("audit", "--dtype", "bfloat16").refusal()
    assert lastbit("--version").out == f"lastbit {lb.__version__}\n"
