"""Whatever happens between two steps, the second does what a new optimizer with the same groups and state would do."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from training.test_torch_memory_is_checked import NOT_STEPPED, SAME_VALUES, normal, values, zero_tensor

import lastbit.torch as lt
from lastbit._torch.optimizers.batch import Batch

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested", "ignore:Sparse CSR")


@pytest.fixture(autouse=True, scope="module")
def counts_go_to_the_kernel():
    with mock.patch("lastbit._torch.optimizers.counts._MANY", 1):
        yield


def new_gradients(optimizer, seed=1):
    for group in optimizer.param_groups:
        for x in group["params"]:
            x.grad = normal(seed, x.shape, x.dtype)


def warmed(kind=lt.SGD, dtype=torch.float32, **options):
    weights = [normal(i, dtype=dtype) for i in range(3)]
    optimizer = kind([{"params": weights[:2]}, {"params": weights[2:]}], 0.1, **options)
    for _ in range(2):
        new_gradients(optimizer)
        optimizer.step()
    return optimizer, weights


def outcome(optimizer, keep):
    """The error of a step, if any, and all that can be read afterwards."""

    def read(x):
        try:
            readable = x.layout == torch.strided and x.untyped_storage().nbytes() >= x.nbytes
            return values(x) if readable and not x.is_nested else None
        except RuntimeError:
            return None

    if not keep:
        vars(optimizer).pop("_stepper", None)
    try:
        error = optimizer.step()
    except (TypeError, ValueError) as raised:
        error = str(raised)
    weights = [x for group in optimizer.param_groups for x in group["params"]]
    return error, [(read(x), {name: read(y) for name, y in optimizer.state[x].items()}) for x in weights]


def planned_in(step):
    with mock.patch.object(Batch, "place", autospec=True, side_effect=Batch.place) as spy:
        step()
    return spy.call_count


@pytest.mark.parametrize(
    ("kind", "options"),
    [(lt.AdamW, {}), (lt.AdamW, {"state_dtype": "8bit"}), (lt.NAdam, {}), (lt.SGD, {"momentum": 0.9})],
)
def test_new_gradients_rates_and_state_need_no_new_plan(kind, options):
    weights = [normal(0, dtype=BF16), normal(1, (8, 6), BF16).t(), normal(2, (0,), BF16), normal(3, (9,), BF16)[::2]]
    optimizer = kind([*weights, torch.ones(2)], **options)
    for step, expected in enumerate([4, 0, 0, 0]):
        for x in weights:
            x.grad = normal(step, x.shape, BF16)
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.load_state_dict(optimizer.state_dict())
        assert planned_in(optimizer.step) == expected


@pytest.mark.parametrize("role", ["parameter", "gradient", "state"])
@pytest.mark.parametrize("kind", {**SAME_VALUES, **NOT_STEPPED})
def test_a_tensor_may_become_anything(kind, role):
    def changed(keep):
        optimizer, weights = warmed(momentum=0.9)
        x, new = weights[1], {**SAME_VALUES, **NOT_STEPPED}[kind](normal(5))
        if role == "state":
            optimizer.state[x]["momentum_buffer"] = new
        elif role == "gradient":
            x.grad = None if new.is_mkldnn else new
        else:  # the object stays the same
            torch.utils.swap_tensors(x, new)
            x.grad = normal(1) if x.layout == torch.strided else x.clone()
        return outcome(optimizer, keep)

    assert changed(True) == changed(False)
    assert bool(changed(True)[0]) == (kind in NOT_STEPPED) or role == "gradient"


def replace_data(x, new):
    x.data = new


def nested(x):
    return torch.nested.nested_tensor(list(x))


def state(optimizer, x):
    return optimizer.state[x]


CHANGES = {
    "freed weights": lambda o, w: w[1].untyped_storage().resize_(0),
    "freed gradient": lambda o, w: w[1].grad.untyped_storage().resize_(0),
    "short state": lambda o, w: state(o, w[1])["exp_avg"].untyped_storage().resize_(94),
    "moved storage": lambda o, w: w[1].share_memory_(),
    "replaced data": lambda o, w: replace_data(w[1], normal(7, dtype=BF16)),
    "smaller data": lambda o, w: replace_data(w[1], w[1].data[:3]),
    "transposed in place": lambda o, w: w[1].as_strided_((6, 8), (1, 6)),
    "other dtype": lambda o, w: (replace_data(w[1], w[1].data.view(torch.float16)), new_gradients(o)),
    "other device": lambda o, w: state(o, w[1]).update(exp_avg=torch.ones(6, 8, dtype=BF16, device="meta")),
    "nested state": lambda o, w: state(o, w[1]).update(exp_avg=nested(state(o, w[1])["exp_avg"])),
    "part of a storage": lambda o, w: w[1].set_(normal(8, (50,), BF16).untyped_storage(), 2, (6, 8)),
    "compressed rows": lambda o, w: state(o, w[1]).update(exp_avg=state(o, w[1])["exp_avg"].to_sparse_csr()),
    "shared count": lambda o, w: state(o, w[1]).update(step=state(o, w[0])["step"]),
    "float32 count": lambda o, w: state(o, w[1]).update(step=torch.tensor(9.0)),
    "count moved": lambda o, w: state(o, w[1])["step"].share_memory_().add_(3),
    "tied weights": lambda o, w: replace_data(w[1], w[0].data),
    "gradient is a weight": lambda o, w: setattr(w[1], "grad", w[0].data),
    "shared state": lambda o, w: state(o, w[1]).update(exp_avg=state(o, w[1])["exp_avg_sq"]),
    "no gradient": lambda o, w: setattr(w[0], "grad", None),
    "zero gradient": lambda o, w: setattr(w[0], "grad", zero_tensor(w[0])),
    "cleared state": lambda o, w: o.state.clear(),
    "dropped moment": lambda o, w: state(o, w[1]).update(exp_avg=None),
    "added moment": lambda o, w: state(o, w[1]).update(exp_avg=torch.ones(6, 8, dtype=BF16)),
    "count as a number": lambda o, w: state(o, w[1]).update(step=7),
    "count rewritten": lambda o, w: state(o, w[1])["step"].fill_(40),
    "swapped parameters": lambda o, w: o.param_groups[0]["params"].reverse(),
    "moved to another group": lambda o, w: o.param_groups[1]["params"].insert(0, o.param_groups[0]["params"].pop()),
    "listed twice": lambda o, w: o.param_groups[0]["params"].__setitem__(-1, w[0]),
    "added group": lambda o, w: (o.add_param_group({"params": [normal(9, dtype=BF16)]}), new_gradients(o)),
    "rate and seed": lambda o, w: o.param_groups[1].update(lr=0.5, seed=9),
    "decay": lambda o, w: o.param_groups[0].update(weight_decay=0),
    "8 bits": lambda o, w: o.param_groups[0].update(state_dtype="8bit"),
    "bad setting": lambda o, w: o.param_groups[1].update(eps=-1),
    "loss scale": lambda o, w: setattr(o, "grad_scale", torch.tensor(4.0)),
    "loaded state": lambda o, w: o.load_state_dict(warmed(lt.AdamW, BF16, seed=4)[0].state_dict()),
}


def outcomes(names, keep):
    optimizer, weights = warmed(lt.AdamW, BF16)
    found = []
    for name in names:
        CHANGES[name](optimizer, weights)
        found += [outcome(optimizer, keep), outcome(optimizer, keep)]
        if found[-1][0]:
            break
    return found


@pytest.mark.parametrize("name", CHANGES)
def test_any_change_is_noticed(name):
    assert outcomes([name], True) == outcomes([name], False)


# The others end a run, or would have each combination compile a kernel.
LASTING = sorted(CHANGES.keys() - {"short state", "shared state", "other dtype", "decay", "8 bits", "loss scale"})


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(LASTING), min_size=2, max_size=4, unique=True))
def test_any_run_of_changes_is_noticed(names):
    def tried(keep):
        try:
            return repr(outcomes(names, keep))
        except (KeyError, AttributeError, IndexError, ValueError) as error:  # the change itself no longer applies
            return repr(error)

    assert tried(True) == tried(False)


def test_a_plan_is_kept_again_once_the_same_parameters_have_gradients():
    optimizer, weights = warmed()
    found = []
    for missing in (0, 1, 1, 1):
        new_gradients(optimizer)
        weights[missing].grad = None
        found.append(planned_in(optimizer.step))
    assert found == [2, 2, 2, 0]


def test_steps_without_gradients_do_nothing():
    optimizer, weights = warmed(lt.AdamW)
    optimizer.zero_grad()
    assert outcome(optimizer, True) == outcome(optimizer, True) == outcome(optimizer, False)
    assert optimizer.state[weights[0]]["step"] == 2


def test_a_zero_tensor_needs_no_unscaling():
    assert outcomes(["loss scale", "zero gradient"], True)[-1][0] is None


def test_a_trace_is_still_refused_and_autograd_still_notices():
    optimizer, weights = warmed()
    with pytest.raises(RuntimeError, match="outside the trace"):
        make_fx(lambda: optimizer.step())()
    weights[0].requires_grad_()
    optimizer.step()
    loss = weights[0].square().sum()
    assert planned_in(optimizer.step) == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_plan_keeps_no_gradient_or_state_alive():
    optimizer, weights = warmed(lt.AdamW)
    held = weakref.ref(weights[0].grad), weakref.ref(optimizer.state[weights[0]]["exp_avg"])
    gc.disable()
    try:
        optimizer.zero_grad()
        optimizer.state.clear()
        assert [x() for x in held] == [None, None]
    finally:
        gc.enable()
