"""One attention layer's part of a Cache.

Transformers expects `update` to give back all keys and values, which would copy the whole cache. This one
gives back the new ones, with a tag on K by which vea's attention function finds the layer and calls `attend`.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ..._pytorch import assert_on_the_device
from ...cache import KVCache
from ...errors import UnsupportedError
from ...problem.masks import is_capturing
from ...problem.sdpa import Call
from ...problem.types import Request
from ..hugging_face.masks import LazyMask
from . import computing, widths
from .padding import Step
from .passes import NEEDS_USE_CACHE, Shared, starts_again

PAGE = 128
SPARE_ROOM = 1 / 64  # of a cache that grows. Growing copies it, which is cheap beside reading it at each step
PREFILL_TOKENS = 256  # from here on the prefill kernel makes up for unpacking the cache


class Layer(CacheLayerMixin):
    is_croppable, supports_early_init = True, False

    def __init__(
        self, shared: Shared, index: int, is_first: bool, bits: widths.Bits | None, sliding_window: int | None
    ) -> None:
        """`bits` is None for "auto". `sliding_window` counts a query's own key."""
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._shared, self.index, self._is_first = shared, index, is_first
        self._fixed_bits, self._window = bits, None if sliding_window is None else sliding_window - 1
        self.is_sliding = sliding_window is not None
        if sliding_window is not None and sliding_window < (shared.max_tokens or 0):
            shared.has_windows = True
        self.kv: KVCache | None = None
        self.chooser = None if bits else widths.Chooser(self._window, shared.max_tokens is not None)
        self.is_compileable = shared.max_tokens is not None  # then generate() compiles its step on a GPU
        self._slots = self._passes = self.batch = self._token_bytes = 0

    @property
    def bits(self) -> widths.Bits:
        return self.kv.bits if self.kv is not None else self._fixed_bits or (16, 16)

    @property
    def nbytes(self) -> int:
        return (0 if self.kv is None else self.kv.nbytes) + (self.chooser.nbytes if self.chooser else 0)

    @property
    def stock_nbytes(self) -> int:
        """What Transformers' own cache would hold: a growing one, or with max_tokens a static one."""
        slots = self._shared.max_tokens or self._slots
        return 0 if self.kv is None else self.batch * min(slots, self._window or slots) * self._token_bytes

    def _is_in_a_graph(self) -> bool:
        """Then the host's counts stand still, and only the lengths on the device move on."""
        if self.kv is None or self._shared.max_tokens is None:
            return False
        return torch.compiler.is_compiling() or is_capturing(self.kv.device)

    def get_seq_length(self) -> Any:
        is_in_a_graph = self._is_in_a_graph()
        if self.kv is None or not (is_in_a_graph or self._shared.has_a_graph):
            return self._slots
        slots = self.kv.lengths[0].long() + self._shared.padding.counts[0]
        return slots if is_in_a_graph else int(slots)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """The mask need only cover the new tokens, as the cache holds no padding. A graph takes none."""
        if self._is_in_a_graph():
            return query_length, 0
        slots = self.get_seq_length()
        if self._shared.has_a_graph and query_length == 1:  # the last that the host sees of a compiled step
            self._shared.check_room(slots - min(self._shared.padding.counts) + 1)
        return query_length, slots

    def get_max_length(self) -> int:
        return self._shared.max_tokens or -1

    get_max_cache_shape = get_max_length  # its name in Transformers 5.4

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The memory is made at the first call of attention, which knows the mask."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self._shared.unanswered is not None:
            raise UnsupportedError(
                f"layer {self._shared.unanswered} did not hand its keys from vea_torch.Cache to vea's "
                'attention. The model must be loaded with attn_implementation="vea", and '
                "must not change K or V once they are cached"
            )
        self._shared.unanswered = self.index
        key = key_states.view_as(key_states)
        key.vea_cache = self, key_states, value_states  # type: ignore[attr-defined]
        return key, value_states

    def acknowledge(self, use_cache: bool, positions: Tensor | None) -> None:
        """K has reached vea's attention function, which may yet refuse the call."""
        if self._shared.unanswered != self.index:
            raise UnsupportedError("vea_torch.Cache cannot serve layers that share their keys and values")
        self._shared.unanswered = None
        # Without use_cache, generate() hands over the whole text at each step. Not every model passes it on.
        if not use_cache or (self._is_first and starts_again(self.kv, positions)):
            raise UnsupportedError(NEEDS_USE_CACHE)

    def attend(
        self, call: Call, softcap: float | None, sinks: Tensor | None, request: Request
    ) -> Tensor | None:
        """Keeps the call's K and V. Gives the result, or None for a prompt, which is an ordinary call."""
        q, k, v = call[:3]
        if q.dtype != v.dtype or k.dtype != v.dtype:  # under autocast
            q, k = q.to(v.dtype), k.to(v.dtype)
        options: dict[str, Any] = {"scale": call.scale, "softcap": softcap, "sinks": sinks}
        if (
            self.kv is not None
            and self._is_in_a_graph()
            and (q.size(2) == 1 or not torch.compiler.is_compiling())
        ):
            self._shared.has_a_graph = True
            if self._is_first and torch.compiler.is_compiling():  # generate() would take tokens from the NaN
                fits = self.kv.lengths.max() < self.kv.max_tokens
                assert_on_the_device(fits, "the text does not fit in the max_tokens of vea_torch.Cache")
            return computing.decode(self.kv, q, k, v, None, options)
        out: Tensor | None = self._attend_from_the_host(q, k, v, call.attn_mask, options, request)
        return out

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def _attend_from_the_host(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any], request: Request
    ) -> Tensor | None:
        if self._is_first:
            self._shared.begin(self.kv, self.batch, self.get_seq_length(), q, k, mask)
        step = self._join(self._shared.step, mask)
        kv = self._with_room(step, k, v)
        if kv.dtype != v.dtype and widths.passes(torch.finfo(kv.dtype).max, q, k, v):
            kv = self.kv = widths.stored_as(kv, kv.bits, v.dtype)
        if self._is_first:
            self._shared.padding.record(step.slots, step.is_text)
        has_chosen = self.chooser is not None and self.chooser.error is not None
        chooser = self.chooser if has_chosen or not self._shared.has_a_graph else None
        # A long stretch that turns out to need more bits is stored again, and so loses nothing.
        before = kv.converted() if has_chosen and step.added >= widths.SAMPLE else None

        rows = step.rows.to(q.device)
        new_k, new_v = rows.gather(k), rows.gather(v)
        seen = (
            computing.window_over_a_gap(self._shared.padding, self._window, step, rows, q)
            if step.slots
            else None
        )
        if step.slots == 0:
            out = None
            computing.append(kv, new_k, new_v, rows.lens)
        elif seen is not None or q.size(2) >= PREFILL_TOKENS:
            call = Call(rows.gather(q), new_k, new_v, seen)
            out = rows.scatter(computing.prefill(kv, call, self._window, rows, options, request))
            computing.append(kv, new_k, new_v, rows.lens)
        else:
            out = rows.scatter(computing.decode(kv, rows.gather(q), new_k, new_v, rows.lens, options))
        self._slots = step.slots + q.size(2)

        if chooser and chooser.is_due_after(step, kv.dtype, q, k, v):
            chosen = chooser.choose(kv, step, **options)
            if chosen.bits != kv.bits and self._shared.has_a_graph:
                raise UnsupportedError(
                    f"this text needs {chosen.bits} bits in layer {self.index}, and a graph holds "
                    f"{kv.bits}: give the text to a new vea_torch.Cache"
                )
            if not has_chosen:
                self.kv = chosen
            elif chosen.bits != kv.bits:
                self.kv = widths.stored_as(before or kv, chosen.bits, chosen.dtype)
                if before is not None:
                    computing.append(self.kv, new_k, new_v, rows.lens)
        return out

    def _join(self, step: Step | None, mask: Tensor | None) -> Step:
        """Checks that the first layer's plan holds for this one."""
        name = f"layer {self.index} of vea_torch.Cache"
        if step is None or self._passes == self._shared.passes:
            raise UnsupportedError(f"{name} must run once in a pass, after the first, and this model loops")
        size = None if self._window is None else self._window + 1
        if isinstance(mask, LazyMask) and (own := mask.description.asked.get("local_size")) != size:
            raise UnsupportedError(f"{name} has the window {size} from its config, and the model uses {own}")
        if self._passes + 1 != self._shared.passes:
            raise ValueError(f"{name} has missed a pass: call reset(), and start again")
        self._passes += 1
        return step

    def _with_room(self, step: Step, k: Tensor, v: Tensor) -> KVCache:
        kv = self.kv
        if kv is not None and step.longest <= kv.max_tokens and self.batch == k.size(0):
            return kv
        room = self._shared.max_tokens or (int(step.longest * (1 + SPARE_ROOM)) // PAGE + 1) * PAGE
        if kv is not None and step.slots > 0:
            self.kv = kv.converted(max_tokens=room)
        else:
            settings: dict[str, Any] = {
                "dtype": v.dtype,
                "v_dim": v.size(3),
                "window": self._window,
                "device": k.device,
            }
            self.kv = KVCache(len(k), k.size(1), k.size(3), max_tokens=room, bits=self.bits, **settings)
            self.batch, self.is_initialized = len(k), True
            self._token_bytes = k.size(1) * (k.size(3) + v.size(3)) * v.itemsize
        return self.kv

    def keep(self, slots: int, of_slots: int) -> None:
        """Crops the layer to its first slots."""
        if self.kv is not None:
            self.kv.crop(self._shared.padding.lengths(slots, self.batch))
        if self.chooser:
            self.chooser.crop(of_slots - slots)
        self._slots, self._passes = slots, self._shared.passes

    def reorder_cache(self, indices: Tensor) -> None:
        """Sequence i becomes what indices[i] was."""
        if self.kv is not None and len(indices) == self.batch:
            self.kv.reorder(indices)
        elif self.kv is not None:
            self.kv, self.batch = self.kv.converted(indices=indices), len(indices)
        if self.chooser:
            self.chooser.select(indices)

    def reset(self) -> None:
        """A graph keeps its memory, and so its bits."""
        if self.kv is not None and self._shared.has_a_graph:
            self.keep(0, self._slots)
        else:
            self.kv, self.is_initialized, self._slots, self._passes = None, False, 0, self._shared.passes
            if self.chooser:
                self.chooser.reset()
