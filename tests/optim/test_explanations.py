import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from oracles.live_optimizers import PAIRS, live, problem, settings

from lastbit import optim
from lastbit._tools.audit import Audit, run_section
from lastbit._tools.explain.formulas import misfits
from lastbit._tools.explain.replay import candidates
from lastbit.optim import SGD, Adam, Trace, explain, record
from lastbit.testing import assert_same_optimizer

CLASSES = {name.lower(): getattr(optim, name) for name in optim.__all__}
START, GRADIENTS = problem(40, 25)
VERSION_1 = {"version": 1, "optimizer": "sgd", "dtype": "float32", "hyperparameters": {"learning_rate": 0.5}}
VERSION_1 |= {"start": [0, 1], "gradients": [[1, 2], [3, 4]], "values": [[-0.5, 0], [-2, -2]]}


@pytest.mark.parametrize(("dialect", "form"), PAIRS)
def test_each_rule_obeys_the_formula_that_it_claims(dialect, form):
    name, given = settings(dialect, form, other=True)
    rate = given.pop("learning_rate")
    trace = record(CLASSES[name](lambda step: rate / (1 + step), dialect=dialect, **given), START, GRADIENTS)
    own = next(candidate for candidate in candidates(trace) if candidate.rule.dialect == dialect)
    scores = misfits(trace, [own.formula, {**own.formula, "rate_factor": 1.001}], own.rates).sum(axis=1)
    assert scores[0] == 0 < scores[1]


def port(bug=None):
    """A stranger's AdamW, in an order of operations that no dialect has."""
    p, m, v, rows = START, 0, 0, []
    for t, g in enumerate(GRADIENTS, 1):
        g = np.clip(g, -0.5, 0.5) if bug == "no rule fits" else g + 0.1 * p if bug == "kind of decay" else g
        m, v = (9 * m + g) / 10, (99 * v + g * g) / 100
        first, second = (m, v) if bug == "bias correction" else (m / (1 - 0.9**t), v / (1 - 0.99**t))
        divisor = (
            np.sqrt(second + 1e-4)
            if bug == "where epsilon sits"
            else np.sqrt(second) + (1e-3 if bug == "epsilon" else 1e-4)
        )
        p = p - (first / divisor + (0 if bug == "kind of decay" else 0.1 * p)) / (37 if bug == "learning rate" else 100)
        rows.append(p)
    return Trace(
        "adamw", {"learning_rate": 0.01, "beta2": 0.99, "epsilon": 1e-4, "weight_decay": 0.1}, START, GRADIENTS, rows
    )


@pytest.mark.parametrize(
    "bug", ["where epsilon sits", "bias correction", "kind of decay", "epsilon", "learning rate", "no rule fits"]
)
def test_a_strangers_bug_is_named(bug):
    for found in (explain(port(), port(bug)), explain(port(bug))):
        assert (found.verdict, found.step, found.matches) == ("formula", 1, [])
        assert [cause[: len(bug)] for cause in found.causes] == [bug]


@pytest.mark.parametrize(
    ("name", "stated", "unstated"),
    [
        ("adagrad", {"epsilon": 1e-6}, {"initial_accumulator": 0.5}),
        ("adagrad", {"epsilon": 1e-6, "dialect": "keras3"}, {"initial_accumulator": 0.037}),
        ("sgd", {"momentum": 0.9}, {"weight_decay": 0.03}),
        ("sgd", {}, {"momentum": 0.875}),
        ("adam", {}, {"weight_decay": 0.002}),
        ("adam", {"epsilon": 1e-6}, {"beta2": 0.97}),
        ("adam", {}, {"epsilon": 3e-4}),
        ("adamw", {}, {"weight_decay": 0.25}),
    ],
)
def test_an_uncommon_setting_is_fitted(name, stated, unstated):
    values = record(CLASSES[name](0.01, **stated, **unstated), START, GRADIENTS).values
    stated = {key: value for key, value in stated.items() if key != "dialect"}
    ((setting, value),) = unstated.items()
    text = str(explain(Trace(name, {"learning_rate": 0.01, **stated}, START, GRADIENTS, values)))
    assert f"the run uses {setting} = {value}," in text
    assert ("in the run, weight decay is added to the gradient" in text) == (
        setting == "weight_decay" and name != "adamw"
    )


def test_only_printing_that_loses_bits_is_blamed():
    trace = record(CLASSES["rmsprop"](0.01, initial_accumulator=1, epsilon=1e-6), 2 + START / 4, GRADIENTS)
    stated = {"learning_rate": 0.01, "rho": 0.99, "epsilon": 1e-6}
    assert "printing" not in str(explain(Trace("rmsprop", stated, trace.start, GRADIENTS, trace.values)))
    short = Trace("rmsprop", trace.hyperparameters, trace.start, GRADIENTS, trace.values.round(5))
    assert "printing: the values of the run have only 5 decimals" in str(explain(short))


def test_a_correct_port_differs_in_rounding():
    ours = record(CLASSES["adamw"](0.01, beta2=0.99, epsilon=1e-4, weight_decay=0.1), START, GRADIENTS)
    assert explain(port()).verdict == "rounding"
    assert_same_optimizer(port(), ours)
    with pytest.raises(AssertionError, match="order of operations"):
        assert_same_optimizer(port(), ours, exact=True)


def test_settings_are_inputs_but_defaults_are_formula():
    a, b, c = (record(x, START, GRADIENTS) for x in (Adam(), Adam(epsilon=1e-4), Adam(dialect="keras3")))
    assert [explain(a, x).verdict for x in (a, b, c)] == ["identical", "inputs", "formula"]
    assert re.search("defaults, epsilon.*where epsilon sits", str(explain(a, c)), re.DOTALL)
    assert json.loads(json.dumps(explain(a, c).to_dict(), allow_nan=False))["divergence"][-1]["step"] == 25


@pytest.mark.parametrize("form", ["nesterov", "adagrad", "rmsprop-centered-momentum", "adamw"])
@pytest.mark.parametrize("dialect", ["torch", "tf1", "keras2", "keras3", "optax"])
def test_fused_and_compiled_modes_are_rounding(dialect, form):
    form = form if (dialect, form) in PAIRS else "adam"
    name, given = settings(dialect, form)
    eager = record(live(dialect, name, **given), START, GRADIENTS)
    mode = {"foreach" if name == "rmsprop" else "fused": True} if dialect == "torch" else {}
    fast = record(live(dialect, name, **given, **mode), START, GRADIENTS, compile=not mode)
    assert dialect in explain(eager).matches
    assert_same_optimizer(eager, fast)
    assert "no rule fits" not in str(explain(eager, fast))


@pytest.mark.parametrize(("dialect", "form"), PAIRS)
def test_a_recording_states_what_its_library_ran(dialect, form):
    name, given = settings(dialect, form, other=True)
    assert dialect in explain(record(live(dialect, name, **given), START, GRADIENTS[:3])).matches


def test_optax_chains_are_read_in_order():
    import optax

    coupled = record(optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.01)), START, GRADIENTS)
    assert coupled.optimizer == "adam"
    assert_same_optimizer(coupled, record(Adam(0.01, weight_decay=0.1), START, GRADIENTS))
    injected = record(optax.inject_hyperparams(optax.adamw)(0.01), START, GRADIENTS[:2])
    assert (injected.optimizer, injected.hyperparameters["learning_rate"]) == ("adamw", 0.01)
    (cause,) = explain(record(optax.adam(0.01, eps=0, eps_root=1e-3), START, GRADIENTS)).causes
    assert cause.startswith("where epsilon sits: in the run, epsilon is added inside the root")


def test_legacy_keras_has_two_meanings_of_decay():
    from tf_keras.optimizers import legacy

    optimizers = legacy.SGD(0.5, decay=0.25), legacy.Nadam(0.5, schedule_decay=0.25)
    sgd, nadam = (record(optimizer, START, GRADIENTS[:2]) for optimizer in optimizers)
    assert sgd.hyperparameters["learning_rate"] == [0.5, 0.4]
    assert (nadam.hyperparameters["learning_rate"], nadam.hyperparameters["momentum_decay"]) == (0.5, 0.25)
    assert "no rule fits" not in str(explain(nadam))


@pytest.mark.parametrize("dialect", ["tf1", "keras2", "keras3", "torch", "optax"])
def test_recording_leaves_the_optimizer_untouched(dialect):
    name, given = settings(dialect, "adam", other=True)
    optimizer = live(dialect, name, **given)
    first, second = (record(optimizer, START, GRADIENTS[:3]) for _ in range(2))
    assert first.values.tobytes() == second.values.tobytes()
    assert given.items() <= first.hyperparameters.items()


def test_the_swift_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "swift_case.py"))
    text = capsys.readouterr().out
    assert text.count("different gradients") == text.count("only rounding is left") == 4
    assert text.count("the state after 100 steps") == 1
    assert "on equal gradients\nrounding" in text


def test_the_audit_table():
    rows = {row[0]: row[1:] for row in run_section("optimizers", Audit(["torch", "jax", "tensorflow"])).rows}
    assert [cell.value for cell in rows["adam"]] == ["rounding", "formula", "formula", 3]


def test_a_missing_library_gets_a_next_step(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    assert "pip install optax" in run_section("optimizers", Audit(["jax"])).findings[0].instead
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorflow"):
        Adam(dialect="keras2", native=True)


def test_explaining_needs_no_working_library(monkeypatch):
    trace = record(Adam(0.01), START, GRADIENTS)
    trace.values[-1, 0] = np.nextafter(trace.values[-1, 0], np.float32(9))
    monkeypatch.setitem(sys.modules, "lastbit._frameworks.torch.optimizers", None)
    assert explain(trace).verdict == "rounding"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_traces_survive_saving(tmp_path, dtype):
    trace = record(SGD(lambda step: 0.1 + step), np.array([[np.inf, np.nan], [-0.0, 1e-7]], dtype), np.eye(2), 3)
    trace.save(tmp_path / "t.json")
    loaded = Trace.load(tmp_path / "t.json")
    assert (loaded.values.tobytes(), loaded.hyperparameters) == (trace.values.tobytes(), trace.hyperparameters)
    assert "torch" in explain(loaded).matches


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_what_ports_write(tmp_path, encoding):
    text = """{"Version": 1, "Optimizer": "SGD", "Dtype": "float32", "Steps": 2,
        "Hyperparameters": {"learningRate": 1E-03},
        "Start": [-0, 7.038531e-26], "Gradients": ["0x3f800000", "-Infinity"], "Values": [null, "NaN"]}"""
    (tmp_path / "t.json").write_text(text, encoding)
    trace = Trace.load(tmp_path / "t.json")
    assert trace.start.view(np.uint32).tolist() == [0x80000000, 0x15AE43FD]
    assert (trace.gradients.tolist(), trace.hyperparameters) == ([1, -np.inf], {"learning_rate": 0.001})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("version", 2), ("optimizer", "lion"), ("dtype", None), ("start", []), ("steps", 3), ("steps", 1.5)],
        *[("hyperparameters", {"beta1": 2}), ("hyperparameters", {"speed": 1}), ("hyperparameters", {"lr": "fast"})],
        *[("gradients", [[1, 2], [3]]), ("gradients", [[1, True], [3, 4]]), ("values", [[1, 2, 3]]), ("values", {})],
    ],
)
def test_a_malformed_trace_names_the_field(tmp_path, field, value):
    path = tmp_path / "t.json"
    path.write_text(json.dumps(VERSION_1))
    assert explain(path).verdict == "identical"
    path.write_text(json.dumps({**VERSION_1, field: value}))
    with pytest.raises(ValueError, match=f"t.json: .*{field}"):
        Trace.load(path)


@pytest.mark.parametrize("change", [{"version": "1"}, {"steps": "2"}, {"hyperparameters": {"momentum": "0.9"}}])
def test_a_quoted_number_is_called_text(tmp_path, change):
    (tmp_path / "t.json").write_text(json.dumps(VERSION_1 | change))
    with pytest.raises(ValueError, match=f"{next(iter(change))}.* is the text .* without quotes"):
        Trace.load(tmp_path / "t.json")


def test_two_unstated_settings_are_found():
    values = record(Adam(1e-3, beta2=0.99, epsilon=1e-5), START, GRADIENTS).values
    text = str(explain(Trace("adam", {"learning_rate": 1e-3}, START, GRADIENTS, values)))
    assert "beta2 = 0.99," in text and "epsilon = 1e-05," in text
