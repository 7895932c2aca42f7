"""Fourier transforms and complex arithmetic in reproducible(), beside stock torch.

python benchmarks/bench_fourier.py [--threads 2] [--float64]
"""

import argparse
from functools import partial

from harness import heading, row, use_threads

parser = argparse.ArgumentParser()
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--float64", action="store_true")
OPTIONS = parser.parse_args()
use_threads(OPTIONS.threads)

import torch  # noqa: E402
from torch import fft  # noqa: E402
from transformers import WhisperFeatureExtractor  # noqa: E402

from lastbit.torch import reproducible  # noqa: E402

REAL = torch.float64 if OPTIONS.float64 else torch.float32
COMPLEX = REAL.to_complex()
# Small calls are timed this many at once, so that entering the mode does not count.
SMALL_CALLS = 200
TRANSFORMS = [
    ("fft", fft.fft, COMPLEX, (16384, 16)),
    ("fft", fft.fft, COMPLEX, (256, 1024)),
    ("fft", fft.fft, COMPLEX, (256, 1009)),
    ("fft", fft.fft, COMPLEX, (1024, 85)),
    ("fft", fft.fft, COMPLEX, (16, 32768)),
    ("fft", fft.fft, COMPLEX, (1, 2**20)),
    ("fft", fft.fft, COMPLEX, (1, 100003)),
    ("rfft", fft.rfft, REAL, (3001, 400)),
    ("rfft", fft.rfft, REAL, (1, 480000)),
    ("rfft along the first axis", partial(fft.rfft, dim=0), REAL, (2048, 512)),
    ("irfft along the first axis", partial(fft.irfft, dim=0), COMPLEX, (1025, 512)),
    ("rfft2", fft.rfft2, REAL, (640, 64, 64)),
    ("irfft2", fft.irfft2, COMPLEX, (640, 64, 33)),
    ("fftn", fft.fftn, COMPLEX, (64, 64, 64)),
]
ARITHMETIC = [
    ("matmul", lambda z: z @ z, COMPLEX, (512, 512)),
    ("a row times a matrix", lambda z: z[0] @ z, COMPLEX, (1024, 1024)),
    ("mul", lambda z: z * z, COMPLEX, (2**20,)),
    ("div", lambda z: z / z, COMPLEX, (2**20,)),
    ("abs", torch.abs, COMPLEX, (2**20,)),
    ("angle", torch.angle, COMPLEX, (2**20,)),
    ("exp", torch.exp, COMPLEX, (2**18,)),
]


def compare(name, job, target=None):
    row(name, reproducible()(job), "stock torch", job, target, rounds=5)


def compare_each(cases):
    for name, function, dtype, shape in cases:
        compare(f"{name}, {' × '.join(map(str, shape))}", partial(function, torch.randn(shape, dtype=dtype)))


heading("Fourier transforms")
audio = torch.randn(480000).numpy()
compare("Whisper's features, 30 s", partial(WhisperFeatureExtractor(), audio, sampling_rate=16000), 5)
short = torch.randn(64, dtype=COMPLEX)
compare(f"fft of 64, {SMALL_CALLS} calls", lambda: [fft.fft(short) for _ in range(SMALL_CALLS)])
compare_each(TRANSFORMS)
heading("Complex arithmetic")
compare_each(ARITHMETIC)
