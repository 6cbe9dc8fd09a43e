"""How long a kernel takes for a call: a sum of counts, each at a cost that was fitted to timings on an H200.

`benchmarks/auto.py --fit` writes costs.json, which has microseconds for each kernel and each count.
"""

import json
import math
from pathlib import Path
from typing import NamedTuple

import torch

from ..problem.types import Pattern, Problem

FILE = Path(__file__).with_name("costs.json")
COSTS: dict[str, dict[str, float]] = json.loads(FILE.read_text("utf-8"))
MULTIPROCESSORS, TILE_KEYS = 132, 128


class Work(NamedTuple):
    """All about a call that costs time."""

    heads: int  # of the whole batch, as are the next
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    is_f32: bool
    seen_keys: int  # by the mean row, under a causal mask or a window
    is_triangle: bool = False  # so that jobs differ in length
    may_split: bool = True
    # The host cannot know which tiles a mask hides, so each counts as seen in part.
    mask_values: int = 0
    is_bias: bool = False
    mask_has_rows: bool = False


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
        math.prod(q[:-2]), math.prod(k[:-2]), queries, keys, q[-1], is_f32, seen, is_triangle, may_split
    )
    if mask is None:
        return work
    sizes = [size if stride else 1 for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    has_rows = len(sizes) > 1 and sizes[-2] > 1
    return work._replace(
        mask_values=math.prod(sizes), is_bias=mask.dtype != torch.bool, mask_has_rows=has_rows
    )


def _pieces(count: int, size: int) -> int:
    return (count + size - 1) // size


def _jobs(kernel: str, work: Work) -> tuple[int, bool]:
    """How many jobs the kernel makes of the rows, and whether it can share one's keys among several."""
    if kernel.startswith("hopper"):  # a job takes blocks of 64 rows from all the heads of a KV head
        rows = work.queries if work.queries <= 32 else 64 * _pieces(work.queries, 64)
        job_rows = 192 if work.head_dim <= 128 else 128
        return work.kv_heads * _pieces(_pieces(work.heads, work.kv_heads) * rows, job_rows), work.may_split
    if work.queries == 1 and kernel in ("cudnn", "flash"):
        return work.kv_heads, True
    job_rows = 128 if kernel in ("cudnn", "flash") else 64
    return work.heads * _pieces(work.queries, job_rows), kernel in ("flash", "math")


def counts(kernel: str, work: Work) -> dict[str, float]:
    """Values and scores are in millions. Jobs and tiles are those of the busiest multiprocessor."""
    jobs, can_split = _jobs(kernel, work)
    all_tiles, padded_dim = _pieces(work.keys, TILE_KEYS), min(256, 64 * _pieces(work.head_dim, 64))
    tiles_a_job = min(all_tiles, work.seen_keys / TILE_KEYS + 1)
    is_split = can_split and not work.is_triangle and 2 * work.queries <= work.keys
    if work.is_triangle:
        waves = max(jobs / MULTIPROCESSORS, min(2, all_tiles / tiles_a_job))
    elif is_split:
        waves = jobs / MULTIPROCESSORS
    else:
        waves = _pieces(jobs, MULTIPROCESSORS)
    tiles = waves * tiles_a_job
    q_values = work.heads * work.queries * padded_dim / 1e6
    kv_values = work.kv_heads * all_tiles * TILE_KEYS * padded_dim / 1e6
    found = {"calls": 1, "q values": q_values, "kv values": kv_values, "jobs": waves}
    found["tiles of " + ("64", "128", "192", "256")[padded_dim // 64 - 1]] = tiles
    found["scores"] = work.heads * work.queries * work.seen_keys / 1e6
    if work.is_triangle:  # the others may wait for the longest job
        found["channels of the longest job"] = all_tiles * padded_dim
        found["causal jobs"] = waves
    if is_split and waves < 2:
        found["merged values"] = q_values * min(all_tiles, 2 / waves)
    if work.is_f32:
        found["f32 values"] = q_values + kv_values
    if work.mask_values:
        kind = "bias" if work.is_bias else "mask"
        found[f"calls with a {kind}"], found[f"{kind} values"] = 1, work.mask_values / 1e6
        found[f"tiles with a {kind}"], found["channels of such tiles"] = tiles, tiles * padded_dim
        found["such tiles that vary by row"] = tiles if work.mask_has_rows else 0
    return found


def microseconds(kernel: str, work: Work) -> float:
    costs = COSTS[kernel]
    return sum([costs.get(name, 0) * count for name, count in counts(kernel, work).items()])
