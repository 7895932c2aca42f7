import hashlib

import numpy as np
import pytest
import torch
import transformers

import lastbit as lb

X = np.float32([[1, 2, 0], [np.nan, 5, 6]])


def test_the_format_is_version_1():
    array = hashlib.sha256(b"float32 [2]" + bytes.fromhex("0000803f0000c07f")).hexdigest()
    text = f'lastbit fingerprint 1[[["n"], "3"], [["w", "0"], "{array}"]]'
    assert lb.fingerprint({"w": [np.float32([1, -np.nan])], "n": 3}) == hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "complex64"])
def test_the_framework_layout_and_order_do_not_count(framework, dtype):
    x, other_nan = X.astype(dtype), np.where(X == X, X, -np.nan).astype(dtype)
    assert x.tobytes() != other_nan.tobytes()
    assert lb.fingerprint({"a": framework.from_numpy(x), "b": 1}) == lb.fingerprint(
        {"b": 1, "a": np.asfortranarray(other_nan)}
    )


def test_each_name_shape_dtype_and_bit_counts():
    long = np.zeros(3 << 20, np.int8)
    last = np.concatenate([long[1:], [1]]).astype(np.int8)
    trees = [X, [X], {"x": X}, {"y": X}, X.T, X.ravel(), X.view(np.int32), X.astype(float), np.where(X == 0, -X, X)]
    trees += [
        np.nextafter(X, 9),
        long,
        last,
        X[:0],
        X[:, :0],
        [X, None],
        1,
        1.0,
        "1",
        True,
        np.float64(1),
        torch.float32,
    ]
    assert len(set(map(lb.fingerprint, trees))) == len(trees)
    assert lb.fingerprint(X.astype(">f4")) == lb.fingerprint(X)


def test_models_and_optimizers():
    import jax
    import keras

    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    before = lb.fingerprint([model, optimizer])
    assert before == lb.fingerprint([model.state_dict(), optimizer.state_dict()])
    assert lb.fingerprint(model.parameters()) == lb.fingerprint(dict(model.named_parameters()).values())
    model(torch.eye(2))
    assert lb.fingerprint([model, optimizer]) != before
    twins = [keras.Sequential([keras.Input([2]), keras.layers.Dense(3)]) for _ in range(2)]
    assert lb.fingerprint(twins[0]) != lb.fingerprint(twins[1])
    twins[1].set_weights(twins[0].get_weights())
    assert lb.fingerprint(twins[0]) == lb.fingerprint(twins[1]) == lb.fingerprint(twins[0].get_weights())
    assert lb.fingerprint(jax.random.key(1)) != lb.fingerprint(jax.random.key(2))


def test_what_it_cannot_read_is_named():
    with pytest.raises(TypeError, match=r"the object at \['a'\]\[1\]; leave it out"):
        lb.fingerprint({"a": [X, object()]})
    with pytest.raises(ValueError, match="meta"):
        lb.fingerprint(torch.nn.Linear(2, 2, device="meta"))


SMALL = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 9}
MODELS = {
    "LlamaForCausalLM": SMALL,
    "MistralForCausalLM": SMALL | {"sliding_window": 3, "num_key_value_heads": 1},
    "MambaForCausalLM": SMALL,
    "T5ForConditionalGeneration": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "vocab_size": 9},
}
IDS = torch.tensor([[3, 4, 5, 6]])


def small_model(kind):
    model = getattr(transformers, kind)
    return model(model.config_class(**MODELS[kind])).eval()


def tensors_in(holder):
    if isinstance(holder, torch.Tensor):
        return [holder] if holder.is_floating_point() and holder.numel() else []
    values = holder.values() if isinstance(holder, dict) else holder if isinstance(holder, list) else None
    values = getattr(holder, "__dict__", {}).values() if values is None else values
    return [x for value in values if not isinstance(value, type) for x in tensors_in(value)]


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_a_models_output_counts_with_all_of_its_cache(kind):
    model = small_model(kind)
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if "T5" in kind else {})
    output = model(**inputs, use_cache=True)
    seen = [lb.fingerprint(output)]
    assert seen == [lb.fingerprint(model(**inputs, use_cache=True))]
    (cache,) = [x for x in output.values() if isinstance(x, transformers.Cache)]
    for x in tensors_in(cache):
        x[(0,) * x.ndim] += 1
        seen.append(lb.fingerprint(output))
    assert len(set(seen)) == len(seen) > 4


def test_a_cache_counts_as_its_keys_and_values_alone():
    model = small_model("LlamaForCausalLM")
    for cache in (transformers.DynamicCache(), transformers.StaticCache(model.config, max_cache_len=6)):
        assert lb.fingerprint(cache) == lb.fingerprint({})
        model(IDS, cache=cache)
        lists = {"key_cache": [x.keys for x in cache.layers], "value_cache": [x.values for x in cache.layers]}
        assert lb.fingerprint(cache) == lb.fingerprint(lists)


def test_an_object_that_holds_arrays_counts_as_its_attributes():
    class Gaussian:
        def __init__(self, **attributes):
            vars(self).update(attributes)

    x = Gaussian(mean=X, deterministic=False, device=torch.device("cpu"))
    assert lb.fingerprint({"latent": x}) == lb.fingerprint({"latent": {"mean": X, "deterministic": False}})
    x.itself = x
    for unreadable, words in ((x, r"Gaussian at \.itself"), (Gaussian(mean=X, act=len), "act"), (Gaussian(n=1), "")):
        with pytest.raises(TypeError, match=f"cannot fingerprint .*{words}"):
            lb.fingerprint(unreadable)
