"""The table that drives the framework tests: a row here tests an operation in every framework and mode."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import lastbit as lb

_rng = np.random.default_rng(0)
X = (_rng.random((3, 40)) * 2.0 ** _rng.integers(-3, 3, (3, 40)) + 0.01).astype(np.float32)
TANGENT = _rng.standard_normal(X.shape).astype(np.float32)
MASK = (np.random.default_rng(1).random(X.shape) < 0.6).tolist()
E3M2 = lb.Format(3, 2, subnormals=False)


class Case(NamedTuple):
    call: Callable
    smooth: Callable | None  # in torch's own operations: the function whose derivatives it should have
    on_device: bool = False  # whether it compiles with no call back to the host


def same(x):
    return x * 1


def ids(x, numbers):
    return x.new_tensor(numbers).long()


CASES = {
    "sum": Case(lambda x: lb.sum(x), lambda x: x.sum(), True),
    "mean": Case(lambda x: lb.mean(x, 0, keepdims=True), lambda x: x.mean(0, keepdim=True), True),
    "var": Case(lambda x: lb.var(x, 0, correction=1), lambda x: x.var(0), True),
    "std": Case(lambda x: lb.std(x, -1), lambda x: x.std(-1, correction=0), True),
    "norm": Case(lambda x: lb.norm(x, (0, 1)), lambda x: x.norm(), True),
    "masked_sum": Case(lambda x: lb.sum(x, 0, where=MASK), lambda x: (x * x.new_tensor(MASK)).sum(0), True),
    "masked_mean": Case(lambda x: lb.mean(x, where=x > 0.2), lambda x: x[x > 0.2].mean(), True),
    "masked_std": Case(lambda x: lb.std(x, 1, ddof=1, where=MASK[0]), lambda x: x[:, MASK[0]].std(1), True),
    "vecdot": Case(lambda x: lb.vecdot(x, x[0]), lambda x: x @ x[0], True),
    "dot": Case(lambda x: lb.dot(x[0], x[1]), lambda x: x[0] @ x[1], True),
    "matmul": Case(lambda x: lb.matmul(x[:, :3], x), lambda x: x[:, :3] @ x),
    "shared_weight": Case(
        lambda x: lb.matmul(x[:, None, :3], x[None, :, 3:9]), lambda x: x[:, None, :3] @ x[None, :, 3:9]
    ),
    "cumsum": Case(lambda x: lb.cumsum(x, 0), lambda x: x.cumsum(0)),
    "normalize": Case(lambda x: lb.normalize(x), lambda x: x / x.sum(-1, keepdim=True)),
    "global_norm": Case(lambda x: lb.global_norm({"a": x[:2], "b": [x[2], None]}), lambda x: x.norm(), True),
    "segment_sum": Case(
        lambda x: lb.segment_sum(x, [2, 0, 2], 4), lambda x: x.new_zeros(4, 40).index_add(0, ids(x, [2, 0, 2]), x), True
    ),
    "exp": Case(lambda x: lb.math.exp(x), lambda x: x.exp()),
    "pow": Case(lambda x: lb.math.pow(x, x[0]), lambda x: x ** x[0]),
    "softmax": Case(lambda x: lb.softmax(x, 0), lambda x: x.softmax(0)),
    "log_softmax": Case(lambda x: lb.log_softmax(x), lambda x: x.log_softmax(-1)),
    "logsumexp": Case(lambda x: lb.logsumexp(x, 1), lambda x: x.logsumexp(1)),
    "cast": Case(lambda x: lb.cast(x, np.float16, rounding="up"), same, True),
    "stochastic_cast": Case(lambda x: lb.stochastic_cast(x, "bfloat16", 2**63 + 5, offset=2**32 - 7), same, True),
    "quantize": Case(lambda x: lb.quantize(x, E3M2, rounding="stochastic", seed=1, alg="threefry"), same, True),
    "few_bits": Case(
        lambda x: lb.quantize(x, "float8_e5m2", rounding="stochastic", random_bits=3, noise=5), same, True
    ),
    "mx": Case(lambda x: lb.quantize(x, "mxfp4"), same, True),
    "nvfp4": Case(lambda x: lb.quantize(x, "nvfp4", tensor_scale="auto"), same, True),
    "to_integer": Case(lambda x: lb.stochastic_cast(x, "int8", (1, 2)), None, True),
    "mx_scales": Case(lambda x: lb.quantize(x, "mxint8", return_parts=True)[0], None, True),
    "mx_elements": Case(lambda x: lb.quantize(x, "mxint8", axis=0, return_parts=True)[1], None, True),
}
SMOOTH = [name for name, case in CASES.items() if case.smooth]
