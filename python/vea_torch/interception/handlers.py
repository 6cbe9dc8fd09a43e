"""The blocks of swap and record that are open on a thread, and offering a call to them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._pytorch import set_key
from ..backends.fallback import by_pytorch
from ..problem.keywords import NO_KEYWORDS, Keywords
from ..problem.sdpa import Call


@dataclass(eq=False)
class Handler:
    attend: Callable[[Call, Keywords, str], Tensor | None]
    """Takes a call, and where it was traced if it was. Gives the result, or None to pass the call on."""
    settings: str = ""  # a compiled graph serves only the handlers that it was traced with
    leaves: Callable[[Tensor, Tensor], bool] | None = None
    """A shortcut, by the query and the key alone: True stands for a call of `attend` that gave None."""
    is_open: bool = True  # other threads may hold it after its block has ended
    lock: threading.Lock = field(default_factory=threading.Lock)  # it takes one thread's call at a time


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.handlers: tuple[Handler, ...] = ()  # the innermost first
        self.settings: str | None = None  # of them all


per_thread = _PerThread()


def use(handlers: tuple[Handler, ...]) -> None:
    """Makes these the handlers of this thread, without those whose blocks have ended."""
    per_thread.handlers = handlers = tuple(handler for handler in handlers if handler.is_open)
    per_thread.settings = "; ".join(handler.settings for handler in handlers) if handlers else None
    set_key(bool(handlers))


def is_on() -> bool:
    if per_thread.settings is not None and not torch.compiler.is_compiling() and per_thread.handlers:
        use(per_thread.handlers)
    return per_thread.settings is not None


def offer(call: Call, keywords: Keywords = NO_KEYWORDS, site: str = "", is_rehearsal: bool = False) -> Tensor:
    """The first result that a handler of this thread gives. Calls made meanwhile are PyTorch's own."""
    handlers, per_thread.handlers = per_thread.handlers, ()
    set_key(False)
    try:
        for handler in () if is_rehearsal else handlers:
            with handler.lock:
                if handler.is_open and (result := handler.attend(call, keywords, site)) is not None:
                    return result
        return by_pytorch(call, keywords)
    finally:
        per_thread.handlers = handlers
        set_key(bool(handlers))
