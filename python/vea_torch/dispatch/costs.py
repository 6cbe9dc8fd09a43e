"""Roughly how long a kernel takes: a sum of counts, each at a cost that was fitted to timings on an H200.

`benchmarks/auto.py --fit` writes costs.json, which has microseconds for each kernel and each count.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..backends import fallback
from ..problem.types import Pattern, Problem

FILE = Path(__file__).with_name("costs.json")
COSTS: dict[str, dict[str, float]] = json.loads(FILE.read_text("utf-8"))
MULTIPROCESSORS, TILE_KEYS = 132, 128
JOB_ROWS = 128  # in cuDNN and the flash kernel
ROUNDED_SIZES = "heads", "kv_heads", "queries", "keys", "seen_keys", "masks"
FP32_CHANNELS, FP32_ROWS = 16, 16  # as in guard.h


class Work(NamedTuple):
    """All about a call that costs time."""

    heads: int  # of the whole batch, as are the next
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    v_dim: int
    is_f32: bool
    seen_keys: int  # by the mean row, under a causal mask or a window
    is_triangle: bool = False  # so that jobs differ in length
    may_split: bool = True
    # The host cannot know which tiles a mask hides, so each counts as seen in part.
    masks: int = 0  # for different sequences or heads
    is_bias: bool = False
    is_f32_bias: bool = False
    mask_has_rows: bool = False
    mask_is_unaligned: bool = False  # some row does not start on a multiple of 8 values
    mask_is_odd: bool = False  # or even of 2
    is_unaligned: bool = False  # some row of Q, K or V does not start on a multiple of 8 values
    band_is_dense: bool = False  # to PyTorch, which knows only the causal ones

    def rounded(self) -> "Work":
        sizes: Any = {name: _rounded(getattr(self, name)) for name in ROUNDED_SIZES}
        return self._replace(**sizes)

    def few_waves(self) -> int:
        """Of PyTorch's jobs. Up to this limit, one more costs it more than rounding may hide."""
        return min(8, _pieces(self.heads * _pieces(self.queries, JOB_ROWS), MULTIPROCESSORS))

    def is_in_fp32(self) -> bool:
        """The guard gives all of such work to its slow FP32 kernel, of which the costs know nothing."""
        return self.v_dim < FP32_CHANNELS or self.queries < FP32_ROWS


def _rounded(size: int) -> int:
    """Up, to one of eight steps in each power of two."""
    dropped_bits = max(0, (size - 1).bit_length() - 4)
    return -(-size >> dropped_bits) << dropped_bits


def _seen_keys(pattern: Pattern, queries: int, keys: int) -> int:
    left, right = pattern.window or (-1, -1)
    side, is_causal = min(queries, keys), pattern.causal != "none" or right == 0
    if pattern.causal == "top_left":
        keys = side - side * (side - 1) // (2 * queries)
    elif is_causal:
        keys -= side // 2
    return (
        min(keys, left + 1 + (0 if is_causal else right)) if left >= 0 and (is_causal or right >= 0) else keys
    )


def describe_work(problem: Problem, is_f32: bool, may_split: bool = True) -> Work:
    """The tensors are not empty, and have at least two axes."""
    q, k, pattern = problem.q.shape, problem.k.shape, problem.pattern
    queries, keys, mask = q[-2], k[-2], pattern.attn_mask()
    is_triangle = pattern.causal == "top_left" or (pattern.causal != "none" and 2 * queries > keys)
    seen = _seen_keys(pattern, queries, keys)
    work = Work(
        math.prod(q[:-2]),
        math.prod(k[:-2]),
        queries,
        keys,
        q[-1],
        problem.v.size(-1),
        is_f32,
        seen,
        is_triangle,
        may_split,
    )
    is_unaligned = any(x.size(-1) % 8 != 0 or x.stride(-2) % 8 != 0 or x.stride(-1) != 1 for x in problem[:3])
    work = work._replace(is_unaligned=is_unaligned, band_is_dense=fallback.causal_alone(problem) is None)
    if mask is None:
        return work
    axes = [(size if stride else 1, stride) for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    strides = [stride for size, stride in axes[:-1] if size > 1]
    has_gaps = mask.ndim > 0 and mask.stride(-1) > 1
    return work._replace(
        masks=math.prod([size for size, _ in axes[:-2]]),
        is_bias=mask.dtype != torch.bool,
        is_f32_bias=mask.dtype.itemsize > 2,
        mask_has_rows=mask.ndim > 1 and axes[-2][0] > 1,
        mask_is_unaligned=has_gaps or any(stride % 8 != 0 for stride in strides),
        mask_is_odd=has_gaps or any(stride % 2 != 0 for stride in strides),
    )


def _pieces(count: int, size: int) -> int:
    return (count + size - 1) // size


def _shared_out(kernel: str, work: Work, channels: int) -> tuple[float, int]:
    """The busiest multiprocessor's steps, and the parts into which the keys are split.

    A job takes some rows through their tiles of keys, in a step each. The fit makes up for finer rules.
    """
    if kernel.startswith("hopper"):
        job_rows = 192 if channels <= 128 else 128
        splits = work.may_split and not work.is_triangle and 2 * work.queries <= work.keys
    else:
        job_rows = JOB_ROWS if kernel in ("cudnn", "flash") else 64
        splits = kernel == "flash" or work.queries == 1
    jobs = work.kv_heads if work.queries == 1 else work.heads * _pieces(work.queries, job_rows)
    tiles = _pieces(work.keys, TILE_KEYS)
    seen_tiles = min(tiles, work.seen_keys / TILE_KEYS + 0.5)
    parts = max(1, min(tiles // 2, MULTIPROCESSORS // jobs)) if splits else 1
    if work.is_triangle:  # the others may wait for the longest job
        return max(jobs / MULTIPROCESSORS * seen_tiles, tiles) / parts, parts
    return _pieces(jobs * parts, MULTIPROCESSORS) * seen_tiles / parts, parts


def counts(kernel: str, work: Work) -> dict[str, float]:
    """Values and products are in millions."""
    is_ours, tiles = kernel.startswith("hopper"), _pieces(work.keys, TILE_KEYS)
    if work.band_is_dense and not is_ours:
        work = work._replace(
            seen_keys=work.keys, is_triangle=False, masks=max(work.masks, 1), mask_has_rows=True
        )
    channels = 64 * _pieces(max(work.head_dim, work.v_dim), 64)
    channels = 256 if is_ours and channels == 192 else channels
    steps, parts = _shared_out(kernel, work, channels)
    rows, keys = 64 * _pieces(work.queries, 64), min(tiles * TILE_KEYS, work.seen_keys + TILE_KEYS // 2)
    found = {
        "calls": 1,
        "q values": work.heads * work.queries * channels / 1e6,
        "kv values": work.kv_heads * tiles * TILE_KEYS * channels / 1e6,
        "steps times channels": steps * channels,
    }
    if work.is_f32 or (is_ours and work.is_unaligned):  # which a slower quantizer reads
        found |= {f"f32 {name}": count for name, count in found.items()}
    found |= {
        "steps": steps,
        "splits": min(1, parts - 1),
        "products": work.heads * rows * keys * channels / 1e6,
        "causal tiles times channels": tiles * channels if work.is_triangle else 0,
    }
    if work.masks:
        kind = "an f32 bias" if work.is_f32_bias else "a bias" if work.is_bias else "a mask"
        of_mask = {
            "calls": 1,
            "values": work.masks * (work.queries if work.mask_has_rows else 1) * work.keys / 1e6,
            "tiles": tiles,
            "steps": steps,
            "steps times channels over 128": steps * channels if channels > 128 else 0,
            "steps by rows": steps if work.mask_has_rows else 0,
            "unaligned steps": steps if work.mask_is_unaligned else 0,
            "odd steps": steps if work.mask_is_odd else 0,
        }
        found |= {f"{kind}: {name}": count for name, count in of_mask.items()}
    return found


def microseconds(kernel: str, work: Work) -> float:
    costs = COSTS[kernel]
    return sum([costs.get(name, 0) * count for name, count in counts(kernel, work).items()])
