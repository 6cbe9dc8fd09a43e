"""Variants that are not built into the core: recipes, Python functions and users' kernels."""

import os
import re
from collections.abc import Callable
from typing import Any

import torch

from .._core import variants
from ..errors import UnsupportedError
from ..problem.quantizer import DEFAULTS
from ..problem.types import Backend, Problem, Request, Result
from . import user_kernels
from .launch import converted
from .recipe import Recipe, is_ready, recipes

VariantLike = str | os.PathLike[str] | Backend | Callable[..., Any] | None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _names_a_recipe(name: str) -> bool:
    if is_ready(name):
        return name not in variants()
    if name != "auto" and name not in variants():
        known = f"the variants are {', '.join(variants())}; the recipes are {', '.join(recipes())}"
        raise ValueError(f"unknown variant {name!r} ({known})")
    return False


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _ready_recipe(name: str) -> Recipe:
    return Recipe(base=name, name=name)


def resolve(variant: VariantLike) -> str | Backend | None:
    """A name that the core knows, "auto", or a backend."""
    if variant is None or isinstance(variant, Backend):
        return variant
    if isinstance(variant, str) and not re.search(r"\.(cu|py|py:\w+)$", variant):
        return _ready_recipe(variant) if _names_a_recipe(variant) else variant
    if not isinstance(variant, str | os.PathLike) and not callable(variant):
        raise TypeError(f"variant must be a name, a file, a recipe or a function, not {variant!r}")
    return user_kernels.variant(variant)


def check_request(request: Request) -> None:
    if request.quantizer != DEFAULTS:
        raise ValueError("quantizer is for vea's kernels: this variant rounds its inputs by itself")


def run(backend: Backend, problem: Problem, request: Request) -> Result:
    check_request(request)
    q, _, v, _ = problem
    out, lse = backend.attend(problem, request)
    if out.shape != (wanted := (*q.shape[:3], v.size(3))):
        raise ValueError(f"the variant gave a result of shape {list(out.shape)} for {list(wanted)}")
    out = converted(out, request.out_dtype or q.dtype)
    if not request.return_lse:
        return out, None
    if lse is None:
        raise UnsupportedError("the variant gives no lse")
    return out, lse.to(torch.float32)
