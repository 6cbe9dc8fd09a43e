"""`vea check` for a function, from Python or pytest."""

import functools
import os
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ._core import program

DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.float64: "f64"}
DTYPES[torch.float8_e4m3fn] = "e4m3"
CHECK = """
if given.channel then require("vea.user_kernels.python.link").borrow(given.channel) end
local variant = given.kernel and vea.kernel(given.word, given.kernel) or given.word
local result = vea.check(variant, given.settings)
result.text = tostring(result)
return result
"""


@dataclass(frozen=True, repr=False)
class Check:
    """It is true if `ok`, and prints as the report. The other fields are those of `vea.check`'s result."""

    ok: bool
    verdict: str
    text: str
    counts: dict[str, int]
    cases: list[dict[str, Any]]
    notes: list[str]
    failure: dict[str, Any] | None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text


@functools.cache
def _serve() -> Callable[..., None]:
    """From the program, so that the two sides are of one version."""
    names: dict[str, Any] = {"__name__": "vea_host"}
    source = program.evaluate('return require("vea.user_kernels.python.link").host_source()')
    exec(compile(source, "<vea>", "exec", dont_inherit=True), names)
    serve: Callable[..., None] = names["serve"]
    return serve


def _word_of(function: Callable[..., Any]) -> str | None:
    """FILE.py:NAME, if a new process would find the function there."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    path = getattr(module, "__file__", None) or ""
    is_found = path.endswith(".py") and getattr(module, name, None) is function
    return f"{path}:{name}" if is_found and function.__module__ != "__main__" else None


def _evaluate_here(function: Callable[..., Any], request: dict[str, Any]) -> Any:
    """Serves the function from copies of this process; with a GPU, which no fork can use, from itself."""
    serve, (ours, theirs) = _serve(), socket.socketpair()

    def meanwhile() -> None:
        theirs.close()
        serve(ours, function, fork=not torch.cuda.is_available())

    name = getattr(function, "__name__", type(function).__name__)
    request = {**request, "word": "function.py", "channel": theirs.fileno()}
    request["kernel"]["name"] = name if name == "attention" else f"{name.strip('<>')}()"
    with ours, theirs:
        return program.evaluate(CHECK, request, descriptors=(theirs.fileno(),), meanwhile=meanwhile)


def check(
    f: Callable[..., Any] | str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    bits: int | None = None,
    like: str | None = None,
    groups: Sequence[str] | None = None,
    page_sizes: Sequence[int] | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
    timeout: int | None = None,
    save: str | os.PathLike[str] | bool | None = None,
) -> Check:
    """Runs `vea check` on f(q, k, v, ...), a paged kernel, or what that command takes, with Lua's options.

    The function runs in a child process. The exception is one on a GPU that cannot be imported by its name,
    such as a closure: that runs in this process, which a crash or a hang then takes with it.
    """
    if not callable(f) and not isinstance(f, str | os.PathLike):
        raise TypeError(f"f must be a function, a file or a variant's name, not {type(f).__name__}")
    kernel = {
        "dtype": DTYPES.get(dtype, str(dtype)) if isinstance(dtype, torch.dtype) else dtype,
        "like": like,
    }
    settings = {
        "bits": bits,
        "groups": groups if groups is None or isinstance(groups, str) else list(groups),
        "page_sizes": list(page_sizes) if isinstance(page_sizes, Sequence) else page_sizes,
        "seed": seed,
        "device": None if device is None else str(device),
        "timeout": timeout,
        "save": os.fspath(save) if isinstance(save, os.PathLike) else save,
    }
    request: dict[str, Any] = {
        "settings": {key: value for key, value in settings.items() if value is not None}
    }
    if callable(f) or dtype or like:
        request["kernel"] = {key: value for key, value in kernel.items() if value is not None}
    word = os.fspath(f) if not callable(f) else _word_of(f) if torch.cuda.is_available() else None
    if word is None and callable(f):
        result = _evaluate_here(f, request)
    else:
        variables = {
            "VEA_PYTHON": sys.executable,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        result = program.evaluate(CHECK, {**request, "word": word}, variables=variables)
    return Check(*(result.get(name) for name in Check.__dataclass_fields__))
