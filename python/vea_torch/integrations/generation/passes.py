"""The passes of a model through a Cache: what its layers share, and what it must refuse."""

import torch
from torch import Tensor

from ...cache import KVCache
from ...errors import UnsupportedError
from ...problem.masks import is_capturing
from ..hugging_face.masks import LazyMask
from .padding import Padding, Step

NEEDS_USE_CACHE = (
    "vea_torch.Cache needs use_cache=True in the call or the model's config, and reset() before a new text"
)


def _text_in(mask: Tensor | None, tokens: int, is_first: bool) -> Tensor | None:
    """Which new tokens are text, or None for all. The mask covers only those."""
    if isinstance(mask, LazyMask) and mask.description.additive is None:
        description = mask.description
        # The prefill kernel takes what a prompt's mask adds, such as an image whose tokens see each other.
        if description.is_causal or (is_first and not description.is_bidirectional):
            padding = description.padding
            return None if padding is None else padding[:, 0, 0]
    elif mask is not None and tokens == 1 and mask.shape[1:] == (1, 1, 1):
        is_text = mask[:, 0, 0] if mask.dtype == torch.bool else mask[:, 0, 0] == 0
        return None if is_text.all() else is_text
    raise UnsupportedError(
        "vea_torch.Cache serves causal attention with padding and windows, and this call has "
        "a mask of its own: give a 2D attention_mask, or use Transformers' cache"
    )


def starts_again(kv: KVCache | None, positions: Tensor | None) -> bool:
    """Whether every sequence holds text, and yet counts its new tokens from 0."""
    if positions is None or positions.size(-1) < 2 or kv is None:
        return False
    if torch.compiler.is_compiling() or is_capturing(kv.device):
        return False
    counts_from_zero = (positions[..., 0] == 0) & (positions[..., 1] == 1)
    return bool(counts_from_zero.all()) and bool(kv.lengths.all())


def _repeats_the_text(kv: KVCache | None, step: Step, k: Tensor) -> bool:
    """Whether the new tokens are the cache's own and one more, as generate() gives without use_cache."""
    if kv is None or step.slots == 0 or k.size(2) != step.slots + 1:
        return False
    last = (kv.lengths.long() - 1).clamp(min=0)[:, None, None, None]
    held, new = (x.take_along_dim(last, 2).float() for x in (kv.values()[0], step.rows.gather(k)))
    return bool((held - new).abs().sum() < 0.01 * held.abs().sum())


class Shared:
    """What the layers of one cache have in common."""

    def __init__(self, max_tokens: int | None) -> None:
        self.max_tokens, self.padding = max_tokens, Padding()
        self.step: Step | None = None  # the first layer plans it
        self.unanswered: int | None = None  # a layer whose K has yet to reach vea's attention function
        self.has_windows = False  # that are shorter than max_tokens
        self.passes = 0  # from the host
        self.has_a_graph = False  # which holds the addresses of the layers' memory, and adds tokens unseen

    def check_room(self, tokens: int) -> None:
        if (limit := self.max_tokens) is not None and tokens > limit:
            raise ValueError(f"{tokens} tokens do not fit in a vea_torch.Cache with max_tokens={limit}")

    def begin(
        self, first: KVCache | None, batch: int, slots: int, q: Tensor, k: Tensor, mask: Tensor | None
    ) -> None:
        """Plans a pass by what the first layer holds, or refuses it before any has changed."""
        if is_capturing(q.device):
            raise UnsupportedError(
                "a CUDA graph needs a vea_torch.Cache with max_tokens that has read its prompt"
            )
        if torch.is_grad_enabled() and q.requires_grad:
            raise UnsupportedError(
                "vea_torch.Cache computes no gradients: call the model under torch.no_grad()"
            )
        if slots and batch != len(q):
            raise ValueError(f"the cache holds {batch} sequences, and this batch has {len(q)}")
        step = self.padding.plan(slots, q.size(2), _text_in(mask, q.size(2), slots == 0))
        whole = mask.description.asked.get("attention_mask") if isinstance(mask, LazyMask) else None
        if (slots and whole is not None and whole.size(1) == q.size(2)) or _repeats_the_text(first, step, k):
            raise UnsupportedError(NEEDS_USE_CACHE)
        if slots and whole is not None and not self.padding.agrees_with(whole, slots):
            raise UnsupportedError(
                "attention_mask hides or shows other tokens than when vea_torch.Cache took them"
            )
        if self.has_windows and self.padding.would_leave_a_gap(slots, step.is_text):
            raise UnsupportedError(
                "a compiled step's window cannot count padding that follows text: pad on the left, "
                "or give vea_torch.Cache no max_tokens"
            )
        self.check_room(step.longest)
        self.step = step
        self.passes += 1
