"""Transformers counts slots, which hold text or padding. A KVCache holds the text alone."""

from typing import NamedTuple

import torch
from torch import Tensor


class TextFirst(NamedTuple):
    """Moves each sequence's text to the front of some tokens, where a KVCache takes it from."""

    order: Tensor | None = None  # [batch, tokens]; None where all is text
    lens: Tensor | None = None

    @staticmethod
    def of(is_text: Tensor | None) -> "TextFirst":
        if is_text is None:
            return TextFirst()
        return TextFirst(is_text.logical_not().argsort(dim=1, stable=True), is_text.sum(1, dtype=torch.int32))

    def to(self, device: torch.device) -> "TextFirst":
        return (
            self
            if self.order is None or self.lens is None
            else TextFirst(self.order.to(device), self.lens.to(device))
        )

    def gather(self, x: Tensor) -> Tensor:
        return x if self.order is None else x.gather(2, self.order[:, None, :, None].expand_as(x))

    def scatter(self, x: Tensor) -> Tensor:
        """Undoes `gather`."""
        if self.order is None:
            return x
        return torch.empty_like(x).scatter_(2, self.order[:, None, :, None].expand_as(x), x)


class Step(NamedTuple):
    """The new tokens of one pass through the model."""

    slots: int  # before it
    is_text: Tensor | None  # [batch, tokens], or None for all
    rows: TextFirst
    added: int  # the most text that a sequence gains
    longest: int  # of the sequences' texts, afterwards
    shortest: int


class Padding:
    """Which slots hold padding. It is on the CPU, and all the layers of a cache share it."""

    def __init__(self) -> None:
        self._set(torch.zeros(1, 0, dtype=torch.bool, device="cpu"))

    def _set(self, is_padding: Tensor) -> None:
        self._is_padding = is_padding  # [batch or 1, slots]. Later slots hold text
        self.counts: list[int] = is_padding.sum(1).tolist()
        gaps = (is_padding & ((~is_padding).cumsum(1) > 0)).any(0).nonzero()
        self.last_gap = int(gaps[-1]) if len(gaps) else None  # the last slot of padding that follows text

    def slots_of_text(self, slots: int, batch: int) -> Tensor:
        """[batch, slots]: the slot of each token that a KVCache holds, and then those of the padding."""
        is_padding = torch.nn.functional.pad(self._is_padding, (0, slots - self._is_padding.size(1)))
        return is_padding.argsort(dim=1, stable=True).expand(batch, -1)

    def would_leave_a_gap(self, slots: int, is_text: Tensor | None) -> bool:
        if is_text is None:
            return False
        is_text = is_text.cpu()
        return bool((~is_text & (self.lengths(slots, len(is_text))[:, None] + is_text.cumsum(1) > 0)).any())

    def lengths(self, slots: int, batch: int) -> Tensor:
        """Of each sequence's text in its first slots."""
        return (slots - self._is_padding[:, :slots].sum(1, dtype=torch.int32)).expand(batch)

    def plan(self, slots: int, tokens: int, is_text: Tensor | None) -> Step:
        """The step that puts `tokens` after `slots`. Nothing changes until `record`."""
        gains = [tokens] if is_text is None else is_text.sum(1).tolist()
        batch = max(len(gains), len(self.counts))
        pairs = zip(self.counts * (batch // len(self.counts)), gains * (batch // len(gains)), strict=True)
        lengths = [slots - count + gain for count, gain in pairs]
        return Step(slots, is_text, TextFirst.of(is_text), max(gains), max(lengths), min(lengths))

    def record(self, slots: int, is_text: Tensor | None) -> None:
        if is_text is not None:
            earlier = torch.nn.functional.pad(self._is_padding, (0, slots - self._is_padding.size(1)))
            self._set(torch.cat([earlier.expand(len(is_text), -1), ~is_text.cpu()], 1))

    def agrees_with(self, mask: Tensor, slots: int) -> bool:
        """Whether a model's attention_mask shows as much text in the first slots as they hold."""
        shown = mask[:, :slots].sum(1).tolist()
        return bool(shown == [slots - count for count in self.counts] * (len(shown) // len(self.counts)))

    def crop(self, slots: int) -> None:
        self._set(self._is_padding[:, :slots] if slots else self._is_padding[:1, :0])

    def select(self, indices: Tensor) -> None:
        if self._is_padding.size(1):
            self._set(self._is_padding[indices.cpu()])
