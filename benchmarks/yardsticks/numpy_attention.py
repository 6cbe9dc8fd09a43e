"""The yardstick of cpu.lua: NumPy's float64 attention, timed.

Usage: numpy_attention.py QKV.npz OUT.npy REPEATS. Prints the best times and the BLAS as JSON.
"""

import json
import sys
import time
import timeit

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def attention(q: Array, k: Array, v: Array) -> Array:
    """One head at a time, in place, in one score matrix: the fastest way that NumPy has."""
    out = np.empty_like(q)
    scores = np.empty((q.shape[2], k.shape[2]))
    for head in np.ndindex(*q.shape[:2]):
        np.matmul(q[head] * q.shape[3] ** -0.5, k[head].T, out=scores)
        scores -= scores.max(axis=1, keepdims=True)
        np.exp(scores, out=scores)
        out[head] = scores @ v[head] / scores.sum(axis=1, keepdims=True)
    return out


def main() -> None:
    with np.load(sys.argv[1]) as stored:
        q, k, v = (stored[name].astype(np.float64) for name in "qkv")
    np.save(sys.argv[2], attention(q, k, v))
    wall, cpu = (
        timeit.repeat(lambda: attention(q, k, v), timer=clock, repeat=int(sys.argv[3]), number=1)
        for clock in (time.perf_counter, time.process_time)
    )
    blas = np.show_config(mode="dicts")["Build Dependencies"]["blas"]
    name = f"NumPy {np.__version__} on {blas['name']} {blas['version']}"
    print(json.dumps({"wall": min(wall), "cpu": min(cpu), "name": name}))


if __name__ == "__main__":
    main()
