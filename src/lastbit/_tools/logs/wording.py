"""Says in plain words why two runs part, and what to try."""

import math
import os
import re
from typing import NamedTuple

from ..._arithmetic.formats import FORMATS, Format
from ..._logs.format import Ending
from ..wording import join_with_and
from .compare import Extent, Parting, Size
from .files import Call, Tensor

_ROUNDINGS = 4  # a difference of up to so many units in the last place, in each element, is as small as rounding's
_ENDINGS = {Ending.NONE: "was killed, or is still running", Ending.FAILED: "ended with an error"}


class Explanation(NamedTuple):
    why: str
    advice: str


def short(line: str) -> str:
    """Without the folder that the user is in, or that which holds the libraries. The log may be another system's."""
    line = re.split(r"(?:site|dist)-packages[/\\]", line)[-1]
    return line.removeprefix(os.getcwd() + os.sep)


def where(call: Call) -> str:
    """Its module and its pass, if it has any."""
    module = f" in {call.place.module}" if call.place.module else ""
    phase = {"forward": "", "backward": ", in the backward pass", "optimizer": ", in the optimizer"}
    return module + phase.get(call.place.phase, "")


def _described(x: Tensor) -> str:
    return f"{x.form.dtype} {x.form.shape}"


def _setting_changes(a: Call, b: Call) -> str:
    changed = [name for name in {**a.settings, **b.settings} if a.settings.get(name) != b.settings.get(name)]
    return join_with_and(
        [
            f"{name} is {a.settings.get(name, 'not given')} in A and {b.settings.get(name, 'not given')} in B"
            for name in changed
        ]
    )


def _forms(call: Call) -> str:
    return f"{', '.join(map(_described, call.reads)) or 'nothing'} to {', '.join(map(_described, call.writes))}"


def entered_at(parting: Parting) -> str | None:
    """The line at which the input that is to blame became a tensor."""
    place = (parting.tensors[1].entered or parting.tensors[0].entered) if parting.tensors else None
    return place.line if place else None


def explain(parting: Parting, extents: tuple[Extent, Extent] | None) -> Explanation:
    a, b = parting.a, parting.b
    own, other = ("B", "A") if b else ("A", "B")
    match parting.reason:
        case "data":
            assert parting.tensors is not None
            x, y = parting.tensors
            how = "has the same values in another order" if x.values == y.values else "differs"
            entered = f" It became a tensor at {short(line)}." if (line := entered_at(parting)) else ""
            return Explanation(
                f"One of its inputs ({_described(y)}) {how}, and no logged operator made it so.{entered}",
                "Check the data and its order, any checkpoint that was loaded, the seeds of Python and NumPy, and any "
                "arithmetic outside torch.",
            )
        case "generator":
            return Explanation(
                "It draws random numbers, and the generator is in another state.",
                "Call torch.manual_seed before this, and seed any generator of your own. A resumed run must restore "
                "torch.get_rng_state() too.",
            )
        case "unwritten":
            return Explanation(
                "It reads memory that no logged operator wrote, such as that of torch.empty.",
                "Give that tensor values first. If NumPy or a kernel of your own fills it, look there.",
            )
        case "lost state":
            return Explanation(
                "The optimizer's state differs, as one run has started it afresh.",
                "A resumed run must call the optimizer's load_state_dict, and the scheduler's.",
            )
        case "settings":
            assert a and b
            return Explanation(
                f"It has the same inputs but other settings: {_setting_changes(a, b)}.",
                "Find where that number comes from: a configuration, a schedule, a count, or Python's arithmetic.",
            )
        case "extra":
            return Explanation(
                f"Only {own} runs this operator, and it changes a value that both runs have.",
                "Compare the two programs at this line.",
            )
        case "extra draw":
            who = "The runs make other draws here" if a and b else f"Only {own} draws random numbers here"
            return Explanation(
                f"{who}, and so every later draw from that generator differs.",
                "Give this draw a generator of its own, or put it in torch.random.fork_rng().",
            )
        case "draw order":
            return Explanation(
                "The runs make their draws in another order, and so this one gets other random numbers.",
                "Build the layers, or make the draws, in the same order.",
            )
        case "extra step":
            return Explanation(
                f"Only {own} takes an optimizer step here, and {other} goes on with the weights that it had.",
                "Check the accumulation of gradients, and whatever skips a step, such as a GradScaler that overflows.",
            )
        case "replaced":
            assert a and b
            return Explanation(
                f"B runs this where A runs {a.operator.name}, at {short(a.place.line)}.",
                "Compare the two programs at these lines. Formulas that are equal on paper round differently.",
            )
        case "wiring" if parting.tensors and 0 != parting.tensors[0].values == parting.tensors[1].values:
            return Explanation(
                "It is given the same values in another order.",
                "Check the views and transpositions that lead to it. Outside the mode, a sum depends on its order.",
            )
        case "wiring":
            return Explanation(
                "It is given other tensors, or other parts or views of them, though both runs have the same ones.",
                "Check its arguments, and the slices, indices and transpositions that lead to it.",
            )
        case "shapes":
            assert a and b
            return Explanation(
                f"It has the same values in other shapes or dtypes: {_forms(a)} in A, and {_forms(b)} in B.",
                "Check the casts, autocast and reshapes that lead to it.",
            )
        case "terms":
            return Explanation(
                "Other terms went into this exact sum, or they were rounded at other points.",
                "Compare the numbers of backward passes, and the arguments of exact_gradients.",
            )
        case "bits" | "received":
            return _explain_bits(parting)
        case "missing rank":
            return Explanation(f"{other} has no rank {parting.rank}.", "Log as many ranks, and copy all their files.")
    assert extents is not None
    shorter, longer = extents if b else extents[::-1]
    how = _ENDINGS.get(shorter.ending, "ends early")
    done = shorter.first_step + shorter.steps
    whole = longer.first_step + longer.steps
    steps = f", after {done:,} steps of {whole:,}" if done < whole else ""
    return Explanation(f"{other} {how}{steps}. Only {own} goes on from here.", "Up to here, the runs agree.")


def _explain_bits(parting: Parting) -> Explanation:
    a, b = parting.a, parting.b
    assert a and b
    why = "The same operator, on the same values, gave other bits."
    if parting.reason == "received":
        why = "Every rank gave it the same values in both runs, and it gave other bits."
    elif [x.form.strides for x in a.reads] != [x.form.strides for x in b.reads]:
        why += " Its inputs are laid out otherwise in memory."
    if a.place.in_mode != b.place.in_mode:
        return Explanation(why, f"Only {'A' if a.place.in_mode else 'B'} is in the reproducible mode here.")
    if not a.place.in_mode:
        return Explanation(why, "Stock torch's bits depend on the machine and its threads. Use the reproducible mode.")
    return Explanation(why, "If the mode listed it as not covered, replace it. Otherwise, please report it to lastbit.")


def is_rounding(size: Size) -> bool | None:
    """Whether it is as small as a few roundings in its dtype would be, if that is known."""
    found = FORMATS.get({"complex64": "float32", "complex128": "float64"}.get(size.dtype, size.dtype))
    if size.relative is None or not isinstance(found, Format):
        return None
    return size.relative <= _ROUNDINGS * math.ldexp(1, -found.mantissa_bits)


def briefly(size: Size) -> str:
    if size.only_order:
        return "in another order"
    return "differs" if not size.relative else f"differs by {size.relative:.0e}"


def size_in_words(size: Size) -> str:
    if size.only_order:
        return "The results have the same values, in another order."
    if len(size.not_finite) == 1:
        return f"Only {size.not_finite}'s result has a NaN or an infinity."
    if size.relative is None:
        return f"The {size.dtype} results differ, by an amount that their hashes do not tell."
    amount = f"about {size.relative:.0e} of their size" if size.relative else "too little to measure"
    verdict = "that is in the last bits, as rounding is" if is_rounding(size) else "that is more than rounding"
    return f"The results differ by {amount}. In {size.dtype}, {verdict}."
