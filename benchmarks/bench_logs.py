"""What a log of operators costs, and `lastbit diff` of long ones. It downloads SmolLM2-135M.

Arguments choose among "tiny", "smollm", "diff" and "diff10", which has ten million operators.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import heading, row, use_threads

use_threads(1)

import torch  # noqa: E402

from lastbit._logs import format  # noqa: E402
from lastbit._tools.logs.files import ThreadFile  # noqa: E402
from lastbit._tools.logs.runs import files_in  # noqa: E402
from lastbit.torch import log_operators, reproducible  # noqa: E402


def step_of(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def tiny_step():
    layer, x = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), torch.randn(1, 64, 64)
    return step_of(layer, lambda: layer(x).square().mean())


def smollm_step(dtype):
    import transformers as hf

    model = hf.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    tokens = torch.randint(40_000, (1, 256))
    return step_of(model, lambda: model(tokens, labels=tokens).loss)


def count_operators(folder):
    return sum(len(batch.calls) for path in files_in(folder) for batch in ThreadFile(path).batches(lambda _: None))


def compare(name, step, steps, target, scratch, rounds):
    """Each timing has a new log, so it includes that log's tables."""
    folders = []

    def plain():
        for _ in range(steps):
            step()

    def logged():
        folders.append(Path(tempfile.mkdtemp(dir=scratch)))
        with log_operators(folders[-1]):
            plain()

    with reproducible():
        row(name, logged, "no log", plain, target, rounds=rounds)
    if not folders:  # the row was not wanted
        return
    size = sum(path.stat().st_size for path in files_in(folders[-1]))
    print(f"| the same, bytes for each operator | {size / count_operators(folders[-1]):.0f} | | | 100 |")


def lengthened(folder, target, operators, other_from):
    """A log that goes on for as many steps as it takes. Each is the last real one, with other hashes."""
    import numpy as np

    [path] = files_in(folder)
    with open(path, "rb") as file:
        start = file.readline() + file.readline()
        chunks = []
        while head := file.read(format.LENGTH.size):
            chunks.append(format.unpack(file.read(*format.LENGTH.unpack(head))))
    *real, model, end = chunks
    steps = operators // (len(model.calls) // format.CALL.itemsize)
    target.mkdir()
    with open(target / path.name, "wb") as file:
        file.write(start + b"".join(map(format.pack, [*real, model])))
        for step in range(model.step + 1, steps):
            tensors = np.frombuffer(model.tensors, format.TENSOR).copy()
            tensors["values"] *= np.uint64(2 * (step + steps * (step >= other_from * steps)) + 1)
            file.write(format.pack(model._replace(step=step, settings=b"", tensors=tensors.tobytes())))
        file.write(format.pack(end._replace(step=steps)))
    return target


def time_diff(operators, scratch):
    folder = Path(tempfile.mkdtemp(dir=scratch))
    step = tiny_step()
    with log_operators(folder / "real"):
        for _ in range(4):
            step()
    base = lengthened(folder / "real", folder / "base", operators, 1)
    for name, other_from in (("that match", 1), ("that part early", 0.01), ("that part near the end", 0.99)):
        other = lengthened(folder / "real", folder / name, operators, other_from)
        # A process that Python starts from this one would begin with its peak memory.
        measure = (
            "import os, sys, subprocess; print(*os.wait4(subprocess.Popen(sys.argv[1:], stdout=-3).pid, 0)[2][:3])"
        )
        command = [sys.executable, "-c", measure, sys.executable, "-m", "lastbit", "diff", base, other]
        user, system, peak = map(float, subprocess.check_output(command).split())
        target = "20 s, 500 MB" if operators == 10**6 else "200 s"
        print(
            f"| `diff` of {operators:,} operators {name} | {user + system:.1f} s, {peak / 1024:.0f} MB | | | {target} |"
        )


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["tiny", "smollm", "diff"]
    torch.manual_seed(0)
    heading("Logs")
    with tempfile.TemporaryDirectory() as scratch:
        if "tiny" in wanted:
            compare("20 steps of a transformer layer of width 64", tiny_step(), 20, 3, scratch, 7)
        if "smollm" in wanted:
            dtype = torch.bfloat16 if "bfloat16" in wanted else torch.float32
            compare("A step of SmolLM2-135M, on 256 tokens", smollm_step(dtype), 1, 1.5, scratch, 2)
        for name, operators in (("diff", 10**6), ("diff10", 10**7)):
            if name in wanted:
                time_diff(operators, scratch)
