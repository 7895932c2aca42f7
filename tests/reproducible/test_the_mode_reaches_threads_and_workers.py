"""Threads are in the mode until the block ends, and a DataLoader's workers for the pass that began in it."""

import _thread
import asyncio
import multiprocessing
import queue
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool

import pytest
import torch
from reproducible import generation
from reproducible.probes import Probes, X, bare, inside, restored
from sampling import LONG
from torch.utils.data import DataLoader

import lastbit as lb
from lastbit.torch import reproducible

FORK = multiprocessing.get_context("fork")


class Subclass(threading.Thread):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def run(self):
        self.function()


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def in_a_pool(function):
    with ThreadPoolExecutor(1, initializer=function) as pool:
        pool.submit(int)


@contextmanager
def server():
    """A thread that runs what it is sent, behind the back of any pool."""
    requests, answers = queue.SimpleQueue(), queue.SimpleQueue()

    def serve():
        while function := requests.get():
            try:
                answers.put(function())
            except Exception as error:
                answers.put(error)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield lambda function: requests.put(function) or answers.get(timeout=60)
    finally:
        requests.put(None)
        thread.join()


@pytest.mark.parametrize(
    "start",
    [
        on_a_thread,
        in_a_pool,
        lambda function: Subclass(function).start(),
        lambda function: threading.Timer(0.001, function).start(),
        lambda function: on_a_thread(lambda: on_a_thread(function)),
        lambda function: asyncio.run(asyncio.to_thread(function)),
        lambda function: _thread.start_new_thread(function, ()),
    ],
)
def test_a_thread_that_starts_in_a_block_is_in_it(start):
    answers = queue.SimpleQueue()
    with reproducible():
        start(lambda: answers.put(inside()))
        assert answers.get(timeout=60)
    start(lambda: answers.put(bare()))
    assert answers.get(timeout=60) and restored()


def test_an_older_thread_is_outside_but_what_it_starts_meanwhile_is_in():
    answers = []
    with server() as ask, reproducible():
        assert ask(bare) is True
        ask(lambda: on_a_thread(lambda: answers.append(inside())))
    assert answers == [True]


def test_a_thread_that_outlives_its_block_goes_back_to_stock_torch():
    values = torch.randn(30, 30)

    def stock_results():
        x = values.clone().requires_grad_()
        torch.special.zeta(2, x.cumprod(1).abs() + 1).sum().backward()
        compiled = torch.compile(lambda x: x.sum(), backend=lambda graph, inputs: lambda x: [torch.tensor(7.0)])
        return lb.fingerprint([x.grad, compiled(X), torch.einsum("ij,jk", values, values)])

    @torch.inference_mode()
    def enter_anew():
        return reproducible()(inside)()

    with reproducible():
        ask = (running := server()).__enter__()
        assert ask(inside) is True
    assert restored() and ask(inside) is False and ask(stock_results) == stock_results()
    assert ask(enter_anew) is True and ask(inside) is False
    running.__exit__(None, None, None)


def test_a_guests_backward_pass_outlasts_the_block():
    w, begun, ended = torch.ones(1, requires_grad=True), threading.Event(), threading.Event()

    def wait_for_the_end(_):
        begun.set()
        ended.wait(60)

    def train():
        y = w.expand(3) * 1
        y.register_hook(wait_for_the_end)
        y.backward(X)

    with reproducible():
        (thread := threading.Thread(target=train)).start()
        begun.wait(60)
    ended.set()
    thread.join()
    assert w.grad == 1 and restored()


@pytest.mark.parametrize("older", [True, False])
def test_a_pools_tasks_go_with_the_block_that_submits_them(older):
    submit = ThreadPoolExecutor.submit
    with ThreadPoolExecutor(1) as pool:
        if older:
            assert pool.submit(bare).result()
        for _ in range(2):
            with reproducible():
                assert list(pool.map(lambda _: inside(), range(3))) == [True] * 3
            assert pool.submit(bare).result()
    assert restored() and (ThreadPoolExecutor.submit is submit or threading.active_count() > 1)


def test_an_older_pool_of_multiprocessings():
    with ThreadPool(1) as pool:
        with reproducible():
            assert pool.apply(inside) and pool.map(func=lambda _: inside(), iterable=[0]) == [True]
            assert list(pool.imap(lambda _: inside(), [0])) == pool.starmap(inside, [()]) == [True]
        assert pool.apply(bare)


def test_an_older_pools_callbacks_are_in_it():
    """joblib submits most of its tasks from them."""
    answers, added = queue.SimpleQueue(), threading.Event()
    with ThreadPool(1) as pool, ThreadPoolExecutor(1) as executor:
        waiting = executor.submit(added.wait, 60)
        with reproducible():
            waiting.add_done_callback(lambda _: answers.put(inside()))
            added.set()
            pool.apply_async(int, callback=lambda _: answers.put(inside()))
            assert answers.get(timeout=60) and answers.get(timeout=60)
            assert executor.submit(dict, func=1, callback=2).result() == {"func": 1, "callback": 2}


def test_threads_share_their_blocks_strictness_and_list():
    with ThreadPoolExecutor(1) as pool, reproducible() as outer:
        with pytest.raises(NotImplementedError, match=__file__):
            pool.submit(lambda: torch.special.bessel_j0(X)).result()
        with pytest.warns(RuntimeWarning), reproducible(strict=False) as inner:
            pool.submit(torch.special.bessel_j0, X).result()
        assert pool.submit(inside).result()
    assert list(inner.uncovered) == list(outer.uncovered) == ["aten.special_bessel_j0.default"]


def test_a_generators_threads_stay_in_between_its_items():
    @reproducible()
    def stream():
        with server() as ask:
            yield ask

    for ask in stream():
        assert ask(inside) is True and not inside()
    assert restored()


def test_a_block_may_end_on_another_thread():
    def items():
        with reproducible():
            yield inside()

    generator = items()
    with server() as ask:
        assert ask(lambda: next(generator)) is True and list(generator) == []
        assert ask(inside) is False and restored()


def test_forked_children_are_in_it():
    with reproducible(), ProcessPoolExecutor(1, FORK) as pool:
        assert pool.submit(inside).result(60)
    with ProcessPoolExecutor(1, FORK) as pool:
        assert pool.submit(restored).result(60)


def probes(method="fork", **settings):
    return DataLoader(Probes(), 2, num_workers=1, multiprocessing_context=method, timeout=120, **settings)


def one_pass(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("method", ["fork", "spawn", *["forkserver"] * LONG])
def test_a_dataloaders_workers_are_in_it(method):
    with reproducible():
        assert one_pass(probes(method)) == [[True, True]]
    assert one_pass(probes()) == [[False, False]]


def test_persistent_workers_are_replaced_only_when_a_pass_changes_sides():
    loader, workers = probes(persistent_workers=True), []
    for wanted in (False, True, True, False, False):
        assert (reproducible()(one_pass) if wanted else one_pass)(loader) == [[wanted] * 2]
        workers.append(loader._iterator._workers[0].pid)
    assert [workers.index(each) for each in workers] == [0, 1, 1, 3, 3]


def test_batches_that_workers_have_made_outside_are_refused():
    batches = iter(probes())
    with pytest.raises(NotImplementedError, match=r"call iter\(loader\) inside"), reproducible():
        next(batches)
    with pytest.warns(RuntimeWarning, match="DataLoader"), reproducible(strict=False):
        assert next(batches).tolist() == [False, False]


class Late(list):
    """A prompt that takes a moment to queue, as on a busy machine."""

    def __iter__(self):
        time.sleep(0.03)
        return super().__iter__()


def test_generate_batch_samples_the_same_however_its_threads_are_timed(mode):
    model = generation.llama()
    samples = generation.in_a_batch(model)
    assert generation.in_a_batch(model, [Late(prompt) for prompt in generation.PROMPTS]) == samples
    for prompt, (tokens, logprobs) in zip(generation.PROMPTS, samples, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert logits.softmax(-1)[range(generation.TOKENS), tokens].log().tolist() == logprobs


def test_a_generating_thread_samples_as_its_starter_does(mode):
    model = generation.llama()
    assert generation.on_a_thread(model) == generation.alone(model)


def test_threads_sample_the_same_on_an_older_cpu(run_module):
    assert run_module("generation", older=True) == generation.fingerprints()
