"""Whole commands on a checkpoint of 3 GB, or as many GB as the argument says: time beside peers, and peak memory."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

harness.use_threads(1)

LASTBIT = [sys.executable, "-m", "lastbit"]
TENSOR_MB = 64
# A child's peak memory starts from its parent's, so the files are made in another process.
MAKE = """
import sys, torch, safetensors.torch
count, size = map(int, sys.argv[1:])
torch.manual_seed(0)
base = torch.randn(size // 4096, 4096)
tensors = {f"layer{i}.weight": base * (1 + i / count) for i in range(count)}
safetensors.torch.save_file(tensors, "a.safetensors")
torch.save(tensors, "a.pt")
"""
MAKE_FORTRAN = """
import sys, numpy as np
side = int((float(sys.argv[1]) * 1e9 / 4) ** 0.5)
np.save("fortran.npy", np.random.default_rng(0).random((side, side), np.float32).T)
"""
TORCH_CAST = """
import safetensors.torch as st
st.save_file({k: v.bfloat16() for k, v in st.load_file("a.safetensors").items()}, "peer.safetensors")
"""


def run(*command, status=0):
    """The seconds and peak MB of a command."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, code, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(code)
    assert process.returncode == status, command
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main(gigabytes):
    run(sys.executable, "-c", MAKE, str(round(gigabytes * 1000 / TENSOR_MB)), str(TENSOR_MB * 10**6 // 4))
    run(sys.executable, "-c", MAKE_FORTRAN, str(gigabytes))
    run("cp", "a.safetensors", "b.safetensors")
    os.sync()
    pair = "a.safetensors", "b.safetensors"
    cast = [*LASTBIT, "cast", "a.safetensors", "half.safetensors", "--to", "bfloat16", "--force"]

    harness.heading(f"Commands on {gigabytes:g} GB of float32, in the page cache")
    harness.row("diff, identical", lambda: run(*LASTBIT, "diff", *pair), "cmp", lambda: run("cmp", *pair), 3, rounds=2)
    peer = "torch and safetensors", lambda: run(sys.executable, "-c", TORCH_CAST)
    harness.row("cast to bfloat16", lambda: run(*cast), *peer, rounds=1)

    limit = 3 * TENSOR_MB + 300
    print(f"\n### Peak memory, with tensors of {TENSOR_MB} MB\n\n| Job | Time | Peak | Target |\n|---|---|---|---|")
    for job, command, status in [
        ("diff, identical", [*LASTBIT, "diff", *pair], 0),
        ("cast to bfloat16, stochastic", [*cast, "--seed", "1"], 0),
        ("diff, float32 against that", [*LASTBIT, "diff", "a.safetensors", "half.safetensors"], 1),
        ("diff, .pt against safetensors", [*LASTBIT, "diff", "a.pt", "a.safetensors"], 0),
        ("cast from .pt", [*LASTBIT, "cast", "a.pt", *cast[5:]], 0),
        ("cast from one Fortran-order .npy", [*LASTBIT, "cast", "fortran.npy", *cast[5:]], 0),
        ("diff, that against its source", [*LASTBIT, "diff", "fortran.npy", "half.safetensors", "--max-ulps", "0"], 0),
    ]:
        seconds, peak = run(*command, status=status)
        print(f"| {job} | {seconds:.1f} s | {peak:.0f} MB | {limit} MB{' MISSED' * (peak > limit)} |", flush=True)


if __name__ == "__main__":
    if "PYTHONPATH" in os.environ:
        paths = os.environ["PYTHONPATH"].split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in paths)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(float(sys.argv[1]) if len(sys.argv) > 1 else 3)
