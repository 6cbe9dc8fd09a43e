"""The timer of the benchmarks that are in Python. All times are microseconds for one call."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

SAMPLE_US = 500
WARM_SHARE = 0.2
LEAST_SAMPLES = 4


def _events(**settings: bool) -> list[Any]:
    event: Any = torch.cuda.Event
    return [event(enable_timing=True, **settings) for _ in range(2)]


def on_the_clock(call: Callable[[], object], count: int = 1, waits: bool = True) -> float:
    """By the host's clock. Without `waits` it is the host's time alone, as the GPU's work is only queued."""
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        call()
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    if on_gpu and waits:
        torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / count


class Timer:
    """Times `call` by the host's clock. `finish` is not timed: it brings the output to the usual form."""

    def __init__(self, call: Callable[[], Tensor], finish: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        self._call, self._finish = call, finish
        self._set_up()

    def _set_up(self) -> None:
        pass

    def _sample(self) -> float:
        return on_the_clock(self._call)

    def output(self) -> Tensor:
        """From launches like those that are timed, so that a wrong kernel gets no figure."""
        return self._finish(self._call())

    def microseconds(self, seconds: float) -> float:
        """The median of the samples of about that many seconds, without the first."""
        samples: list[float] = []
        end = time.perf_counter() + seconds
        while len(samples) < LEAST_SAMPLES or time.perf_counter() < end:
            samples.append(self._sample())
        return statistics.median(samples[math.ceil(WARM_SHARE * len(samples)) :])


class Eager(Timer):
    """For kernels that launch on the default stream, which a CUDA graph would leave out."""

    def _set_up(self) -> None:
        self._repeats = 1
        self._call()
        self._repeats = math.ceil(SAMPLE_US / min(self._sample(), self._sample()))

    def _sample(self) -> float:
        start, stop = _events()
        start.record()
        for _ in range(self._repeats):
            self._call()
        stop.record()
        stop.synchronize()
        return 1e3 * float(start.elapsed_time(stop)) / self._repeats


class Graph(Timer):
    """As vea.bench times: events inside a CUDA graph, around enough calls to take half a millisecond."""

    def _set_up(self) -> None:
        self._call()  # a refusal or a first call's set-up must not fall in a capture
        self._capture(1)
        if (repeats := math.ceil(SAMPLE_US / max(1.0, min(self._sample(), self._sample())))) > 1:
            self._capture(repeats)

    def _capture(self, repeats: int) -> None:
        self._graph, self._repeats, self._events = torch.cuda.CUDAGraph(), repeats, _events(external=True)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call, unused-ignore]
            self._graph.capture_begin()
            try:
                self._events[0].record()
                for _ in range(repeats - 1):
                    self._call()
                self._out = self._call()
                self._events[1].record()
            finally:
                self._graph.capture_end()

    def _sample(self) -> float:
        self._graph.replay()
        torch.cuda.synchronize()
        return 1e3 * float(self._events[0].elapsed_time(self._events[1])) / self._repeats

    def output(self) -> Tensor:
        self._out.fill_(torch.nan)  # so that a kernel which the graph left out cannot pass
        self._sample()
        return self._finish(self._out)


def timed(call: Callable[[], Tensor], on_gpu: bool) -> Timer:
    return Graph(call) if on_gpu else Timer(call)


def by_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each. A GPU slows as it warms, so every other round goes backwards."""
    times: dict[str, list[float]] = {name: [] for name in measures}
    for index in range(rounds):
        for name in reversed(times) if index % 2 else times:
            times[name].append(measures[name]())
    return {name: statistics.median(each) for name, each in times.items()}
