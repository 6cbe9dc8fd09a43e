"""Which is faster at some work: vea, and with which kernel, or PyTorch.

A timing decides, once for all shapes that round alike. Estimates spare it the clear losers, and stand in for
it where nothing can be timed.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .._pytorch import sdpa_settings
from ..problem.quantizer import DEFAULTS
from ..problem.types import Request
from . import costs, trial

WIDE = "hopper_qk16"

DOUBTFUL_GAINS = 0.45, 2.5  # between these, the estimates may be on the wrong side
LEAST_TIMED_GAIN = 1.02
SURE_GAIN = 1.09  # so much on the call's own tensors is taken, whatever other logits might cost
LEAST_ESTIMATED_GAIN, UNSURE_MICROSECONDS = 1.08, 10  # the estimates are worst on short calls
LEAST_INT8_GAIN = 1.04  # over 16-bit Q and K, which are closer, and whose time does not depend on the logits
WIDE_SHARE = 0.75  # of a real model's heads get 16 bits from the guard, even if the timed call's did not
SURPRISING_TIME, MOST_SURPRISES = 1.25, 3  # times the estimate; and so many calls' timings then settle it
GAPS = {"cudnn": 0.6, "flash": 1.5, "efficient": 1, "math": 12, "short chain": 2.2, "long chain": 5.5}
"""Microseconds between a call's launches, which it takes on a stream and saves in a CUDA graph."""


class Contest(NamedTuple):
    work: costs.Work
    request: Request
    ours: str  # the names of the two kernels among the costs
    theirs: str


class Ways(NamedTuple):
    """How the caller would compute its call."""

    by_vea: Callable[[Request], Tensor]
    by_pytorch: Callable[[], object]


class Times(NamedTuple):
    """Microseconds for one call."""

    asked: float  # by the request's variant
    wide: float  # by hopper_qk16
    pytorch: float


class Tentative(Request):
    """A choice that the next such call will time again."""


def _may_widen(request: Request) -> bool:
    return request.variant is None and request.quantizer == DEFAULTS


def _fastest(
    times: Times, request: Request, least_gain: float, sure_gain: float = math.inf
) -> Request | None:
    our_time = times.asked
    if _may_widen(request) and times.wide < our_time * LEAST_INT8_GAIN:
        request, our_time = request._replace(variant=WIDE), times.wide
    in_a_model = WIDE_SHARE * times.wide + (1 - WIDE_SHARE) * our_time
    limit = max(our_time * least_gain, min(in_a_model, our_time * sure_gain))
    return request if times.pytorch >= limit else None


def _estimates(contest: Contest) -> Times:
    work, _, ours, theirs = contest
    return Times(*[costs.microseconds(kernel, work) for kernel in (ours, WIDE, theirs)])


def _expected(contest: Contest, estimates: Times) -> Request | None:
    if contest.work.is_in_fp32():
        return None
    cautious = Times(estimates.asked, estimates.wide, estimates.pytorch - UNSURE_MICROSECONDS)
    return _fastest(cautious, contest.request, LEAST_ESTIMATED_GAIN)


def by_estimates(contest: Contest) -> Request | None:
    """What vea should run, or None for PyTorch."""
    return _expected(contest, _estimates(contest))


_estimates_once = functools.lru_cache(maxsize=256)(_estimates)  # a call that vea refuses settles nothing


def _timing(contest: Contest, estimates: Times, device: torch.device, ways: Ways) -> Times | None:
    """None for a clear loser."""
    work, request, _, theirs = contest
    gain = 1 if work.is_in_fp32() else estimates.pytorch / min(estimates.asked, estimates.wide)
    if gain < DOUBTFUL_GAINS[0] and not work.band_is_dense:  # the estimates leave out building that mask
        return None
    asked = wide = functools.partial(ways.by_vea, request)
    if request.variant != WIDE:
        wide = functools.partial(ways.by_vea, request._replace(variant=WIDE, quantizer=DEFAULTS))
    if gain > DOUBTFUL_GAINS[1]:  # where PyTorch may need seconds, and all the memory
        times = [*trial.microseconds((asked, wide), device, min(estimates)), estimates.pytorch]
    else:
        times = trial.microseconds((asked, wide, ways.by_pytorch), device, min(estimates))
    # The choice must hold on a stream and in a graph, so the gaps count by half.
    ours = "long chain" if work.is_bias or work.is_f32 else "short chain"
    return Times(*[time - GAPS[name] / 2 for time, name in zip(times, (ours, ours, theirs), strict=True)])


_choices: dict[Hashable, Request | None] = {}  # for good, so that a call keeps its bits
_surprises: Counter[Hashable] = Counter()


def by_estimates_or_timing(contest: Contest, device: torch.device, ways: Ways) -> Request | None:
    """A timing raises what `ways` raise, such as vea's refusal of dropout."""
    waves, contest = contest.work.few_waves(), contest._replace(work=contest.work.rounded())
    kind = contest, waves, device, sdpa_settings()
    if kind in _choices:
        return _choices[kind]
    estimates = _estimates_once(contest)
    expected = _expected(contest, estimates)
    if not trial.is_possible(device):
        return _choices.setdefault(kind, None if _surprises[kind] else expected)
    times = _timing(contest, estimates, device, ways)
    choice = times and _fastest(times, contest.request, LEAST_TIMED_GAIN, SURE_GAIN)
    if choice and _surprises[kind]:
        choice = expected  # which the earlier calls had
    elif expected and not choice and times and times.wide > SURPRISING_TIME * estimates.wide:
        # The guard may give much of a model's first layer to FP32, which says nothing about the others.
        _surprises[kind] += 1
        if _surprises[kind] < MOST_SURPRISES:
            return Tentative(*expected)
    return _choices.setdefault(kind, choice)
