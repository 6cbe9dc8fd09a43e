"""Writing files, through the core: core/vea/output.h has the rule of what may be replaced, and the kinds."""

import json
import os
import struct
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from .library import ffi, lib

PathLike = str | os.PathLike[str]

STORED_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def _encoded(path: PathLike) -> bytes:
    if b"\0" in (encoded := os.fsencode(path)):
        raise ValueError(f"a path cannot hold a NUL: {path!r}")
    return encoded


def _check(status: int, path: PathLike) -> None:
    if status != lib.VEA_OK:
        has_folder = os.path.isdir(os.path.dirname(os.path.realpath(path)))
        raise (OSError if has_folder else FileNotFoundError)(os.fsdecode(ffi.string(lib.vea_last_error())))


def check(path: PathLike, kind: str) -> None:
    """Raises if a write would be refused."""
    _check(lib.vea_output_check(_encoded(path), kind.encode()), path)


def declare_input(path: PathLike) -> None:
    """For a command: no output of this process may replace the file."""
    _check(lib.vea_declare_input(_encoded(path)), path)


def declare_output(path: PathLike, kind: str, flag: str) -> None:
    """For a command, after its inputs: checks the file, which no other flag may name."""
    _check(lib.vea_declare_output(_encoded(path), kind.encode(), flag.encode()), path)


def write(path: PathLike, kind: str, pieces: Iterable[bytes | Tensor]) -> None:
    """Replaces the file whole or not at all. A tensor must be contiguous, and on the CPU."""
    file, status = ffi.new("vea_atomic_file **"), lib.VEA_INVALID
    _check(lib.vea_atomic_open(_encoded(path), kind.encode(), file), path)
    try:
        for piece in pieces:
            data = piece if isinstance(piece, bytes) else ffi.cast("void *", piece.data_ptr())
            size = len(piece) if isinstance(piece, bytes) else piece.nbytes
            _check(lib.vea_atomic_write(file[0], data, size), path)
        status = lib.VEA_OK
    finally:
        status = lib.vea_atomic_close(file[0], status)
    _check(status, path)


def safetensors_pieces(tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> Iterator[bytes | Tensor]:
    """A safetensors file for `write`.

    The safetensors package either builds the file in memory, which doubles a recording of many gigabytes,
    or writes to a path of its own, which a kill leaves behind.
    """
    widest_first = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # so each is aligned
    header: dict[str, object] = {"__metadata__": notes}
    end = 0
    for name, tensor in widest_first:
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": STORED_DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for _, tensor in widest_first:
        yield tensor.cpu().contiguous()
