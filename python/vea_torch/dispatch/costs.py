"""How long a kernel takes for a call: a sum of counts, each at a cost that was fitted to timings on an H200.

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
ROUNDED_SIZES = "heads", "kv_heads", "queries", "keys", "seen_keys", "mask_values"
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
    mask_values: int = 0
    is_bias: bool = False
    is_f32_bias: bool = False
    mask_has_rows: bool = False
    mask_has_heads: bool = False
    mask_is_unaligned: bool = False  # some row does not start on a multiple of 8 values
    mask_is_odd: bool = False  # or even of 2
    is_unaligned: bool = False  # some row of Q, K or V does not start on a multiple of 8 values
    band_is_dense: bool = False  # to PyTorch, which knows only the causal ones

    def rounded(self) -> "Work":
        sizes: Any = {name: _rounded(getattr(self, name)) for name in ROUNDED_SIZES}
        return self._replace(**sizes)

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
    axes = [
        (size, stride) if stride else (1, 0) for size, stride in zip(mask.shape, mask.stride(), strict=True)
    ]
    axes = [(1, 0)] * 3 + axes
    strides = [stride for size, stride in axes[:-1] if size > 1]
    has_gaps = axes[-1][1] > 1
    return work._replace(
        mask_values=math.prod([size for size, _ in axes]),
        is_bias=mask.dtype != torch.bool,
        is_f32_bias=mask.dtype.itemsize > 2,
        mask_has_rows=axes[-2][0] > 1,
        mask_has_heads=axes[-3][0] > 1,
        mask_is_unaligned=has_gaps or any(stride % 8 != 0 for stride in strides),
        mask_is_odd=has_gaps or any(stride % 2 != 0 for stride in strides),
    )


def _pieces(count: int, size: int) -> int:
    return (count + size - 1) // size


class Load(NamedTuple):
    """How a kernel cuts up the work. A job takes some blocks of 64 rows through its tiles of keys."""

    jobs: int
    rows: int  # of all the jobs
    parts: int  # into which it splits the keys


def _load(kernel: str, work: Work, tiles: int) -> Load:
    """In outline, as all these kernels do it. The fit makes up for each one's own rules."""
    is_ours, is_fused = kernel.startswith("hopper"), kernel in ("cudnn", "flash")
    shares_jobs = (is_ours and not work.mask_has_heads) or (is_fused and work.queries == 1)
    groups = work.kv_heads if shares_jobs else work.heads
    rows = _pieces(work.heads, groups) * work.queries
    is_idle = groups * _pieces(rows, 64) < 1.6 * MULTIPROCESSORS
    if is_ours:
        may_split = work.may_split and not work.is_triangle and 2 * work.queries <= work.keys
        job_rows, room = 192 if work.head_dim <= 128 else 128, MULTIPROCESSORS
    else:
        may_split = shares_jobs or (kernel == "flash" and is_idle)
        job_rows, room = 128 if is_fused and not may_split else 64, 2 * MULTIPROCESSORS
    jobs = groups * _pieces(rows, job_rows)
    parts = max(1, min(tiles // 2, room // jobs)) if may_split else 1
    all_rows = groups * 64 * _pieces(rows, 64) if is_ours else jobs * min(rows, job_rows)
    return Load(jobs * parts, all_rows * parts, parts)


def _mask_counts(work: Work, size: str, loads: dict[str, float]) -> dict[str, float]:
    kind = "an f32 bias" if work.is_f32_bias else "a bias" if work.is_bias else "a mask"
    traits = [kind, f"{kind}, of {size}"]
    traits += [f"{kind} by rows"] if work.mask_has_rows else []
    traits += [f"{kind} that is unaligned"] if work.mask_is_unaligned else []
    traits += ["odd strides"] if work.mask_is_odd else []
    found = {f"{name} with {trait}": loads[name] for name in ("steps", "tiles") for trait in traits}
    found |= {f"{name} with {kind}": loads[name] for name in ("calls", "jobs", "q values", "kv values")}
    found |= {
        f"values of {kind}": work.mask_values / 1e6,
        "tiles of a row with any mask": _pieces(work.keys, TILE_KEYS),
    }
    if work.mask_is_unaligned:
        found["unaligned values"] = work.mask_values / 1e6
    return found


def counts(kernel: str, work: Work) -> dict[str, float]:
    """Values and scores are in millions. Jobs, steps and blocks' tiles are the busiest multiprocessor's."""
    all_tiles, is_ours = _pieces(work.keys, TILE_KEYS), kernel.startswith("hopper")
    if work.band_is_dense and not is_ours:
        values = max(work.mask_values, work.queries * work.keys)
        work = work._replace(seen_keys=work.keys, is_triangle=False, mask_values=values, mask_has_rows=True)
    widest = max(work.head_dim, work.v_dim)
    channels = 64 if widest <= 64 else 128 if widest <= 128 else 192 if widest <= 192 and not is_ours else 256
    size = str(channels)
    jobs, rows, parts = _load(kernel, work, all_tiles)
    steps_a_job = min(_pieces(all_tiles, parts), work.seen_keys / TILE_KEYS / parts + 0.5)
    share = jobs / MULTIPROCESSORS
    waves = (
        max(share, all_tiles / parts / steps_a_job) if work.is_triangle else _pieces(jobs, MULTIPROCESSORS)
    )
    is_even = is_ours and not work.is_triangle  # as the last jobs are cut up
    busy_blocks = _pieces(rows, 64 * MULTIPROCESSORS) if is_even else waves * rows / (64 * jobs)
    q_values = work.heads * work.queries * channels / 1e6
    kv_values = work.kv_heads * all_tiles * TILE_KEYS * channels / 1e6
    steps, tiles = waves * steps_a_job, busy_blocks * steps_a_job
    found = {"calls": 1, "jobs": waves, "q values": q_values, "kv values": kv_values}
    if work.mask_values:
        found |= _mask_counts(work, size, found | {"steps": steps, "tiles": tiles})
    found |= {
        f"steps of {size}": steps,
        f"tiles of {size}": tiles,
        f"mean steps of {size}": share * steps_a_job,
        "channels": channels,
        "kv heads": work.kv_heads,
        "kv rows": kv_values / channels,
        "kv values of the first jobs": kv_values / waves,
        "scores times channels": work.heads * work.queries * work.seen_keys * channels / 1e6,
        "mean steps times head size": share * steps_a_job * _pieces(work.head_dim, 32) * (3 - min(2, parts)),
        "last tiles that are cut": waves * min(1, work.keys % TILE_KEYS),
        "splits": min(1, parts - 1),
        "merged values": q_values * (parts - 1),
    }
    if work.is_triangle:  # the others may wait for the longest job
        found |= {
            "channels of the longest job": all_tiles * channels,
            "causal jobs": waves,
            "causal steps": steps,
        }
    if work.is_f32 or (is_ours and work.is_unaligned):  # which a slower quantizer reads
        names = (
            "calls",
            "q values",
            "kv values",
            "kv rows",
            "kv heads",
            "channels",
            "kv values of the first jobs",
        )
        found |= {f"f32 {name}": found[name] for name in names}
        found |= {"f32 q rows": q_values / channels, "f32 tiles of a row": all_tiles}
    return found


def microseconds(kernel: str, work: Work) -> float:
    costs = COSTS[kernel]
    return sum([costs.get(name, 0) * count for name, count in counts(kernel, work).items()])
