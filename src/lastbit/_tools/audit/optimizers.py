"""The installed libraries' optimizers against each other, with the same hyper-parameters and gradients."""

from importlib.util import find_spec
from itertools import combinations

import numpy as np

from ..._frameworks import part
from ..explain.record import record
from ..explain.trace import Trace
from ..explain.verdict import explain
from .section import Audit, Cell, Finding, Section

# Each library's framework, the package that it needs, and the module that drives it.
_LIBRARIES = {
    "torch": ("torch", "torch", "optimizers"),
    "optax": ("jax", "optax", "optimizers"),
    "keras3": ("tensorflow", "keras", "keras_optimizers"),
}
_OPTIMIZERS = {
    "sgd": {"momentum": 0.9},
    "adagrad": {"epsilon": 1e-7, "initial_accumulator": 0.1},
    "rmsprop": {"epsilon": 1e-7, "rho": 0.9},
    "adadelta": {"epsilon": 1e-7, "rho": 0.9},
    "adam": {"epsilon": 1e-7},
    "adamw": {"epsilon": 1e-7, "weight_decay": 0.01},
    "adamax": {"epsilon": 1e-7},
    "nadam": {"epsilon": 1e-7},
}
_STEPS, _SIZE = 20, 32


def run(audit: Audit) -> Section | None:
    needed = {name: package for name, (home, package, _) in _LIBRARIES.items() if home in audit.frameworks}
    libraries = [name for name, package in needed.items() if find_spec(package)]
    findings = [
        Finding(f"{package} is not installed, so its optimizers are left out.", f"Run `pip install {package}`.")
        for name, package in needed.items()
        if name not in libraries
    ]
    if not libraries:
        return Section("Optimizers", "", [], [], findings) if findings else None
    rng = np.random.default_rng(0)
    start = (0.01 * rng.normal(size=_SIZE)).astype(np.float32)
    gradients = (rng.normal(size=(_STEPS, _SIZE)) * np.logspace(-6, 0, _SIZE)).astype(np.float32)
    pairs = list(combinations(libraries, 2))
    rows: list[list[str | Cell]] = []
    ambiguous = []
    for name, settings in _OPTIMIZERS.items():
        audit.progress(name)
        traces: dict[str, Trace] = {}
        for library in libraries:
            framework, _, module = _LIBRARIES[library]
            traces[library] = record(
                part(framework, module).build(name, learning_rate=0.01, **settings), start, gradients
            )
        found = {pair: explain(traces[pair[0]], traces[pair[1]]) for pair in pairs}
        cells = [
            Cell(_summary(x.verdict, x.causes), x.verdict, x.verdict in ("identical", "rounding"))
            for x in found.values()
        ]
        reproduced = [library for library in libraries if library in explain(traces[library]).matches]
        rows.append([name, *cells, Cell(", ".join(reproduced) or "none", len(reproduced))])
        if any(not cell.ok for cell in cells):
            ambiguous.append(name)
    if ambiguous:
        problem = f"These names mean different algorithms in different libraries: {', '.join(ambiguous)}."
        advice = "Port with lastbit.optim and its dialect= argument, and check the port with lastbit explain."
        findings.insert(0, Finding(problem, advice))
    return Section(
        title="Optimizers",
        note=f"{_STEPS} float32 steps with equal hyper-parameters and gradients. 'formula' means different algorithms.",
        columns=["Optimizer", *(f"{a} against {b}" for a, b in pairs), "lastbit has the bits of"],
        rows=rows,
        findings=findings,
    )


def _summary(verdict: str, causes: list[str]) -> str:
    topics = dict.fromkeys(cause.partition(":")[0] for cause in causes)
    return f"{verdict}: {', '.join(topics)}" if verdict == "formula" else verdict
