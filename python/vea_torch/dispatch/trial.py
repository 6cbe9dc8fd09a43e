"""Timing a few ways to compute one call, on the current stream."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._pytorch import is_key_on, keep_the_gpu_busy
from ..problem.masks import is_capturing

ROUNDS = 3
MOST_ERROR = 0.01  # of a mean. Above it more rounds follow, as on a GPU that others use too
PATIENCE_SECONDS = 0.05
SAMPLE_MICROSECONDS, MOST_REPEATS = 400, 8
HEAD_START_CYCLES = 2_400_000  # 1.2 ms, in which the host queues a sample, so its own time is left out

Way = Callable[[], object]


def is_possible(device: torch.device) -> bool:
    """A capture cannot wait, a timing may differ between runs, and `record` would see the extra calls."""
    return not (is_capturing(device) or torch.are_deterministic_algorithms_enabled() or is_key_on())


def _queue_sample(way: Way, repeats: int) -> tuple[Any, Any]:
    event: Any = torch.cuda.Event
    start, stop = event(enable_timing=True), event(enable_timing=True)
    keep_the_gpu_busy(HEAD_START_CYCLES)
    start.record()
    for _ in range(repeats):
        way()
    stop.record()
    return start, stop


def _fits_in_memory(way: Way) -> bool:
    try:
        way()
    except torch.OutOfMemoryError:
        return False
    return True


def _is_steady(samples: list[float]) -> bool:
    return statistics.stdev(samples) <= MOST_ERROR * math.sqrt(len(samples)) * min(samples)


def microseconds(ways: Sequence[Way], device: torch.device, expected: float) -> list[float]:
    """Each one's median time on the GPU, by turns, which is infinite if it lacks memory. This waits."""
    repeats = min(MOST_REPEATS, math.ceil(SAMPLE_MICROSECONDS / expected))
    with torch.cuda.device(device):
        able = [way for way in dict.fromkeys(ways) if _fits_in_memory(way)]  # which also loads the kernels
        samples: dict[Way, list[float]] = {way: [] for way in able}
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            for way, (start, stop) in [(way, _queue_sample(way, repeats)) for way in able * ROUNDS]:
                stop.synchronize()
                samples[way].append(1e3 * start.elapsed_time(stop) / repeats)
            if all(map(_is_steady, samples.values())) or time.monotonic() > deadline:
                return [statistics.median(samples.get(way, [math.inf])) for way in ways]
