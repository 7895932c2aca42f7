"""Runs the entries that must come before autograd.

Above the dispatcher, torch picks among several kernels for attention, dropout, recurrent layers and others, by device,
layout and shape. A route takes the place of that choice. It calls ordinary operators, which autograd then records.
"""

from functools import cache, partial
from typing import Any

import torch

from ..._frameworks.torch import compat as torch_compat
from ..._frameworks.torch import unseen
from ..._frameworks.torch.memory import is_dtensor
from . import compat, sharded, sharing
from .arguments import is_ordinary, is_ordinary_and_real, tensors_in
from .compat import Operator
from .dispatcher import raise_as_torch
from .table import TABLE, Entry
from .variants import entry_for


def _run(operator: Operator, entry: Entry, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Autocast casts the arguments and calls the operator anew."""
    own_route = partial(operator.redispatch, keys.remove(compat.ROUTING_KEY), *args, **kwargs)
    function = entry.under_autocast if compat.has_autocast(keys) else entry.run
    tensors = tensors_in(args)
    ordinary = all(map(is_ordinary if entry.complex else is_ordinary_and_real, tensors))
    if function is None or not ordinary or torch_compat.recording() or torch_compat.in_fake_mode():
        return own_route()
    if compat.current_block() is None:  # the block that this thread joined has ended
        return own_route()
    if function is entry.run and any(map(is_dtensor, tensors)):
        result = sharded.regions.run_route(operator, function, args, kwargs)
        return own_route() if result is NotImplemented else result
    if sharded.has_conversions:
        sharded.regions.check_draws(operator, args)
    try:
        result = function(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError) as error:
        raise_as_torch(error, operator, args, kwargs)
    unseen.cover(operator, result, args, kwargs)
    if sharing.FOLLOWING.is_on:  # a route may write its result by address
        sharing.follow(operator, args, kwargs, result)
    return own_route() if result is NotImplemented else result


@cache
def register() -> list[Any]:
    """Register the routes, once. They stay, and cost nothing on a thread that has not switched their key on."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, compat.ROUTING)
    for name, entry in TABLE.items():
        if entry.route:
            packet, overload = getattr(torch.ops.aten, name.partition(".")[0]), name.partition(".")[2]
            for operator in (getattr(packet, each) for each in ([overload] if overload else packet.overloads())):
                if compat.is_dispatched(operator) and (found := entry_for(operator)):
                    aten.impl(operator, partial(_run, operator, found), compat.ROUTING, with_keyset=True)
    return [others, aten]
