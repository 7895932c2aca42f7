"""What each of torch's operators does with each argument. Its schema says most of that, and the lists here the rest."""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._logs import format
from . import compat
from .compat import Operator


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


class Use(Enum):
    READ = auto()
    UPDATE = auto()
    FILL = auto()
    SETTING = auto()
    NONE = auto()


class Operands(NamedTuple):
    """The arguments of one call, by their use."""

    reads: list[Any]
    updates: list[Any]  # these are among the reads too
    fills: list[Any]
    settings: dict[str, Any]
    generator: torch.Generator | None


def computes_nothing(name: str, schema: Any) -> bool:
    """Whether a log can do without the calls of one of torch's own operators, such as a view.

    What such an operator leaves to others, as `reshape` may to `clone`, is still seen.
    """
    if schema.name.partition("::")[2] in _ENTERING:
        return False
    if any(result.alias_info and not result.alias_info.is_write for result in schema.returns):
        return True
    gives_tensors = schema.is_mutable or any("Tensor" in str(result.type) for result in schema.returns)
    return not gives_tensors and compat.is_composite(name)


class Signature:
    """How a log treats one overload."""

    def __init__(self, operator: Operator) -> None:
        schema = compat.schema(operator)
        space, _, short = schema.name.partition("::")
        self.name = f"{space}.{short}"
        self.overload = operator
        self._short = short
        self.is_foreach = short.startswith("_foreach_")
        single = short.removeprefix("_foreach_")
        self.allocates = short in _ALLOCATING
        self.enters = short in _ENTERING
        self.is_composite = compat.is_composite(operator.name())
        self.moves = single.removesuffix("_") in _MOVING
        self.draws = torch.Tag.nondeterministic_seeded in operator.tags
        self.whole_results = _WHOLE_RESULTS.get(short)
        self.is_collective = space in _COLLECTIVES
        self.is_readout = short == "_local_scalar_dense"
        self.resizes = short.startswith("resize_")
        self.operator = format.Operator(self.name, "fill" if short in _DRAWING else "plain")
        if self.is_collective or self.is_readout:
            self.operator = format.Operator(self.name, "readout" if self.is_readout else "collective")
        only_views = operator.is_view or torch.Tag.inplace_view in operator.tags
        gives_values = schema.is_mutable or any("Tensor" in str(result.type) for result in schema.returns)
        self.is_idle = short in _IDLE or only_views or not (gives_values or self.is_collective or self.is_readout)
        self._names = [argument.name for argument in schema.arguments]
        self._uses = [self._use(single, place, argument) for place, argument in enumerate(schema.arguments)]
        self._by_name = dict(zip(self._names, self._uses, strict=True))
        self._tensor_places = [place for place, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]

    def _use(self, name: str, place: int, argument: Any) -> Use:
        if "Tensor" not in str(argument.type):
            return Use.NONE if argument.name in _NO_SETTINGS else Use.SETTING
        if place == 0 and name in _LIKE:
            return Use.NONE
        if argument.is_out or (place == 0 and name in _FILLING):
            return Use.FILL
        if self.name.startswith("c10d."):  # whose schemas may not say what is written
            if argument.name.startswith("output"):
                return Use.FILL
            return Use.UPDATE if argument.name == "tensors" and name != "send" else Use.READ
        updates_statistics = name in _UPDATING_STATISTICS and argument.name.startswith("running_")
        return Use.UPDATE if updates_statistics or (argument.alias_info and argument.alias_info.is_write) else Use.READ

    def has_number_for_tensor(self, args: Sequence[Any]) -> bool:
        """torch hands over the 2 of `x * 2` as a Python number, and takes it back only in a new call."""
        for place in self._tensor_places:
            if place < len(args) and isinstance(args[place], int | float | complex):
                return True
        return False

    def operands(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Operands:
        reads, updates, fills, settings = [], [], [], {}
        generator = None
        named: Any = zip(self._names, self._uses, args, strict=False)
        if kwargs:
            named = [*named, *((name, self._by_name[name], value) for name, value in kwargs.items())]
        for name, use, value in named:
            if value is None or use is Use.NONE:
                continue
            if use is Use.FILL or (use is Use.UPDATE and self._short == "broadcast_" and _receives(args)):
                fills.append(value)
            elif use is not Use.SETTING and isinstance(value, Tensor | list | tuple):
                reads.append(value)
                if use is Use.UPDATE:
                    updates.append(value)
            elif isinstance(value, torch.Generator):
                generator = value
            else:
                settings[name] = _reduction(value) if name == "reduce_op" else value
        return Operands(reads, updates, fills, settings, generator)

    def each_of_foreach(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Operands]:
        """A call for each tensor of the lists, as a loop over them would make."""
        for index in range(len(args[0])):
            own = [x[index] if isinstance(x, list | tuple) else x for x in args]
            yield self.operands(own, {name: x[index] if isinstance(x, list) else x for name, x in kwargs.items()})


def _receives(args: Sequence[Any]) -> bool:
    """Whether this rank is not the root of a broadcast."""
    return isinstance(args[1], torch.ScriptObject) and torch.distributed.ProcessGroup.unbox(args[1]).rank() != args[2]


def _reduction(op: Any) -> str:
    return op if isinstance(op, str) else torch.distributed.ReduceOp.RedOpType(op.op()).name.lower()
