"""The core's table of kernel variants."""

import functools
from typing import Any, NamedTuple

from .library import check, ffi, lib


class Variant(NamedTuple):
    handle: Any
    name: str
    info: Any  # its vea_variant_info

    def takes(self, feature: int) -> bool:
        return bool(self.info.features & feature)


def _variant(handle: Any) -> Variant:
    info = lib.vea_variant_describe(handle)
    return Variant(handle, ffi.string(info.name).decode(), info)


def variants() -> list[str]:
    """The names of the kernel variants."""
    return [_variant(lib.vea_variant_at(index)).name for index in range(lib.vea_variant_count())]


@functools.cache
def find_variant(name: str | None, gpu: int | None = None) -> Variant:
    """With no name, the core's default. UnsupportedError says why it cannot run on that GPU."""
    found = ffi.new("const vea_variant **", lib.vea_variant_default())
    if name is not None:
        check(lib.vea_variant_find(name.encode(), found))
    if gpu is not None:
        check(lib.vea_variant_supports(found[0], gpu, ffi.NULL))
    return _variant(found[0])
