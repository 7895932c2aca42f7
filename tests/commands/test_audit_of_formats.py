import base64
import math
import re
from html import unescape
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from oracles import blocks

from lastbit._tools.audit import formats

RNG = np.random.default_rng(0)
TENSORS = {
    "plain": RNG.standard_normal((5, 70), np.float32),
    "small": (RNG.standard_normal((3, 2, 3, 3)) * 1e-4).astype(ml_dtypes.bfloat16),
    "large": np.float32([500, 1, 0]),
    "sparse": np.float16([0] * 30 + [0.3, 4]),
    "scalar": np.array(0.3),
}


def table(lastbit, *arguments):
    outcome = lastbit("audit", *arguments, "--section", "formats", "--json")
    assert outcome.status == 0
    return {row["tensor"]: row for row in outcome.json["sections"]["formats"]["rows"]}, outcome.json


def rounded_by_others(x):
    x = x.astype(np.float64).reshape(len(x) if x.ndim > 1 else 1, -1)
    with np.errstate(all="ignore"):
        results = {"float16": x.astype(np.float16), "float8": x.astype(ml_dtypes.float8_e4m3fn)}
    results["mxfp8"] = blocks.quantize(x, "mxfp8_e4m3", (1, 32))[2]
    results["mxfp4"] = blocks.quantize(x, "mxfp4", (1, 32))[2]
    results["nvfp4"] = blocks.quantize(x, "nvfp4", (1, 16), outer=blocks.tensor_scale(x, False))[2]
    return x, {name: y.astype(np.float64) for name, y in results.items()}


@pytest.mark.parametrize("piece", [formats.PIECE, 32], ids=["whole", "in pieces"])
def test_the_figures_are_true_and_the_worst_come_first(lastbit, save, monkeypatch, piece):
    monkeypatch.setattr(formats, "PIECE", piece)
    rows, report = table(lastbit, save("a.safetensors", TENSORS))
    worst = dict.fromkeys(TENSORS, 0)
    for name, tensor in TENSORS.items():
        x, results = rounded_by_others(tensor)
        for format, y in results.items():
            error = np.linalg.norm(y - x) / np.linalg.norm(x) if np.isfinite(y).all() else math.inf
            worst[name] = max(worst[name], error)
            assert float(rows[name][f"{format} error"]["value"]) == pytest.approx(error, rel=1e-5, abs=1e-7)
            assert rows[name][f"{format} zeroed"]["value"] == (y[x != 0] == 0).mean()
    assert list(rows) == sorted(TENSORS, key=worst.get, reverse=True)
    section = report["sections"]["formats"]
    assert (report["version"], list(section)) == (1, ["title", "note", "columns", "rows", "findings", "failed"])
    assert [finding["problem"] for finding in section["findings"][1:3]] == [
        "float8 overflows in 1 of 5 tensors: large.",
        "float8 zeroes most values in 1 of 5 tensors: small.",
    ]


def test_whatever_is_not_measured_is_named(lastbit, sharded, save):
    save("hub/head/model.safetensors", {"nan": np.float32([1, np.nan]), "zeros": np.zeros(3), "other": np.ones(3)})
    rows, report = table(lastbit, "hub", "--exclude", "other")
    assert set(rows) == {"embed.weight", "layer.weight", "layer.scale", "head/model:zeros"}
    for words in ("steps holds int64", "mask holds bool", "layer.empty is empty", "model:nan holds NaN", "model:other"):
        assert words in " ".join(report["notes"])


def test_float64s_extremes_have_figures(lastbit, save):
    rows, _ = table(lastbit, save("a.safetensors", {"huge": np.full(9, 1.7e308), "tiny": np.full(9, 5e-324)}))
    assert [rows[name]["mxfp4 error"]["value"] for name in ("huge", "tiny")] == [1, 1]


def test_names_stay_text_in_a_terminal_and_a_page(lastbit, save):
    name = "<script>alert(1)</script>[bold]\x1b[2J$x$"
    file = save("a.safetensors", {name: TENSORS["large"], "b": TENSORS["plain"]})
    outcome = lastbit("audit", file, "--section", "formats", "--html", "page.html")
    page, shown = Path("page.html").read_text(), name.replace("\x1b", "\\x1b")
    assert "\x1b" not in outcome.out + page and "<script" not in page
    assert outcome.out.count(shown) == unescape(page).count(shown) > 1
    plots = [base64.b64decode(data).decode() for data in re.findall(r"base64,([^\"]+)", page)]
    assert len(plots) == 2 and all(format in plot for plot in plots for format in formats.FORMATS)


def test_among_other_tables_it_shows_its_first_rows(lastbit, save, monkeypatch):
    monkeypatch.setattr("lastbit._cli.audit.SECTIONS", ("formats",))
    file = save("a.safetensors", {f"layer{i}": TENSORS["plain"] for i in range(23)})
    assert lastbit("audit", file, "--section", "formats").out.count("\nlayer") == 23
    out = lastbit("audit", file, "--framework", "numpy").out
    assert out.count("\nlayer") == 20 and "the first 20 of 23" in out


def test_it_needs_a_file(lastbit):
    assert "name a FILE" in lastbit("audit", "--section", "formats").refusal()
