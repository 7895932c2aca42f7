"""`lastbit explain` passes on what `lastbit.optim.explain` finds."""

import json
from pathlib import Path

from lastbit import optim


def test_two_traces(lastbit, traces):
    a, b = traces
    outcome = lastbit("explain", a, b)
    assert outcome.status == 1 and outcome.out.startswith("formula: ") and "epsilon" in outcome.out
    assert lastbit("explain", a, b, "--json").json == optim.explain(*map(optim.Trace.load, traces)).to_dict()
    same = lastbit("explain", a, a, "--html", "same.html")
    assert same.status == 0 and same.out.startswith("identical: ") and Path("same.html").exists()


def test_a_trace_that_a_port_wrote(lastbit):
    trace = {"version": 1, "optimizer": "sgd", "dtype": "float32", "hyperparameters": {"learning_rate": 0.5}}
    trace |= {"start": [0, 0], "gradients": [1, -2], "values": [-5, 10], "steps": 10}
    Path("port.json").write_text(json.dumps(trace, indent=2), encoding="utf-8-sig", newline="\r\n")
    outcome = lastbit("explain", "port.json", "--json", "--html", "port.html")
    assert outcome.status == 0 and "torch" in outcome.json["matches"]

    Path("bad.json").write_text(json.dumps(trace | {"values": [1, 2, 3]}))
    assert lastbit("explain", "port.json", "bad.json").refusal().startswith("lastbit: bad.json: values has shape")
    assert lastbit("explain", "gone.json").refusal() == "lastbit: gone.json: No such file or directory"
