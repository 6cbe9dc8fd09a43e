"""Which is faster at some work: vea, and with which kernel, or PyTorch.

Estimates decide the clear cases. A doubtful one is timed, once for all shapes that round alike.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .._pytorch import sdpa_settings
from ..problem.quantizer import DEFAULTS
from ..problem.types import Request
from . import costs, trial

WIDE = "hopper_qk16"

DOUBTFUL_GAINS = 0.55, 2.5  # between these, the estimates may be on the wrong side
LEAST_ESTIMATED_GAIN, LEAST_TIMED_GAIN = 1.15, 1.02
LEAST_FP32_GAIN = 1.25  # as that kernel's time can differ so much between launches
LEAST_INT8_GAIN = 1.05  # over 16-bit Q and K, which are closer, and whose time does not depend on the logits
MOST_WIDE_LOSS = 1.015  # to PyTorch, as the guard gives most of a real model's heads 16 bits
MOST_LOSS = 1.04  # that a timing forgives the estimates' choice, so that its noise seldom changes the bits
MOST_SPREAD = 1.1  # between the two best samples of a timing
HOST_MICROSECONDS = 30  # no call is quicker than the host's work for it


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


def _may_widen(request: Request) -> bool:
    return request.variant is None and request.quantizer == DEFAULTS


def _fastest(times: Times, request: Request, least_gain: float) -> Request | None:
    our_time = times.asked
    if _may_widen(request) and times.wide < our_time * LEAST_INT8_GAIN:
        request, our_time = request._replace(variant=WIDE), times.wide
    limit = max(our_time * least_gain, times.wide / MOST_WIDE_LOSS, HOST_MICROSECONDS)
    return request if times.pytorch >= limit else None


def _estimates(contest: Contest) -> Times:
    work, _, ours, theirs = contest
    return Times(*[costs.microseconds(kernel, work) for kernel in (ours, WIDE, theirs)])


def _expected(contest: Contest, times: Times) -> Request | None:
    return None if contest.work.is_in_fp32() else _fastest(times, contest.request, LEAST_ESTIMATED_GAIN)


def by_estimates(contest: Contest) -> Request | None:
    """What vea should run, or None for PyTorch."""
    return _expected(contest, _estimates(contest))


def _is_doubtful(contest: Contest, times: Times) -> bool:
    builds_a_mask = contest.work.band_is_dense  # which the estimates leave out
    if contest.work.is_in_fp32():  # which has no estimate, and shares out long keys better than cuDNN does
        may_gain = contest.work.queries > 1 and times.pytorch > HOST_MICROSECONDS
        return may_gain or builds_a_mask or contest.theirs in ("math", "efficient")
    least, most = (gain * max(min(times.asked, times.wide), HOST_MICROSECONDS) for gain in DOUBTFUL_GAINS)
    return times.pytorch < most and (times.pytorch > least or builds_a_mask)


def _timed(ways: Ways, request: Request, device: torch.device, expected: Times) -> Times | None:
    """None if the samples disagree, as they do on a GPU that others use too."""
    asked = wide = functools.partial(ways.by_vea, request)
    if request.variant != WIDE:
        wide = functools.partial(ways.by_vea, request._replace(variant=WIDE, quantizer=DEFAULTS))
    samples = [
        sorted(each) for each in trial.microseconds((asked, wide, ways.by_pytorch), device, min(expected))
    ]
    is_steady = all(each[1] <= each[0] * MOST_SPREAD for each in samples)
    return Times(*[each[0] for each in samples]) if is_steady else None


def _corrected(choice: Request | None, contest: Contest, times: Times) -> Request | None:
    request = contest.request
    best = _fastest(times, request, LEAST_FP32_GAIN if contest.work.is_in_fp32() else LEAST_TIMED_GAIN)
    if best is None:
        return None
    least = min(times.asked, times.wide) if _may_widen(request) else times.asked
    own = times.pytorch if choice is None else times.asked if choice == request else times.wide
    return choice if own <= min(least * MOST_LOSS, times.pytorch) else best


_estimates_once = functools.lru_cache(maxsize=256)(_estimates)  # a call that vea refuses settles nothing
_choices: dict[Hashable, Request | None] = {}  # for good, so that a call keeps its bits


def by_estimates_or_timing(contest: Contest, device: torch.device, ways: Ways) -> Request | None:
    """A timing raises what `ways` raise, such as vea's refusal of dropout."""
    contest = contest._replace(work=contest.work.rounded())
    kind = contest, device, sdpa_settings()
    if kind in _choices:
        return _choices[kind]
    times = _estimates_once(contest)
    choice = _expected(contest, times)
    if _is_doubtful(contest, times) and trial.is_possible(device):
        timed = _timed(ways, contest.request, device, times)
        choice = choice if timed is None else _corrected(choice, contest, timed)
    return _choices.setdefault(kind, choice)
