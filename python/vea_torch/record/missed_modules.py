"""Noticing attention that a recording cannot see, since it never calls scaled_dot_product_attention."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..interception.layers import Layer, LayerTracker, unwrapped

LOOKS_LIKE_ATTENTION = re.compile(r"(attention|attn)(block|layer)?\d*$", re.IGNORECASE)


class Unseen:
    def __init__(self, tracker: LayerTracker) -> None:
        self._tracker, self._thread = tracker, threading.get_ident()
        self._ran: dict[
            nn.Module, list[nn.Module]
        ] = {}  # each with the modules that were running, and itself
        self._seen: set[nn.Module] = set()

    def _enter(self, module: nn.Module, _inputs: object) -> None:
        if threading.get_ident() == self._thread and unwrapped(module) not in self._ran:
            self._ran[unwrapped(module)] = self._tracker.running() or [unwrapped(module)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with nn.modules.module.register_module_forward_pre_hook(self._enter):
            yield

    def saw(self, layer: Layer) -> None:
        self._seen.update(layer.modules)

    def names(self) -> list[str]:
        """CLASS:PATH of each module that ran and made no call: attention by its name, or a whole model."""
        silent = {module: running for module, running in self._ran.items() if module not in self._seen}
        attention = {module for module in silent if LOOKS_LIKE_ATTENTION.search(type(module).__name__)}
        attention = {module for module in attention if attention.isdisjoint(silent[module][:-1])}
        explained = {silent[module][0] for module in attention}
        return [
            f"{type(running[0]).__name__}:{self._tracker.path(running[0], module) or ''}"
            for module, running in silent.items()
            if module in attention or (module is running[0] and module not in explained and _is_model(module))
        ]


def _is_model(module: nn.Module) -> bool:
    """A lone layer of PyTorch's, such as a linear head or a loss, holds no attention."""
    return any(not type(inner).__module__.startswith("torch.nn.") for inner in module.modules())
