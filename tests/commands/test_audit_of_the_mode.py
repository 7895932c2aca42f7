"""`lastbit audit --section mode`: it passes here, it would catch one bit, and its stored results are right."""

import json
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracles import functions, reductions
from oracles.bits import as_array
from sampling import one_in

import lastbit as lb
from lastbit._tools.audit import exact
from lastbit._tools.audit.mode import report, speed, stored
from lastbit._tools.audit.mode.case import Case
from lastbit._tools.audit.mode.inputs import Inputs
from lastbit._tools.audit.mode.models import MODELS, Model
from lastbit._tools.audit.mode.operators import OPERATORS
from lastbit._torch.mode import operators
from lastbit._torch.mode.compat import current_block
from lastbit._torch.mode.dispatcher import Dispatcher
from lastbit.torch import reproducible

STORED = stored.read()
MODE = "audit", "--section", "mode"


@pytest.fixture
def few_cases(monkeypatch):
    """Two families, and the model that uses one of them."""
    model = MODELS[-1]
    chosen = [case for case in OPERATORS if case.family in ("functions and activations", "softmax and losses")]
    monkeypatch.setattr(report, "CASES", [*chosen, model.case])
    monkeypatch.setattr(report, "MODELS", [model])


def plant(monkeypatch, operator, dtype, change):
    """Passes each of an operator's results in one dtype to a function."""
    compute = Dispatcher._compute

    def changed(self, called, *arguments):
        result = compute(self, called, *arguments)
        if called is operator and result.dtype is dtype:
            change(result)
        return result

    monkeypatch.setattr(Dispatcher, "_compute", changed)


def flip_one_bit(result):
    result.view(torch.uint8).view(-1)[result.itemsize * 17] ^= 1


def problems(outcome):
    return [finding["problem"] for finding in outcome.json["sections"]["mode"]["findings"]]


def test_this_machine_gives_the_stored_bits(lastbit):
    state = torch.get_rng_state()
    outcome = lastbit(*MODE, "--json", "--html", "page.html")
    rows = outcome.json["sections"]["mode"]["rows"]
    assert outcome.status == 0 and torch.equal(state, torch.get_rng_state())
    assert all(row["cpu bits"] == {"text": "same", "value": 0, "ok": True} for row in rows)
    assert sum(row["checks"]["value"] for row in rows) == len(STORED) == len({case.name for case in report.CASES})
    assert all(row["cpu slowdown"]["value"] > 0 for row in rows[-len(MODELS) :])
    page = Path("page.html").read_text("utf-8")
    assert f"All {len(STORED)} checks give the stored bits on cpu" in page and "<img" in page


def test_the_slowdown_is_of_the_mode_on_one_thread(monkeypatch):
    def stepper(*_):
        seen.append(torch.get_num_threads())
        return lambda: ticks.append(3 if current_block() else 1)

    seen, ticks, before = [], [], torch.get_num_threads()
    monkeypatch.setattr(Model, "stepper", stepper)
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: sum(ticks)))
    torch.set_num_threads(2)
    try:
        assert (speed.slowdown(MODELS[0], "cpu"), seen, torch.get_num_threads()) == (3, [1, 1], 2)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("operator", "dtype", "named"),
    [
        ("gelu", torch.bfloat16, ["gelu in bfloat16"]),
        ("_softmax_backward_data", torch.float16, ["the gradient of softmax in float16"]),
        ("gelu", torch.float16, ["gelu in float16", "a perceptron in float16"]),
    ],
)
def test_one_planted_bit_is_caught_and_named(operator, dtype, named, lastbit, few_cases, monkeypatch):
    plant(monkeypatch, getattr(torch.ops.aten, operator).default, dtype, flip_one_bit)
    outcome = lastbit(*MODE, "--json")
    assert outcome.status == 1 and outcome.json["sections"]["mode"]["failed"]
    assert problems(outcome)[:-1] == [f"On cpu, other bits came from {name}." for name in named]
    assert problems(outcome)[-1].startswith("The mode fails its check on cpu")


def test_each_device_is_judged_apart(lastbit, few_cases, monkeypatch):
    def stock_on_the_second(case, device):
        if device == "cpu" or case.name != "softmax in float32":
            return fingerprints(case, device)
        return {"result": lb.fingerprint(case.results(case.inputs(device))["result"])}

    fingerprints = Case.fingerprints
    monkeypatch.setattr(report, "devices", lambda: {"cpu": "first", "cpu:0": "second"})
    monkeypatch.setattr(Case, "fingerprints", stock_on_the_second)
    outcome = lastbit(*MODE)
    assert outcome.status == 1 and "On cpu:0, other bits came from softmax in float32." in outcome.out
    assert "fails its check on cpu:0 (second)" in outcome.out and "stored bits on cpu (first)." in outcome.out


def test_a_case_that_cannot_run_is_no_pass(lastbit, few_cases, monkeypatch):
    def fail(_):
        raise RuntimeError("out of memory")

    plant(monkeypatch, torch.ops.aten.gelu.default, torch.float16, fail)
    outcome = lastbit(*MODE)
    assert outcome.status == 2 and "gelu in float16 could not run: RuntimeError: out of memory" in outcome.out
    assert "give the stored bits" not in outcome.out and "Part of the mode table could not be measured" in outcome.out


def test_stored_results_of_another_version_are_refused(lastbit, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "FILE", tmp_path / "stored.json")
    stored.FILE.write_text(json.dumps({"version": stored.VERSION + 1, "results": STORED}))
    outcome = lastbit(*MODE)
    assert outcome.status == 2 and "install lastbit again" in outcome.out


def test_without_torch_it_says_what_to_install(lastbit, monkeypatch):
    assert "add --framework torch" in lastbit(*MODE, "--framework", "numpy").refusal()
    monkeypatch.setattr("lastbit._cli.audit.installed", lambda: ["numpy"])
    assert "pip install torch" in lastbit(*MODE).refusal()
    monkeypatch.setattr("lastbit._cli.audit.SECTIONS", ("mode", "edges"))
    outcome = lastbit("audit")
    assert outcome.status == 0 and "pip install torch" in outcome.out and "0 of 9" in outcome.out


def test_the_plain_command_gives_the_mode_and_a_summary(lastbit, few_cases, save, monkeypatch):
    monkeypatch.setattr("lastbit._cli.audit.SECTIONS", ("mode", "edges"))
    plain = "audit", "--framework", "torch"
    out = lastbit(*plain).out
    sections = lastbit(*plain, "--json").json["sections"]
    lost = sum(not row["torch"]["ok"] for row in sections["edges"]["rows"])
    assert list(sections) == ["mode", "edges"] and lost
    assert "give the stored bits" in out and "Hard cases" not in out
    assert out.split()[-6:] == f"{lost} of 9 0 of 9".split()
    assert "Hard cases" in lastbit(*plain, "--all").out
    file = save("x.safetensors", {"x": np.ones(3)})
    assert list(lastbit(*plain, file, "--json").json["sections"]) == ["edges"]


def test_the_summary_hides_no_fault_of_lastbits(lastbit, monkeypatch):
    monkeypatch.setattr("lastbit._cli.audit.SECTIONS", ("edges",))
    monkeypatch.setattr(lb, "sum", np.sum)
    outcome = lastbit("audit", "--framework", "numpy")
    assert outcome.status == 1 and "lastbit itself is wrong here: sum of [1e8, 1, -1e8]" in outcome.out


def test_each_family_of_the_table_is_reached():
    """Each has a module in `operators`. Collectives need several processes."""
    families = {module.name for module in pkgutil.iter_modules(operators.__path__)}
    reached = set()
    for case in {case.operator: case for case in reversed(OPERATORS)}.values():
        case.fingerprints("cpu")  # compiling would be slow under the profiler
        sys.setprofile(lambda frame, *_: reached.add(frame.f_globals.get("__name__")))
        try:
            case.fingerprints("cpu")
        finally:
            sys.setprofile(None)
    prefix = f"{operators.__name__}."
    reached = {name.removeprefix(prefix).partition(".")[0] for name in reached if name and name.startswith(prefix)}
    assert len(families) > 30 and families - reached == {"collectives"}


class Kept(Inputs):
    """Keeps each float tensor that it makes, as an array."""

    def __init__(self, case):
        super().__init__(case.name, case.dtype, "cpu")
        self.arrays = []

    def _tensor(self, values):
        tensor = super()._tensor(values)
        self.arrays.append(as_array(tensor))
        return tensor


def product(x, y):
    return exact.matmul(x, y).rounded.reshape(len(x), -1)


def reduced(name, axis, **options):
    return lambda x: reductions.reduced(name, x, x.dtype.name, axis, **options)


def elementwise(name, first=np.asarray):
    return lambda x: np.reshape(functions.function(name, first(x)), x.shape)


# The operators that are defined as correctly rounded, by arithmetic that shares no code with the mode.
ORACLES = {
    "mm": product,
    "mm, one row": lambda x, y: product(x, y.T),
    "mm, cancelling": lambda x, y: product(x, np.tile(y, (3, 1))),
    "bmm": lambda x, y: np.stack(list(map(product, x, y))),
    "sum of rows": reduced("sum", 1),
    "sum of columns": reduced("sum", 0),
    "sum, cancelling": reduced("sum", 1),
    "sum, long": lambda x: exact.Moments.of(x[None]).exact("sum").rounded[0],
    "mean": reduced("mean", 1),
    "var": reduced("var", 1, correction=1),
    "vector_norm": reduced("norm", None),
    "cumsum": lambda x: reductions.prefixes(x, x.dtype.name),
    **{name: elementwise(name) for name in ("exp", "sin", "cos", "erf", "tanh", "sigmoid", "rsqrt")},
    **{name: elementwise(name, np.abs) for name in ("log", "sqrt")},
    "exp of extremes": elementwise("exp"),
    "pow": lambda x, y: np.reshape(functions.power(np.abs(x), y, x.dtype.name), x.shape),
    "softmax": lambda x: np.reshape(functions.of_rows("softmax", x), x.shape),
    "log_softmax": lambda x: np.reshape(functions.of_rows("log_softmax", x), x.shape),
    "logsumexp": lambda x: functions.of_rows("logsumexp", x),
}


@pytest.mark.parametrize("case", one_in(2, [c for c in OPERATORS if c.operator in ORACLES]), ids=lambda c: c.name)
def test_a_stored_result_is_the_oracles(case):
    case.call(inputs := Kept(case))
    truth = np.asarray(ORACLES[case.operator](*inputs.arrays), np.float64).astype(case.dtype)
    assert lb.fingerprint([truth]) == STORED[case.name]["result"]


class Widened(Inputs):
    """The same values, in float64."""

    def __init__(self, case):
        super().__init__(case.name, case.dtype, "cpu")
        self.dtype = torch.float64


# Stock torch has other random numbers, other signs of eigenvectors and another choice among ties, and its float64
# loses what cancels.
UNLIKE_STOCK = "eigh", "topk with ties", "sort with ties", "mm, cancelling", "sum, cancelling", "a transformer"
# A share of the largest value: some dozens of roundings, or a few where each is coarse.
ALLOWED = {"float64": 2.0**-46, "float32": 2.0**-17, "float16": 2.0**-8, "bfloat16": 2.0**-5}
LIKE_STOCK = [c for c in report.CASES if c.family != "random numbers" and c.operator not in UNLIKE_STOCK]


@pytest.mark.parametrize("case", LIKE_STOCK, ids=lambda case: case.name)
def test_a_stored_result_is_near_stock_torchs_in_float64(case):
    with reproducible():
        ours = case.results(case.inputs("cpu"))
    assert {part: lb.fingerprint(tensors) for part, tensors in ours.items()} == STORED[case.name]
    for part, truths in case.results(Widened(case)).items():
        for found, truth in zip(ours[part], truths, strict=True):
            found, truth = found.detach(), truth.detach().to(found.dtype)
            finite = truth.isfinite()
            assert finite.any() and torch.equal(finite, found.isfinite())
            largest = truth[finite].abs().max().item()
            assert (found - truth)[finite].abs().max().item() <= ALLOWED[case.dtype] * largest
