"""Any Python value as a vea_field, the form in which the core checks recipes."""

from collections.abc import Mapping
from typing import Any

from .library import ffi, lib


def plain(value: Any, depth: int = 0) -> Any:
    """A copy in dicts, lists and numbers, without the entries that are None. Arrays become lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if depth > 3:  # no field is so deep, and a dict that holds itself must end somewhere
        return ...
    if isinstance(value, Mapping):
        return {name: plain(item, depth + 1) for name, item in value.items() if item is not None}
    return [plain(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _is_c_string(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _fill(field: Any, value: Any, kept: list[Any]) -> None:
    def text(words: str) -> Any:
        kept.append(ffi.new("char[]", words.encode(errors="replace")))
        return kept[-1]

    is_table = isinstance(value, dict) and all(map(_is_c_string, value))
    if isinstance(value, bool):
        field.kind, field.number = lib.VEA_FIELD_BOOLEAN, value
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53):
        field.kind, field.number = lib.VEA_FIELD_NUMBER, value
    elif is_table or isinstance(value, list):
        kept.append(items := ffi.new("vea_field[]", len(value)))
        field.kind = lib.VEA_FIELD_TABLE if is_table else lib.VEA_FIELD_LIST
        field.items, field.count = items, len(value)
        for item, entry in zip(items, value, strict=True):
            item.name = text(entry) if is_table else ffi.NULL
            _fill(item, value[entry] if is_table else entry, kept)
    elif callable(value):
        field.kind = lib.VEA_FIELD_FUNCTION
    elif _is_c_string(value):
        field.kind, field.text = lib.VEA_FIELD_TEXT, text(value)
    else:
        field.kind, field.text = lib.VEA_FIELD_OTHER, text(repr(value))


def to_field(value: Any) -> Any:
    """A pointer to the vea_field of a plain value."""
    field, kept = ffi.new("vea_field *"), list[Any]()
    _fill(field, value, kept)
    return ffi.gc(field, lambda _: kept)  # which keeps alive what it points to
