"""Times variant="auto" beside vea and PyTorch, on shapes and masks that are drawn from a seed.

    python3 benchmarks/auto.py --count 200 --json auto.json
    python3 benchmarks/auto.py --fit auto.json > costs.json

They run by turns, as CUDA graphs, and each output is checked against PyTorch's after a replay. The costs in
python/vea_torch/dispatch need about a thousand draws, and some hundred --without-cudnn. auto chooses at a
first call, before the capture, and that choice holds for the large logits too.
"""

import argparse
import json
import math
import random
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import vea_torch
from timer import timed
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from vea_torch._core import outputs
from vea_torch.dispatch import auto, costs
from vea_torch.problem.keywords import NO_KEYWORDS
from vea_torch.problem.sdpa import Call
from vea_torch.problem.types import Problem

OURS = ("hopper", "hopper_qk16")
MASKS = ("none", "causal", "bottom right", "padding", "key bias", "dense", "bias", "head bias")
HEADS = ((8, 8), (12, 12), (16, 16), (24, 24), (32, 32), (16, 8), (32, 8), (64, 8), (28, 4), (8, 1), (2, 2))
HEAD_SIZES = (32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 128, 160, 192, 256)
DTYPES = ("bfloat16",) * 7 + ("float16", "float16", "float32")
BOUND = 0.07  # on rel-L1
LARGE = "auto on large logits"  # to which the guard gives 16-bit Q and K, as it does to most real models
LEAST_TURNS, MOST_TURNS = 3, 20
MOST_ERROR = 0.007  # the standard error of a mean, at which the turns end
OUTLYING = 0.1  # in the fit, a larger relative error counts by its size and not by its square


class Draw(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    dtype: str
    mask: str


def draw(choose: random.Random, least_scores: float, most_scores: float) -> Draw:
    def length(least: int, most: int) -> int:
        size = round(math.exp(choose.uniform(math.log(least), math.log(most))))
        return size if choose.random() < 0.5 else 1 << round(math.log2(size))

    mask = choose.choice(("none", "causal", *MASKS))
    while True:
        batch, (heads, kv_heads), keys = (
            length(1, 64) if choose.random() < 0.6 else 1,
            choose.choice(HEADS),
            length(64, 32768),
        )
        is_square = mask == "causal" or (mask != "bottom right" and choose.random() < 0.6)
        queries = keys if is_square else length(1, keys if mask == "bottom right" else 32768)
        # With a mask, PyTorch may take the kernel that holds all the scores in memory.
        most = most_scores if mask in MASKS[:3] else most_scores / 4
        dtype = choose.choice(DTYPES)
        most = most / 4 if dtype == "float32" else most
        if (
            least_scores <= batch * heads * max(queries, 64) * keys <= most
            and batch * heads * max(queries, keys) <= 1 << 22
        ):
            return Draw(batch, heads, kv_heads, queries, keys, choose.choice(HEAD_SIZES), dtype, mask)


def arguments_of(case: Draw, device: str) -> dict[str, Any]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=getattr(torch, case.dtype), device=device)

    batch, heads, kv_heads, queries, keys, head_dim = case[:6]
    masks: dict[str, Callable[[], Tensor]] = {
        "bottom right": lambda: causal_lower_right(queries, keys),
        "padding": lambda: (torch.arange(keys, device=device) >= keys // 50).repeat(batch, 1, 1, 1),
        "key bias": lambda: normal(batch, 1, 1, keys),
        "dense": lambda: normal(batch, 1, queries, keys) > -1,  # so that no tile can be skipped
        "bias": lambda: normal(1, 1, queries, keys),
        "head bias": lambda: normal(1, heads, queries, keys),
    }
    return {
        "query": normal(batch, heads, queries, head_dim),
        "key": normal(batch, kv_heads, keys, head_dim),
        "value": normal(batch, kv_heads, keys, head_dim),
        "attn_mask": masks[case.mask]() if case.mask in masks else None,
        "is_causal": case.mask == "causal",
        "enable_gqa": heads != kv_heads,
    }


def problem_of(arguments: dict[str, Any]) -> Problem:
    return auto.unchecked_problem(Call(**arguments), NO_KEYWORDS)


def steady_times(calls: Mapping[str, Callable[[], Tensor]], on_gpu: bool, seconds: float) -> dict[str, float]:
    """Means without the extremes. Two captures of a call can differ by 3%, so each turn has a new one."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for count in range(1, (MOST_TURNS if on_gpu else LEAST_TURNS) + 1):
        for name in random.sample(list(calls), len(calls)):
            turns[name].append(timed(calls[name], on_gpu).microseconds(seconds))
        if count >= LEAST_TURNS and all(
            statistics.stdev(each) <= MOST_ERROR * math.sqrt(count) * min(each) for each in turns.values()
        ):
            break
    return {name: statistics.mean(sorted(each)[1:-1]) for name, each in turns.items()}


def measure(case: Draw, device: str, seconds: float) -> dict[str, Any]:
    """The microseconds of each contender, and the name of PyTorch's kernel."""
    arguments = arguments_of(case, device)
    calls = {
        name: partial(vea_torch.attention, **arguments, variant=name, splits="auto")
        for name in ("auto", *OURS)
    }
    calls["pytorch"] = partial(scaled_dot_product_attention, **arguments)
    large = arguments | {"query": 4 * arguments["query"]}
    calls[LARGE] = partial(vea_torch.attention, **large, variant="auto")
    usual = calls["pytorch"]().float()
    for name in ("auto", *OURS, LARGE):
        want = scaled_dot_product_attention(**large).float() if name == LARGE else usual
        got = timed(calls[name], device == "cuda").output()
        if not (error := (got - want).abs().sum() / want.abs().sum()) <= BOUND:
            sys.exit(f"{name} is wrong on {case}: rel-L1 {error:.3g}")
    times = steady_times(calls, device == "cuda", seconds)
    return {"kernel": auto.pytorch_kernel(problem_of(arguments)), **times}


def work_of(row: dict[str, Any]) -> costs.Work:
    case = Draw(*(row[name] for name in Draw._fields))
    return costs.describe_work(problem_of(arguments_of(case, "meta")), case.dtype == "float32")


def fit_kernel(kernel: str, timings: list[tuple[costs.Work, float]]) -> dict[str, float]:
    """The costs with the least relative error, without the counts whose cost would be negative."""
    counts = [costs.counts(kernel, work) for work, _ in timings]
    names = sorted({name for each in counts for name, count in each.items() if count})
    while True:
        shares = np.array(
            [
                [each.get(name, 0) / time for name in names]
                for each, (_, time) in zip(counts, timings, strict=True)
            ]
        )
        weights = np.ones(len(shares))
        for _ in range(4):  # so that an estimate of half the time weighs as much as one of twice the time
            found = np.linalg.lstsq(shares * weights[:, None], weights, rcond=None)[0]
            ratios = (shares @ found).clip(0.1)
            weights = (ratios * (np.abs(np.log(ratios)) / OUTLYING).clip(1)) ** -0.5
        if found.min() >= 0:
            return {name: float(f"{cost:.3g}") for name, cost in zip(names, found, strict=True)}
        del names[(found * shares.mean(0)).argmin()]


def fit(rows: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    timings: dict[str, list[tuple[costs.Work, float]]] = {}
    for row in rows:
        work = work_of(row)
        timings.setdefault(row["kernel"], []).append((work, row["pytorch"]))
        if not work.is_in_fp32():
            for name in OURS:
                timings.setdefault(name, []).append((work, row[name]))
    return {kernel: fit_kernel(kernel, timings[kernel]) for kernel in sorted(timings)}


def print_summary(rows: list[dict[str, Any]]) -> None:
    for name, label, others in (
        ("auto", "PyTorch", ["pytorch"]),
        (LARGE, "PyTorch", ["pytorch"]),
        ("auto", "the better of vea and PyTorch", [*OURS, "pytorch"]),
    ):
        speeds = sorted(min(row[other] for other in others) / row[name] for row in rows)
        low, mean = speeds[len(speeds) // 50], statistics.geometric_mean(speeds)
        print(
            f"{name} over {label}: worst {speeds[0]:.2f}, 2nd percentile {low:.2f}, geometric mean {mean:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=100, help="of draws (%(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.002, help="that a turn samples for (%(default)s)")
    parser.add_argument(
        "--without-cudnn", action="store_true", help="so that PyTorch takes its other kernels"
    )
    parser.add_argument("--json", type=Path, help="a file for the figures")
    parser.add_argument(
        "--dry-run", action="store_true", help="runs small problems on the CPU, to try the script"
    )
    parser.add_argument(
        "--fit", type=Path, nargs="+", metavar="JSON", help="prints costs.json for the figures in these files"
    )
    args = parser.parse_args()
    if args.fit:
        draws = [row for file in args.fit for row in json.loads(file.read_text())["draws"]]
        print(json.dumps(fit(draws), indent=1))
        return
    if args.json:
        outputs.declare_output(args.json, "speed", "--json")
    if not (args.dry_run or torch.cuda.is_available()):
        sys.exit("auto.py needs a GPU, and a PyTorch built for CUDA")
    if args.without_cudnn:
        torch.backends.cuda.enable_cudnn_sdp(False)
    choose, rows = random.Random(args.seed), []
    for _ in range(args.count):
        case = draw(choose, 1, 4e5) if args.dry_run else draw(choose, 4e6, 2e9)
        with torch.no_grad():
            times = measure(case, "cpu" if args.dry_run else "cuda", args.seconds)
        torch.cuda.empty_cache()  # of the graphs' pools, which no later capture can use
        rows.append(case._asdict() | times)
        print(
            *case,
            *(f"{name} {times[name]:.1f} us" for name in ("pytorch", *OURS, "auto")),
            sep=", ",
            flush=True,
        )
    if args.json:
        outputs.write(args.json, "speed", [json.dumps({"format": "vea-speed", "draws": rows}).encode()])
    print_summary(rows)


if __name__ == "__main__":
    main()
