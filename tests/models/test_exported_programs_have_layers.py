"""A program of torch.export's, and a compiled module, have the layers of the module that they came from."""

import copy

import numpy as np
import pytest
import torch
from models.case import seeded
from models.exports import IDS, Net, randn, with_wrong_weights
from torch import nn

import lastbit as lb

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # none of these is in training mode

NET, INPUTS = seeded(Net), (IDS,)
WRONG = with_wrong_weights(NET, "blocks.1.up", "blocks.2.norm")


@pytest.fixture(scope="module")
def programs():
    return [torch.export.export(model, INPUTS) for model in (NET, WRONG)]


def saved(program, folder):
    torch.export.save(program, path := folder / f"{id(program)}.pt2")
    return path


def called_by_a_function(program, _):
    module = program.module()
    return lambda ids: module(ids)


OF_PROGRAMS = {
    "program": lambda program, _: program,
    "module": lambda program, _: program.module(),
    "unflattened": lambda program, _: torch.export.unflatten(program),
    "decomposed": lambda program, _: program.run_decompositions(),
    "file": saved,
    "loaded": lambda program, folder: torch.export.load(saved(program, folder)),
    "function": called_by_a_function,
}


def with_compiled_blocks(model):
    model.blocks[1] = torch.compile(model.blocks[1], backend="aot_eager")
    model.blocks[2].compile(backend="aot_eager")
    return model


OF_MODULES = {
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "compiled blocks": with_compiled_blocks,
    "compiled function": lambda model: torch.compile(lambda ids: model(ids), backend="aot_eager"),
    "strict": lambda model: torch.export.export(model, INPUTS, strict=True),
}


def check(right, wrong):
    for report in (lb.compare_models(right, NET, INPUTS, isolate=True), lb.compare_models(NET, right, INPUTS)):
        assert report and report.scope == "17 layers and 1 output in float32", report
        assert all(row.actual == row.expected for row in report.layers), report
    assert lb.compare_models(right, NET, {"ids": IDS})
    for models in ((wrong, NET), (NET, wrong)):
        assert lb.compare_models(*models, INPUTS).first == "blocks.1.up"
        assert lb.compare_models(*models, INPUTS, isolate=True).differing == ("blocks.1.up", "blocks.2.norm")


@pytest.mark.parametrize("form", OF_PROGRAMS)
def test_each_form_of_a_program_on_either_side(form, programs, tmp_path):
    check(*(OF_PROGRAMS[form](program, tmp_path) for program in programs))


@pytest.mark.parametrize("form", OF_MODULES)
def test_each_form_of_a_module_on_either_side(form):
    check(*(OF_MODULES[form](copy.deepcopy(model)) for model in (NET, WRONG)))


def test_a_fault_of_the_compiler_alone():
    def hasty(graph, _):
        for node in graph.graph.nodes:
            if node.target is nn.functional.gelu:
                node.kwargs = {"approximate": "tanh"}
        graph.recompile()
        return graph

    report = lb.compare_models(torch.compile(NET, backend=hasty), NET, INPUTS)
    assert (report.verdict, report.first) == ("fail", "output")
    assert report.notes[0].startswith("Only actual's optimised graph is wrong")


class Norm(nn.Module):
    def forward(self, x):
        x = x.to(torch.float32)
        return x * x.square().mean(-1, keepdim=True).rsqrt()


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.yes, self.no = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, flag):
        return torch.cond(flag, self.yes, self.no, (x,))


class Intricate(nn.Module):
    """It has a conversion that changes nothing, a layer that works in place and twice, a block, and a branch."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.act = nn.Linear(8, 8), Norm(), nn.ReLU(inplace=True)
        self.frozen, self.either = nn.Linear(8, 8), Either()

    def forward(self, x, flag):
        x = self.act(self.first(x))
        x = self.norm(x) + x
        with torch.no_grad():
            x = self.act(self.frozen(x))
        return {"y": self.either(x, flag)}


def test_a_capture_holds_what_the_modules_return():
    model, x = seeded(Intricate).requires_grad_(False), randn(5, 8)
    module = torch.export.export(model, (x,), {"flag": torch.tensor(True)}).module()
    for flag, branch in ((True, "yes"), (False, "no")):
        found = lb.capture(module, {"x": x, "flag": torch.tensor(flag)}).activations
        right = {"first": model.first(x)}
        right |= {"act": right["first"].relu(), "norm": model.norm(right["first"].relu())}
        right["frozen"] = model.frozen(right["act"] + right["norm"])
        right["act#2"] = right["frozen"].relu()
        right["either"] = right["output.y"] = getattr(model.either, branch)(right["act#2"])
        assert list(found) == list(right)
        assert all(np.array_equal(found[name], right[name]) for name in right)
        assert torch.equal(module(x, flag=torch.tensor(flag))["y"], right["output.y"]) and "forward" not in vars(module)


def test_damaged_files_and_wrong_inputs(programs, tmp_path):
    path = saved(programs[0], tmp_path)
    with pytest.raises(FileNotFoundError, match=r"other\.pt2 does not exist"):
        lb.capture(tmp_path / "other.pt2", INPUTS)
    with pytest.raises(AssertionError, match=r"ids.size\(\)\[1\] == 12"):
        lb.capture(path, (IDS[:, :5],))
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(ValueError, match="cut short"):
        lb.capture(path, INPUTS)
    torch.save(NET.state_dict(), path)
    with pytest.raises(ValueError, match="can't load"):
        lb.capture(path, INPUTS)
