"""Finding and loading libvea.so, and looking up its variants."""

import ctypes
import functools
import importlib.metadata
import json
import os
import shutil
import urllib.parse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import abi
from .errors import UnsupportedError

NAME = "libvea.so"
PACKAGE = Path(__file__).resolve().parent


def _experiment_folders() -> Iterator[Path]:
    """Where the experiments/ of this package's checkout or prefix may be."""
    yield PACKAGE / "prefix/share/vea/experiments"  # a wheel's
    yield PACKAGE.parents[1] / "experiments"  # from python/
    yield PACKAGE.parents[1]  # from an installed experiments/torch
    for distribution in importlib.metadata.distributions(name="vea-torch"):
        url = json.loads(distribution.read_text("direct_url.json") or "{}").get("url", "")
        if url.startswith("file:"):
            source = Path(urllib.parse.unquote(urllib.parse.urlparse(url).path))
            yield from [source.parent] if source.name == "torch" else []
    if on_path := shutil.which("vea"):
        folder = Path(on_path).resolve().parent
        yield from (folder / "experiments", folder.parent / "share/vea/experiments")


def experiments() -> Path:
    return next(
        (folder for folder in _experiment_folders() if (folder / "data").is_dir()), Path("experiments")
    )


def _find() -> str:
    if "VEA_LIBRARY" in os.environ:
        return os.environ["VEA_LIBRARY"]
    # A checkout's build, or PREFIX/lib from under PREFIX/share/vea.
    places = (folder / up / NAME for folder in _experiment_folders() for up in ("../build", "../../../lib"))
    return next((place for place in map(os.path.normpath, places) if os.path.exists(place)), NAME)


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


@functools.cache
def core() -> ctypes.CDLL:
    """The loaded library. Recording needs none, so it is loaded at first use."""
    path = _find()
    try:
        library = ctypes.CDLL(path)
    except OSError as cause:
        raise OSError(
            f"cannot load {NAME} ({cause}). Run ./vea info in vea's checkout to build it, or set "
            "VEA_LIBRARY to its path"
        ) from None
    if (version := library.vea_version()) != abi.VERSION:
        raise OSError(
            f"{path} is from vea {_dotted(version)}, and this vea_torch needs {_dotted(abi.VERSION)}. "
            "Build it again, or set VEA_LIBRARY to that version's"
        )
    library.vea_last_error.restype = ctypes.c_char_p
    library.vea_variant_at.restype = ctypes.c_void_p
    library.vea_variant_describe.restype = ctypes.POINTER(abi.VariantInfo)
    return library


def check(status: int) -> None:
    """Raises the core's message, as the kind of error that Python callers expect."""
    if status != abi.OK:
        kinds = {abi.INVALID: ValueError, abi.UNSUPPORTED: UnsupportedError, abi.OUT_OF_MEMORY: MemoryError}
        raise kinds.get(status, RuntimeError)(core().vea_last_error().decode(errors="replace"))


class Variant(NamedTuple):
    handle: ctypes.c_void_p
    info: abi.VariantInfo

    def takes(self, feature: int) -> bool:
        return bool(self.info.features & feature)


def variants() -> list[str]:
    """The names of the kernel variants."""
    handles = (ctypes.c_void_p(core().vea_variant_at(index)) for index in range(core().vea_variant_count()))
    return [core().vea_variant_describe(handle).contents.name.decode() for handle in handles]


@functools.cache
def find_variant(name: str | None, gpu: int | None) -> Variant:
    """A variant that runs on that GPU, or on the CPU for None. With no name, the best one that does."""
    if name is None:
        try:
            return find_variant("hopper", gpu)
        except UnsupportedError as cause:
            fallback = find_variant("pipelined", gpu)
            warnings.warn(f"vea: taking pipelined, since {cause}", stacklevel=2)
            return fallback
    handle = ctypes.c_void_p()
    check(core().vea_variant_find(name.encode(), ctypes.byref(handle)))
    if gpu is not None:
        check(core().vea_variant_supports(handle, gpu, None))
    return Variant(handle, core().vea_variant_describe(handle).contents)
