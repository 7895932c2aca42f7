"""The form of the corpora: families of kernels that share inputs and a reference."""

import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import lastbit as lb
from lastbit._frameworks import framework_named, to_numpy

randn = torch.randn


class Case(NamedTuple):
    family: "Family"
    name: str
    kernel: object
    is_right: bool
    only: object

    def __str__(self):
        return f"{self.family.name}: {self.name}"

    def inputs(self, dtype, seed):
        with torch.random.fork_rng():
            torch.manual_seed(zlib.crc32(self.family.name.encode()) + seed)
            drawn = self.family.inputs()
        drawn = [
            x.to(dtype) if x.is_floating_point() and i not in self.family.single else x for i, x in enumerate(drawn)
        ]
        return tuple(framework_named(self.family.framework).from_numpy(to_numpy(x)) for x in drawn)

    def check(self, dtype, seed=0, reference=None):
        inputs = self.inputs(dtype, seed)

        def locked(*arguments):
            assert [x.dtype for x in arguments] == [x.dtype for x in inputs]
            return self.kernel(*arguments)

        return lb.check_outputs(locked, inputs, reference=reference or self.family.reference, seed=seed)


@dataclass(eq=False)
class Family:
    """`inputs` draws float32 tensors. Those at the places in `single` stay so, and the others take the test's dtype."""

    name: str
    inputs: object
    reference: object
    framework: str = "torch"
    single: tuple = ()
    cases: list = field(default_factory=list)

    def right(self, name, kernel):
        self.cases.append(Case(self, name, kernel, True, None))

    def wrong(self, name, kernel, only=None):
        """`only` is the one dtype in which this is a fault at all."""
        self.cases.append(Case(self, name, kernel, False, only))


def cases_of(families, dtype):
    return [case for family in families for case in family.cases if case.only in (None, dtype)]
