"""On a real GPU only: the host never waits, and kernels keep to torch's streams."""

import pytest
import torch

import lastbit as lb
import lastbit.torch as lbt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="streams and graphs need a real CUDA GPU")


def pipeline(x):
    rounded = lb.stochastic_cast(x, "bfloat16", 3)
    sums = [lb.sum(rounded, 1, "float32"), lb.norm(x, 0), lb.mean(x)[None], lb.matmul(x, x[0])]
    spreads = [lb.var(x)[None], lb.std(x, 1, where=x > 0), lb.vecdot(x, x[0])]
    return torch.cat([*sums, *spreads, lb.cumsum(x), lb.normalize(x.abs()).flatten(), lb.softmax(x[0])])


@pytest.mark.parametrize("options", [{}, {"state_dtype": "8bit"}])
def test_a_graph_of_a_whole_training_step_gives_the_eager_bits(gpu, options):
    def train(captured):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Tanh(), torch.nn.Linear(96, 7)).cuda().bfloat16()
        rate, x = torch.tensor(0.01, device="cuda"), torch.randn(32, 64, dtype=torch.bfloat16, device="cuda")
        optimizer = lbt.AdamW(model.parameters(), rate, capturable=captured, **options)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            lbt.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        replay = gpu.capture(step) if captured else step
        for _ in range(20):
            x.normal_()
            rate.mul_(0.9)
            replay()
        return torch.cat([weights.detach().flatten() for weights in model.parameters()])

    gpu.same(train(True), train(False))


@pytest.mark.parametrize("capturable", [False, True])
def test_a_training_step_never_waits(gpu, capturable):
    weights = [torch.randn(size, dtype=torch.bfloat16, device="cuda") for size in (5, 1000, 100_000)]
    for x in weights:
        x.grad = torch.randn_like(x)
    optimizer, x = lbt.AdamW(weights, capturable=capturable), torch.randn(300, 300, device="cuda")
    if capturable:
        optimizer.step()  # moves the counts to the GPU
    torch.cuda.set_sync_debug_mode("error")
    try:
        with gpu.engine():
            lbt.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            pipeline(x)
        with pytest.raises(RuntimeError, match="synchronizing"):
            x.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gpu.launches


def test_side_stream(gpu):
    x = torch.randn(500, 400)
    source, late = x.cuda(), torch.zeros(500, 400, device="cuda")
    pipeline(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        gpu.same(pipeline(late.copy_(source)), pipeline(x))


def test_graph_replays_on_new_values(gpu):
    static, graph = torch.randn(500, 400, device="cuda"), torch.cuda.CUDAGraph()
    pipeline(static)
    with torch.cuda.graph(graph):
        result = pipeline(static)
        with pytest.raises(RuntimeError, match="call it outside the graph"):
            lb.logsumexp(static)
    x = torch.randn(500, 400)
    for values in (x, torch.cat([x[:250], -x[:250]]) * torch.logspace(-15, 15, 400)):
        static.copy_(values)
        graph.replay()
        gpu.same(result, pipeline(values))


def test_compiled(gpu):
    x = torch.randn(500, 400)
    gpu.same(torch.compile(pipeline, fullgraph=True)(x.cuda()), pipeline(x))


def test_more_than_2_to_the_32_elements(gpu):
    size, end = 2**32 + 2**20 + 3, torch.randn(2**21).half()
    x = torch.zeros(size, dtype=torch.float16, device="cuda")
    x[-len(end) :] = end
    gpu.same(lb.sum(x, dtype="float64"), lb.sum(end, dtype="float64"))
    gpu.same(lb.dot(x, x, dtype="float64"), lb.dot(end, end, dtype="float64"))
    gpu.same(lb.global_norm([x]), lb.norm(end))
    expected = lb.stochastic_cast(end, "float8_e5m2", 1, offset=size - len(end))
    gpu.same(lb.stochastic_cast(x, "float8_e5m2", 1)[-len(end) :], expected)
