"""The fields for caches in NumPy, written from docs/recipes.md: slowly, a block and a row at a time."""

import math
from statistics import NormalDist

import numpy as np

F32 = np.float32


def nf4():
    """QLoRA's construction: quantiles of a Gaussian, 7 below zero and 8 above."""
    top, quantile = 0.9677083, NormalDist().inv_cdf
    below = [-quantile(p) for p in np.linspace(top, 0.5, 8)[:-1]]
    above = [quantile(p) for p in np.linspace(top, 0.5, 9)[:-1]]
    return np.sort([*below, 0, *above]) / quantile(top)


def levels_of(format):
    if not isinstance(format, str):
        return np.sort(format)
    if format == "nf4":
        return nf4()
    bits = int(format.lstrip("uint"))
    return np.arange(2**bits) if format[0] == "u" else np.arange(1 - 2 ** (bits - 1), 2 ** (bits - 1))


def round_block(values, format, scale="f32", zero=None, outliers=0, measure="largest", **_):
    """For a vector. The scale and the zero point are stored in `scale`'s format."""
    levels, stored = levels_of(format), {"f32": F32, "f16": lambda x: np.float16(F32(x))}[scale]
    kept = np.argsort(-np.abs(values), kind="stable")[: math.ceil(round(outliers * len(values), 9))]
    rest = np.delete(values, kept)
    if len(rest) == 0:
        return values
    if str(format).startswith("uint") if zero is None else zero:
        step = float(stored(float(F32(rest.max() - rest.min())) / (levels[-1] - levels[0])))
        grid = float(stored(rest.min())) + (levels - levels[0]) * step
    elif measure == "rms":
        grid = levels * float(stored(np.sqrt(np.mean(rest**2))))
    else:
        grid = levels * float(stored(np.abs(rest).max() / np.abs(levels).max()))
    rounded = grid[np.abs(values[:, None] - grid).argmin(1)]
    rounded[kept] = values[kept]
    return rounded


def fake_quantize(matrix, rounding, first=0):
    if not rounding:
        return matrix
    rows, columns = (
        size or whole for size, whole in zip(rounding.get("block", (0, 0)), matrix.shape, strict=True)
    )
    result = matrix.copy()
    for row in range(0, len(matrix), rows):
        for column in range(0, matrix.shape[1], columns):
            block = result[max(row, first) : row + rows, column : column + columns]
            block[:] = round_block(block.flatten(), **rounding).reshape(block.shape)
    return result


def rope(k, sign, theta=10000, dims=None, interleaved=False):
    """Each pair is a complex number."""
    dims = dims or k.shape[1]
    real, imaginary = (
        (np.s_[0:dims:2], np.s_[1:dims:2]) if interleaved else (np.s_[: dims // 2], np.s_[dims // 2 : dims])
    )
    angles = sign * np.arange(len(k))[:, None] * theta ** (-np.arange(0, dims, 2) / dims)
    turned, result = (k[:, real] + 1j * k[:, imaginary]) * np.exp(1j * angles), k.copy()
    result[:, real], result[:, imaginary] = turned.real, turned.imag
    return result


def rotation(signs):
    """Sylvester's Hadamard matrix, after a sign for each channel."""
    matrix = np.ones((1, 1))
    while len(matrix) < len(signs):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return signs[:, None] * matrix / math.sqrt(len(signs))


def skip_tiles(logits, tile_keys, threshold, rows):
    """Hides the skipped tiles in place, and gives their share of the visible ones."""
    visible = skipped = 0
    for block in np.split(logits, range(rows, len(logits), rows)):
        top = np.full(len(block), -np.inf)
        for tile in np.split(block, range(tile_keys, logits.shape[1], tile_keys), axis=1):
            sees = tile.max(1) > -np.inf
            top = np.maximum(top, tile.max(1))
            visible += sees.any()
            if sees.any() and (tile.max(1)[sees] - top[sees] < math.log(threshold)).all():
                tile[:], skipped = -np.inf, skipped + 1
    return skipped / visible


def attention(
    q,
    keys,
    values,
    visible,
    signs,
    k=None,
    v=None,
    exact=None,
    before_rope=None,
    rotate_v=False,
    skip=None,
    tile_keys=128,
):
    """One head's output, and its share of skipped tiles."""
    first = (exact or {}).get("first", 0)
    if before_rope:
        k_hat = rope(fake_quantize(rope(keys, -1, **before_rope), k, first), 1, **before_rope)
    else:
        k_hat = fake_quantize(keys, k, first)
    turn = rotation(signs) if rotate_v else np.eye(values.shape[1])
    v_hat = fake_quantize(values @ turn, v, first) @ turn.T

    is_rounded = np.ones(visible.shape, bool)
    if exact:
        size, last = k["block"][0], np.array([np.flatnonzero(row)[-1] for row in visible])
        block_end = (np.arange(len(keys)) // size + 1) * size - 1
        is_rounded = block_end <= last[:, None] - exact.get("recent", 0)
    logits = np.where(visible, np.where(is_rounded, q @ k_hat.T, q @ keys.T) / math.sqrt(q.shape[1]), -np.inf)
    skipped = skip_tiles(logits, tile_keys, **skip) if skip else 0
    p = np.exp(logits - logits.max(1, keepdims=True))
    return ((p * is_rounded) @ v_hat + (p * ~is_rounded) @ values) / p.sum(1, keepdims=True), skipped
