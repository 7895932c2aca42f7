"""`lastbit cast` keeps each quantized weight times its scale, or refuses."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import lastbit as lb
from lastbit._tools.checkpoints.formats.opening import open_checkpoint

E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"
NORM = {"norm.weight": np.float32([0.3, 1.7])}
ONE = np.float32(0.003)


def codes(*shape, dtype=E4M3):
    return (np.random.default_rng(shape).standard_normal(shape) * 50).astype(dtype)


def scales(*shape, dtype="float32"):
    return np.random.default_rng(shape).uniform(1e-4, 1e-2, shape).astype(dtype)


def read(path):
    return {name: x.read() for name, x in open_checkpoint(Path(path)).tensors.items()}


def same(x, y):
    x, y = np.asarray(x), np.asarray(y)
    return (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


def write_config(folder, **quantization):
    Path(folder, "config.json").write_text(json.dumps({"dtype": "float16", "quantization_config": quantization}))


def product(weight, scale, block):
    """Exact in float64."""
    spread = np.kron(scale.astype(np.float64), np.ones(block))
    return weight.astype(np.float64) * spread[tuple(slice(length) for length in weight.shape)]


@pytest.mark.parametrize("name", ["weight_scale_inv", "weight_scale"])
@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_a_scale_is_kept_or_multiplied_in(name, suffix, lastbit, save):
    tensors = {"up.weight": codes(4, 6), f"up.{name}": ONE, "up.input_scale": ONE, "attn.k_scale": ONE, **NORM}
    save("in.safetensors", tensors)
    torch.save({"model": [load_file("in.safetensors")]}, "in.pt")
    prefix = "model.0." if suffix == "pt" else ""

    report = lastbit("cast", f"in.{suffix}", f"a.{suffix}", "--to", E4M3, "--json").json
    assert report["quantized"] == [prefix + key for key in ("attn.k_scale", "up.input_scale", f"up.{name}")]
    result = read(f"a.{suffix}")
    assert all(same(result[prefix + key], tensors[key]) for key in tensors.keys() - NORM.keys())

    report = lastbit("cast", f"in.{suffix}", f"b.{suffix}", "--to", "float64", "--json").json
    assert report["scales"] == [f"{prefix}up.input_scale", f"{prefix}up.{name}"]
    result = read(f"b.{suffix}")
    assert result.keys() == {prefix + key for key in ("up.weight", "attn.k_scale", "norm.weight")}
    assert same(result[f"{prefix}up.weight"], codes(4, 6).astype(np.float64) * float(ONE))


def test_a_product_is_rounded_once(lastbit, save):
    # 1.5 times this lies just above a tie of bfloat16, and float32 would round it onto the tie.
    scale = np.nextafter(np.float32((1 + 2**-8) / 1.5), np.float32(1))
    scale = min(x for x in (scale, np.nextafter(scale, np.float32(0))) if 1.5 * float(x) > 1 + 2**-8)
    assert np.float32(1.5) * scale == 1 + 2**-8
    save("in.safetensors", {"weight": np.array([1.5], E4M3), "weight_scale": scale})
    lastbit("cast", "in.safetensors", "out.safetensors", "--to", "bfloat16")
    assert read("out.safetensors")["weight"].tolist() == [1 + 2**-7]


GROUPS = {"config_groups": {"group_0": {"weights": {"group_size": 48}}}}


@pytest.mark.parametrize(
    ("shape", "scale", "block", "config"),
    [
        ((6, 4), scales(6, 1, dtype="bfloat16"), (1, 4), None),
        ((8, 32), scales(2, 2), (4, 16), None),
        ((3, 8, 8), scales(3, 2, 1), (1, 4, 8), None),
        ((2, 64), scales(2, 2, dtype=E8M0), (1, 32), None),
        ((192, 200), scales(2, 2), (128, 128), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ((2, 576, 300), scales(2, 5, 5), (1, 128, 64), {"quant_method": "fp8", "weight_block_size": [128, 64]}),
        ((2, 96), scales(2, 2), (1, 48), {"quant_method": "compressed-tensors", **GROUPS}),
        ((2, 64), scales(2, 2, dtype=E8M0).view("uint8"), (1, 32), {"quant_method": "mxfp8"}),
    ],
)
def test_each_block_gets_its_own_scale(shape, scale, block, config, lastbit, save):
    save("in/model.safetensors", {"up.weight": codes(*shape), "up.weight_scale_inv": scale})
    if config:
        write_config("in", **config)
    assert lastbit("cast", "in", "out", "--to", "float32").status == 0
    expected = product(codes(*shape), scale.view(E8M0) if scale.dtype == np.uint8 else scale, block)
    assert same(read("out/model.safetensors")["up.weight"], expected.astype(np.float32))
    assert not config or json.loads(Path("out/config.json").read_text()) == {"dtype": "float32"}


@pytest.mark.parametrize(
    ("beside", "words"),
    [
        ({"up.scale_weight": ONE}, "how 'up.scale_weight' acts"),
        ({"up.scale": ONE}, "how 'up.scale' acts"),
        ({"up.weight.scale": ONE}, "how 'up.weight.scale' acts"),
        ({"up.weight_quantizer._amax": ONE}, "_amax"),
        ({"up.input_scale": ONE}, "input_scale"),
        ({"up.weight_scale": ONE, "up.weight_scale_2": ONE}, "weight_scale_2"),
        ({"up.weight_scale": ONE, "up.weight_scale_inv": ONE}, "weight_scale"),
        ({"up.weight_scale": ONE, "up.weight_zero_point": ONE}, "zero_point"),
        ({"up.weight_scale": ONE, "up.pre_quant_scale": scales(192)}, "pre_quant_scale"),
        ({"up.weight_scale": ONE, "up.weight_g_idx": np.arange(192)}, "g_idx"),
        ({"up.weight_scale": scales(2, 2)}, "no config.json"),
        ({"up.weight_scale": scales(192)}, "do not show the blocks"),
        ({"up.weight_scale": scales(1, 192)}, "do not show the blocks"),
        ({"up.weight_scale": np.ones((192, 6), np.uint8)}, "is uint8"),
        ({"scales.up.weight": ONE}, "whether 'scales.up.weight' is the scale"),
    ],
)
def test_a_scale_in_doubt_is_refused(beside, words, lastbit, save):
    save("in.safetensors", {"up.weight": codes(192, 192), **beside, **NORM})
    assert words in lastbit("cast", "in.safetensors", "out.safetensors", "--to", "bfloat16").refusal()
    assert os.listdir() == ["in.safetensors"]
    assert lastbit("cast", "in.safetensors", "out.safetensors", "--to", "bf16", "--exclude", "up.weight").status == 0
    assert all(same(read("out.safetensors")[name], x) for name, x in beside.items())


@pytest.mark.parametrize(
    ("config", "arguments", "words"),
    [
        ({"quant_method": "quark"}, ["out", "--to", "bf16"], "'quark'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"R": 1}}, ["out", "--to", "bf16"], "transform"),
        ({"quant_method": "fp8"}, ["out", "--to", "float8_e5m2"], "was chosen for float8_e4m3fn"),
        ({"quant_method": "fp8"}, ["out", "--to", "bf16", "--exclude", "*scale*"], "both, or neither"),
        ({"quant_method": "fp8"}, ["out", "--to", "bf16", "--exclude", "down.*"], "could not describe"),
        ({"quant_method": "fp8"}, ["in/model.safetensors", "--to", "bf16", "--force"], "would still call them"),
    ],
)
def test_what_a_loader_would_misread_is_refused(config, arguments, words, lastbit, save):
    layer = {"weight": codes(2, 2), "weight_scale": ONE}
    save("in/model.safetensors", {f"{name}.{key}": x for name in ("up", "down") for key, x in layer.items()})
    write_config("in", **config)
    assert words in lastbit("cast", "in", *arguments).refusal()


def test_a_scale_in_another_file(lastbit, save):
    first, second = (f"model-0000{k}-of-00002.safetensors" for k in (1, 2))
    save(f"in/{first}", {"up.weight": codes(2, 2)})
    save(f"in/{second}", {"up.weight_scale_inv": ONE, **NORM})
    save("gptq-00002-of-00002.safetensors", {"up.scales": ONE, **NORM})
    assert lastbit("cast", "gptq-00002-of-00002.safetensors", "g.pt", "--to", "bf16", "--json").json["quantized"]
    torch.save({"weight": torch.ones(2).to(torch.float8_e4m3fn), "weight_scale": 0.003}, "number.pt")
    assert "'weight_scale' is the scale" in lastbit("cast", "number.pt", "n.pt", "--to", "bf16").refusal()
    assert "no index" in lastbit("cast", f"in/{first}", "a.safetensors", "--to", "bf16").refusal()
    places = {"up.weight": first, "up.weight_scale_inv": second, "norm.weight": second}
    Path("in/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert f"which is in {second}" in lastbit("cast", f"in/{first}", "a.safetensors", "--to", "bf16").refusal()
    lastbit("cast", f"in/{second}", "b.safetensors", "--to", E4M3)
    assert same(read("b.safetensors")["up.weight_scale_inv"], ONE)

    assert lastbit("cast", "in", "out", "--to", "float32").status == 0
    result = read("out/model.safetensors.index.json")
    assert result.keys() == {"up.weight", "norm.weight"}
    assert same(result["up.weight"], codes(2, 2).astype(np.float32) * ONE)

    save("apart/model.safetensors", {"up.weight": codes(2, 2)})
    save("apart/scales.safetensors", {"up": ONE})
    assert "'scales:up'" in lastbit("cast", "apart", "c", "--to", "bf16").refusal()


BYTES, WORDS = np.ones((4, 4), np.uint8), np.ones((4, 4), np.int32)
PACKED = {
    "GPTQ and AWQ": {"qweight": WORDS, "qzeros": WORDS, "scales": scales(1, 4, dtype="float16")},
    "bitsandbytes, 8 bits": {"weight": BYTES.view("int8"), "SCB": scales(4)},
    "bitsandbytes, 4 bits": {"weight": BYTES, "weight.absmax": scales(4), "weight.quant_map": scales(16)},
    "bitsandbytes, stored as floats": {"weight": scales(4, 1), "weight.absmax": BYTES, "weight.nested_absmax": ONE},
    "NVFP4": {"weight": BYTES, "weight_scale": codes(4, 1), "weight_scale_2": ONE, "input_scale": ONE},
    "compressed-tensors": {"weight_packed": WORDS, "weight_scale": scales(4, 1), "input_global_scale": ONE},
    "MXFP4": {"down_proj_blocks": BYTES, "down_proj_scales": scales(4, dtype=E8M0)},
    "MLX": {"weight": WORDS.view("uint32"), "scales": scales(4), "biases": scales(4)},
    "HQQ": {"W_q": BYTES, "scale": scales(4), "zero": scales(4)},
    "AQLM": {"codes": BYTES.view("int16"), "codebooks": scales(4, 4), "scales": scales(4)},
    "quanto": {"weight._data": BYTES, "weight._scale": scales(4), "weight._shift": scales(4)},
    "torchao": {"_weight_qdata": BYTES, "_weight_scale": scales(4), "_weight_zero_point": scales(4)},
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("library", PACKED)
def test_packed_weights_keep_their_scales(library, dtype, lastbit, save):
    layer = {f"up.{name}": x for name, x in PACKED[library].items()}
    save("in.safetensors", {**layer, "up.bias": scales(4), **NORM})
    assert "Copied unchanged, as scales" in lastbit("cast", "in.safetensors", "out.safetensors", "--to", dtype).out
    result = read("out.safetensors")
    assert all(same(result[name], x) for name, x in layer.items())
    assert result["up.bias"].dtype == result["norm.weight"].dtype == dtype


def test_learned_scales_are_weights_like_any_other(lastbit, save):
    names = ["logit_scale", "projection", "norm.scale", "norm.bias", "block.layer_scale", "gate.input_scale"]
    names += ["head.scales.0.scale", "splats.scales"]
    tensors = {name: scales(3) * 100 for name in names}
    save("in.safetensors", tensors | {"block.index": np.arange(3)})
    lastbit("cast", "in.safetensors", "a.safetensors", "--to", E4M3, "--exclude", "logit_scale")
    lastbit("cast", "a.safetensors", "b.safetensors", "--to", "float32")
    result = read("b.safetensors")
    assert all(same(result[name], lb.quantize(tensors[name], E4M3)) for name in names[1:])


def test_transformers_loads_the_same_model_from_both(lastbit):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, architectures=["LlamaForCausalLM"], **sizes)
    state = transformers.LlamaForCausalLM(config).state_dict()
    for name in [name for name in state if "_proj" in name]:
        rows, columns = state[name].shape
        state[name] = torch.from_numpy(codes(rows, columns).view(np.uint8)).view(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = torch.from_numpy(scales(rows // 8, columns // 8))
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    config.save_pretrained("in")
    torch.save(state, "in/pytorch_model.bin")
    assert lastbit("cast", "in", "out", "--to", "float32").status == 0
    dequantize = transformers.FineGrainedFP8Config(weight_block_size=(8, 8), dequantize=True)
    load = transformers.LlamaForCausalLM.from_pretrained
    expected = load("in", quantization_config=dequantize, dtype=torch.float32)
    actual, found = load("out", output_loading_info=True)
    assert not any(found.values())
    assert lb.fingerprint(actual) == lb.fingerprint(expected)
