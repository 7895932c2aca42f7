"""Each file of a model's folder is compared or converted, or else named."""

import json
import os
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

FILES = [
    "model.safetensors",
    "model_head.safetensors",
    "model.fp16.safetensors",
    "adapter_model.bin",
    "optimizer.pt",
    "EMA.SAFETENSORS",
    "2_Dense/model.safetensors",
    "a/b/pytorch_model.bin",
    "a/stats.npz",
]
LINKS = pytest.mark.skipif(os.name == "nt", reason="on Windows, making a link takes a privilege")


def write(path, tensors):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: torch.as_tensor(value) for name, value in tensors.items()}
    if path.suffix == ".npz":
        np.savez(path, **tensors)
    else:
        (save_file if path.suffix.lower() == ".safetensors" else torch.save)(tensors, path)


def load(path):
    if path.endswith(".npz"):
        return {name: torch.from_numpy(x) for name, x in np.load(path).items()}
    return load_file(path) if path.lower().endswith(".safetensors") else torch.load(path)


def write_shards(index, tensors, pattern):
    places = {name: pattern.format(f"0000{i}-of-0000{len(tensors)}") for i, name in enumerate(tensors, 1)}
    for name, file in places.items():
        write(Path(index).with_name(file), {name: tensors[name]})
    Path(index).write_text(json.dumps({"weight_map": places}))


def listing(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def model(lastbit):
    """The folder A."""
    for number, file in enumerate(FILES):
        write(f"A/{file}", {"w": [number + 0.1]})


@pytest.mark.parametrize("file", FILES)
def test_a_difference_in_any_file_is_found(file, lastbit, model):
    shutil.copytree("A", "B")
    assert lastbit("diff", "A", "B").out.strip() == f"Match: {len(FILES)} identical."
    write(f"B/{file}", {"w": [-1.0]})
    outcome = lastbit("diff", "A", "B", "--json")
    assert (outcome.status, outcome.json["counts"]) == (1, {"different": 1, "identical": len(FILES) - 1})
    assert outcome.json["tensors"][0]["files"] == [file, file]
    assert f"do not match: {file}." in lastbit("diff", "A", "B").out
    os.remove(f"B/{file}")
    outcome = lastbit("diff", "A", "B")
    assert outcome.status == 1 and f"{file} is missing from B" in outcome.out


def test_patterns_choose_by_name_or_by_file(lastbit, model):
    def compared(*options):
        return sorted(entry["name"] for entry in lastbit("diff", "A", "A", "--json", *options).json["tensors"])

    assert compared("--include", "2_Dense/*") == ["2_Dense/model:w"]
    assert compared("--include", "optimizer.pt") == compared("--include", "optimizer:*") == ["optimizer:w"]
    assert compared("--include", "model.safetensors") == ["w"]
    assert len(compared("--include", "w")) == len(FILES) and "w" in compared("--exclude", "*.safetensors")
    assert "Not compared: optimizer:w (left out by" in lastbit("diff", "A", "A", "--exclude", "optimizer.pt").out


def test_pipelines_pair_across_formats_and_sharding(lastbit):
    tensors = {"x": [0.1], "y": [0.2]}
    write("A/unet/diffusion_pytorch_model.bin", tensors)
    write("A/text_encoder/pytorch_model.fp16.bin", tensors)
    write_shards("B/unet/diffusion_pytorch_model.safetensors.index.json", tensors, "m-{}.safetensors")
    write_shards("B/text_encoder/model.safetensors.index.fp16.json", tensors, "model.fp16-{}.safetensors")
    assert lastbit("diff", "A", "B").out.strip() == "Match: 4 identical."
    for source, target in (("A", "C"), ("B", "D"), ("B", "one.safetensors")):
        assert lastbit("cast", source, target, "--to", "bfloat16", "--seed", 1).status == 0
        assert lastbit("diff", "C", target, "--json").json["counts"] == {"identical": 4}
    assert listing("D") == listing("B")
    assert (
        json.loads(Path("D/text_encoder/model.safetensors.index.fp16.json").read_text())["metadata"]["total_size"] == 4
    )


def test_main_weights_pair_whatever_their_names(lastbit):
    for file in ("A/one.safetensors", "B/two.safetensors", "C/one.bin", "A/more.pt", "B/more.pt", "C/more.pt"):
        write(file, {"w": [float("more" in file)]})
    for a, b in ("AB", "AC", "CA"):
        assert [entry["name"] for entry in lastbit("diff", a, b, "--json").json["tensors"]] == ["more:w", "w"]
        assert lastbit("diff", a, b).status == 0


def test_a_single_file_meets_the_main_weights_and_the_rest_is_named(lastbit, model):
    report = lastbit("diff", "A/model.safetensors", "A", "--json").json
    assert report["match"] and {item["name"] for item in report["skipped"]} == set(FILES[1:])
    report = lastbit("cast", "A", "out.safetensors", "--to", "float16", "--json").json
    assert list(load("out.safetensors")) == ["w"] and {item["name"] for item in report["left_out"]} == set(FILES[1:])


@LINKS
def test_whatever_is_not_compared_is_named(lastbit):
    for folder in "AB":
        write(f"{folder}/model.safetensors", {"w": [1.0]})
        write(f"{folder}/.ema.safetensors", {"w": [1.0]})
        torch.save(Fraction(1), f"{folder}/training_args.bin")
        torch.save({"epoch": ord(folder), "rate": 0.1, "s": torch.eye(2).to_sparse()}, f"{folder}/scheduler.pt")
        Path(folder, "model.gguf").write_text(folder)
        Path(folder, "tf_model.h5").write_text("same")
        Path(folder, "notes.txt").write_text("")
        Path(folder, "cut.pt").write_bytes(b"PK\3\4")
        Path(folder, "gone.bin").symlink_to("nowhere")
        Path(folder, "loop").symlink_to(".")
        os.mkfifo(f"{folder}/pipe")
    skipped = {item["name"]: item for item in lastbit("diff", "A", "B", "--json").json["skipped"]}
    inner = {"scheduler:epoch", "scheduler:rate", "scheduler:s"}
    assert skipped.keys() == set(os.listdir("A")) - {"model.safetensors", "scheduler.pt"} | inner
    assert {name for name, item in skipped.items() if item["same"] is False} == {"model.gguf", "scheduler:epoch"}
    for name, words in (("training_args.bin", "Fraction"), ("cut.pt", "truncated"), ("gone.bin", "link to nowhere")):
        assert words in skipped[name]["reason"]
    outcome = lastbit("diff", "A", "B")
    assert outcome.out.startswith("Match: 1 identical. Not compared: 9 files, 1 tensor, 2 other values.\n")
    assert outcome.status == 0 and all(name in outcome.out for name in [*skipped, "scheduler.pt"])

    report = lastbit("cast", "A", "C", "--to", "float16", "--json").json
    left_out = {item["name"] for item in report["left_out"]}
    assert left_out == {".ema.safetensors", "gone.bin", "loop", "pipe", "tf_model.h5"}
    assert listing("C") == set(os.listdir("A")) - left_out
    unconverted = {item["name"] for item in report["unconverted"]}
    assert unconverted == {"training_args.bin", "model.gguf", "cut.pt", "scheduler:s"}
    assert all(name in " ".join(report["notes"]) for name in left_out | unconverted)


@pytest.mark.parametrize("file", ["model.safetensors", "2_Dense/model.safetensors"])
def test_damage_to_the_weights_that_a_loader_takes_is_an_error(file, lastbit, model):
    os.truncate(f"A/{file}", 20)
    assert f"{Path('A', file)}: truncated" in lastbit("diff", "A", "A").refusal()


@LINKS
@pytest.mark.parametrize("file", ["model.safetensors", "2_Dense/model.safetensors"])
def test_a_broken_link_to_those_weights_is_an_error(file, lastbit, model):
    os.remove(f"A/{file}")
    os.symlink("../blobs/0", f"A/{file}")
    assert f"A/{file}: a link to ../blobs/0" in lastbit("cast", "A", "B", "--to", "float16").refusal()
    assert lastbit("diff", "A", "A", "--exclude", "2_Dense/*").status == (0 if "/" in file else 2)


@LINKS
def test_every_set_is_converted_through_links(lastbit, model):
    os.mkdir("snapshot")
    for name in os.listdir("A"):
        os.symlink(f"../A/{name}", f"snapshot/{name}")
    outcome = lastbit("cast", "snapshot", "B", "--to", "float16")
    assert "converted to float16 too: model.fp16" not in outcome.out
    assert listing("B") == set(FILES) and not any(path.is_symlink() for path in Path("B").rglob("*"))
    for file in FILES:
        torch.testing.assert_close(load(f"B/{file}")["w"], load(f"A/{file}")["w"].half(), rtol=0, atol=0)
    assert "converted to float64 too: model.fp16.safetensors" in lastbit("cast", "A", "C", "--to", "float64").out
    assert "unconverted: a/stats.npz (its format has no bfloat16)" in lastbit("cast", "A", "D", "--to", "bf16").out
    assert Path("D/a/stats.npz").read_bytes() == Path("A/a/stats.npz").read_bytes()


@pytest.mark.parametrize("folder", ["", "sub/"])
@pytest.mark.parametrize(
    ("other", "is_copy"),
    [
        ({"w": [0.1]}, True),
        ({"w": [0.1], "tied": [0.1]}, True),
        ({"w": [0.2]}, False),
        ({"w": [0.1], "head": [0.2]}, False),
    ],
)
def test_only_a_true_copy_is_left_out(other, is_copy, folder, lastbit):
    for top in "AB":
        write(f"{top}/{folder}model.safetensors", {"w": [0.1]})
    write(f"A/{folder}pytorch_model.bin", other)
    outcome = lastbit("diff", "A", "B")
    assert (outcome.status == 0) == is_copy and "pytorch_model.bin" in outcome.out
    assert ("a copy of" in lastbit("cast", "A", "C", "--to", "float16").out) == is_copy
    assert (listing("C") == listing("B")) == is_copy
    for file in listing("C"):
        assert {x.dtype for x in load(f"C/{file}").values()} == {torch.float16}


def test_an_output_inside_the_input(lastbit, model):
    Path("A/a/notes.txt").write_text("kept")
    expected = listing("A")
    for options in ([], ["--force"]):
        assert lastbit("cast", "A", "A/a/out", "--to", "float16", *options).status == 0
        assert listing("A/a/out") == expected


def test_an_index_as_the_input_gives_its_folder(lastbit, sharded):
    assert lastbit("cast", "hub/model.safetensors.index.json", "out", "--to", "float16").status == 0
    assert listing("out") == listing("hub")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_config_follows_its_own_weights(encoding, lastbit):
    def config(dtype):
        parts = {"text_config": {"dtype": dtype, "layers": [{"torch_dtype": dtype}]}, "vision_config": {"dtype": None}}
        return {"dtype": dtype, **parts, "ids": {"dtype": "int64"}, "quantization_config": {"dtype": "float16"}, "é": 1}

    for folder in ("A", "A/unet", "A/vae", "A/tokenizer"):
        if "tokenizer" not in folder:
            write(f"{folder}/model.safetensors", {"w": [0.1], "step": 3.0})
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(config("float32"), ensure_ascii=False), encoding)
    write("A/optimizer.pt", {"m": [0.1]})
    lastbit("cast", "A", "B", "--to", "bfloat16", "--exclude", "vae/*", "--exclude", "optimizer.pt")
    for folder, dtype in {"": "bfloat16", "unet": "bfloat16", "vae": "float32", "tokenizer": "float32"}.items():
        assert json.loads(Path("B", folder, "config.json").read_bytes()) == config(dtype)
    assert Path("B/optimizer.pt").read_bytes() == Path("A/optimizer.pt").read_bytes()
    assert "dtype is unchanged in config.json" in lastbit("cast", "A", "C", "--to", "float8_e5m2").out


def test_audit_takes_every_set_and_names_the_rest(lastbit):
    write("A/unet/model.safetensors", {"w": [0.1, 0.2]})
    write("A/vae/model.safetensors", {"w": [np.nan]})
    Path("A/model.onnx").write_text("graph")
    notes = lastbit("audit", "A", "--framework=numpy", "--section=order", "--json").json["notes"]
    assert {"model.onnx", "vae/model:w"} <= {note.split()[0] for note in notes}
