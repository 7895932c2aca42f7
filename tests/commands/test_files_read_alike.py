"""However a checkpoint was saved, it reads the same; a broken one is refused in a line."""

import codecs
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from argparse import Namespace
from collections import OrderedDict
from pathlib import Path, PosixPath, WindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch

from lastbit._tools.checkpoints import layout
from lastbit._tools.checkpoints.errors import UserError
from lastbit._tools.checkpoints.folders import open_model
from lastbit._tools.checkpoints.formats.opening import open_checkpoint
from lastbit._tools.checkpoints.selection import Filter
from lastbit._tools.checkpoints.tensor import PIECE


def contents(tensors):
    return {name: (x.dtype.name, x.shape, x.tobytes()) for name, x in tensors.items()}


def read(path):
    model = open_model(Path(path), Filter())
    return contents({name: tensor.read() for name, tensor in model.select(model.main, Filter())[0].items()})


def as_torch(weights):
    return OrderedDict((name, torch.from_numpy(x)) for name, x in weights.items())


def swapped(x):
    return x.astype(x.dtype.newbyteorder(">"))


SAVERS = {
    "safetensors": lambda w, f: f.write(safetensors.torch.save(as_torch(w))),
    "npz": lambda w, f: np.savez(f, **w),
    "compressed": lambda w, f: np.savez_compressed(f, **w),
    "fortran": lambda w, f: np.savez(f, **{name: np.array(x, order="F") for name, x in w.items()}),
    "big-endian": lambda w, f: np.savez(f, **{name: swapped(x) for name, x in w.items()}),
    "torch": lambda w, f: torch.save(as_torch(w), f),
    "old torch": lambda w, f: torch.save(as_torch(w), f, _use_new_zipfile_serialization=False),
    "strided torch": lambda w, f: torch.save(as_torch({name: np.array(x, order="F") for name, x in w.items()}), f),
}


def saved(how, weights, path):
    with open(path, "wb") as stream:
        SAVERS[how](weights, stream)
    return path


@pytest.mark.parametrize("how", SAVERS)
def test_each_way_of_saving(how, weights, tmp_path):
    weights["long"] = np.arange(3 * (PIECE // 2 + 1), dtype=np.float32).reshape(3, -1)
    assert read(saved(how, weights, tmp_path / "no suffix")) == contents(weights)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_in_fortran_order_and_big_endian(version, weights, tmp_path):
    x = weights["layer.weight"]
    with open(tmp_path / "x.npy", "wb") as stream:
        np.lib.format.write_array(stream, np.asfortranarray(swapped(x)), version)
    assert read(tmp_path / "x.npy") == contents({"arr_0": x})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_or_its_index(encoding, sharded, weights):
    index = sharded / "model.safetensors.index.json"
    index.write_bytes(codecs.encode(index.read_text(), encoding))
    assert read(sharded) == read(index) == contents(weights)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "complex64", "uint16"]
)
def test_narrow_dtypes(dtype, tmp_path):
    tensors = {"x": torch.tensor([1.0, 3.0, 0.0]).to(getattr(torch, dtype))}
    safetensors.torch.save_file(tensors, tmp_path / "x.safetensors")
    torch.save(tensors, tmp_path / "x.pt")
    expected = contents({"x": np.array([1.0, 3.0, 0.0]).astype(dtype)})
    assert read(tmp_path / "x.safetensors") == read(tmp_path / "x.pt") == expected


def test_packed_float4(tmp_path):
    packed = torch.tensor([0x21, 0xF7], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"x": packed}, tmp_path / "x.safetensors")
    torch.save({"x": packed}, tmp_path / "x.pt")
    expected = contents({"x": np.array([0.5, 1, 6, -6]).astype("float4_e2m1fn")})
    assert read(tmp_path / "x.safetensors") == read(tmp_path / "x.pt") == expected


@pytest.mark.parametrize(
    "shape", [(70, 90), (3, 2000), (2000, 3), (1, 3000), (7, 11, 13, 5), (2, 600, 2), (300, 1, 40)]
)
@pytest.mark.parametrize("how", ["fortran", "strided torch", "torch"])
def test_arrays_of_many_blocks(shape, how, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "BLOCK_BYTES", 2000)
    weights = {"x": np.arange(np.prod(shape), dtype=np.float32).reshape(shape)}
    assert read(saved(how, weights, tmp_path / "x")) == contents(weights)


def test_torch_views_of_any_strides(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "BLOCK_BYTES", 100)
    x = torch.arange(240.0).reshape(2, 4, 5, 6)
    z = torch.complex(x, -x)
    views = {"a": x.permute(2, 0, 3, 1), "b": x[:, 1::2], "c": x[0, 0].expand(3, 5, 6), "d": z.conj()}
    torch.save(views, tmp_path / "x.pt")
    assert read(tmp_path / "x.pt") == contents({name: view.numpy(force=True) for name, view in views.items()})


@pytest.mark.parametrize("command", [["cast", "x.npy", "y.npy", "--to", "float16"], ["diff", "x.npy", "c.npy"]])
def test_fortran_order_is_read_in_bounded_memory(command, lastbit, monkeypatch):
    monkeypatch.setattr(layout, "BLOCK_BYTES", 2**20)
    x = np.random.default_rng(0).random((4000, 3000), np.float32)
    np.save("c.npy", x)
    np.save("x.npy", np.asfortranarray(x))
    lastbit("cast", "c.npy", "expected.npy", "--to", "float16")
    tracemalloc.start()
    try:
        assert lastbit(*command).status == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 3
    if command[0] == "cast":
        np.testing.assert_array_equal(np.load("y.npy"), x.astype(np.float16), strict=True)


def test_numpy_values_and_namespaces_in_torch_files(lastbit):
    state = np.random.RandomState(0).get_state()
    arguments = Namespace(rate=np.float32(0.5), out=Path("runs"), prior=torch.ones(2))
    torch.save({"numpy": state, "args": arguments, "best": np.float64(0.25), "mean": np.float32([1.5])}, "x.pt")
    assert read("x.pt") == contents({"numpy.1": state[1], "args.prior": np.ones(2, "f4"), "mean": np.float32([1.5])})
    assert lastbit("cast", "x.pt", "y.pt", "--to", "float16").status == 0
    result = torch.load("y.pt", weights_only=False)
    assert (result["args"].rate, result["args"].out, result["args"].prior.dtype) == (0.5, Path("runs"), torch.float16)
    assert (type(result["best"]), result["mean"].dtype) == (np.float64, np.float16)
    np.random.RandomState().set_state(result["numpy"])
    assert np.ndarray not in torch.serialization.get_safe_globals()


@pytest.mark.parametrize("kind", [PosixPath, WindowsPath])
def test_a_torch_file_may_hold_a_path_of_either_system(kind, lastbit):
    class SavedThere:
        def __reduce__(self):
            return kind, ("runs", "a")

    torch.save({"out": SavedThere(), "w": torch.ones(2)}, "x.pt")
    assert lastbit("cast", "x.pt", "y.pt", "--to", "float16").status == 0
    assert torch.load("y.pt", weights_only=False)["out"].parts == ("runs", "a")
    assert read("y.pt") == contents({"w": np.ones(2, np.float16)})


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_protocol_that_torch_refuses_is_named(zipped, lastbit):
    torch.save({"x": torch.ones(2)}, "x.pt", pickle_protocol=4, _use_new_zipfile_serialization=zipped)
    assert "pickle protocol 4" in lastbit("diff", "x.pt", "x.pt").refusal()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32(lastbit):
    for name, imaginary in (("a.pt", 2), ("b.pt", 2 + 2**-9)):
        torch.save({"z": torch.tensor([1 + imaginary * 1j]).to(torch.complex32), "w": torch.ones(1)}, name)
    if "complex32" not in np.sctypeDict:
        assert "it is a torch.complex32 tensor" in lastbit("diff", "a.pt", "b.pt").refusal()
    else:
        entry = lastbit("diff", "a.pt", "b.pt", "--json").json["tensors"][0]
        assert (entry["name"], entry["differing"], entry["max_ulps"]) == ("z", 1, 1)
    assert lastbit("cast", "a.pt", "c.pt", "--to", "bfloat16", "--exclude", "z").status == 0
    assert torch.view_as_real(torch.load("c.pt")["z"]).tolist() == [[1, 2]]


def test_nested_torch_files_get_dotted_names(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    torch.save({"model": {"w": weight}, "state": [{0: torch.zeros(1)}], "epoch": 3}, tmp_path / "x.pt")
    expected = {"model.w": np.ones(2, np.float32), "state.0.0": np.zeros(1, np.float32)}
    assert read(tmp_path / "x.pt") == contents(expected)


def test_safetensors_and_diff_need_no_framework(save):
    path = save("x.safetensors", {"x": np.ones(3, "bfloat16")})
    hidden = "import sys; sys.modules.update(torch=None, jax=None, tensorflow=None, numba=None)"
    code = f"{hidden}; from lastbit._cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "diff", path, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, "Match: 1 identical.", "")


@pytest.mark.parametrize("how", SAVERS)
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.99])
def test_truncated_files(how, kept, lastbit, weights, tmp_path):
    path = saved(how, weights, tmp_path / "cut")
    os.truncate(path, int(path.stat().st_size * kept))
    assert lastbit("diff", "cut", "cut").refusal().startswith("lastbit: cut: ")


def npy_claiming(shape):
    header = str({"descr": "<f4", "fortran_order": False, "shape": shape}).encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(8)


def safetensors_claiming(size):
    header = json.dumps({"x": {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n", "git lfs pull"),
        (b"<!doctype html><title>Sign in</title>", "not a safetensors"),
        (pickle.dumps({"x": [1.0]}), "not a safetensors"),
        (npy_claiming((2**40,)), "header claims"),
        (npy_claiming((-1,)), "header claims"),
        (safetensors_claiming(2**40), "truncated"),
        ((2**50).to_bytes(8, "little") + b"{}", "truncated"),
    ],
)
@pytest.mark.parametrize("command", [["diff", "bad", "bad"], ["audit", "bad"], ["cast", "bad", "o.npz", "--to=fp16"]])
def test_what_is_no_checkpoint(data, words, command, lastbit):
    Path("bad").write_bytes(data)
    assert words in lastbit(*command).refusal()
    assert os.listdir() == ["bad"]


def test_missing_files_and_shards(lastbit, sharded):
    with pytest.raises(FileNotFoundError) as missing:
        os.stat("gone.npy")  # each system has its own words
    assert lastbit("audit", "gone.npy").refusal() == f"lastbit: gone.npy: {missing.value.strerror}"
    assert "no weight_map" in lastbit("diff", "hub/config.json", "hub").refusal()
    first, second = sorted(sharded.glob("*.safetensors"))
    first.write_bytes(second.read_bytes())
    assert "which lacks it" in lastbit("diff", "hub", "hub").refusal()
    (sharded / "model.safetensors.index.json").rename("index")
    assert "no index" in lastbit("diff", "hub", "hub").refusal()
    Path("index").rename(sharded / "model.safetensors.index.json")
    first.unlink()
    assert first.name in lastbit("diff", "hub", "hub").refusal()


def test_a_flipped_bit_in_an_archive_is_noticed(lastbit):
    np.savez("x.npz", x=np.zeros(5000))
    data = bytearray(Path("x.npz").read_bytes())
    data[len(data) // 2] ^= 1
    Path("x.npz").write_bytes(data)
    assert "damaged" in lastbit("diff", "x.npz", "x.npz").refusal()


def test_a_file_that_shrinks_while_open(save):
    path = save("x.safetensors", {"x": np.zeros(100)})
    tensor = open_checkpoint(path).tensors["x"]
    os.truncate(path, 200)
    with pytest.raises(UserError, match="ends inside a tensor"):
        tensor.read()


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_no_pickle_is_run(lastbit, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"x": MakesFolder()}, "new.pt")
    torch.save({"x": MakesFolder()}, "old.pt", _use_new_zipfile_serialization=False)
    np.savez("x.npz", x=np.array([MakesFolder()]), y=np.ones(2))
    torch.save({"x": np.array([MakesFolder()])}, "array.pt")
    torch.save(Namespace(x=MakesFolder()), "namespace.pt")
    for file in ("new.pt", "old.pt", "x.npz", "array.pt", "namespace.pt"):
        assert "runs no pickle" in lastbit("diff", file, file).refusal()
    assert lastbit("diff", "x.npz", "x.npz", "--exclude", "x").status == 0
    assert not os.path.exists("unpickled")


def test_entries_without_plain_values_are_named(lastbit):
    np.save("x.npy", np.ones(2, "bfloat16"))
    assert "safetensors" in lastbit("diff", "x.npy", "x.npy").refusal()
    torch.save({"s": torch.eye(2).to_sparse()}, "x.pt")
    assert "'s': it is a sparse" in lastbit("diff", "x.pt", "x.pt").refusal()
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.write("x.pt")
    assert "unzip it" in lastbit("diff", "x.zip", "x.zip").refusal()
