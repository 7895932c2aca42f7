"""What the frameworks' `interception` modules share. `protocols.Interception` lists their functions.

Each runs a function one operation at a time, with every float as float64, and lets an `Arithmetic` change the results.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Kind = Literal["exact", "step", "ranking", "add", "multiply", "quotient", "function", "sum", "product", "fused"]

_NAMES: dict[Kind, str] = {
    "exact": """
        abs absolute adaptivemaxpool2d adaptivemaxpool3d alias amax amin aminmax append array asarray ascontiguousarray
        asstrided atleast1d atleast2d batchtospacend block broadcastarrays broadcastindim broadcastto cast cat
        channelshuffle choose clamp clampmax clampmin clip clipbyvalue clone columnstack complex compress concat
        concatenate conj conjugate conjphysical const constantpadnd convertelementtype copy copysign copyto cummax
        cummin delete depthtospace detach deviceput diag diagembed diagonal diagonalbackward diagonalscatter diagpart
        dstack dynamicslice dynamicstitch dynamicupdateslice embedding ensureshape expanddims extractimagepatches fabs
        fill filldiagonal flip fmax fmin gather gathernd hardtanh hstack identity identityn im2col imag index indexcopy
        indexfill indexput indexselect insert invertpermutation isfinite isinf isnan isneginf isposinf liftfresh
        liftfreshcopy localscalardense maskedfill maskedscatter maskedselect matrixbandpart matrixdiag matrixdiagpart
        matrixsetdiag matrixtranspose max maximum maxpool maxpool3d min minimum mirrorpad moveaxis nanmax nanmin
        nantonum neg negative onehot optimizationbarrier pack pad pixelshuffle pixelunshuffle positive preventgradient
        put putalongaxis ravel readvariableop real reducemax reducemin reducewindowmax reducewindowmin reflectionpad1d
        reflectionpad2d relu relu6 repeat repeatinterleave replicationpad1d replicationpad2d reshape resize
        resizenearestneighbor resourcegather rev reverse roll rollaxis scatter scattermax scattermin segmentmax
        segmentmin select selectbackward selectn selectscatter set shardingconstraint slice slicebackward
        slicescatter slidingwindowview snapshot spacetobatchnd spacetodepth split splitv arraysplit squeeze stack
        stopgradient stridedslice stridedsliceassign stridedslicegrad swapaxes take takealongaxis tensorlistconcat
        tensorlistfromtensor tensorlistgather tensorlistgetitem tensorlistpopback tensorlistpushback tensorlistscatter
        tensorlistsetitem tensorliststack tensorscatterupdate tile tocopy transpose tril triu unpack unsafeindex
        unsafeindexput unsafeview unsortedsegmentmax unsortedsegmentmin unstack upsamplenearest1d upsamplenearest2d
        upsamplenearest3d upsamplenearestexact2d vstack where
    """,
    "step": """
        argmax argmin around bucketize ceil digitize eq equal fix floor floordiv floordivide floormod fmod frexp ge
        greater greaterequal gt heaviside le less lessequal lt maxpool2dwithindices maxpool3dwithindices maxpoolgrad mod
        ne notequal reduceprecision relugrad rem remainder rint round searchsorted selectandscatteradd sgn sign signbit
        thresholdbackward trunc unique
    """,
    "ranking": "approxtopk argpartition argsort kthvalue median partition sort topk",
    "add": "add addany addn biasadd rsub sub subtract",
    "multiply": "integerpow ldexp leakyrelu mul mulnonan multiply square",
    "quotient": "cbrt div divide divnonan floatpower hypot pow power realdiv reciprocal rsqrt sqrt truediv truedivide",
    "function": """
        acos acosh arccos arcsin arctan arctan2 asin asinh atan atan2 atanh cos cosh digamma elu erf erfc erfinv exp
        exp2 expit expm1 lgamma log log10 log1p log2 logaddexp logistic ndtr selu sigmoid sin sinh softplus softsign
        tan tanh elugrad reciprocalgrad rsqrtgrad sigmoidgrad softplusgrad sqrtgrad squareddifference tanhgrad xlogy
    """,
    "sum": """
        adaptiveavgpool2d addbmm addmm addmv average avgpool avgpool2d avgpool2dbackward avgpool3d avgpoolgrad baddbmm
        batchmatmul biasaddgrad bincount bmm col2im conv conv2d conv2dbackpropfilter conv2dbackpropinput conv3d
        convgeneraldilated convolution convolutionbackward convolve correlate cumsum cumulativesum depthwiseconv2dnative
        dot dotgeneral einsum embeddingbag embeddingbagforwardonly embeddingdensebackward indexadd inner matmul matvec
        mean mm mv nanmean nansum norm reducesum reducewindowsum scatteradd scatternd scatterreduce segmentmean
        segmentsum sum tensordot tensorscatteradd trace unfoldbackward unsortedsegmentsum vdot vecdot vecmat
    """,
    "product": "cumprod prod reduceprod",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


class Operation(NamedTuple):
    """One of a framework's operations.

    Attributes:
        name: In lower case, without underscores or a version.
        terms: For a sum, how many terms go into each result, if that is known.
        operand, axis: For a sum, one operand's place, and its longest summed axis, if that is known.
    """

    name: str
    kind: Kind
    terms: int | None = None
    operand: int = 0
    axis: int | None = None

    def over(self, shape: Sequence[int], axes: Any, operand: int = 0) -> "Operation":
        """This sum, over some axes of an operand of this shape. None means all."""
        if not len(shape):
            return self._replace(terms=1)
        axes = range(len(shape)) if axes is None else np.ravel(axes).astype(int).tolist()
        longest = max(axes, key=shape.__getitem__, default=None)
        return self._replace(terms=math.prod(shape[axis] for axis in axes), operand=operand, axis=longest)


@cache
def operation_named(name: str) -> Operation:
    """The operation that any framework calls by this name. One that is not listed counts as fused."""
    name = re.sub(r"V\d$|[_-]", "", name).lower()
    return Operation(name, _KINDS.get(name, "fused"))


class Precision(NamedTuple):
    """How a kernel might hold a value.

    Attributes:
        unit: The largest relative error of one rounding.
        varies: Whether it comes from floating-point inputs or weights. Constants are held in float32 at least.
        roundings: 0 if it is exact, and otherwise 1 more than the length of the chain of additions that gave it.
    """

    unit: float
    varies: bool
    roundings: int = 0


class Value(NamedTuple):
    """An operand or result: a NumPy array, if it is numeric. Its precision is None if its origin was not seen."""

    data: Any
    precision: Precision | None


class Arithmetic(Protocol):
    """Decides what each operation gives."""

    def held(self, rank: int, floating: bool) -> Precision:
        """The precision of an array that the function holds, such as a weight or a table."""

    def join(self, precisions: Sequence[Precision], dtype: np.dtype | None = None) -> Precision:
        """The precision of a selection from these, or with none, that of a new array of `dtype`."""

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        """The float64 value that stands for a conversion to the floating-point `dtype`."""

    def apply(self, operation: Operation, operands: Sequence[Value], call: Callable[[list[Any]], Any]) -> list[Value]:
        """The results of `call`, which takes the operands' data and returns a list. Floats come back as float64."""

    def escape(self) -> None:
        """Note that values have left the operations that can be seen."""


Runner = Callable[[Arithmetic, Sequence[Value]], list[Value]]
"""Runs a function of a flat list of arrays. The floats among them are float64 or complex128."""


@cache
def is_inexact(dtype: np.dtype) -> bool:
    """Whether this is a real or complex floating-point dtype, ml_dtypes' included."""
    return "float" in dtype.name or "complex" in dtype.name


def holds_floats(x: Any) -> bool:
    return isinstance(x, np.ndarray) and is_inexact(x.dtype)


def wide_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64) if is_inexact(dtype) else dtype


def widen(x: Any) -> Any:
    """A NumPy array of floats as float64 or complex128, and anything else as it is."""
    return x.astype(wide_dtype(x.dtype), copy=False) if holds_floats(x) else x
