"""The structs and constants of vea.h that this package uses."""

from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
)
from typing import Any

VERSION = 300
OK, INVALID, UNSUPPORTED, OUT_OF_MEMORY = range(4)
F64, F32, F16, BF16, U8, I32 = 1, 2, 3, 4, 8, 9
CPU, CUDA = range(2)
MAX_RANK, CHECKPOINT_COUNT = 16, 9
PER_ROW = 16
SPLITS_AUTO, MAX_SPLITS = -1, 256
FEATURE_MASK, FEATURE_Q_GRANULARITY = 1 << 1, 1 << 9
FEATURE_OUT_DTYPE, FEATURE_SPLITS, FEATURE_WIDE_QK = 1 << 13, 1 << 14, 1 << 15
MASKS = ("none", "top_left", "bottom_right")
GRANULARITIES = {"auto": 0, "block": 1, "warp": 2, "thread": 3}
PATTERN_TENSORS = ("kv_lens", "q_lens", "cu_seqlens_q", "cu_seqlens_k", "mask", "bias", "block_mask", "sinks")


def _each(kind: Any, *names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names)


class Device(Structure):
    _fields_ = (("kind", c_int), ("index", c_int32))


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("storage", c_void_p),
        ("dtype", c_int),
        ("device", Device),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("stride", c_int64 * MAX_RANK),
    )


class Pattern(Structure):
    _fields_ = (
        *_each(c_double, "scale", "softcap"),
        ("causal", c_int),
        ("windowed", c_bool),
        *_each(c_int32, "window_left", "window_right", "block_rows", "block_keys"),
        *_each(Tensor, *PATTERN_TENSORS),
    )


class Problem(Structure):
    _fields_ = (*_each(Tensor, "q", "k", "v"), ("layout", c_int), ("pattern", POINTER(Pattern)))


class Sizes(Structure):
    _fields_ = _each(
        c_int32, "batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "v_dim", "sequences"
    )


class Groups(Structure):
    _fields_ = _each(c_int32, "span", "ways", "run")


class Inputs(Structure):
    _fields_ = (
        *_each(Tensor, "q", "k", "v", "q_scale", "k_scale", "v_scale", "v_mean", "lse_offset"),
        *_each(Tensor, "v_tile_scale", "key_offset", "q_mean", "balance"),
        *_each(c_bool, "rotated", "v_packed"),
        *_each(c_int, "layout", "granularity", "q_granularity"),
        *_each(Groups, "q_groups", "k_groups"),
        ("pattern", POINTER(Pattern)),
    )


class QuantizeOptions(Structure):
    _fields_ = (
        *_each(c_double, "v_range", "q_clip", "k_clip"),
        *_each(c_bool, "smooth_k", "smooth_v", "smooth_q", "balance", "rotate", "one_pass"),
        *_each(c_int, "granularity", "q_granularity"),
        ("per_row_if", Tensor),
    )


class VariantInfo(Structure):
    _fields_ = (
        *_each(c_char_p, "name", "summary", "arithmetic"),
        ("max_head_dim", c_int32),
        ("features", c_uint32),
        ("default_splits", c_int32),
        ("defaults", POINTER(QuantizeOptions)),
    )


class Buffer(Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t))


class AttentionCall(Structure):
    _fields_ = (
        *_each(Tensor, "out", "lse"),
        ("splits", c_int32),
        ("stream", c_void_p),
        *_each(Buffer, "workspace", "kept_kv"),
    )


Selection = c_int32 * 8  # four ranges, which this package leaves whole


class RunOptions(Structure):
    _fields_ = (
        ("device", Device),
        ("stream", c_void_p),
        ("capture", c_uint32),
        *_each(Selection, "capture_selection", "only"),
        ("into", Tensor),
        ("out_dtype", c_int),
        ("splits", c_int32),
    )


class RunResult(Structure):
    _fields_ = (
        *_each(Tensor, "out", "lse"),
        ("checkpoints", Tensor * CHECKPOINT_COUNT),
        *_each(Selection, "computed", "captured"),
    )


class BenchOptions(Structure):
    _fields_ = (
        ("gpu", c_int32),
        ("capture", c_uint32),
        ("cold_l2", c_bool),
        ("samples", c_int32),
        ("seconds", c_double),
        ("out_dtype", c_int),
        ("splits", c_int32),
    )


class Timing(Structure):
    _fields_ = (*_each(c_double, "median_us", "min_us", "max_us", "spread", "tops"), ("samples", c_int32))
