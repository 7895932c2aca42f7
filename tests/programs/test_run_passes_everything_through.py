"""`lastbit run` changes nothing of a command but its arithmetic."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap

import pytest
from programs.running import PRINT_NUMPY, RUN, finished, printed

from lastbit._program import command, startup

POSIX = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals or shell")


def test_arguments_streams_and_status(tmp_path):
    script = tmp_path / "my script.py"
    script.write_text("import sys; print(ascii([sys.argv[1:], input()])); print('oh', file=sys.stderr); sys.exit(7)")
    arguments = ["--help", "--stock", "--log", "--", "", "a b", "*", "~", "$HOME", "é"]
    done = finished(*RUN, script, *arguments, input="hello\n")
    assert (done.stdout, done.stderr, done.returncode) == (ascii([arguments, "hello"]) + "\n", "oh\n", 7)


def test_a_process_that_imports_neither_library_sees_two_variables_and_one_module():
    code = "import importlib.machinery, os, sys; found = [[*sys.modules], sys.path]; "
    code += "import json; print(json.dumps([*found, {**os.environ}]))"
    plain, ours = (json.loads(finished(*start, sys.executable, "-c", code).stdout) for start in ([], RUN))
    assert set(ours[0]) - set(plain[0]) == {"_lastbit_startup"}
    assert ours[1] == plain[1]
    assert {name for name, _ in ours[2].items() ^ plain[2].items()} == {"PYTHONPATH", "LASTBIT_MODE"}


@POSIX
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1", "SIGPIPE"])
def test_a_signal_reaches_the_command_and_its_status_comes_back(name):
    number = getattr(signal, name)

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    words = [*RUN, "sh", "-c", "echo; exec sleep 100"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, preexec_fn=as_in_a_terminal) as child:
        child.stdout.readline()
        child.send_signal(number)
        assert child.wait(60) == -number


def test_killing_it_ends_the_command():
    words = [*RUN, sys.executable, "-c", "import time; print(flush=True); time.sleep(20); print('alive')"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.kill()
        assert child.stdout.read() == b""


def test_the_installed_command_runs_its_neighbours_with_no_active_environment():
    lastbit = shutil.which("lastbit", path=sysconfig.get_path("scripts"))
    assert printed(lastbit, "run", "lastbit", "--version", variables={"PATH": ""})[0] == "lastbit"
    assert printed(lastbit, "run", sys.executable, "-c", PRINT_NUMPY) == ["True"]


def test_with_no_exec_it_waits_and_leaves_ctrl_c_to_the_command():
    code = """
        import os, sys
        from lastbit._program import command
        child = "import os, signal, sys; os.kill(os.getppid(), signal.SIGINT); sys.exit(5)"
        sys.exit(command._wait_for([sys.executable, "-c", child if os.name != "nt" else "exit(5)"], os.environ))
    """
    assert finished(sys.executable, "-c", textwrap.dedent(code)).returncode == 5


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "Missing argument"),
        (["no-such-command"], 127, "no command or file named 'no-such-command'"),
        (["missing.py"], 127, "no command or file named 'missing.py'"),
        (["./notes.txt"], 126, "is not a program"),
        (["--log", ".", sys.executable], 2, "is not an empty folder"),
        (["--log", "new", "no-such-command"], 127, "no command"),
        (["--stock", "--no-strict", sys.executable], 2, "--stock"),
        ([sys.executable, "-uS", "-c", "print('ran')"], 2, "with -S"),
    ],
)
def test_what_cannot_run_is_explained(words, status, message, tmp_path):
    (tmp_path / "notes.txt").touch()
    done = finished(*RUN, *words, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ("-uI a.py -S", "uI"),
        ("-W ignore -X dev -E -m pip -I", "E"),
        ("-WIgnore -Ec -S", "E"),
        ("--check-hash-based-pycs never -I -", "I"),
        ("a.py -I", ""),
    ],
)
def test_only_pythons_own_flags_count(arguments, flags):
    assert command._interpreter_flags(arguments.split()) == flags


def test_the_users_own_start_up_files_run_and_are_in_the_mode(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"OWN = True; {PRINT_NUMPY}")
    variables = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    code = "import sitecustomize; print(sitecustomize.OWN)"
    # The first line is from lastbit's own process.
    assert printed(*RUN, sys.executable, "-c", code, variables=variables) == ["False", "True", "True"]
    (tmp_path / "sitecustomize.py").write_text("import a_missing_module")
    done = finished(*RUN, sys.executable, "-c", PRINT_NUMPY, variables=variables)
    assert done.stdout == "True\n" and done.stderr.count("a_missing_module") == 2


def test_the_inner_of_two_runs_counts():
    code = f"import os; print(os.getenv('LASTBIT_MODE'), os.environ['PYTHONPATH'].count('boot')); {PRINT_NUMPY}"
    assert printed(*RUN, *RUN, "--no-strict", sys.executable, "-c", code) == ["no-strict", "1", "True"]
    assert printed(*RUN, *RUN, "--stock", sys.executable, "-c", code) == ["None", "0", "False"]


@pytest.mark.parametrize("path", [None, "a", f"{os.pathsep}a{os.pathsep}"])
def test_the_environment_can_be_restored(path):
    before = {"A": "1"} | ({"PYTHONPATH": path} if path else {})
    assert startup.with_ours(startup.with_ours(before, {startup.MODE: startup.STRICT}), {}) == before
