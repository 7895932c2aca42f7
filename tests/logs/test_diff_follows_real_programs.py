"""What real programs do besides calling operators in a row."""

import io
import threading

import numpy as np
import pytest
import torch
from logs import labels
from torch import nn
from torch.utils.data import DataLoader

from lastbit.torch import log_operators


@torch.library.custom_op("lastbit_tests::wobble", mutates_args=())
def wobble(x: torch.Tensor) -> torch.Tensor:
    """Stands for a kernel whose bits vary."""
    return x * 3 + WOBBLE[0] * torch.eye(*x.shape)


wobble.register_autograd(lambda _, gradient: wobble(gradient))
WOBBLE = [0]


@pytest.mark.parametrize(("amount", "is_rounding"), [(2**-22, True), (1, False)])
def test_an_operator_that_varies_is_named_with_a_rough_size(first, amount, is_rounding):
    def program(wobbling):
        WOBBLE[0] = wobbling
        wobble(torch.ones(8, 8))

    found = first(program, 0, amount)
    assert (found["operator"], found["cause"], found["rounding"]) == ("lastbit_tests.wobble", "operator", is_rounding)
    assert 0.03 < found["size"] / (amount * 8**0.5 / 24) < 5


def test_a_backward_pass_has_its_forward_line_and_module(first):
    class Layer(nn.Module):
        def forward(self, x):
            return wobble(x)  # @forward

    def program(wobbling):
        WOBBLE[0] = 0
        loss = nn.Sequential(nn.Tanh(), Layer())(torch.ones(2, 2, requires_grad=True)).exp().sum()
        WOBBLE[0] = wobbling
        loss.backward()  # @backward

    found = first(program, 0, 1)
    assert (found["cause"], found["phase"], found["module"]) == ("operator", "backward", "1")
    assert found["forward_line"] == labels.line_of(program, "forward")


def test_memory_that_was_never_written_is_not_hashed(first):
    def program(case):
        rubbish, reads_it = case
        x = torch.empty(4, 6)
        x.numpy()[:] = rubbish
        x[:, ::2] = 1
        y = x.clone().double()
        y[0, 1::2] = 2
        y.index_put_((torch.tensor([1]),), torch.ones(6).double())
        (y[:, 1] if reads_it else y[:2]).sum()

    assert first(program, (5, False), (np.nan, False)) is None
    assert first(program, (5, True), (6, True))["reason"] == "unwritten"


def test_an_input_has_the_line_at_which_it_became_a_tensor(first):
    def program(seed):
        x = torch.from_numpy(np.random.default_rng(seed).random(5))  # @entered
        x[1:].sum()

    assert first(program, 0, 1)["entered"] == labels.line_of(program, "entered")


def test_a_number_that_goes_out_and_comes_back_is_followed_to_its_source(first):
    def program(seed):
        scale = torch.from_numpy(np.random.default_rng(seed).random(5)).sum().item()
        (torch.ones(3) * scale).exp()

    assert (first(program, 0, 1)["operator"], first(program, 0, 1)["cause"]) == ("aten.sum", "input")


def test_a_batch_in_pieces_is_no_difference(first):
    def program(size):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh())
        torch.cat([model(part) for part in torch.randn(8, 3).split(size)]).sum()

    assert first(program, 8, 2, mode=True) is None


def test_optimizers_on_lists_pair_with_loops(first):
    def program(case):
        torch.manual_seed(0)
        model = nn.Linear(3, 3)
        model(torch.ones(3)).sum().backward()
        torch.optim.SGD(model.parameters(), case[0], foreach=case[1]).step()

    assert first(program, (0.1, False), (0.1, True)) is None
    assert first(program, (0.1, False), (0.2, True))["reason"] == "settings"


@pytest.mark.parametrize(("lost", "reason"), [(None, None), ("optimizer", "lost state"), ("generator", "generator")])
def test_a_resumed_run_is_paired_with_the_steps_that_it_repeats(log, lost, reason):
    file = io.BytesIO()

    def program(start):
        torch.manual_seed(start)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters(), fused=lost != "optimizer")
        if start:
            saved = torch.load(io.BytesIO(file.getvalue()))
            model.load_state_dict(saved[0])
            lost == "optimizer" or optimizer.load_state_dict(saved[1])
            lost == "generator" or torch.set_rng_state(saved[2])
        for step in range(start, 5):
            if (start, step) == (0, 3):
                torch.save([model.state_dict(), optimizer.state_dict(), torch.get_rng_state()], file)
            model(torch.full((5, 4), step + 1.0)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    whole, resumed = log(program, 0), log(program, 3)
    for report in (labels.diff(whole, resumed), labels.diff(resumed, whole)):
        assert (report["first"] and (report["first"]["reason"], report["first"]["step"])) == (reason and (reason, 3))
        assert "step 3" in report["notes"][0]


def test_threads_have_their_own_streams(first):
    def program(scales):
        threads = [threading.Thread(target=lambda k=k: (torch.ones(3) * k).exp()) for k in scales]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    assert first(program, [2, 3], [3, 2]) is None
    assert first(program, [2, 3], [2, 4])["settings"] == {"other": "4"}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_difference_in_a_worker_is_named_there_at_the_step_that_uses_it(tmp_path, start):
    data = np.ones((6, 2), np.float32)
    for name, method in (("a", "fork"), ("b", start)):
        data[4, 0] += 1
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        loader = DataLoader(
            list(map(torch.from_numpy, data)), 2, num_workers=1, multiprocessing_context=method, persistent_workers=True
        )
        with log_operators(tmp_path / name):
            for x in loader:
                (x @ weight).sum().backward()
                optimizer.step()
    found = labels.diff(tmp_path / "a", tmp_path / "b")["first"]
    assert (found["operator"], found["step"], found["cause"]) == ("aten.stack", 2, "input")


def _one_step(make_optimizer, steps=1, after_step=lambda step, loss: None, at_end=lambda model: None):
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    optimizer = make_optimizer(model.parameters())
    for step in range(steps):
        loss = model(torch.randn(3)).square().sum()
        loss.backward()
        optimizer.step()
        after_step(step, loss.detach())
    at_end(model.requires_grad_(False))


def test_last_results_count_though_nothing_reads_them(first):
    assert first(_one_step, torch.optim.Adam, torch.optim.Adamax)["phase"] == "optimizer"
    assert first(lambda layer: layer(torch.arange(4.0) - 2), nn.ReLU(), nn.GELU())["reason"] == "replaced"
    edits = lambda model: model.weight.abs(), lambda model: model.weight.mul_(3)
    assert first(lambda edit: _one_step(torch.optim.SGD, at_end=edit), *edits)["reason"] == "extra"


@pytest.mark.parametrize("in_place", [False, True])
def test_a_running_loss_that_is_printed_more_often_is_no_difference(first, in_place):
    def program(every):
        total = [torch.tensor(0.0)]

        def tally(step, loss):
            total[0] = total[0] + loss
            if (step + 1) % every == 0:
                (total[0] / every).item()
                total[0] = total[0].sub_(total[0]) if in_place else torch.tensor(0.0)

        _one_step(torch.optim.SGD, 6, tally)

    assert first(program, 2, 3) is None


def test_examples_that_both_runs_meet_elsewhere_still_differ(first):
    def program(order):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        for index in order:
            model(torch.tensor([index, 1.0]))

    assert first(program, [1, 2, 1, 2], [1, 2, 2, 2])["cause"] == "input"


@pytest.mark.parametrize("mode", [False, True])
def test_an_extra_draw_is_named_though_later_ones_only_shift(first, mode):
    def program(extra):
        torch.manual_seed(0)
        x = torch.ones(1, 1, 4, 4).cumsum(-1)
        if extra:
            torch.randn_like(x)  # @extra_draw
        for _ in range(3):
            x = nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5) + torch.randn_like(x)

    found = first(program, False, True, mode=mode)
    assert (found["reason"], found["line"]) == ("extra draw", labels.line_of(program, "extra_draw"))


def test_a_gradient_that_numpy_writes_between_two_steps_is_seen(first):
    def program(second):
        weight = torch.ones(3, requires_grad=True)
        weight.grad = torch.ones(3)
        optimizer = torch.optim.Adam([weight])
        for value in (1, second):
            weight.grad.numpy()[0] = value
            optimizer.step()

    assert [first(program, 1, 2)[key] for key in ("step", "cause")] == [1, "input"]


def test_two_lines_that_call_one_module_may_change_places(first):
    def program(swapped):
        torch.manual_seed(0)
        model, anchor, other = nn.Linear(2, 2), torch.randn(2), torch.randn(2)
        if not swapped:
            x = model(anchor)
        y = model(other)
        if swapped:
            x = model(anchor)
        x @ y

    assert first(program, False, True) is None


def test_work_that_moves_to_a_thread_is_still_compared(first):
    def program(case):
        scale, threaded = case
        thread = threading.Thread(target=lambda: (torch.arange(3.0) * scale).exp().cumsum(0))
        (thread.start(), thread.join()) if threaded else thread.run()

    assert first(program, (2, False), (2, True)) is None
    assert first(program, (2, False), (3, True))["settings"] == {"other": "3"}


def test_unrelated_programs_do_not_match(log):
    assert labels.diff(log(lambda: torch.ones(2).exp()), log(lambda: torch.arange(5).flip(0)))["first"]
