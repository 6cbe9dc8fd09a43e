"""Users' kernels as variants: a Python function, FILE.py[:NAME] or FILE.cu."""

import functools
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .._core import check, ffi, find_variant, lib, program
from ..errors import UnsupportedError
from ..problem.keywords import Keywords
from ..problem.types import Backend, Pattern, Problem, Request, Result, default_block_size
from . import fallback

COMPILE = 'local name = vea.kernel(given); return require("vea.user_kernels.compile").registered[name]'


def _named_keywords(function: Callable[..., Any]) -> set[str]:
    if function is scaled_dot_product_attention:  # has no signature
        return {"attn_mask", "is_causal", "scale", "enable_gqa"}
    signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    return {name for name, each in signature.parameters.items() if each.kind is not each.VAR_KEYWORD}


def _needed_keywords(problem: Problem) -> dict[str, Any]:
    """As in PyTorch, `is_causal` means "top_left", and never comes with an `attn_mask`."""
    q, k, v, pattern = problem
    needed = {name: getattr(pattern, name) for name in Keywords._fields}
    lengths = {name: needed[name] for name in ("kv_lens", "q_lens", "cu_seqlens_q", "cu_seqlens_k")}
    is_square = q.size(2) == k.size(2) and all(each is None for each in lengths.values())
    seen, bias = pattern.mask, pattern.bias
    if pattern.causal != "none":
        if seen is None and bias is None and (pattern.causal == "top_left" or is_square):
            needed["is_causal"] = True
        else:
            window = needed.pop("window") if pattern.causal == "top_left" else None
            seen = fallback.visible(
                Problem(q, k, v, Pattern(pattern.causal, window=window, mask=seen, **lengths))
            )
    if bias is not None:
        bias = bias.to(q.dtype)
        seen = bias if seen is None else torch.where(seen, bias, -torch.inf)
    needed["attn_mask"] = seen
    if pattern.block_size == default_block_size():
        del needed["block_size"]
    if pattern.scale is not None and abs(pattern.scale * q.size(3) ** 0.5 - 1) > 1e-12:
        needed["scale"] = pattern.scale
    needed["enable_gqa"] = q.size(1) != k.size(1) or None
    return {name: value for name, value in needed.items() if value is not None}


class Function(Backend):
    """f(q, k, v, ...), which gets a keyword only when a call needs it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.named = function, _named_keywords(function)

    def attend(self, problem: Problem, request: Request) -> Result:
        keywords = _needed_keywords(problem)
        if request.splits not in (None, 1):
            keywords["splits"] = request.splits
        if missing := sorted(keywords.keys() - self.named):
            raise UnsupportedError(f"the variant has no keyword `{missing[0]}`")
        for name, value in (("return_lse", request.return_lse), ("out_dtype", request.out_dtype)):
            if value and name in self.named:
                keywords[name] = value
        result = self.function(*problem[:3], **keywords)
        out, lse = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        if not isinstance(out, torch.Tensor) or not out.is_floating_point():
            what = out.dtype if isinstance(out, torch.Tensor) else type(out).__name__
            raise TypeError(f"the variant must return `out` or `(out, lse)` as float tensors, not {what}")
        if request.return_lse and lse is not None and lse.shape != problem.q.shape[:3]:
            raise ValueError(
                f"the variant gave an lse of shape {list(lse.shape)} for {list(problem.q.shape[:3])}"
            )
        return out, lse


def _to_c(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_c(each) for each in value]
    return ffi.new("char[]", os.fsencode(value)) if isinstance(value, str) else value


@functools.cache
def _compiled(path: Path) -> str:
    """The program compiles it, or finds it in its cache, and the library gets it under its path."""
    fields = program.evaluate(COMPILE, str(path))["fields"]
    fields.update(name=str(path), like=find_variant(fields["like"]).handle)
    fields = {name: _to_c(value) for name, value in fields.items()}
    check(lib.vea_variant_register(ffi.new("vea_user_kernel *", fields), ffi.new("const vea_variant **")))
    return str(path)


@functools.cache
def _imported(path: Path, name: str) -> Function:
    spec = importlib.util.spec_from_file_location(f"vea_kernel_{_imported.cache_info().misses}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        raise ValueError(f"{path} has no function '{name}'")
    return Function(function)


def variant(given: str | os.PathLike[str] | Callable[..., Any]) -> Backend | str:
    """A backend, or the name under which the library has the kernel. A file is read once in a process."""
    if callable(given):
        return Function(given)
    if python := re.fullmatch(r"(.*\.py)(?::(\w+))?", os.fspath(given), re.DOTALL):
        return _imported(Path(python[1]).absolute(), python[2] or "attention")
    return _compiled(Path(given).absolute())
