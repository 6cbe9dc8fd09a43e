"""Recipes: arithmetics with no kernel. The core knows the formats and what contradicts what."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._core import check, describe, ffi, lib, program
from ..errors import UnsupportedError
from ..problem.structs import describe_problem, readable
from ..problem.types import Backend, Problem, Request, Result

STAGES = ("q", "k", "p", "v", "accumulate", "output")
SWITCHES = ("smooth_q", "smooth_k", "smooth_v", "balance", "rotate")
PAIRS = ("block", "outer", "interleave")
FIELDS = (*STAGES, *SWITCHES, "tile_keys", "maximum", "exp", "denominator")
ROUNDING_FIELDS = ("format", "scale", "rounding", "seed", "range", *PAIRS)
ACCUMULATE_FIELDS = ("format", "scale", "rounding", "seed", "step", "flush")
MAX_EXP_TERMS, NEVER_FLUSH, LARGEST_SIZE, LARGEST_SEED = 32, -1, 2**30, 2**53

FIELDS_OF_BASE = 'return require("vea.base.json").object(vea.describe_recipe(given).fields)'


def _known(given: Mapping[str, Any], names: Sequence[str], label: str) -> dict[str, Any]:
    if unknown := [name for name in given if name not in names]:
        raise TypeError(f"{label} has no field {unknown[0]!r} (choose from {', '.join(names)})")
    return {name: value for name, value in given.items() if value is not None}


def _integer(value: Any, label: str, least: int, most: int = LARGEST_SIZE) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise ValueError(f"{label} must be an integer from {least} to {most}, not {value!r}")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_second(fields: Mapping[str, Any], name: str, default: str, second: str) -> bool:
    if (value := fields.get(name, default)) not in (default, second):
        raise ValueError(f"{name} must be {default!r} or {second!r}, not {value!r}")
    return bool(value == second)


def _rounding(stage: str, given: Any) -> dict[str, Any]:
    if callable(given):
        raise TypeError(f"{stage} is a function, which only a recipe in Lua can have: give a rounding")
    if not isinstance(given, str | Mapping):
        raise TypeError(f"{stage} must be a format's name or a dict, not {given!r}")
    names = ACCUMULATE_FIELDS if stage == "accumulate" else ROUNDING_FIELDS
    return _known({"format": given} if isinstance(given, str) else given, names, stage)


def _rounding_struct(stage: str, rounding: Mapping[str, Any], owned: list[Any]) -> Any:
    struct = ffi.new("vea_rounding *", {f"has_{name}": name in rounding for name in (*PAIRS, "seed")})
    for name, value in rounding.items():
        label = f"{stage}: {name}"
        if name in PAIRS:
            if not isinstance(value, list | tuple) or len(value) != 2:
                raise ValueError(f"{label} must be two integers, not {value!r}")
            setattr(struct, name, tuple(_integer(size, f"{label}: each entry", 0) for size in value))
        elif name == "seed":
            struct.seed = _integer(value, label, 0, LARGEST_SEED)
        elif name == "range":
            if not (_is_number(value) and value > 0):
                raise ValueError(f"{label} must be a number above 0, not {value!r}")
            struct.range = value
        elif name not in ("step", "flush"):
            if not isinstance(value, str) or "\0" in value:
                raise TypeError(f"{label} must be a string, not {value!r}")
            owned.append(ffi.new("char[]", value.encode()))
            setattr(struct, name, owned[-1])
    return struct


def _set_exp(struct: Any, exp: Any) -> None:
    if isinstance(exp, list | tuple) and 1 <= len(exp) <= MAX_EXP_TERMS and all(map(_is_number, exp)):
        struct.exp_terms, struct.exp_polynomial = len(exp), tuple(exp)
    elif exp in ("exact", "linear"):
        struct.linear_exp = exp == "linear"
    else:
        raise ValueError(f"exp must be 'exact', 'linear' or 1 to {MAX_EXP_TERMS} coefficients, not {exp!r}")


def _recipe_struct(fields: Mapping[str, Any], owned: list[Any]) -> Any:
    struct = ffi.new(
        "vea_recipe *",
        dict(
            tile_maximum=_is_second(fields, "maximum", "running", "tile"),
            rounded_denominator=_is_second(fields, "denominator", "exact", "rounded"),
            tile_keys=_integer(fields["tile_keys"], "tile_keys", 1) if "tile_keys" in fields else 0,
        ),
    )
    _set_exp(struct, fields.get("exp", "exact"))
    for name in SWITCHES:
        if not isinstance(value := fields.get(name, False), bool):
            if name != "smooth_q":
                raise TypeError(f"{name} must be True or False, not {value!r}")
            struct.q_mean_rows = _integer(value, "smooth_q, if it is not True or False,", 1)
        setattr(struct, name, bool(value))
    for stage in STAGES:
        if fields.get(stage, False) is not False:
            rounding = _rounding(stage, fields[stage])
            owned.append(_rounding_struct(stage, rounding, owned))
            setattr(struct, stage, owned[-1])
            if "step" in rounding:
                struct.step = _integer(rounding["step"], "accumulate: step", 1)
            if "flush" in rounding:
                struct.flush = _integer(rounding["flush"], "accumulate: flush", 0) or NEVER_FLUSH
    return struct


def _ready_fields(name: str) -> dict[str, Any]:
    """The ready recipes are written in Lua, so the program tells their fields."""
    try:
        fields: dict[str, Any] = program.evaluate(FIELDS_OF_BASE, name)
    except ValueError as cause:
        raise ValueError(f"base: {name!r} is no ready recipe: {cause}") from None
    return fields


class Recipe(Backend):
    """An arithmetic to give as `variant`, with the fields of `vea.recipe`: tables are dicts and tuples.

    `base` names a ready recipe to start from, such as "sage3". A call waits for the GPU, and allocates on it.
    """

    def __init__(self, *, name: str | None = None, base: str | None = None, **fields: Any) -> None:
        self.name = name
        self.fields = (_ready_fields(base) if base is not None else {}) | _known(fields, FIELDS, "a recipe")
        self._owned: list[Any] = []  # what the struct points at
        self._struct = _recipe_struct(self.fields, self._owned)
        check(lib.vea_recipe_check(self._struct))

    def __repr__(self) -> str:
        named = ({"name": self.name} if self.name else {}) | self.fields
        return f"Recipe({', '.join(f'{name}={value!r}' for name, value in named.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pointers can be neither copied nor pickled."""
        return _remake, (self.name, self.fields)

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def attend(self, problem: Problem, request: Request) -> Result:
        if request.splits not in (None, 1, "auto"):
            raise UnsupportedError("a recipe does not take splits")
        q, _, v, _ = problem
        problem = readable(problem)
        out = q.new_empty((*q.shape[:3], v.size(3)), dtype=torch.float64)
        lse = q.new_empty(q.shape[:3], dtype=torch.float64)
        if q.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                raise UnsupportedError("a CUDA graph cannot hold a recipe, which waits and allocates")
            torch.cuda.current_stream(q.device).synchronize()
        options = ffi.new("vea_recipe_options *", {"device": describe(q).device, "allows_nonfinite": True})
        result = ffi.new("vea_run_result *")
        check(lib.vea_recipe_run(self._struct, describe_problem(problem), options, result))
        try:
            for target, source in ((out, result.out), (lse, result.lse)):
                check(lib.vea_tensor_copy(ffi.addressof(describe(target)), ffi.addressof(source)))
        finally:
            lib.vea_run_result_release(result)
        return out, lse


def _remake(name: str | None, fields: dict[str, Any]) -> Recipe:
    return Recipe(name=name, **fields)
