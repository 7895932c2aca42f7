"""The HTML reports, as a real browser shows them."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--allow-file-access-from-files"]
FLAGS += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []

# The reports allow no script, so an outer page looks into them.
VIEWER = """<iframe src="report.html" width="400"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = query => [...page.querySelectorAll(query)];
  document.querySelector("pre").textContent = JSON.stringify({
    text: page.body.innerText,
    tags: all("*").map(e => e.localName),
    sources: all("[src], [href]").map(e => (e.src || e.href).slice(0, 5)),
    plots: all("img").filter(e => e.naturalWidth > 100).map(e => e.alt),
    fits: page.documentElement.scrollWidth <= 400,
  });
};
</script>"""


@pytest.fixture
def browse(tmp_path):
    """What a browser, as narrow as a phone, makes of report.html."""
    if BROWSER is None:
        pytest.skip("needs Chromium on PATH")

    def look():
        (tmp_path / "viewer.html").write_text(VIEWER)
        command = [BROWSER, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
        done = subprocess.run([*command, (tmp_path / "viewer.html").as_uri()], capture_output=True, timeout=120)
        seen = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", done.stdout.decode(), re.DOTALL)[1]))
        assert set(seen["sources"]) == {"data:"} and "script" not in seen["tags"] and seen["fits"]
        return seen

    return look


def test_diff_page_keeps_names_as_text(lastbit, save, browse):
    name = '"><script>alert(1)</script><i>$\\frac{$ &amp; 权重'
    a = save("a.safetensors", {name: np.float32([1, 2]), "same": np.float32([1]), "<u>": [1]})
    b = save("b.safetensors", {name: np.float32([1, 3]), "same": np.float32([1])})
    outcome = lastbit("diff", a, b, "--html", "report.html")
    assert (outcome.status, outcome.err) == (1, "")
    seen = browse()
    assert name in seen["text"] and "<u>: int64[1] in A" in seen["text"] and not {"i", "u"} & set(seen["tags"])
    assert seen["plots"] == [f"{title}: elements against distance in ULPs" for title in ("All tensors", name)]


def test_diff_page_names_what_was_skipped(lastbit, save, browse):
    for folder in "ab":
        save(f"{folder}/model.safetensors", {"x": [1.0]}).with_name("<b>.onnx").write_text(folder)
    assert lastbit("diff", "a", "b", "--html", "report.html").status == 0
    text = browse()["text"]
    assert "Match: 1 identical. Not compared: 1 file." in text and "not the same in A and B: <b>.onnx" in text


def test_diff_page_has_every_row_and_the_suggestions(lastbit, save, browse):
    a = {f"h.{i}.w": np.float32([[1, 2], [3, 4]]) for i in range(25)} | {"<i>": np.float32([[1, 9], [-9, 1]])}
    b = {name: x.T if name == "<i>" else x + 2.0**-i for i, (name, x) in enumerate(a.items(), -4)}
    assert "h.24.w" not in lastbit("diff", save("a", a), save("b", b), "--html", "report.html").out
    seen = browse()
    assert "h.24.w" in seen["text"] and "Try --transpose '<i>'" in seen["text"] and "i" not in seen["tags"]
    assert seen["plots"][0] == "Tensors that differ: tensors against relative L2 error"


def test_audit_page_has_plots_and_advice(lastbit, browse):
    assert lastbit("audit", "--framework=numpy", "--section=growth", "--html", "report.html").status == 0
    seen = browse()
    assert seen["plots"] == [f"Sum of {dtype}: worst error in ULPs against terms" for dtype in ("float32", "bfloat16")]
    assert "Call lastbit.sum instead" in seen["text"]


def test_explain_page_plots_divergence(lastbit, traces, browse):
    assert lastbit("explain", *traces, "--html", "report.html").status == 1
    seen = browse()
    assert "Divergence: largest gap in ULPs against step" in seen["plots"]
    assert "formula" in seen["text"] and "epsilon" in seen["text"]


def test_a_page_is_refused_before_the_work(lastbit, save, monkeypatch):
    before = save("model.safetensors", {"x": [1.0]}).read_bytes()
    assert "no .html file" in lastbit("audit", "--html", "model.safetensors").refusal()
    assert Path("model.safetensors").read_bytes() == before
    assert "does not exist" in lastbit("audit", "--html", "no/report.html").refusal()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in lastbit("audit", "--html", "report.html").refusal()
