"""`lastbit cast` writes the library's bits, whole or not at all."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lastbit as lb
from lastbit._tools.checkpoints.tensor import PIECE


def codes(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_floats_are_rounded_and_the_rest_is_kept(dtype, lastbit, save, weights):
    metadata = {"format": "pt", "author": "naïve ✓"}
    assert lastbit("cast", save("in.safetensors", weights, metadata), "out.safetensors", "--to", dtype).status == 0
    assert safe_open("out.safetensors", "pt").metadata() == metadata
    result = load_file("out.safetensors")
    assert result.keys() == weights.keys()
    for name, x in weights.items():
        expected = x.astype(dtype) if x.dtype == np.float32 else x
        assert (str(result[name].dtype), result[name].shape) == (f"torch.{expected.dtype}", x.shape)
        assert codes(result[name]) == expected.tobytes()


def test_each_tensor_has_the_documented_noise(lastbit, save):
    x = np.full(PIECE + 100, 1 + 2**-8, np.float32)
    lastbit("cast", save("in.safetensors", {"a": x, "b": x}), "out.safetensors", "--to", "bf16", "--seed", 7)
    result = load_file("out.safetensors")
    seed = int.from_bytes(hashlib.sha256(b"\7\0\0\0\0\0\0\0a").digest()[:8], "little")
    assert codes(result["a"]) == lb.stochastic_cast(x, "bfloat16", seed, alg="philox").tobytes()
    assert 0.49 < (result["a"] != result["b"]).float().mean() < 0.51
    assert "".join(str(int(v > 1)) for v in result["a"][:16]) == "0000100010101100"


def test_noise_ignores_order_sharding_and_layout(lastbit, save, weights, sharded):
    save("one.safetensors", weights)
    np.savez("back.npz", **{name: np.array(weights[name], order="F") for name in reversed(weights)})
    for source, target in (("one.safetensors", "1.safetensors"), ("back.npz", "2.pt"), ("hub", "3")):
        assert lastbit("cast", source, target, "--to", "bfloat16", "--seed", 1).status == 0
        assert lastbit("diff", "1.safetensors", target).status == 0
    lastbit("cast", "hub", "4.safetensors", "--to", "bfloat16", "--seed", 2)
    assert lastbit("diff", "1.safetensors", "4.safetensors").status == 1


@pytest.mark.parametrize(
    ("options", "overflowed", "clamped", "zeroed"),
    [
        (["--to", "float16"], 2, 1, 2),
        (["--to", "float16", "--saturate"], 0, 4, 2),
        (["--to", "float8_e4m3fn"], 4, 0, 3),
        (["--to", "float64"], 0, 0, 0),
        (["--to", "float32", "--saturate"], 0, 1, 0),
    ],
)
def test_losses_are_counted(options, overflowed, clamped, zeroed, lastbit, save):
    x = np.float32([1, 0, -0.0, np.nan, np.inf, 65505, 7e4, -1e30, 2**-25, -1e-40, 1.5 * 2**-25])
    outcome = lastbit("cast", save("in.safetensors", {"x": x, "i": [1]}), "out.safetensors", "--json", *options)
    counts = {"overflowed": overflowed, "clamped": clamped, "zeroed": zeroed}
    assert outcome.json["converted"] == [{"name": "x", "dtype": "float32", "size": 11, **counts}]
    assert outcome.json["copied"] == ["i"]
    text = lastbit("cast", "in.safetensors", "again.safetensors", *options).out
    assert ("--saturate" in text) == bool(overflowed) and ("Nothing overflowed" in text) != any(counts.values())


def test_a_folder_stays_loadable(lastbit, sharded):
    (sharded / "tokenizer.json").write_text("{}")
    (sharded / "pytorch_model.bin").write_text("stale")
    assert "pytorch_model.bin" in lastbit("cast", "hub", "out", "--to", "float16").out
    assert set(os.listdir("out")) == set(os.listdir("hub")) - {"pytorch_model.bin"}
    assert json.loads(Path("out/config.json").read_text()) == {"torch_dtype": "float16", "layers": 1}
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 2 * (30 + 24 + 1) + 16 + 2
    assert lastbit("cast", "hub", "out", "--to", "float16", "--exclude", "embed.*", "--force").status == 0
    assert json.loads(Path("out/config.json").read_text())["torch_dtype"] == "float32"
    assert lastbit("diff", "hub", "out", "--include", "embed.*").status == 0


def test_a_torch_file_keeps_its_structure(lastbit):
    state = torch.nn.BatchNorm1d(2).state_dict()
    torch.save({"model": state, "epoch": 3, "betas": (0.9, 0.99)}, "in.pt")
    lastbit("cast", "in.pt", "out.pt", "--to", "bfloat16")
    result = torch.load("out.pt", weights_only=True)
    assert (result["epoch"], result["betas"], result["model"]._metadata) == (3, (0.9, 0.99), state._metadata)
    assert [x.dtype for x in result["model"].values()] == [torch.bfloat16] * 4 + [torch.int64]
    lastbit("cast", "in.pt", "out.safetensors", "--to", "bfloat16")
    assert safe_open("out.safetensors", "pt").metadata()["epoch"] == "3"
    assert "metadata: betas.0, betas.1, epoch" in lastbit("cast", "in.pt", "out.npz", "--to", "float16").out


def test_counters_are_copied_so_that_training_resumes(lastbit):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, weight.grad = torch.optim.AdamW([weight]), torch.ones(3)
    for _ in range(301):
        optimizer.step()
    torch.save({"optimizer": optimizer.state_dict(), "quantizer.step": torch.tensor(0.3)}, "in.pt")
    report = lastbit("cast", "in.pt", "out.pt", "--to", "bfloat16", "--json").json
    assert report["counters"] == report["copied"] == ["optimizer.state.0.step"]
    assert "counters that rounding would stall: optimizer.state.0.step" in report["notes"][0]
    result = torch.load("out.pt")
    assert result["quantizer.step"].dtype == result["optimizer"]["state"][0]["exp_avg"].dtype == torch.bfloat16
    optimizer.load_state_dict(result["optimizer"])
    optimizer.step()
    assert optimizer.state[weight]["step"] == 302


def test_counters_are_told_from_weights_by_name_and_value(lastbit, save):
    counters = ["global_step", "adam/t", "step_count", "steps.0", "ema.n_averaged", "tokens_seen", "Epoch"]
    others = ["timestep", "steps.0.bias", "step_embedding.weight", "discount", "w_t"]
    save("in.safetensors", {name: np.float32([301]) for name in counters + others})
    assert lastbit("cast", "in.safetensors", "out.safetensors", "--to", "bf16", "--json").json["copied"] == sorted(
        counters
    )


def test_excluded_tensors_of_any_kind_are_copied(lastbit):
    packed = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"odd": packed, "w": torch.ones(2)}, "in.safetensors")
    torch.save({"odd": packed, "odd.sparse": torch.eye(2).to_sparse(), "w": torch.ones(2)}, "in.pt")
    np.savez("in.npz", odd=np.array([{"a": 1}]), w=np.ones(2))
    header = {"odd": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [4, 7]}}
    text = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}, **header}).encode()
    Path("six.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4) + b"abc")
    options = "--to", "float16", "--exclude", "odd*"
    for file in ("in.safetensors", "in.pt", "in.npz", "six.safetensors"):
        assert "odd" in lastbit("cast", file, f"out-{file}", *options, "--json").json["copied"]
    result = torch.load("out-in.pt")
    assert codes(load_file("out-in.safetensors")["odd"]) == codes(result["odd"]) == b"\x21\xf7"
    assert result["odd"].dtype == packed.dtype and torch.equal(result["odd.sparse"].to_dense(), torch.eye(2))
    assert np.load("out-in.npz", allow_pickle=True)["odd"].tolist() == [{"a": 1}]
    assert safe_open("out-six.safetensors", "pt").get_slice("odd").get_dtype() == "F6_E2M3"
    assert Path("out-six.safetensors").read_bytes().count(b"abc") == 1
    assert "'odd.sparse' can only be copied" in lastbit("cast", "in.pt", "x.safetensors", *options).refusal()
    assert "--exclude" in lastbit("cast", "in.pt", "x.pt", "--to", "float16").refusal()


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_what_is_replaced_keeps_its_permissions(mode, lastbit, sharded):
    torch.save({"x": torch.ones(2)}, "x.pt")
    modes = {"x.pt": mode, "hub/config.json": mode, "hub/model-00001-of-00002.safetensors": mode, "hub": 0o700}
    for path, bits in modes.items():
        os.chmod(path, bits)
    for path in ("x.pt", "hub"):
        assert lastbit("cast", path, path, "--to", "float16", "--force").status == 0
    assert {path: os.stat(path).st_mode & 0o777 for path in modes} == modes


def test_numpy_files_load_in_numpy(lastbit, weights):
    np.savez("in.npz", **weights, labels=["a", "bc"])
    np.save("in.npy", np.asfortranarray(weights["embed.weight"]))
    for suffix in ("npz", "npy"):
        lastbit("cast", f"in.{suffix}", f"out.{suffix}", "--to", "float16")
    with np.load("out.npz") as result:
        assert result["labels"].tolist() == ["a", "bc"]
        for x in (np.load("out.npy"), result["embed.weight"]):
            np.testing.assert_array_equal(x, weights["embed.weight"].astype(np.float16), strict=True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["out.npz", "--to", "bfloat16"], "write .safetensors"),
        (["out.npy", "--to", "float16"], "holds one array"),
        (["out.gguf", "--to", "float16"], "end the name with"),
        (["no/out.npz", "--to", "float16"], "does not exist"),
        (["out.npz", "--to", "int8"], "--to takes one of"),
        (["out.npz", "--to", "float16", "--include", "typo"], "check the patterns"),
        (["in.safetensors", "--to", "float16"], "--force"),
    ],
)
def test_refusals_change_nothing(arguments, words, lastbit, save, weights):
    before = save("in.safetensors", weights).read_bytes()
    assert words in lastbit("cast", "in.safetensors", *arguments).refusal()
    assert os.listdir() == ["in.safetensors"] and Path("in.safetensors").read_bytes() == before


def test_force_works_in_place_and_spares_strangers(lastbit, save, sharded):
    save("x.safetensors", {"x": np.float32([1, 2])})
    assert lastbit("cast", "x.safetensors", "x.safetensors", "--to", "float16", "--force").status == 0
    assert codes(load_file("x.safetensors")["x"]) == np.float16([1, 2]).tobytes()
    thesis = save("mine/thesis.safetensors", {})
    assert "would lose thesis" in lastbit("cast", "hub", "mine", "--to", "float16", "--force").refusal()
    assert thesis.exists()


@pytest.mark.parametrize("path", ["folder/pytorch_model.bin", "folder"])
def test_a_mapped_file_is_replaced_in_place(path, lastbit):
    """Windows refuses that while any tensor still points into the file."""
    os.mkdir("folder")
    torch.save({"x": torch.ones(2), "ids": torch.arange(2)}, "folder/pytorch_model.bin")
    torch.save({"ids": torch.arange(2)}, "folder/copied.pt")
    outcome = lastbit("cast", path, path, "--to", "float16", "--force")
    assert outcome.status == 0, outcome.err
    assert torch.load("folder/pytorch_model.bin")["x"].dtype == torch.float16


# The command gets a signal after its first piece.
STOPPED = """
import lastbit, lastbit._cli
real = lastbit.cast
def cast(*args, **options):
    lastbit.cast = lambda *args, **options: signal.raise_signal({number})
    return real(*args, **options)
lastbit.cast = cast
lastbit._cli.main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_file(number, lastbit, save):
    save("in.safetensors", {"x": np.ones(2 * PIECE, np.float32)})
    Path("out.safetensors").write_text("old")
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + STOPPED.format(
        number=int(number)
    )
    arguments = ["cast", "in.safetensors", "out.safetensors", "--to", "bfloat16", "--force"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (128 + number, "")
    assert sorted(os.listdir()) == ["in.safetensors", "out.safetensors"]
    assert Path("out.safetensors").read_text() == "old"


@pytest.mark.parametrize("target", ["out.safetensors", "out.npz", "out.pt", "out"])
def test_a_full_disk_leaves_nothing(target, lastbit, save):
    resource = pytest.importorskip("resource")
    save("in/model.safetensors", {"x": np.ones(2**21, np.float32)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        outcome = lastbit("cast", "in", target, "--to", "float16")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "not written, and nothing was changed: File too large" in outcome.refusal()
    assert os.listdir() == ["in"]
