"""Decodes short.lbz where the range coder has no build, as on ARM Linux. Exits with 1 unless the text comes back.

    python tests/examples/decode_with_a_coder_elsewhere.py OTHER_PYTHON

The model runs here, and hands each table of weights to constriction in that other Python.
"""

import pickle
import runpy
import subprocess
import sys
from pathlib import Path

from lastbit.torch import reproducible

CODER = """
import pickle, sys, numpy as np
from constriction import stream
decoder = stream.queue.RangeDecoder(np.frombuffer(pickle.load(sys.stdin.buffer), np.uint32).copy())
while sys.stdin.buffer.peek():
    print(decoder.decode(stream.model.Categorical(pickle.load(sys.stdin.buffer), perfect=False)), flush=True)
"""


def reader_in(coder):
    def send(value):
        pickle.dump(value, coder.stdin)
        coder.stdin.flush()

    def read(weights):
        send(weights)
        return int(coder.stdout.readline())

    def reader(words):
        send(words)
        return read

    return reader


if __name__ == "__main__":
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "compress_text.py"))
    archive = example["Archive"].unpack(Path(__file__).with_name("short.lbz").read_bytes())
    command = [sys.argv[1], "-I", "-c", CODER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as coder, reproducible():
        # This raises unless the text has the archive's checksum.
        print(example["decompress"](archive, example["Predictor"](example["MODEL"]), reader_in(coder)))
