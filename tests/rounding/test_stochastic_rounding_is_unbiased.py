import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracles import stream
from oracles.grids import INTEGERS, NARROW, WIDE, assert_same, grid, random_codes, round_value, values

import lastbit as lb

ALGS = ["philox", "threefry"]
SEED = 0x0123456789ABCDEF


def oracle(x, target, seed, alg="philox", offset=0, saturate=False):
    on = grid(target)
    return [round_value(v, on, stream.below(alg, seed, offset + i), saturate) for i, v in enumerate(values(x))]


def test_the_oracle_gives_random123s_known_answers():
    assert stream.philox((0, 0, 0, 0), (0, 0)) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    counter, key = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert stream.philox(counter, key) == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]
    assert stream.threefry((0, 0), (0, 0)) == [0x6B200159, 0x99BA4EFE]
    assert stream.threefry(counter[:2], counter[2:]) == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize(
    ("source", "alg"), [*((s, "philox") for s in [*WIDE, "float8_e5m2", "int32"]), ("float32", "threefry")]
)
def test_every_target_follows_the_rule(source, alg):
    rng = np.random.default_rng(1)
    with np.errstate(all="ignore"):
        ordinary = (rng.standard_normal(90) * 2.0 ** rng.integers(-12, 12, 90)).astype(source)
    x = np.concatenate([random_codes(source, 50), ordinary])
    for target in [*WIDE, *NARROW, *INTEGERS] if source in WIDE[:2] else ["float8_e4m3fn", "float4_e2m1fn", "int8"]:
        for saturate in (False, True):
            result = lb.stochastic_cast(x, target, SEED, alg=alg, offset=3, saturate=saturate)
            assert_same(result, oracle(x, target, SEED, alg, 3, saturate), x)


@pytest.mark.parametrize("alg", ALGS)
@pytest.mark.parametrize("digits", [1, 2])
@pytest.mark.parametrize("offset", [0, 2**35 - 301, 2**56 - 600])
def test_ties_draw_further_digits(alg, digits, offset):
    tied = np.array(
        [sum(stream.digit(alg, 9, offset + i, k) / 65536 ** (k + 1) for k in range(digits)) for i in range(600)]
    )
    assert not lb.stochastic_cast(tied, "int8", 9, alg=alg, offset=offset).any()
    x = tied + 0.5 / 65536**digits
    result = lb.stochastic_cast(x, "int8", 9, alg=alg, offset=offset)
    assert_same(result, oracle(x, "int8", 9, alg, offset))
    assert 240 < result.sum(dtype=int) < 360


@pytest.mark.parametrize("alg", ALGS)
def test_float32_ties_draw_further_digits(alg):
    first = np.array([stream.digit(alg, 4, i, 0) for i in range(600)])
    x = ((first + 0.5) * 2.0**-25).astype(np.float32)  # f = (d0 + 1/2) / 65536 of e4m3's smallest step
    assert_same(lb.stochastic_cast(x, "float8_e4m3fn", 4, alg=alg), oracle(x, "float8_e4m3fn", 4, alg))
    for extra in (-1, 0, 1):
        x = (0x3F800000 + np.clip(first + extra, 0, 65535)).astype(np.uint32).view(np.float32)
        assert_same(lb.stochastic_cast(x, "bfloat16", 4, alg=alg), oracle(x, "bfloat16", 4, alg))


@pytest.mark.parametrize("alg", ALGS)
@pytest.mark.parametrize(
    ("value", "target", "step"), [(1.001, "bfloat16", 2**-7), (-3.3, "float8_e5m2", 0.5), (2**-18, "int8", 1)]
)
def test_the_mean_is_the_input(alg, value, target, step):
    count, x = 1 << 24, np.float32(value)
    result = lb.stochastic_cast(np.broadcast_to(x, count), target, 1, alg=alg).astype(np.float32)
    f = float(x) / step % 1
    assert abs(result.mean(dtype=float) - float(x)) < 4 * step * np.sqrt(f * (1 - f) / count)


def test_neighbours_and_seeds_are_independent():
    a, b = (lb.stochastic_cast(np.full(1 << 20, 0.5), "int8", seed) * 2.0 - 1 for seed in (0, 1))
    assert all(abs(np.mean(a * other)) < 4 / 1024 for other in (b, *(np.roll(a, lag) for lag in (1, 2, 8, 512))))


def test_cases_that_others_get_wrong():
    assert abs(lb.stochastic_cast(np.full(10**6, 100.5, "bfloat16"), "int32", 0).mean() - 100.5) < 0.002
    assert lb.stochastic_cast(np.float32(np.inf), "int32", 0) == 2**31 - 1
    nans = np.tile(np.uint32([0x7FFFFFFF, 0x7F800001, 0xFFFFFFFF]), 50).view(np.float32)
    assert np.isnan(lb.stochastic_cast(nans, "bfloat16", 0).astype(np.float32)).all()


X = np.random.default_rng(0).standard_normal(3000).astype(np.float32)


def test_a_slice_with_its_offset_rounds_as_in_the_whole():
    whole = lb.stochastic_cast(X, "bfloat16", 5)
    for start in (1, 7, 513, 2999):
        assert_same(lb.stochastic_cast(X[start:], "bfloat16", 5, offset=start), whole[start:])


def test_each_form_of_seed_gives_one_key():
    expected = lb.stochastic_cast(X, "bfloat16", 2**64 - 2**32 + 7, alg="philox")
    for seed in ((7, -1), [7 + 2**32, 2**32 - 1], np.int32([7, -1]), np.uint64(2**64 - 2**32 + 7)):
        assert_same(lb.stochastic_cast(X, "bfloat16", seed), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seed": None}, TypeError, "seed must be an integer, a pair"),
        ({"seed": 1.5}, TypeError, "seed must be"),
        ({"seed": (1, 2, 3)}, TypeError, "seed must be"),
        ({"seed": -1}, ValueError, "from 0 to"),
        ({"seed": 2**64}, ValueError, "from 0 to"),
        ({"seed": 0, "offset": -1}, ValueError, "offset"),
        ({"seed": 0, "offset": 2**56 - 1}, ValueError, "smaller offset"),
        ({"seed": 0, "alg": "mt"}, ValueError, "philox"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        lb.stochastic_cast(X, "bfloat16", **options)


@pytest.mark.parametrize("alg", ALGS)
def test_a_generator_walks_along_the_stream(alg):
    noise = lb.Generator(5, alg=alg)
    pieces = [noise.stochastic_cast(piece, "bfloat16") for piece in np.split(X, [3, 3, 1000])]
    assert_same(np.concatenate(pieces), lb.stochastic_cast(X, "bfloat16", 5, alg=alg))


def test_a_generator_resumes_exactly():
    noise, loaded = lb.Generator(5, alg="threefry"), lb.Generator(0)
    noise.stochastic_cast(X, "bfloat16")
    loaded.load_state_dict(json.loads(json.dumps(noise.state_dict())))
    copies = [loaded, pickle.loads(pickle.dumps(noise)), copy.deepcopy(noise)]
    expected = noise.stochastic_cast(X, "bfloat16")
    for other in copies:
        assert_same(other.stochastic_cast(X, "bfloat16"), expected)


def test_failures_leave_a_generator_as_it_was():
    noise = lb.Generator(5)
    before = noise.state_dict()
    with pytest.raises(TypeError):
        noise.stochastic_cast(X, "float7")
    for change, message in [
        ({"version": 2}, "upgrade"),
        ({"offset": None}, "offset"),
        ({"alg": "x", "offset": 9}, "alg"),
    ]:
        with pytest.raises(ValueError, match=message):
            noise.load_state_dict(before | change)
    assert noise.state_dict() == before


def test_threads_that_share_a_generator_never_share_noise():
    noise = lb.Generator(5)
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(lambda _: noise.stochastic_cast(X, "bfloat16").tobytes(), range(40)))
    assert len(results) == 40


def test_a_generator_refuses_a_cuda_graph_that_would_replay_its_noise(monkeypatch):
    import torch

    noise = lb.Generator(7)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        noise.stochastic_cast(torch.ones(4), "bfloat16")
    assert noise.state_dict()["offset"] == 0
