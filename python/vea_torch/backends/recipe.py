"""Recipes: arithmetics with no kernel. The core checks their fields, and has the ready ones."""

import copy
import functools
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._core import check, describe, ffi, lib
from .._core.fields import plain, to_field
from ..errors import UnsupportedError
from ..problem.masks import is_capturing
from ..problem.structs import describe_problem, readable
from ..problem.types import Backend, Problem, Request, Result

READY = "recipes."  # may start a ready recipe's name, and must where a kernel has that name


@functools.cache
def _ready() -> dict[str, dict[str, Any]]:
    fields: dict[str, dict[str, Any]] = json.loads(ffi.string(lib.vea_ready_recipes()))
    return fields


def recipes() -> list[str]:
    """The names of the ready recipes."""
    return list(_ready())


def is_ready(name: str) -> bool:
    return name.removeprefix(READY) in _ready()


def _copied(source: Any, device: torch.device) -> Tensor:
    """A vea_tensor as f64."""
    target = torch.empty(tuple(source.shape[0 : source.rank]), dtype=torch.float64, device=device)
    check(lib.vea_tensor_copy(ffi.addressof(describe(target)), ffi.addressof(source)))
    return target


def _applied(function: Callable[[Tensor], Any], stage: str, tensor: Tensor) -> Tensor:
    shape, rounded = tensor.shape, function(tensor)
    if not isinstance(rounded, Tensor) or rounded.shape != shape:
        found = list(rounded.shape) if isinstance(rounded, Tensor) else repr(rounded)[:40]
        raise ValueError(
            f"the recipe's function for {stage} must return a tensor of the shape that it is given, "
            f"{list(shape)}, not {found}"
        )
    return rounded.detach().to(tensor.device, torch.float64).resolve_neg().contiguous()


@contextmanager
def _calling_back(function: Callable[[Tensor], Any]) -> Iterator[Any]:
    """Gives a vea_p_function, and raises afterwards what the function raised."""
    failures: list[BaseException] = []

    def round_tile(_: Any, p: Any) -> bool:
        rounded = _applied(function, "p", _copied(p[0], torch.device("cpu")))
        check(lib.vea_tensor_copy(p, ffi.addressof(describe(rounded))))
        return True

    try:
        yield ffi.callback("vea_p_function", round_tile, onerror=lambda _, cause, __: failures.append(cause))
    finally:
        if failures:
            raise failures[0] from None


class Recipe(Backend):
    """An arithmetic to give as `variant`, with the fields of `vea.recipe`: tables are dicts and tuples.

    `base` names a ready recipe to start from, such as "kivi4". `q`, `k`, `p`, `v` and `output` may each be a
    function from an f64 tensor to its rounded values. A call waits for the GPU, and allocates on it.
    """

    def __init__(self, *, name: str | None = None, base: str | None = None, **fields: Any) -> None:
        if base is not None and not (isinstance(base, str) and is_ready(base)):
            raise ValueError(f"base: {base!r} is no ready recipe (choose from {', '.join(recipes())})")
        self.name = name
        self.fields: dict[str, Any] = plain(_ready()[base.removeprefix(READY)] if base else {}) | plain(
            fields
        )
        self.skipped = 0.0
        """The share of the tiles that `skip` left out of the last call."""
        self._describe(1)

    def __repr__(self) -> str:
        named = ({"name": self.name} if self.name else {}) | self.fields
        return f"Recipe({', '.join(f'{name}={value!r}' for name, value in named.items())})"

    def _function(self, stage: str) -> Callable[[Tensor], Any] | None:
        return self.fields[stage] if callable(self.fields.get(stage)) else None

    def _struct(self) -> Any:
        return to_field(self.fields | ({"output": False} if self._function("output") else {}))

    def _describe(self, head_dim: int) -> Any:
        info = ffi.new("vea_recipe_info *")
        check(lib.vea_recipe_describe(self._struct(), head_dim, info))
        return info

    def bits(self, head_dim: int = 128) -> dict[str, float]:
        """For an element of q, k, p and v, with its share of scales, zero points and outliers."""
        info = self._describe(head_dim)
        return {stage: getattr(info, stage).bits for stage in "qkpv" if not self._function(stage)}

    @property
    def looks_ahead(self) -> str | None:
        """The field through which one causal pass differs from decoding token by token, if there is one."""
        name = self._describe(1).looks_ahead
        return ffi.string(name).decode() if name else None

    @property
    def needs_model(self) -> bool:
        """Whether it leaves the rotary embedding of `before_rope` to the model."""
        return self.fields.get("before_rope") is True

    def for_module(self, module: torch.nn.Module) -> "Recipe":
        """With the rotary embedding that a Transformers attention module's config names, or with none."""
        config = getattr(module, "config", None)
        if not self.needs_model or not hasattr(config, "to_dict"):
            return self
        rope = getattr(config, "rope_parameters", None) or {}
        rope = rope.get(getattr(module, "layer_type", None), rope)
        fitted = copy.copy(self)
        fitted.fields = self.fields | {"before_rope": "rope_theta" in rope and {"theta": rope["rope_theta"]}}
        size = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
        if "rope_theta" in rope and size:
            fitted.fields["before_rope"]["dims"] = int(size * rope.get("partial_rotary_factor", 1)) // 2 * 2
        return fitted

    def _rounded_by_functions(self, problem: Problem, device: torch.device) -> dict[str, Tensor]:
        if not any(map(self._function, "qkv")):
            return {}
        operands = {stage: ffi.new("vea_tensor *") for stage in "qkv"}
        check(lib.vea_recipe_operands(self._struct(), describe_problem(problem), True, *operands.values()))
        try:
            return {
                stage: _applied(function, stage, _copied(operand[0], problem.q.device)).to(device)
                for stage, operand in operands.items()
                if (function := self._function(stage))
            }
        finally:
            for operand in operands.values():
                lib.vea_tensor_release(operand)

    def _run(self, problem: Problem, options: Any) -> tuple[Tensor, Tensor]:
        result, skipped = ffi.new("vea_run_result *"), ffi.new("double *")
        options.skipped, options.allows_nonfinite = skipped, True
        check(lib.vea_recipe_run(self._struct(), describe_problem(problem), options, result))
        try:
            self.skipped = skipped[0]
            return _copied(result.out, problem.q.device), _copied(result.lse, problem.q.device)
        finally:
            lib.vea_run_result_release(result)

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def attend(self, problem: Problem, request: Request) -> Result:
        if request.splits not in (None, 1, "auto"):
            raise UnsupportedError("a recipe does not take splits")
        if is_capturing(problem.q.device):
            raise UnsupportedError("a CUDA graph cannot hold a recipe, which waits and allocates")
        if self.fields.get("exact") and problem.q.size(2) > 1 and (cause := self.looks_ahead):
            warnings.warn(
                f"vea: the recipe's {cause} takes in other rows, so one pass differs from decoding",
                stacklevel=2,
            )
        problem, round_p = readable(problem), self._function("p")
        device = torch.device("cpu") if round_p else problem.q.device
        _wait_for(problem.q)
        given = self._rounded_by_functions(problem, device)
        _wait_for(problem.q)
        options = ffi.new("vea_recipe_options *", {stage: describe(x) for stage, x in given.items()})
        options.device = describe(torch.empty(0, device=device)).device
        if round_p:
            with _calling_back(round_p) as callback:
                options.p_function = callback
                out, lse = self._run(problem, options)
        else:
            out, lse = self._run(problem, options)
        round_output = self._function("output")
        return _applied(round_output, "output", out) if round_output else out, lse


def _wait_for(tensor: Tensor) -> None:
    """The core runs a recipe on a stream of its own."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
