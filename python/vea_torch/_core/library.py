"""libvea.so, with the declarations of vea.h. `ffi` and `lib` are cffi's, and load at first use."""

import re
import threading
from typing import Any

from ..errors import UnsupportedError
from . import paths


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def load() -> dict[str, Any]:
    import cffi  # it and the parsing take a tenth of a second, which an import should not

    declarations, path = cffi.FFI(), paths.library()
    parts = re.findall(r'^#include "(.*)"', (paths.INCLUDE / "vea.h").read_text("utf-8"), re.MULTILINE)
    declarations.cdef("\n".join((paths.INCLUDE / part).read_text("utf-8") for part in parts))
    try:
        library: Any = declarations.dlopen(path)
    except OSError as cause:
        raise OSError(f"{cause}. Run ./vea info in vea's checkout to build it, or set VEA_LIBRARY") from None
    if (version := library.vea_version()) != library.VEA_VERSION:
        raise OSError(
            f"{path} is from vea {_dotted(version)}, and this vea_torch needs "
            f"{_dotted(library.VEA_VERSION)}. Build it again, or set VEA_LIBRARY to that version's"
        )
    return {"ffi": declarations, "lib": library}


_loaded: dict[str, Any] = {}
_loading = threading.Lock()  # the structs of two loads would be of different types


class _Lazy:
    def __init__(self, part: str) -> None:
        self._part = part

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # tools that only look at a module must not load anything
            raise AttributeError(name)
        with _loading:
            if not _loaded:
                _loaded.update(load())
        value = vars(self)[name] = getattr(_loaded[self._part], name)
        return value


ffi: Any = _Lazy("ffi")
lib: Any = _Lazy("lib")


def check(status: int) -> None:
    """Raises the core's message, as the kind of error that Python callers expect."""
    if status != lib.VEA_OK:
        kinds = {
            lib.VEA_INVALID: ValueError,
            lib.VEA_UNSUPPORTED: UnsupportedError,
            lib.VEA_OUT_OF_MEMORY: MemoryError,
        }
        raise kinds.get(status, RuntimeError)(ffi.string(lib.vea_last_error()).decode(errors="replace"))
