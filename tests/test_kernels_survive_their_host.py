"""Processes, threads, caches and installation."""

import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

import lastbit as lb
from lastbit._engines.cpu.compiler import kernel

ROOT = Path(__file__).parents[1]
CAST = "import lastbit as lb; print(lb.__file__, lb.cast([1.5], 'int8')[0])"


def python(code, cwd=None, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_work_that_a_worker_splits_again_ends():
    from lastbit._engines.cpu.threads import split

    def inner(start, stop):
        return sum(split(lambda a, b: b - a, stop - start, 4))

    assert sum(split(inner, 64000, 64)) == 64000


@pytest.mark.parametrize("parts", [2, 7])
def test_each_part_runs_once(parts):
    """With no GIL, threads that shared an iterator would not see to that."""
    from lastbit._engines.cpu.threads import Team, borrowing, split

    def run_at_once(work, count):
        others = [pool.submit(work) for _ in range(count - 1)]
        work()
        for other in others:
            other.result()

    with ThreadPoolExecutor(parts) as pool:
        for team in (Team(lambda: parts, None), Team(lambda: parts, run_at_once)):
            for _ in range(500):
                starts = []
                with borrowing(team):
                    results = split(lambda start, stop, starts=starts: starts.append(start) or stop, parts, parts)
                assert sorted(starts) == [*range(parts)] and results == [*range(1, parts + 1)]


def test_import_loads_no_framework_and_no_compiler():
    loaded = python("import sys, lastbit; print(*sys.modules)").split()
    assert not {"torch", "jax", "tensorflow", "keras", "dask", "numba", "autograd", "rich", "typer"} & set(loaded)


def test_threads_work_after_fork_and_at_exit():
    code = """
import atexit, os, numpy as np, lastbit as lb
x = np.ones(1 << 21, np.float32)
print(float(lb.sum(x)), flush=True)
if os.fork() == 0:
    print(float(lb.sum(x)), flush=True)
    os._exit(0)
os.wait()
atexit.register(lambda: print(float(lb.sum(x))))
"""
    assert python(code, LASTBIT_NUM_THREADS="2").split() == ["2097152.0"] * 3


def test_calls_from_several_threads_at_once(monkeypatch):
    arrays = [np.random.default_rng(i).standard_normal(600_000 + i).astype(np.float32) for i in range(6)]

    def work(x):
        return (
            lb.sum(x),
            lb.stochastic_cast(x, "bfloat16", 1).tobytes(),
            lb.stochastic_cast(x[::-1], "bfloat16", 1).tobytes(),
        )

    monkeypatch.setenv("LASTBIT_NUM_THREADS", "1")
    expected = list(map(work, arrays))
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "2")
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, arrays * 3)) == expected * 3


def test_the_thread_cap_is_obeyed_and_checked(monkeypatch):
    code = (
        "import threading, numpy as np, lastbit as lb; lb.sum(np.ones(1 << 21, 'f4')); print(threading.active_count())"
    )
    assert python(code, LASTBIT_NUM_THREADS="1") == "1\n"
    monkeypatch.setenv("LASTBIT_NUM_THREADS", "many")
    with pytest.raises(ValueError, match="LASTBIT_NUM_THREADS is 'many'"):
        lb.sum(np.ones(1 << 21))


def test_the_cache_is_reused_but_never_stale(tmp_path):
    shutil.copytree(ROOT / "src/lastbit", tmp_path / "lastbit", ignore=shutil.ignore_patterns("__pycache__"))
    environment = {"PYTHONPATH": str(tmp_path), "NUMBA_DEBUG_CACHE": "1", "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert python(CAST, **environment).endswith(" 2\n")
    again = python(CAST, **environment)
    assert "data loaded" in again
    assert "data saved" not in again
    rule = tmp_path / "lastbit/_arithmetic/casts/rounding.py"
    rule.write_text(rule.read_text().replace("where.shift) > threshold", "where.shift) < threshold"))
    assert python(CAST, **environment).endswith(" 1\n")


def adder(n):
    return lambda x: x + n


def zero_the_machine_code(path):
    data = path.read_bytes()
    start = data.index(b"\x7fELF") + 64
    path.write_bytes(data[:start] + bytes(256) + data[start + 256 :])


def replace_with_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    ("suffix", "damage", "mends"),
    [
        ("nbi", lambda path: path.write_bytes(b""), True),
        ("nbc", lambda path: path.write_bytes(path.read_bytes()[:100]), True),
        ("nbc", zero_the_machine_code, True),
        ("nbi", replace_with_folder, False),
        ("nbc", replace_with_folder, False),
    ],
)
def test_a_damaged_cache_compiles_afresh(suffix, damage, mends, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "DEBUG_CACHE", True)

    def run():
        capsys.readouterr()
        assert kernel(adder)(2)(40) == 42
        return capsys.readouterr().out

    run()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    damage(path)
    assert ("data saved" in run()) == mends
    again = run()
    assert ("data loaded" in again) == mends
    assert "data saved" not in again


def test_a_full_disk_costs_only_the_cache(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); "
    assert python(limit + CAST, NUMBA_CACHE_DIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1").endswith(" 2\n")
    assert not list(tmp_path.rglob("*.nbc"))


def test_switching_numba_off_is_named_as_the_cause():
    code = "import pytest, lastbit as lb; print(pytest.raises(RuntimeError, lb.sum, [1.5]).value)"
    assert "unset NUMBA_DISABLE_JIT" in python(code, NUMBA_DISABLE_JIT="1")


def test_the_wheel_works_elsewhere_with_nowhere_to_write(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, ROOT], check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "lastbit/py.typed").exists()
    # A file in the place of each cache folder stops root too, as permissions would not.
    for blocked in [tmp_path / "home", *(init.with_name("__pycache__") for init in site.rglob("__init__.py"))]:
        blocked.touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    assert python(CAST, tmp_path, PYTHONPATH=str(site), **nowhere).split() == [str(site / "lastbit/__init__.py"), "2"]


def test_jitted_reductions_finish_on_one_core():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, lastbit as lb
print(float(jax.jit(lambda x: lb.sum(x * 2) + lb.norm(x + 1))(jax.numpy.ones((1000, 1000)))))
"""
    assert python(code, JAX_NUM_CPU_DEVICES="1") == "2002000.0\n"
