"""Telling which layer of a model an attention call belongs to.

The running modules are read off Python's stack at each attention call. Hooks would cost every module time.
"""

import re
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from torch import fx, nn

from .._pytorch import COMPILED_CHILD, child

LayerName = int | str | nn.Module

MODULE_CALL = nn.Module.__call__.__code__
CALLS_IN_PASS = "__vea_calls_in_pass__"


class Place(NamedTuple):
    """Where the calling module is, seen from a module that holds it."""

    model: str  # that module's class
    path: str  # as its named_modules() gives it
    holder: nn.Module | None  # None inside a compiled function, where only the names are known


class Layer(NamedTuple):
    number: int  # layers count from 0, in the order of their first calls
    step: int  # how often this layer was called before
    call: int  # counts a module's calls in one pass from 1, since layers may share a module
    modules: tuple[nn.Module, ...]  # that are running, from the outermost
    places: tuple[Place, ...]  # likewise

    @property
    def name(self) -> str:
        return f"layers.{self.number}"

    @property
    def path(self) -> str:
        return self.places[0].path if self.places else ""

    @property
    def full_path(self) -> str:
        return f"{self.places[0].model}:{self.path}" if self.places else self.name

    def is_named(self, name: LayerName) -> bool:
        """By its number or name in a recording, or by a module that holds it: itself, PATH or CLASS:PATH."""
        if (number := recorded_number(name)) is not None:
            return number == self.number
        if not isinstance(name, str):
            return any(name is module for module in self.modules)
        model, has_class, path = name.partition(":")
        if not has_class:
            return f"{self.path}.".startswith(f"{name}.")
        prefix = f"{path}." if path else ""
        return any(place.model == model and f"{place.path}.".startswith(prefix) for place in self.places)


def recorded_number(name: LayerName) -> int | None:
    recorded = re.fullmatch(r"layers\.(\d+)(\.step\.\d+)?", name) if isinstance(name, str) else None
    return int(recorded[1]) if recorded else name if isinstance(name, int) else None


class LayerChoice:
    """The layers that a user named. It remembers the names that no call has matched."""

    def __init__(self, names: Iterable[LayerName] | LayerName) -> None:
        is_one = isinstance(names, str | int) or not isinstance(names, Iterable)
        self.names: list[LayerName] = [names] if is_one else list(names)  # type: ignore[list-item, arg-type]
        if wrong := [name for name in self.names if not isinstance(name, int | str | nn.Module)]:
            raise TypeError(f"a layer is named by a number, a path or a module, not by {wrong[0]!r}")
        self.unmatched = list(self.names)
        self._layers: dict[int, tuple[Layer, bool]] = {}

    def holds(self, layer: Layer) -> bool:
        if layer.number not in self._layers:
            self.unmatched = [name for name in self.unmatched if not layer.is_named(name)]
            self._layers[layer.number] = layer, any(layer.is_named(name) for name in self.names)
        return self._layers[layer.number][1]

    def ambiguity(self) -> str | None:
        """Numbers run on from one model to the next, so with several a number may not mean what it seems."""
        models = {layer.modules[0] for layer, _ in self._layers.values() if layer.modules}
        numbers = {recorded_number(name) for name in self.names}
        meant = [f"{n} is {layer.full_path}" for n, (layer, _) in self._layers.items() if n in numbers]
        if len(models) < 2 or not meant:
            return None
        return f"{len(models)} models ran, and layer {', '.join(meant)}. Name layers by path to be sure"


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrapper of torch.compile."""
    inner = child(module, COMPILED_CHILD)
    return module if inner is None else inner


def unwrapped_path(path: str) -> str:
    return ".".join(name for name in path.split(".") if name != COMPILED_CHILD)


def _module_frames() -> list[FrameType]:
    """From the outermost."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is MODULE_CALL:
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


class LayerTracker:
    """Knows a layer by the module that calls, so that it keeps its number from one pass to the next."""

    def __init__(self) -> None:
        self._outside = {threading.get_ident(): len(_module_frames())}  # modules that were running already
        self._layers: dict[object, Layer] = {}
        self._paths: dict[nn.Module, dict[nn.Module, str]] = {}

    def _frames(self) -> list[FrameType]:
        return _module_frames()[self._outside.get(threading.get_ident(), 0) :]

    def running(self) -> list[nn.Module]:
        return [unwrapped(frame.f_locals["self"]) for frame in self._frames()]

    def next_call(self, site: str = "") -> Layer:
        """The layer of the call that is being made. Outside any module, each call is a layer of its own.

        In a compiled graph no module runs, and `site` says where the call was traced, as CLASS:PATH.
        """
        frames = self._frames()
        while site and frames and isinstance(frames[-1].f_locals["self"], fx.GraphModule):
            frames.pop()  # the compiled graph itself
        # A pass's counts end with its outermost frame, whereas a kept frame would keep its tensors.
        passes = frames[0].f_locals.setdefault(CALLS_IN_PASS, {}) if frames else {}
        calls_in_pass: Counter[object] = passes.setdefault(self, Counter())
        innermost = unwrapped(frames[-1].f_locals["self"]) if frames else None
        traced = None if innermost is None else _along(innermost, site.partition(":")[2])
        caller = (innermost, site) if traced is None else traced[-1] if traced else innermost
        call = calls_in_pass[caller] = calls_in_pass[caller] + 1
        key = (caller, call) if frames or site else len(self._layers)
        if known := self._layers.get(key):
            self._layers[key] = known._replace(step=known.step + 1)
        else:
            running = [unwrapped(frame.f_locals["self"]) for frame in frames]
            modules = tuple(dict.fromkeys(running + (traced or [])))
            places = self._places(modules) if traced is not None or not site else _traced_place(site)
            self._layers[key] = Layer(len(self._layers), 0, call, modules, places)
        return self._layers[key]

    def path(self, holder: nn.Module, module: nn.Module) -> str | None:
        if holder not in self._paths:
            named = holder.named_modules()
            self._paths[holder] = {inner: unwrapped_path(path) for path, inner in named}
        return self._paths[holder].get(module)

    def _places(self, modules: tuple[nn.Module, ...]) -> tuple[Place, ...]:
        paths = ((holder, self.path(holder, modules[-1])) for holder in modules)
        return tuple(Place(type(holder).__name__, path, holder) for holder, path in paths if path is not None)


def _traced_place(site: str) -> tuple[Place]:
    model, _, path = site.partition(":")
    return (Place(model, path, None),)


def _along(module: nn.Module, path: str) -> list[nn.Module] | None:
    """The submodules that a path goes through, or None if there is no such path."""
    modules = []
    for name in path.split(".") if path else ():
        inner = child(module, name)
        if inner is None:
            return None
        module = unwrapped(inner)
        modules.append(module)
    return modules
