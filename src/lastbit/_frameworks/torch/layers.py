"""The results of torch modules, by forward hooks, and which of them each was computed from."""

import sys
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..._tree import leaves
from ..layers import Inputs, Observer, Scales, Site, Watcher, keep_generator, roots
from . import exported
from .autodiff import RandomState
from .memory import numpy_dtype
from .quantised import is_converted, scales_of
from .widening import Widening

# These read only the shape, dtype or device of their later arguments, or of all.
_FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
_NONE = {f"{fill}_like" for fill in ("zeros", "ones", "full", "empty")} | {"new_zeros", "new_ones", "new_full"}
_POWERS = {"exp", "exp2", "pow", "__pow__", "__rpow__"}
_CONTAINERS = (dict, OrderedDict, list, set)


def _tensors(tree: object) -> list[torch.Tensor]:
    return [x for _, x in leaves(tree) if isinstance(x, torch.Tensor)]


def _short_name(function: Any) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]  # an exported program calls `view_as.default`


def _may_be_frequencies(name: str, result: Any) -> bool:
    """A model may work them out in each call, as for diffusion's time steps. A large step magnifies their rounding."""
    return name in _POWERS and isinstance(result, torch.Tensor) and result.ndim == 1 and result.is_floating_point()


class _Frequencies(TorchFunctionMode):
    """Shows them to the observer, as if they were a buffer."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._observer.move(result) if _may_be_frequencies(_short_name(func), result) else result


class _Lineage(TorchFunctionMode):
    """Gives each result the union of its arguments' bits."""

    def __init__(self) -> None:
        super().__init__()
        self.bits = WeakIdKeyDictionary()
        self.saw_frequencies = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = _short_name(func)
        self.saw_frequencies |= _may_be_frequencies(name, result)
        if name not in _NONE and (made := _tensors(args[0] if name == "__setitem__" else result)):
            bits = 0
            for x in _tensors(args[:1] if name in _FIRST_ONLY else (args, kwargs)):
                bits |= self.bits.get(x, 0)
            for y in made:
                self.bits[y] = bits | self.bits.get(y, 0)
        return result


def _is_norm(module: object) -> bool:
    return "Norm" in type(module).__name__


def _name_of(module: object) -> str:
    """A decorator may make a module of a function, as transformers does of RoPE. It keeps the function's name."""
    kind = type(module)
    scope = getattr(sys.modules.get(kind.__module__), "__dict__", {}) if "<locals>" in kind.__qualname__ else {}
    names = [name for name, x in scope.items() if type(x) is kind]
    return names[0] if len(names) == 1 else kind.__name__


def _is_unbuilt(module: object) -> bool:
    # torch declares this method on a private protocol, which its own class does not meet.
    return isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()  # type: ignore[misc]


def _put_back(containers: list[tuple[Any, Any]]) -> None:
    for container, saved in containers:
        if container or saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(saved)


class _Torch(Watcher):
    def __init__(self, found: dict[str, Any]) -> None:
        super().__init__(found)
        self._names: dict[int, tuple[str, Any]] = {}
        self._lineage: _Lineage | None = None
        self._traced = False
        self._has_frequencies = False
        self._strays: set[int] = set()  # modules that a layer calls, but does not own
        self._kinds: dict[int, str] = {}  # of the modules that are layers
        self._programs: dict[int, exported.Watched] = {}
        for prefix, module in roots(found, torch.nn.Module):
            self._adopt(prefix, module)

    def _adopt(self, prefix: str, root: Any) -> list[tuple[str, Any]]:
        """Name a module's layers, and return those that are new. Keras watches its own."""
        keras_layer = getattr(sys.modules.get("keras"), "Layer", ())
        new, kinds, program = [], exported.original_kinds(root), None
        for path, module in root.named_modules(prefix=prefix):
            if id(module) not in self._names and not isinstance(module, keras_layer):
                if _is_unbuilt(module):
                    raise ValueError(f"{path or 'the model'} has no weights yet; call it once, or load them, first")
                name = exported.own_name(path)
                new.append(self._names.setdefault(id(module), (name, module)))
                if program is not None and path.startswith(program):
                    continue  # it only holds weights, or a part of the graph
                if exported.is_program(module):
                    program = f"{path}." if path else ""
                    self._programs[id(module)] = exported.Watched(module)
                if not exported.is_wrapper(module):
                    self._kinds[id(module)] = kinds.get(name, type(module).__name__)
        return new

    def inputs_of(self, model: Any) -> Inputs | None:
        if not isinstance(model, torch.nn.Module) or id(model) not in self._names:
            return None
        tensors = [*model.parameters(), *model.buffers()]
        weight = next((x for x in model.parameters() if x.is_floating_point() and x.element_size() > 1), None)
        dtype = None if weight is None else numpy_dtype(weight.dtype)
        return Inputs("torch", dtype, tensors[0] if tensors else None, by_place=exported.positional_names(model))

    @contextmanager
    def run(self, observer: Observer | None) -> Iterator[None]:
        thread = threading.get_ident()
        copies = dict[int, Any]()
        running = list[str]()

        def after(site: Site, module: Any, args: Any, result: Any) -> Any:
            if observer is None or threading.get_ident() != thread:
                return None
            if is_stray := id(module) in self._strays:
                site = site._replace(name=".".join(filter(None, [*running[-1:], site.name])))
            # A graph has its mode built in, and a stray module never hears of `.eval()`.
            has_mode = "Dropout" in site.kind if is_stray else not exported.is_made_by_export(module)
            if module.training and has_mode and not is_converted(module):
                observer.training.append(site.name)
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    observer.computes_in(numpy_dtype(torch.get_autocast_dtype(device)))
            new = observer.see(site, result) if site.name else result
            # The caller of an in-place layer may drop its result, and go on with its argument.
            in_place = getattr(module, "inplace", False) is True and args and args[0] is result and new is not result
            return result.copy_(new) if in_place and new.dtype == result.dtype else new

        def before(module: Any, args: Any) -> Any:
            weight = next((x for x in module.parameters(recurse=False) if x.ndim > 1), None)
            takes_them = weight is not None or _is_norm(module)
            if not takes_them or observer is None or threading.get_ident() != thread:
                return None
            return tuple(observer.operand(x, weight) if isinstance(x, torch.Tensor) else x for x in args)

        def inside(prefix: str, program: Any, site: Site, result: Any) -> Any:
            new = after(site._replace(name=f"{prefix}.{site.name}") if prefix else site, program, (), result)
            return result if new is None else new

        def prepare(modules: list[tuple[str, Any]]) -> None:
            for name, module in modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    self._protect(module, observer, undo, copies)
                    if observer and id(module) in self._kinds:
                        hook = partial(after, Site(name, self._kinds[id(module)]))
                        undo.enter_context(module.register_forward_hook(hook))
                    if observer and observer.takes_operands:
                        undo.enter_context(module.register_forward_pre_hook(before))
                else:
                    for buffer in module.buffers(recurse=False) if module.training else ():
                        undo.callback(buffer.copy_, buffer.clone())
            for name, module in modules:
                if observer and id(module) in self._programs:
                    self._programs[id(module)].install(partial(inside, name, module))

        def discover(module: Any, args: Any) -> None:
            if threading.get_ident() != thread:
                return
            if id(module) not in self._names:
                is_whole = next(module.children(), None) is not None
                prepare(self._adopt("" if is_whole and not self._names else _name_of(module), module))
                if running and not is_whole:
                    self._strays.add(id(module))
            is_named = id(module) in self._names and id(module) not in self._strays
            running.append(self._names[id(module)][0] if is_named else "".join(running[-1:]))

        def leave(*_: Any) -> None:
            if running and threading.get_ident() == thread:
                running.pop()

        with ExitStack() as undo:
            undo.enter_context(torch.no_grad())
            undo.callback(RandomState(0).restore)
            for x in self.found.values():
                if isinstance(x, torch.Generator):
                    undo.callback(x.set_state, x.get_state())
            prepare(list(self._names.values()))
            if observer:
                undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
                undo.enter_context(register_module_forward_pre_hook(discover))
                undo.enter_context(register_module_forward_hook(leave, always_call=True))
                if "torch._dynamo" in sys.modules:
                    undo.enter_context(torch.compiler.set_stance("force_eager"))
                rounded = list(self._rounded_weights()) if observer.widens else []
                if observer.widens:
                    undo.enter_context(Widening())
                if self._has_frequencies:
                    undo.enter_context(_Frequencies(observer))
                if observer.widens or not self._traced:
                    self._lineage = undo.enter_context(_Lineage())
                    self._traced = True
                    undo.callback(setattr, self, "_lineage", None)
                    for weight in rounded:
                        self.lineage(weight, 1)
            yield
            self._has_frequencies |= bool(self._lineage and self._lineage.saw_frequencies)

    def _rounded_weights(self) -> Iterator[torch.Tensor]:
        """The 16-bit weights, but for the norms' own."""
        for _, module in self._names.values():
            if not _is_norm(module):
                yield from (x for x in module.parameters(recurse=False) if x.element_size() == 2)

    def _protect(self, module: Any, observer: Observer | None, undo: ExitStack, copies: dict[int, Any]) -> None:
        """Have `undo` put back the module's attributes, and give it copies of its buffers until then."""
        state = vars(module)
        containers: list[tuple[Any, Any]] = []
        undo.callback(_put_back, containers)
        for x in [state, *state.values()]:
            if type(x) in _CONTAINERS:
                containers.append((x, x.copy() if x else ()))
            elif isinstance(x, torch.Generator):
                undo.callback(x.set_state, x.get_state())
            else:
                keep_generator(x, undo)
        is_table = observer is not None and next(module.parameters(), None) is None
        for name, x in [*module.named_buffers(recurse=False, remove_duplicate=False), *state.items()]:
            if type(x) is torch.Tensor and not x.is_meta:
                if id(x) not in copies:
                    copies[id(x)] = observer.move(x.clone()) if observer and is_table and x.ndim == 1 else x.clone()
                setattr(module, name, copies[id(x)])

    def scales(self) -> list[Scales]:
        return [scales for _, module in self._names.values() for scales in scales_of(module)]

    def lineage(self, x: Any, add: int = 0) -> int | None:
        if self._lineage is None or not isinstance(x, torch.Tensor):
            return None
        self._lineage.bits[x] = bits = self._lineage.bits.get(x, 0) | add
        return int(bits)

    def shaped_like(self, new: Any, old: Any) -> Any:
        if not isinstance(old, torch.Tensor):
            return new
        new = new if new.stride() == old.stride() else torch.empty_like(old).copy_(new)
        return old + (new - old).detach() if old.requires_grad and torch.is_grad_enabled() else new


WATCHER = _Torch
