import pytest
import torch
from reductions.samples import hard_segments

import lastbit as lb
from lastbit._frameworks import framework_named

tensor = framework_named("torch").from_numpy


def sums(count, **options):
    return lambda x, ids: lb.segment_sum(x, ids, count, **options)


def random_rows(rows, columns, count):
    noise = torch.Generator().manual_seed(0)
    return torch.randn(rows, *columns, generator=noise), torch.randint(count, (rows,), generator=noise)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
def test_hard_segments(gpu, dtype):
    for length in gpu.size([5], [2, 5, 77, 4500]):
        x, ids = map(tensor, hard_segments(dtype, length))
        gpu.agrees(sums(60), x, ids * 2)


@pytest.mark.parametrize(("rows", "columns"), [(300, (3,)), (600, ())])
def test_a_long_segment_among_short_ones_is_cut_into_pieces(gpu, rows, columns):
    x, ids = random_rows(gpu.size(rows, 1000 * rows), columns, 4)
    ids[9:] = 4
    x[10], x[-1], x[ids == 0] = 1e30, -1e30, -0.0
    gpu.agrees(sums(6), x, ids)
    assert len(gpu.launches) == 4


def test_many_lanes_share_a_long_segment(gpu):
    gpu.agrees(sums(2), *random_rows(gpu.size(600, 10**6), (), 2))


def test_layouts_dtypes_and_empty_tensors(gpu):
    x, ids = random_rows(12, (2, gpu.size(40, 577)), 5)
    for given, chosen in [(x, ids.byte()), (x[::2, :, 1:].mT, ids[::2]), (x[:1, 0, 0].expand(12), ids.int())]:
        gpu.agrees(sums(5), given, chosen)
    gpu.agrees(sums(5), x[:0], ids[:0])
    gpu.agrees(sums(5), x[:, :0], ids)
    gpu.agrees(sums(9, dtype="float8_e8m0fnu"), x[:, 0, 0].abs().to(torch.float8_e5m2), ids)


def test_batches_and_gradients(gpu):
    x, ids = random_rows(12, (3,), 5)
    gpu.agrees(torch.func.vmap(sums(5)), x.view(2, 6, 3), ids.view(2, 6))
    gradient = torch.func.grad(lambda x, ids: lb.segment_sum(x, ids, 5).square().sum())
    gpu.agrees(gradient, x, ids)
    wide = x.to(torch.complex128).requires_grad_()
    with gpu.engine("ignore"):  # complex sums go by way of the host
        moved = gpu.move(wide.detach()).requires_grad_()
        result = lb.segment_sum(moved, ids, 5)
        gpu.same(torch.autograd.grad(result, moved, result)[0], lb.segment_sum(wide, ids, 5)[ids])
    gpu.agrees(torch.func.vmap(gradient, (None, 0)), x[:6], ids.view(2, 6))


@pytest.mark.parametrize("wrong", [-1, 5])
def test_a_wrong_id_is_named_before_any_launch(gpu, wrong):
    with gpu.engine(), pytest.raises(ValueError, match=f"but {wrong} is among them"):
        torch.func.vmap(sums(5))(gpu.move(torch.ones(2, 2)), gpu.move(torch.tensor([[0, 1], [wrong, 1]])))
    assert not gpu.launches
