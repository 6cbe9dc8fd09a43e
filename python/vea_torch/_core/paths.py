"""Where the rest of vea is: inside a wheel's package, or in the checkout that holds this package."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]

if (_prefix := _PACKAGE / "prefix").is_dir():
    INCLUDE, EXPERIMENTS = _prefix / "include", _prefix / "share/vea/experiments"
    PROGRAM, _LIBRARY = _prefix / "bin/vea", _prefix / "lib/libvea.so"
else:
    _checkout = _PACKAGE.parents[1]
    INCLUDE, EXPERIMENTS = _checkout / "core", _checkout / "experiments"
    PROGRAM, _LIBRARY = _checkout / "build/vea", _checkout / "build/libvea.so"


def library() -> str:
    return os.environ.get("VEA_LIBRARY") or str(_LIBRARY)
