"""Sending a checked problem to the core, to a backend or to PyTorch."""

import torch
from torch import Tensor

from .._pytorch import computes_tangents, is_ordinary, is_wrapper
from ..backends import custom_op, external, fallback
from ..errors import UnsupportedError
from ..problem.structs import check_problem
from ..problem.types import Backend, Problem, Request, Result
from . import auto
from .weighing import Ways


def _refusal(problem: Problem) -> str | None:
    """Why only PyTorch can compute this."""
    q, k, v, pattern = problem
    floats = [x for x in (q, k, v, pattern.bias, pattern.sinks) if x is not None]
    if torch.is_grad_enabled() and any(x.requires_grad for x in floats):
        return "vea computes no gradients: call it under torch.no_grad()"
    if torch.compiler.is_compiling():
        return None
    if computes_tangents():
        return "vea computes no forward-mode tangents"
    if any(is_wrapper(x) for x in floats):
        return "vea takes no distributed or quantized tensor subclass"
    return None


def _without_scores(problem: Problem, request: Request) -> Result:
    q, _, v, pattern = problem
    out = q.new_zeros((*q.shape[:3], v.size(3)), dtype=request.out_dtype or q.dtype)
    if not request.return_lse:
        return out, None
    lse = q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)
    return out, lse if pattern.sinks is None else lse.copy_(pattern.sinks[:, None])


def ready(problem: Problem) -> Problem:
    """For what runs in Python. The operator does the same where it runs."""
    tensors: list[Tensor] = [x for x in problem.pattern.tensors() if x is not None]
    if is_ordinary(*problem[:3], *tensors):
        check_problem(problem)
    return problem.on_one_device()


def _run_faster(problem: Problem, request: Request) -> Result:
    def by_pytorch() -> Result:
        return fallback.run(ready(problem), request)

    ways = Ways(lambda chosen: custom_op.run(problem, chosen)[0], by_pytorch)
    choice = _refusal(problem) or auto.choose(problem, request, ways)
    result = by_pytorch() if isinstance(choice, str) else custom_op.run(problem, choice)
    auto.count(choice)
    return result


def run(problem: Problem, request: Request) -> Result:
    if problem.q.numel() == 0 or problem.v.numel() == 0:
        return _without_scores(problem, request)
    if request.variant == auto.NAME:
        return _run_faster(problem, request)
    if refusal := _refusal(problem):
        raise UnsupportedError(refusal)
    if request.variant is None and (reason := auto.missing_default(problem.q)):
        auto.count(reason)
        return fallback.run(ready(problem), request)
    if isinstance(request.variant, Backend):
        return external.run(request.variant, ready(problem), request)
    return custom_op.run(problem, request)
