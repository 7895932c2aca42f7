"""mypy, on a small program of a user's, finds each line marked `wrong`, and nothing else."""

import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import lastbit as lb


class Tensor:  # as any framework's array is, without the minutes that reading torch's stubs takes
    shape: tuple[int, ...]
    dtype: object


x = Tensor()
assert_type(lb.sum(x, axis=0, where=x), Tensor)
assert_type(lb.vecdot(x, x), Tensor)
assert_type(lb.stochastic_cast(lb.normalize(x), "bfloat16", seed=0, alg="threefry"), Tensor)
assert_type(lb.Generator(0).stochastic_cast(x, "bfloat16"), Tensor)
assert_type(lb.cast(np.ones(3), np.int8, rounding="toward_zero"), NDArray[Any])
assert_type(lb.cumsum([1.0, 2.0]), NDArray[Any])
assert_type(lb.quantize(x, "mxfp4", rounding="stochastic", seed=1), Tensor)
assert_type(lb.quantize(x, "mxfp4", return_parts=True), tuple[Tensor, Tensor])

lb.cast(x, "bfloat16", rounding="nearest_evn")  # wrong
lb.cast(x, "bfloat16", rounding="stochastic")  # wrong
lb.quantize(x, "mxfp4", rounding="stochastc")  # wrong
lb.stochastic_cast(x, "bfloat16", 0, alg="philux")  # wrong
lb.sum(x, keepdim=True)  # wrong
lb.sum(x).no_such_method()  # wrong
lb.optim.Adam(1e-3, dialect="pytorch")  # wrong
"""


def test_mistakes_are_errors_and_arrays_keep_their_type(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "mypy", "--config-file", root / "pyproject.toml", "--follow-imports=silent"]
    output = subprocess.run(
        [*command, root / "src/lastbit/__init__.py", program], cwd=root, capture_output=True, text=True
    )
    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", output.stdout)}
    assert found == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}, output.stdout
