"""What each of torch's operators does with each argument. Its schema says most of that, and the lists here the rest."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, Literal

import torch
from torch import Tensor

from ..._logs import format
from . import compat
from .calls import Call
from .compat import Operator
from .places import is_called_by_loader


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their results hold whatever was in memory.
_ALLOCATING = _names(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided _empty_affine_quantized resize_ "
    "resize_as_"
)
# They make a tensor of what came from NumPy or from a list.
_ENTERING = _names("lift_fresh")
# They compute nothing, though their schemas do not say so.
_IDLE = _names(
    "_unsafe_view _reshape_alias unsafe_split unsafe_split_with_sizes set_ record_stream wait_tensor "
    "_wrap_tensor_autograd barrier monitored_barrier_ record_grad_output_stream _assert_async _assert_tensor_metadata "
    "_efficientzerotensor _make_dual _unpack_dual _fw_primal"
)
# They take only the shape and dtype of their first argument.
_LIKE = _names(
    "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full "
    "_new_zeros_with_same_feature_meta"
)
_DRAWING = _names("uniform_ normal_ random_ bernoulli_ exponential_ geometric_ cauchy_ log_normal_")
# They write all of their first argument, and do not read it.
_FILLING = _DRAWING | _names("copy_ fill_ zero_ recv_ recv_any_source_")
# They only move values, so what was never written stays so.
_MOVING = _names(
    "clone _to_copy copy cat stack index_put _index_put_impl index_copy index_fill scatter masked_fill masked_scatter "
    "put slice_scatter select_scatter as_strided_scatter roll flip repeat constant_pad_nd _pin_memory index "
    "index_select gather split_with_sizes_copy all_gather_copy_in"
)
_COPYING = _names("clone _to_copy copy_ _pin_memory")
_FUSED_OPTIMIZERS = "_fused_adam", "_fused_sgd", "_fused_adagrad"
_UPDATING_STATISTICS = _names(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats batch_norm_gather_stats "
    "batch_norm_gather_stats_with_counts batch_norm _batch_norm_impl_index instance_norm"
)
# Only so many of their results are sure to be written whole. The others are a workspace for the backward pass.
_WHOLE_RESULTS = {
    "mkldnn_rnn_layer": 3,
    "_cudnn_rnn": 3,
    "cudnn_batch_norm": 3,
    "_batch_norm_with_update": 3,
    **dict.fromkeys(_names("_ctc_loss _embedding_bag _embedding_bag_forward_only multilabel_margin_loss_forward"), 1),
    **dict.fromkeys((f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")), 1),
}
_COLLECTIVES = _names("c10d _c10d_functional _c10d_functional_autograd _dtensor")
# Arguments that say where or how a result is kept, or name an object that each run has its own of.
_NO_SETTINGS = _names(
    "device layout memory_format pin_memory non_blocking process_group group_name timeout async_op asyncOp"
)


_NUMBERS = {int, float, bool, complex}
_PLAIN = {Tensor, torch.nn.Parameter, type(None)}
Use = Literal["read", "update", "fill", "setting", "none"]


def computes_nothing(name: str, schema: Any) -> bool:
    """Whether a log can do without the calls of one of torch's own operators, such as a view.

    What such an operator leaves to others, as `reshape` may to `clone`, is still seen.
    """
    if schema.name.partition("::")[2] in _ENTERING:
        return False
    if any(result.alias_info and not result.alias_info.is_write for result in schema.returns):
        return True
    return not _gives_tensors(schema) and compat.is_composite(name)


class Signature:
    """How a log treats one overload."""

    def __init__(self, operator: Operator) -> None:
        schema = compat.schema(operator)
        space, _, name = schema.name.partition("::")
        single = name.removeprefix("_foreach_")
        self.overload = operator
        self.redispatch = compat.redispatch_of(operator)
        self.allocates = name in _ALLOCATING
        self.resizes = name.startswith("resize_")
        self.enters = name in _ENTERING
        self.is_composite = compat.is_composite(operator.name())
        self.draws = torch.Tag.nondeterministic_seeded in operator.tags
        self._operator = format.Operator(f"{space}.{name}", _kind(space, name))
        only_views = operator.is_view or torch.Tag.inplace_view in operator.tags
        gives_nothing = self._operator.kind == "plain" and not _gives_tensors(schema)
        self.is_idle = name in _IDLE or only_views or gives_nothing
        self._is_foreach = single != name or name.startswith(_FUSED_OPTIMIZERS)
        self._moves = single.removesuffix("_") in _MOVING
        self._copies = single in _COPYING
        self._replaces = self._copies or self._operator.kind == "collective"
        self._whole_results = _WHOLE_RESULTS.get(name)
        self._uses = {each.name: _use(space, single, place, each) for place, each in enumerate(schema.arguments)}
        self._takes_tensors = ["Tensor" in str(each.type) for each in schema.arguments]

    def survey(self, args: Sequence[Any]) -> tuple[bool, bool]:
        """Whether a Python number stands for a tensor, and whether any tensor may be of a subclass.

        torch hands over the 2 of `x * 2` as a number, and takes it back only in a new call.
        """
        has_number = has_subclass = False
        for x in compress(args, self._takes_tensors):
            if type(x) in _NUMBERS:
                has_number = True
            elif type(x) not in _PLAIN:
                has_subclass = True
        return has_number, has_subclass

    def calls(self, args: Sequence[Any], kwargs: dict[str, Any], is_sharded: bool) -> list[Call]:
        """An operator on lists makes a call for each tensor, as a loop over them would."""
        operator = self._operator
        if is_sharded and operator.kind == "plain":
            operator = operator._replace(kind="sharded")
        elif operator.name == "aten.random_" and not is_called_by_loader():
            operator = operator._replace(kind="plain")
        named = dict(zip(self._uses, args), **kwargs)  # noqa: B905  (a keyword slows each operator)
        if operator.name == "c10d.broadcast_" and _receives(args):
            return [Call(operator, (), {}, lambda _: args[0], replaces=args[0])]
        if not self._is_foreach:
            return [self._call(operator, named, None)]
        return [
            self._call(
                operator, {name: x[index] if isinstance(x, list) and x else x for name, x in named.items()}, index
            )
            for index in range(len(args[0]))
        ]

    def _call(self, operator: format.Operator, named: dict[str, Any], index: int | None) -> Call:
        reads, updates, fills = [], [], []
        settings = {}
        generator = None
        for name, value in named.items():
            use = self._uses[name]
            if value is None or use == "none":
                continue
            if use == "fill":
                fills.append(value)
            elif use != "setting" and type(value) not in _NUMBERS:
                reads.append(value)
                if use == "update" and not (name.startswith("running_") and named.get("training") is False):
                    updates.append(value)
            elif name == "generator":
                generator = value
            else:
                settings[name] = _reduction(value) if name == "reduce_op" else value
        call = Call(operator, reads, settings, partial(self._writes, fills + updates, index), updates)
        call.moves = self._moves
        if self._replaces:
            call.replaces = fills
        if self._whole_results:
            call.workspace = self._workspace
        if self.draws:
            call.draws = True
            call.generator = generator
        if self._copies:
            call.copies = True
            call.is_late = bool(named.get("non_blocking")) and not all(x.is_cpu for x in reads)
        return call

    def _writes(self, changed: list[Any], index: int | None, result: Any) -> object:
        if self._whole_results:
            return result[: self._whole_results], changed
        if not changed:
            return result if index is None or isinstance(result, tuple) else result[index]
        if isinstance(result, tuple):
            return [x for x in result if isinstance(x, Tensor) and not any(x is y for y in changed)], changed
        return changed if result is changed[0] or not isinstance(result, Tensor) else (result, changed)

    def _workspace(self, result: Any) -> object:
        return result[self._whole_results :]


def _gives_tensors(schema: Any) -> bool:
    return bool(schema.is_mutable or any("Tensor" in str(result.type) for result in schema.returns))


def _kind(space: str, name: str) -> format.Kind:
    if space in _COLLECTIVES:
        return "collective"
    return "readout" if name == "_local_scalar_dense" else "fill" if name in _DRAWING else "plain"


def _use(space: str, name: str, place: int, argument: Any) -> Use:
    if "Tensor" not in str(argument.type):
        return "none" if argument.name in _NO_SETTINGS else "setting"
    if (place == 0 and name in _LIKE) or (argument.name == "noise" and name.startswith("rrelu")):
        return "none"
    if argument.is_out or (place == 0 and name in _FILLING):
        return "fill"
    if space == "c10d":  # whose schemas may not say what is written
        if argument.name.startswith("output"):
            return "fill"
        return "update" if argument.name == "tensors" and name != "send" else "read"
    updates_statistics = name in _UPDATING_STATISTICS and argument.name.startswith("running_")
    return "update" if updates_statistics or (argument.alias_info and argument.alias_info.is_write) else "read"


def _receives(args: Sequence[Any]) -> bool:
    """Whether this rank is not the root of a broadcast."""
    return isinstance(args[1], torch.ScriptObject) and torch.distributed.ProcessGroup.unbox(args[1]).rank() != args[2]


def _reduction(op: Any) -> str:
    return op if isinstance(op, str) else torch.distributed.ReduceOp.RedOpType(op.op()).name.lower()
