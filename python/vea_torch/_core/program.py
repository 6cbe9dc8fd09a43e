"""Running Lua in the vea program, which compiles and checks users' kernels."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from . import paths

CALL = """
local errors, json = require "vea.base.errors", require "vea.base.json"
local ok, result = pcall(function(given) %s end, json.decode(io.read("*a")))
io.write(json.encode(ok and { result = result } or { error = errors.cause(result) }))
"""


def evaluate(
    body: str,
    given: object = None,
    *,
    variables: Mapping[str, str] | None = None,
    descriptors: tuple[int, ...] = (),
    meanwhile: Callable[[], None] = lambda: None,
) -> Any:
    """What a Lua function's body returns for `given`. Both go as JSON, so a user's text stays text."""
    with tempfile.TemporaryFile("w+") as request, tempfile.TemporaryFile("w+", encoding="utf-8") as answer:
        json.dump(given, request)
        request.seek(0)
        environment = {**os.environ, **(variables or {})}
        words = [str(paths.PROGRAM), "-e", CALL % body]
        with subprocess.Popen(
            words, stdin=request, stdout=answer, env=environment, pass_fds=descriptors
        ) as child:
            try:
                meanwhile()
            except BaseException:
                child.kill()
                raise
        if child.returncode != 0:
            raise RuntimeError(f"{words[0]} ended with status {child.returncode}")
        answer.seek(0)
        reply = json.load(answer)
    if "error" in reply:
        raise ValueError(reply["error"])
    return reply["result"]
