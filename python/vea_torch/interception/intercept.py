"""Catching a thread's calls of scaled_dot_product_attention, however a model imported that function.

vea's kernel for that operator is registered under a dispatch key that no tensor has, and that every other
operator falls through. Only a thread inside `intercept` turns the key on, with the threads that it gives work
to, so nothing else pays or changes.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalVariant
from torch.nn.functional import scaled_dot_product_attention

from .._pytorch import is_being_traced, register_under_key, set_key, wrap_causal_bias
from ..backends.fallback import by_pytorch
from ..problem import masks
from ..problem.keywords import NO_KEYWORDS
from ..problem.sdpa import Call
from .handlers import Handler, offer, per_thread, use


class Shared:
    """A change to the whole process, which lasts while any thread wants it."""

    def __init__(self, change: Callable[[], AbstractContextManager[Any]]) -> None:
        self._change, self._lock, self._users, self._undo = change, threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()


def _kernel(*args: Any, **kwargs: Any) -> Tensor:
    call = Call(*args, **kwargs)
    if is_being_traced(call.query):
        return offer(call, is_rehearsal=True)  # the compiler tries out a call that `compiled` left to PyTorch
    return offer(call)


def _operators_kernel(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Where the host limits a model's speed, each Python call on the way back to PyTorch shows."""
    handlers = per_thread.handlers
    leaves = (
        handlers[0].leaves if len(handlers) == 1 and handlers[0].is_open and type(query) is Tensor else None
    )
    if leaves is None or not leaves(query, args[0]):
        return _kernel(query, *args, **kwargs)
    set_key(False)
    try:
        return scaled_dot_product_attention(query, *args, **kwargs)
    finally:
        set_key(True)


def _catching_causal_biases(dispatch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A causal bias picks a kernel by itself, and so goes around the operator."""

    def dispatch_or_offer(*args: Any, **kwargs: Any) -> Tensor:
        if not per_thread.handlers:
            return dispatch(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return _kernel(*args, **kwargs)
        call = Call(*args, **kwargs)  # a compiled graph takes only tensors, so there the bias becomes a mask
        bias: Any = call.attn_mask
        if bias.variant == CausalVariant.UPPER_LEFT or bias.seq_len_q == bias.seq_len_kv:
            return dispatch(*args, **kwargs)
        mask = masks.bottom_right(bias.seq_len_q, bias.seq_len_kv, call.query.device)
        return by_pytorch(call._replace(attn_mask=mask), NO_KEYWORDS)

    return dispatch_or_offer


def _set_key_in_inference_mode() -> None:
    """Its end restores the keys of its start. Around a generator it ends at each yield, and starts anew."""
    enter = torch.inference_mode.__enter__

    def enter_and_set_key(mode: torch.inference_mode) -> None:
        enter(mode)
        set_key(bool(per_thread.handlers))

    torch.inference_mode.__enter__ = enter_and_set_key  # type: ignore[method-assign]


def _with_this_threads_handlers(work: Callable[..., Any]) -> Callable[..., Any]:
    handlers = per_thread.handlers

    def run(*args: Any, **kwargs: Any) -> Any:
        own = per_thread.handlers
        use(handlers)
        try:
            return work(*args, **kwargs)
        finally:
            use(own)

    return run


def _follow_work_to_other_threads() -> None:
    """A new thread takes the handlers of the one that starts it, and a pool's task those of its sender."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start_with_handlers(thread: threading.Thread, /) -> None:
        if per_thread.handlers:
            thread.run = _with_this_threads_handlers(thread.run)  # type: ignore[method-assign]
        start(thread)

    def submit_with_handlers(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (handlers := per_thread.handlers):
            return submit(pool, work, *args, **kwargs)
        task, per_thread.handlers = _with_this_threads_handlers(work), ()  # a new worker serves others too
        try:
            return submit(pool, task, *args, **kwargs)
        finally:
            per_thread.handlers = handlers

    threading.Thread.start = start_with_handlers  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_with_handlers  # type: ignore[method-assign, assignment]


_registering = threading.Lock()


@functools.cache
def _register() -> None:
    """For good, since the dispatcher's tables must not change under other threads more than they have to."""
    register_under_key("scaled_dot_product_attention", torch.compiler.disable(_operators_kernel))  # type: ignore[no-untyped-call, unused-ignore]
    wrap_causal_bias(_catching_causal_biases)
    _set_key_in_inference_mode()
    _follow_work_to_other_threads()


@contextmanager
def _without_fused_layers() -> Iterator[None]:
    """The fast path of nn.MultiheadAttention and nn.TransformerEncoderLayer goes around the operator."""
    earlier = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(earlier)


_unfused = Shared(_without_fused_layers)


@contextmanager
def intercept(handler: Handler) -> Iterator[None]:
    """Sends the attention calls of this thread, and of the work that it hands to others, to `handler`."""
    with _registering:
        _register()
    thread = threading.get_ident()
    with _unfused:
        use((handler, *per_thread.handlers))
        try:
            yield
        finally:
            with handler.lock:
                handler.is_open = False
            use(per_thread.handlers)
    if threading.get_ident() != thread:
        raise RuntimeError(
            "this block began on another thread, and missed the attention calls of this one. In a "
            "generator that moves between threads, open a block for each step, with no yield inside it"
        )
