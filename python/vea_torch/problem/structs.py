"""A problem as the core's structs, and the core's checks of it."""

from typing import Any

import torch

from .._core import check, describe, ffi, lib
from . import masks
from .types import CAUSAL, Pattern, Problem, scale_of


def describe_pattern(pattern: Pattern, head_dim: int) -> Any:
    struct = ffi.new("vea_pattern *")
    struct.scale, struct.softcap = scale_of(pattern.scale, head_dim), pattern.softcap or 0
    struct.causal = CAUSAL.index(pattern.causal)
    if pattern.window is not None:
        struct.windowed, (struct.window_left, struct.window_right) = True, pattern.window
    if pattern.block_size is not None:
        struct.block_rows, struct.block_keys = pattern.block_size
    for name, tensor in pattern.named_tensors().items():
        setattr(struct, name, describe(tensor))
    return struct


def describe_problem(problem: Problem) -> Any:
    """A pointer to a vea_problem, which is valid while the problem's tensors live."""
    q, k, v, pattern = problem
    described = describe_pattern(pattern, k.size(3) or 1)
    struct = ffi.new("vea_problem *", {"q": describe(q), "k": describe(k), "v": describe(v)})
    struct.pattern = described
    return ffi.gc(struct, lambda _: described)  # which keeps the pattern alive


def check_problem(problem: Problem) -> None:
    """Refuses wrong sizes and numbers, and wrong values in the tensors that take no wait to read."""
    pattern, sizes = problem.pattern, ffi.new("vea_sizes *")
    check(lib.vea_problem_sizes(describe_problem(problem), sizes))
    on_cpu = {name: x for name, x in pattern.named_tensors().items() if x.is_cpu and x.dtype != torch.bool}
    if not on_cpu.keys() >= {"cu_seqlens_q", "cu_seqlens_k"}:
        on_cpu = {name: x for name, x in on_cpu.items() if not name.startswith("cu_seqlens")}
        sizes.sequences = sizes.batch
    if on_cpu:
        check(lib.vea_pattern_check_values(describe_pattern(Pattern()._replace(**on_cpu), 1), sizes))  # type: ignore[arg-type]


def readable(problem: Problem) -> Problem:
    """With all tensors on q's device, their values in memory, and -inf where the bias hides a key."""
    q, k, v, pattern = problem.on_one_device()
    if pattern.bias is not None:
        pattern = pattern._replace(bias=masks.with_infinities(pattern.bias.resolve_neg()))
    return Problem(q.resolve_neg(), k.resolve_neg(), v.resolve_neg(), pattern)
