"""Segment sums beside torch's `index_add_` into a new tensor of zeros. Pass a number of threads, or get one."""

import sys
import tracemalloc

from harness import heading, row, use_threads, wanted

THREADS = int(sys.argv[1]) if sys.argv[1:] else 1
use_threads(THREADS)

import torch  # noqa: E402

import lastbit as lb  # noqa: E402

torch.manual_seed(0)
MILLION = 10**6


def beside_torch(name, x, segments, ids=None, **timing):
    ids = torch.randint(segments, (len(x),)) if ids is None else ids

    def theirs():
        return x.new_zeros(segments, *x.shape[1:]).index_add_(0, ids, x)

    row(name, lambda: lb.segment_sum(x, ids, segments), "`index_add_`", theirs, **timing)


def with_nan(x):
    return x.index_fill(0, torch.arange(0, len(x), 10), torch.nan)


for dtype in (torch.float32, torch.bfloat16, torch.float64):
    heading(f"Segment sums in {str(dtype).removeprefix('torch.')}, threads: {THREADS}")
    scalars, rows = torch.randn(MILLION, dtype=dtype), torch.randn(100_000, 64, dtype=dtype)
    for tokens in (256, 2048):
        beside_torch(f"{tokens:,} rows of 576 into 49,152", torch.randn(tokens, 576, dtype=dtype), 49_152)
    for segments in (1, 10, 30_000, MILLION):
        beside_torch(f"A million scalars into {segments:,}", scalars, segments)
    beside_torch("300,000 rows of 3 into 100,000", torch.randn(300_000, 3, dtype=dtype), 100_000)
    for segments in (1, 100, 30_000):
        beside_torch(f"100,000 rows of 64 into {segments:,}", rows, segments)
    beside_torch("The same, a tenth of them NaN", with_nan(rows), 30_000)
    beside_torch("The same, half of them into one", rows, 30_000, torch.randint(-30_000, 30_000, (100_000,)).relu())
    beside_torch("The same, over 35 decades", rows * 10 ** (-35 * torch.rand_like(rows)), 30_000)
    twice = torch.randint(30_000, (50_000,)).repeat(2)
    beside_torch("The same, in pairs that cancel", torch.cat([rows[::2], -rows[::2]]), 30_000, twice)
    beside_torch("The same, transposed", rows.T.contiguous().T, 30_000)
    beside_torch("20 rows of 8 into 5", torch.randn(20, 8, dtype=dtype), 5, calls=500)

heading("Segment sums that the fast pass cannot settle")
pairs = torch.randn(50_000, 64, dtype=torch.float64) * 10 ** (-100 * torch.rand(50_000, 64, dtype=torch.float64))
beside_torch(
    "100,000 rows of 64 that cancel", torch.cat([pairs, -pairs]), 5000, torch.randint(5000, (50_000,)).repeat(2)
)

if not wanted("memory"):
    sys.exit()
x, ids = torch.randn(MILLION, 64).numpy(), torch.randint(100_000, (MILLION,)).numpy()
tracemalloc.start()
extra = -lb.segment_sum(x, ids, 100_000).nbytes + tracemalloc.get_traced_memory()[1]
print(f"\nA million rows of 64 into 100,000 take {extra / 1e6:.0f} MB beyond their result.")
