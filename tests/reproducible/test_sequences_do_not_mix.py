"""A sequence's outputs depend on neither its batch, its padding nor a cache."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from oracles.bits import assert_same_bits
from reproducible import models
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import checkpoint

from lastbit._torch.mode.operators import convolution
from lastbit._torch.mode.operators.attention import blocks
from lastbit._torch.mode.operators.direct import multiply
from lastbit.torch import reproducible


@pytest.mark.parametrize(
    ("build", "dtype", "kernel", "autocast"),
    [
        (models.llama, torch.float32, "sdpa", False),
        (models.llama, torch.bfloat16, "eager", False),
        (models.llama, torch.float32, "sdpa", True),
        (models.gpt2, torch.float16, "sdpa", False),
        (models.mixtral, torch.bfloat16, "sdpa", False),
    ],
)
@torch.no_grad()
def test_language_models(mode, build, dtype, kernel, autocast):
    torch.manual_seed(0)
    model, ids = build().to(dtype).eval(), torch.randint(models.WORDS, (3, 90))
    model.set_attn_implementation(kernel)
    model.config.output_router_logits = False
    with torch.autocast("cpu", enabled=autocast):
        alone = model(ids[:1, :70]).logits[0]
        real = torch.ones_like(ids)
        real[0, 70:] = 0
        assert_same_bits(model(ids, attention_mask=real).logits[0, :70], alone)
        positions = (real.roll(20, 1).cumsum(1) - 1).clamp(min=0)
        left = model(ids.roll(20, 1), attention_mask=real.roll(20, 1), position_ids=positions)
        assert_same_bits(left.logits[0, 20:], alone)
        cache, parts = None, []
        for chunk in ids[:1, :70].split([33, 1, 1, 35], 1):
            out = model(chunk, past_key_values=cache, use_cache=True)
            cache, parts = out.past_key_values, [*parts, out.logits[0]]
        assert_same_bits(torch.cat(parts), alone)


@pytest.mark.parametrize(("build", "chunk"), [(models.mamba2, 16), (models.qwen3_next, 64)])
@torch.no_grad()
def test_a_model_that_scans_in_chunks_depends_only_on_where_they_start(mode, build, chunk):
    def logits(before, after):
        real = F.pad(torch.ones_like(ids), (before, after))
        positions = (real.cumsum(1) - 1).clamp(min=0)
        out = model(F.pad(ids, (before, after)), attention_mask=real, position_ids=positions, use_cache=False)
        return out.logits[0, before : before + ids.shape[1]]

    torch.manual_seed(0)
    model, ids = build().eval(), torch.randint(models.WORDS, (1, 70))
    alone = logits(0, 0)
    assert_same_bits(logits(0, 5), alone)
    assert_same_bits(logits(chunk, 5), alone)
    assert not torch.equal(logits(5, 0), alone)


@pytest.mark.parametrize("build", [models.bert, models.t5, models.vit, models.resnet])
@torch.no_grad()
def test_other_models(mode, build):
    torch.manual_seed(0)
    model = build().eval()
    batch = models.batch_for(model, "cpu")
    length = 7 if "input_ids" in batch else None
    if length:
        batch["attention_mask"][1] = torch.arange(12) < length
        batch["labels"] = batch["input_ids"]
    alone = model(**{name: x[1:2, :length] if x.ndim == 2 else x[1:2] for name, x in batch.items()}).logits[0]
    assert_same_bits(model(**batch).logits[1, :length], alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_recurrent_layer_is_its_cell_in_a_loop(mode, dtype):
    layer, cell, x = (
        torch.nn.LSTM(5, 7, dtype=dtype),
        torch.nn.LSTMCell(5, 7, dtype=dtype),
        torch.randn(6, 3, 5).to(dtype),
    )
    cell.load_state_dict({name.removesuffix("_l0"): w for name, w in layer.state_dict().items()})
    state = None
    for step, expected in zip(x, layer(x)[0], strict=True):
        state = cell(step[1], state)
        assert_same_bits(state[0].detach(), expected[1].detach())


def attend(q, k, v, mask, **options):
    inputs = [x.detach().requires_grad_() for x in (q, k, v, mask) if x is not None and x.is_floating_point()]
    torch.manual_seed(1)
    out = F.scaled_dot_product_attention(*inputs[:3], inputs[3] if inputs[3:] else mask, **options)
    weights = (torch.arange(out.numel()) % 5 - 2).view(out.shape).to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, inputs, weights)]


@given(st.data(), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.sampled_from([0, 0.3]))
def test_the_blocks_of_attention_change_nothing(data, rows, columns, causal, dropout):
    torch.manual_seed(rows * columns)
    q, k, v = torch.randn(2, 4, rows, 3), torch.randn(2, 2, columns, 3), torch.randn(2, 2, columns, 5)
    shape = [data.draw(st.sampled_from([1, n])) for n in (2, 4, rows, columns)]
    mask = None if causal else data.draw(st.sampled_from([None, torch.randn(shape), torch.rand(shape) < 0.6]))
    options = {"is_causal": causal, "dropout_p": dropout, "enable_gqa": True}
    with reproducible(), pytest.MonkeyPatch.context() as patch:
        whole = attend(q, k, v, mask, **options)
        patch.setattr(blocks, "CPU_SCORES", data.draw(st.sampled_from([0, 10, 40, 150])))
        patch.setattr(blocks, "LINES", data.draw(st.integers(1, 4)))
        for x, expected in zip(attend(q, k, v, mask, **options), whole, strict=True):
            assert_same_bits(x, expected)
    if not dropout:
        truths = attend(
            *(x.double() if x is not None and x.is_floating_point() else x for x in (q, k, v, mask)), **options
        )
        torch.testing.assert_close(whole, truths, check_dtype=False, rtol=0, atol=2e-5)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(1, 6, 420, 4), (1, 2, 1500, 4)])
def test_the_larger_blocks_that_threads_share_change_nothing(mode, monkeypatch, shape, causal):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *shape)
    q[0, 0, 200, 0] = torch.nan
    v[0, 0, 300, 1] = torch.inf
    found = []
    for threads in ("1", "2"):
        monkeypatch.setenv("LASTBIT_NUM_THREADS", threads)
        found.append(attend(q, k, v, None, is_causal=causal, dropout_p=0.1))
    for alone, shared in zip(*found, strict=True):
        assert_same_bits(alone, shared)


def test_attention_is_the_formula_written_out_with_its_dropout(mode):
    q, k, v = torch.randn(3, 2, 3, 70, 8).requires_grad_()
    torch.manual_seed(5)
    fused = F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, scale=0.3)
    torch.manual_seed(5)
    written = F.dropout((q @ k.mT * 0.3).softmax(-1), 0.25) @ v
    assert_same_bits(fused.detach(), written.detach())
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [q, k, v]) for y in (fused, written)))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(q, k, v)
    assert_same_bits(torch.vmap(F.scaled_dot_product_attention)(q, k, v).detach(), expected.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["once", "for higher derivatives", "torch.func", "autocast"])
def test_shared_heads_have_the_gradients_of_repeated_ones(mode, dtype, way):
    """transformers shares them in a batch with no padding, and repeats them in one with some."""

    def shared(k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def repeated(k, v):
        k, v = (x[:, :, None].expand(2, 2, 3, 9, 4).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, torch.ones(9, 9).tril() > 0)

    def gradients(function):
        if way == "torch.func":
            return torch.func.grad(lambda *x: function(*x).square().sum(), (0, 1))(k, v)
        with torch.autocast("cpu", enabled=way == "autocast"):
            out = function(k, v)
        return torch.autograd.grad(out.square().sum(), [k, v], create_graph=way == "for higher derivatives")

    torch.manual_seed(0)
    q = torch.randn(2, 6, 9, 4).to(dtype)
    k, v = (torch.randn(2, 2, 9, 4).to(dtype).requires_grad_() for _ in range(2))
    for found, expected in zip(gradients(shared), gradients(repeated), strict=True):
        assert_same_bits(found.detach(), expected.detach())


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_padding_changes_no_gradient(mode, dtype, autocast):
    def gradients(length):
        real = (torch.arange(length) < 9).expand(2, -1)
        labels = ids[:, :length].masked_fill(~real, -100)
        with torch.autocast("cpu", enabled=autocast):
            loss = model(ids[:, :length], attention_mask=real.long(), labels=labels).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    torch.manual_seed(0)
    model, ids = models.llama().to(dtype).eval(), torch.randint(models.WORDS, (2, 14))
    for found, expected in zip(gradients(14), gradients(9), strict=True):
        assert_same_bits(found, expected)


def test_attentions_dropout_follows_the_randomness_of_vmap(mode):
    def dropped(function, randomness):
        torch.manual_seed(3)
        return torch.vmap(function, randomness=randomness)(q.expand(3, -1, -1, -1))

    def fused(q):
        return F.scaled_dot_product_attention(q, q, q, dropout_p=0.4, scale=1)

    def written(q):
        return F.dropout((q @ q.mT).softmax(-1), 0.4) @ q

    q = torch.randn(2, 70, 4)
    same, different = dropped(fused, "same"), dropped(fused, "different")
    torch.manual_seed(3)
    assert_same_bits(same, fused(q).expand_as(same))
    assert_same_bits(different, dropped(written, "different"))
    assert not torch.equal(different[0], different[1])
    with pytest.raises(RuntimeError, match="randomness"):
        dropped(fused, "error")


def test_a_later_token_that_overflowed_spoils_no_earlier_one(mode):
    q, k, v = torch.randn(3, 1, 2, 5, 4)
    v[..., 3, 0], v[..., 4, 1], k[..., 4, :] = torch.inf, torch.nan, torch.nan
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_same_bits(
        out[..., :4, :], F.scaled_dot_product_attention(*(x[..., :4, :] for x in (q, k, v)), is_causal=True)
    )
    assert out[..., :3, :].isfinite().all() and out[..., 3, 0].isposinf().all() and out[..., 4, :].isnan().all()


def test_padding_does_not_show_in_the_sign_of_a_zero(mode):
    values, weights = torch.tensor([[-0.0], [7.0]]), torch.tensor([[1.0, 0.0]])
    assert_same_bits(weights @ values, weights[:, :1] @ values[:1])
    assert_same_bits((weights.T * values).sum(), values[:1].sum())
    assert_same_bits(torch.einsum("ik,ki->i", weights, values), torch.einsum("ik,ki->i", weights[:, :1], values[:1]))


def test_selective_checkpointing_takes_attention_whole(mode):
    def attend(q):
        return F.scaled_dot_product_attention(q @ q.mT, q @ q.mT, q).sin()

    q = torch.randn(1, 2, 5, 3, requires_grad=True)
    policy = partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    outs = attend(q), checkpoint.checkpoint(attend, q, use_reentrant=False, context_fn=policy)
    assert_same_bits(*(torch.autograd.grad(out.sum(), q)[0] for out in outs))


def test_attention_never_holds_all_the_scores(mode, monkeypatch):
    sizes, held = {}, []

    def noted(x, y):
        out = multiply(x, y)
        for storage in (x.untyped_storage(), out.untyped_storage()):
            sizes[StorageWeakRef(storage)] = storage.nbytes()
        held.append(sum(size for storage, size in sizes.items() if not storage.expired()))
        return out

    monkeypatch.setattr(blocks, "multiply", noted)
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 1, 3000, 2))
    F.scaled_dot_product_attention(q, k, v, torch.ones(1, 3000) > 0, 0.1).sum().backward()
    assert 3000 * 64 < max(held) < 3000 * 3000 * 4 / 4


@pytest.mark.parametrize("layer", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
def test_the_pieces_of_a_convolution_change_nothing(mode, layer, monkeypatch):
    layer, x = layer(4, 6, (3, 2), (2, 1), 1, groups=2), torch.randn(3, 4, 7, 5, requires_grad=True)

    def results():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), [x, layer.weight])

    whole = results()
    monkeypatch.setattr(convolution, "_COLUMNS", 1)
    for found, expected in zip(results(), whole, strict=True):
        assert_same_bits(found, expected)
