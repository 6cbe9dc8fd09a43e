"""Sequences that need not fill their buffers, as the packed sequences of vea, which must.

The rows and the keys between the real sequences become sequences too: some with rows and no keys, and others
with keys and no rows. So no tensor is copied, and nothing waits to read an offset.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..problem.keywords import to_integers


class Sequences(NamedTuple):
    """Where the sequences of Q, or of K and V, lie among `tokens` rows."""

    offsets: Tensor
    used: Tensor | None  # how many rows count from each offset; None for all up to the next
    tokens: int


def find_sequences(side: str, tensor: Tensor, offsets: Tensor | None, used: Tensor | None) -> Sequences:
    """`tensor` is [tokens, heads, channels] with offsets, and else [batch, tokens, heads, channels]."""
    starts, tokens = to_integers(f"cu_seqlens_{side}", offsets), tensor.shape[:-2].numel()
    if starts is None:
        starts = torch.arange(len(tensor) + 1, dtype=torch.int32, device=tensor.device) * tensor.size(1)
    if len(starts) < 2:
        raise ValueError(f"cu_seqlens_{side} must give sequences + 1 offsets")
    used = to_integers(f"seqused_{side}", used)
    if used is not None and len(used) != len(starts) - 1:
        raise ValueError(f"seqused_{side} has {len(used)} entries for {len(starts) - 1} sequences")
    if starts.is_cpu and not torch.compiler.is_compiling():
        if starts[0] < 0 or starts[-1] > tokens or (starts.diff() < 0).any():
            raise ValueError(f"cu_seqlens_{side} must rise, and stay between 0 and the {tokens} tokens")
        if used is not None and used.is_cpu and ((used < 0) | (used > starts.diff())).any():
            raise ValueError(f"seqused_{side} must lie between 0 and the length of its sequence")
    return Sequences(starts, None if used is None else used.to(starts.device), tokens)


def _bounds(sequences: Sequences) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The buffer's start, each sequence's start and end, and the buffer's end."""
    offsets, used, tokens = sequences
    ends = offsets[1:] if used is None else offsets[:-1] + used
    return offsets.new_zeros(1), offsets[:-1], ends, offsets.new_full((1,), tokens)


def without_gaps(of_q: Sequences, of_k: Sequences) -> tuple[Tensor, Tensor]:
    """cu_seqlens_q and cu_seqlens_k, from 0 to the buffers' ends. At a gap Q moves on first, and then K."""
    if len(of_q.offsets) != len(of_k.offsets):
        raise ValueError(f"q has {len(of_q.offsets) - 1} sequences and k has {len(of_k.offsets) - 1}")
    (q_zero, q_starts, q_ends, q_last), (k_zero, k_starts, k_ends, k_last) = _bounds(of_q), _bounds(of_k)
    if of_q.used is None and of_k.used is None:  # the only gaps are at the two ends
        return (
            torch.cat([q_zero, q_starts[:1], of_q.offsets, q_last, q_last]),
            torch.cat([k_zero, k_zero, of_k.offsets, k_ends[-1:], k_last]),
        )
    k_before = torch.cat([k_zero, k_ends[:-1]])
    return (
        torch.cat([q_zero, torch.stack([q_starts, q_starts, q_ends], 1).flatten(), q_last, q_last]),
        torch.cat([k_zero, torch.stack([k_before, k_starts, k_ends], 1).flatten(), k_ends[-1:], k_last]),
    )
