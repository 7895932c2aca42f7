"""Each Python process of a command is in the mode once it imports torch or NumPy, or else it stops."""

import ast
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from programs.running import NUMPY_IS_IN, OLDER_CPU, PRINT_NUMPY, RUN, finished, printed
from sampling import LONG

from lastbit._program import startup

SOURCE = Path(startup.__file__).parents[2]
NO_PATH = {"PYTHONPATH": None}


def new_python(folder, installed):
    """One that has this one's packages, and lastbit's .pth file as pip would place it; or has a NumPy and no more."""
    venv.create(folder, symlinks=os.name != "nt")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    if installed:
        (packages / "_folders.pth").write_text(f"{SOURCE}\n{sysconfig.get_path('purelib')}\n")
        shutil.copy(next(SOURCE.glob("lastbit.pth"), Path(startup.__file__).with_name("lastbit.pth")), packages)
    else:
        (packages / "numpy.py").touch()
    return shutil.which("python", path=sysconfig.get_path("scripts", "venv", {"base": folder}))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return new_python(tmp_path_factory.mktemp("installed"), True)


@pytest.fixture(scope="module")
def lacking(tmp_path_factory):
    return new_python(tmp_path_factory.mktemp("lacking"), False)


def test_numpy_alone_gives_one_result_and_loads_no_torch():
    code = """if True:
        import sys, zlib, numpy as np
        x = np.arange(1, 2000, dtype=np.float32) / 64
        print(zlib.crc32(np.exp(x) + np.log(x)), "torch" in sys.modules)
    """
    native, older = (printed(*RUN, sys.executable, "-c", code, variables=cpu) for cpu in ({}, OLDER_CPU))
    assert native == older and native[1] == "False"


@pytest.mark.parametrize("first", ["numba", "ml_dtypes", "lastbit._arithmetic.formats", "lastbit._numpy"])
def test_numpy_may_be_imported_by_what_the_mode_needs(first):
    assert printed(*RUN, sys.executable, "-W", "error", "-c", f"import {first}; {PRINT_NUMPY}") == ["True"]


def test_numpy_may_be_imported_by_an_import_that_fails(tmp_path):
    (tmp_path / "ml_dtypes.py").write_text("import numpy; raise ImportError")
    code = f"try: import ml_dtypes\nexcept ImportError: {PRINT_NUMPY}"
    assert printed(*RUN, sys.executable, "-c", code, cwd=tmp_path) == ["True"]


def test_looking_for_a_library_loads_nothing_and_leaves_its_loader():
    code = f"""if True:
        import importlib.util, sys
        assert importlib.util.find_spec("torch") and importlib.util.find_spec("numpy").loader.get_filename()
        print("lastbit" in sys.modules, {NUMPY_IS_IN}, type(sys.modules["numpy"].__spec__.loader).__name__)
    """
    assert printed(*RUN, sys.executable, "-c", code) == ["False", "True", "SourceFileLoader"]


CHILDREN = f"""
import multiprocessing, os, subprocess, sys

def is_in():
    return {NUMPY_IS_IN}

if __name__ == "__main__":
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(is_in), flush=True)
    child = [sys.executable, "-c", {PRINT_NUMPY!r}]
    bare = {{"PYTHONPATH": {str(SOURCE)!r}, "SYSTEMROOT": os.getenv("SYSTEMROOT", "")}}
    subprocess.run(child, env=bare)
    subprocess.run(child, -1, None, None, None, None, None, True, False, None, bare)
    os.environ.clear()
    os.environ.update(bare)
    subprocess.run(child)
    print(is_in())
"""


def test_children_of_every_kind_and_with_any_environment(tmp_path):
    (tmp_path / "children.py").write_text(CHILDREN)
    assert printed(*RUN, tmp_path / "children.py") == ["True"] * (5 if os.name == "nt" else 7)


@pytest.mark.skipif(os.name == "nt", reason="it needs a shell")
def test_a_shell_script_may_ignore_or_replace_the_path(installed, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    script = '"$0" -I -c "$1"; "$0" -E -c "$1"; PYTHONPATH=. "$0" -c "$1"; unset PYTHONPATH; "$0" -c "$1"'
    lines = printed(*RUN, "sh", "-c", script, installed, PRINT_NUMPY, cwd=tmp_path)
    assert lines == ["True", "True", "own", "True", "True"]
    assert printed(*RUN, installed, "-I", "-c", PRINT_NUMPY) == ["True"]
    assert printed(installed, "-c", PRINT_NUMPY, variables=NO_PATH) == ["False"]


def test_a_python_that_lacks_lastbit_stops_at_the_import(installed, lacking):
    run = [installed, *RUN[1:]]
    code = "print('before')\ntry: import numpy\nexcept Exception: pass\nprint('after')"
    done = finished(*run, lacking, "-c", code, variables=NO_PATH)
    assert (done.stdout, done.returncode) == ("before\n", 2)
    assert f"{lacking} imported numpy, but could not load lastbit" in done.stderr
    done = finished(*run, lacking, "-I", "-c", code, variables=NO_PATH)
    assert (done.stdout, done.returncode) == ("", 2) and "install lastbit for that Python" in done.stderr


@pytest.mark.parametrize("file", ["startup.py", "boot/sitecustomize.py"])
def test_an_old_python_can_read_the_start_up_files(file):
    assert ast.parse((Path(startup.__file__).parent / file).read_text(), feature_version=(3, 6))


THREADS = f"""
import atexit, sys, threading, time, warnings

def total():
    return sys.modules["torch"].tensor([1e8, 1, -1e8]).sum().item()

def report():
    print(total(), flush=True)

def wait_and_report():
    imported.wait()
    report()

imported = threading.Event()
older = threading.Thread(target=wait_and_report)
older.start()
threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
importer = threading.Thread(target=__import__, args=[sys.argv[1]])
importer.start()
importer.join()
imported.set()
older.join()
report()
print({NUMPY_IS_IN})
with warnings.catch_warnings(record=True) as caught:
    sys.modules["torch"].special.bessel_j0(sys.modules["torch"].ones(1))
print(len(caught))
atexit.register(report)
threading.Timer(0.1, report).start()
"""


@pytest.mark.parametrize("first", ["lastbit.torch", *(["torch", "torch.nn", "torch._dynamo"] if LONG else [])])
def test_torch_may_come_by_a_side_thread_and_stays_in_until_the_end(first, tmp_path):
    usual_exit = {"PYTHONPATH": str(SOURCE)}  # without the tests' sitecustomize, which skips Python's last collection
    done = finished(*RUN, "--no-strict", "--log", tmp_path, sys.executable, "-c", THREADS, first, variables=usual_exit)
    assert (done.stdout.split(), done.stderr, done.returncode) == (["1.0", "1.0", "True", "1", "1.0", "1.0"], "", 0)
    assert len(list(tmp_path.glob("*.operators"))) == 3  # the older thread, the main one and the timer
