"""Times the default on recorded heads, tiled to a real size, and gives the precision that the guard chose.

The speed is over PyTorch's attention of the same tensors, with cuDNN on a GPU. Each figure is a mean over the
recording's layers, but for the error, which is that of the worst head in the last rows.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import vea_torch
from safetensors import safe_open
from timer import by_turns, timed
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

SAMPLES = sorted((Path(__file__).resolve().parents[1] / "experiments/data").glob("*.safetensors"))
CHECKED_ROWS, MOST_ERROR = 64, 0.1


def calls(path: Path) -> Iterator[tuple[list[Tensor], dict[str, Any]]]:
    """Each call's Q, K and V, and its keywords."""
    with safe_open(path, "pt") as file:
        metadata, names = file.metadata() or {}, file.keys()
        if metadata.get("format") != "vea-recording" or "requires" in metadata:
            sys.exit(f"{path} must be a recording with no mask but a causal one")
        for name in (name.removesuffix(".q") for name in names if name.endswith(".q")):
            is_causal = metadata.get(f"{name}.mask", "none") != "none"
            keywords = {"is_causal": is_causal, "scale": float(metadata[f"{name}.scale"])}
            yield [file.get_tensor(f"{name}.{role}") for role in "qkv"], keywords


def tiled(tensor: Tensor, copies: int, length: int, device: str) -> Tensor:
    """The first batch entry, with its heads and its tokens repeated."""
    repeated = tensor[:1].to(device, torch.bfloat16).repeat(1, copies, -(-length // tensor.size(2)), 1)
    return repeated[:, :, :length].contiguous()


def worst_head(out: Tensor, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> float:
    rows, keys = min(CHECKED_ROWS, q.size(2)), k.size(2)
    seen = torch.ones(rows, keys, dtype=torch.bool, device=q.device).tril(keys - rows if is_causal else keys)
    floats = q[:, :, -rows:].double(), k.double(), v.double()
    truth = scaled_dot_product_attention(*floats, seen, scale=scale, enable_gqa=True)
    return float(((out[:, :, -rows:] - truth).abs().sum((2, 3)) / truth.abs().sum((2, 3))).max())


def measure(qkv: list[Tensor], keywords: dict[str, Any], args: argparse.Namespace) -> list[float]:
    """The speed, the worst head's error, and the three shares."""
    on_gpu, copies = not args.dry_run, -(-args.heads // qkv[0].size(1))
    q, k, v = (tiled(tensor, copies, args.length, "cuda" if on_gpu else "cpu") for tensor in qkv)
    ours = timed(partial(vea_torch.attention, q, k, v, enable_gqa=True, **keywords), on_gpu)
    error = worst_head(ours.output(), q, k, v, **keywords)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.MATH):
        theirs = timed(partial(scaled_dot_product_attention, q, k, v, enable_gqa=True, **keywords), on_gpu)
        timers = {"vea": ours, "pytorch": theirs}
        times = by_turns(
            {name: partial(x.microseconds, args.seconds) for name, x in timers.items()}, rounds=3
        )
    return [times["pytorch"] / times["vea"], error, *vea_torch.precision(q, k, v, **keywords)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*", type=Path, default=SAMPLES, help="by default vea's samples")
    parser.add_argument("--heads", type=int, default=64, help="at least so many")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--seconds", type=float, default=0.05, help="for each turn")
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, where the times mean nothing")
    args = parser.parse_args()
    if not (args.dry_run or torch.cuda.is_available()):
        sys.exit("recorded.py needs a GPU, and a PyTorch built for CUDA; or --dry-run")

    print(f"{'recording':24} {'speed':>6} {'error':>6} {'int8':>6} {'qk16':>6} {'full':>6}")
    for path in args.recordings:
        speeds, errors, *shares = zip(*(measure(*call, args) for call in calls(path)), strict=True)
        if not all(error <= MOST_ERROR for error in errors):
            sys.exit(f"a head of {path} is far off: the layers' errors are {errors}")
        percents = " ".join(f"{statistics.mean(share):6.0%}" for share in shares)
        print(f"{path.stem:24} {statistics.geometric_mean(speeds):6.2f} {max(errors):6.3f} {percents}")


if __name__ == "__main__":
    main()
