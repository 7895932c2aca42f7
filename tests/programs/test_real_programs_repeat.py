"""Programs that know nothing of lastbit give one result on two CPUs under `lastbit run`, and two without it."""

import sys
from pathlib import Path

import pytest
from programs.running import OLDER_CPU, RUN, printed
from sampling import LONG

EXAMPLES = Path(__file__).parents[2] / "examples"
TRAINING = EXAMPLES / "train_anywhere.py"
SCHEDULE = """
import zlib, numpy as np, torch
torch.manual_seed(0)
sigmas = np.exp(np.linspace(2.7, -3.5, 30, dtype=np.float32)) ** np.float32(1.1)
x = torch.randn(300)
for sigma in torch.from_numpy(sigmas):
    x = x + sigma * torch.tanh(x)
print(zlib.crc32(x.numpy()))
"""
KERAS = """
import os, zlib
os.environ["KERAS_BACKEND"] = "torch"
import keras, numpy as np
keras.utils.set_random_seed(0)
layers = keras.layers
model = keras.Sequential([keras.Input((6, 4)), layers.LSTM(8), layers.Dropout(0.1), layers.Dense(1)])
model.compile("adam", "mse")
x = np.random.rand(32, 6, 4).astype("float32")
model.fit(x, np.sin(x[:, 0, :1]), batch_size=8, epochs=2, verbose=0)
print(zlib.crc32(model.predict(x, verbose=0)))
"""
# Each is Python's arguments, and how many of the last words that it prints are its result.
PROGRAMS = {"schedule": (["-c", SCHEDULE], 1)}
if LONG:
    PROGRAMS["keras"] = ["-c", KERAS], 1
    PROGRAMS["trainer"] = [TRAINING], 1
    PROGRAMS["torchrun"] = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, TRAINING], 1
    PROGRAMS["accelerate"] = ["-m", "accelerate.commands.launch", "--cpu", TRAINING], 1
    PROGRAMS["diffusers"] = [EXAMPLES / "diffusion_anywhere.py"], 8


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_result_where_stock_gives_two(name):
    arguments, words = PROGRAMS[name]

    def results(*start):
        return {tuple(printed(*start, sys.executable, *arguments, variables=cpu)[-words:]) for cpu in ({}, OLDER_CPU)}

    assert len(results(*RUN)) == 1
    assert len(results()) == 2
