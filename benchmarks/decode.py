"""Times a whole decoding step of KVCache, append included, by turns with cuDNN's bf16 attention.

Each CUDA graph holds the caches of several layers, which together overflow the L2. FlashAttention-3 and
FlashInfer are timed too where they are installed. The peers only attend: they append nothing.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import peers
import torch
from timer import Graph, Timer, by_turns, timed
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vea_torch import KVCache

LAYERS = 8
PAGE = 128
TOLERANCE, FP8_TOLERANCE = 0.006, 0.1


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    keys: int
    size: int = 128
    queries: int = 1

    def __str__(self) -> str:
        drafts = f", {self.queries} queries" if self.queries > 1 else ""
        return f"{self.batch} x {self.keys}, {self.heads}/{self.kv_heads} x {self.size}{drafts}"


SHAPES = [
    Shape(1, 32, 8, 32768),
    Shape(1, 32, 8, 131072),
    Shape(8, 32, 8, 8192),
    Shape(32, 32, 8, 8192),
    Shape(128, 32, 8, 1024),
    Shape(16, 64, 8, 16384),
]


class Contender(NamedTuple):
    timer: Timer
    error: float
    tolerance: float
    bytes: float  # that one layer's step must read


def error_of(out: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> float:
    """Against FP64, on the last sequence's last KV head."""
    group, queries, keys = q.size(1) // k.size(1), q.size(2), k.size(2)
    seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(
        keys - queries if causal else keys
    )
    want = scaled_dot_product_attention(
        q[-1, -group:].double(), k[-1, -1:].double(), v[-1, -1:].double(), seen
    )
    return float((out[-1, -group:] - want).abs().sum() / want.abs().sum())


def over_layers(calls: list[Callable[[], Tensor]]) -> Callable[[], Tensor]:
    return lambda: [call() for call in calls][-1]


def with_cache(shape: Shape, bits: int, q: Tensor, layers: list[Tensor]) -> Contender:
    """The lengths go round the half page on each side of `keys`, so that every fill of a page is timed."""
    sizes = shape.batch, shape.kv_heads, shape.size
    caches = [KVCache(*sizes, shape.keys + 16 * PAGE, bits=bits, device=q.device) for _ in layers]
    for cache, (k, v) in zip(caches, layers, strict=True):
        cache.append(k, v)
    new_k, new_v = torch.randn_like(layers[0][:, :, :, : shape.queries])

    class Steps(Graph if q.is_cuda else Timer):  # type: ignore[misc]
        def _sample(self) -> float:
            if caches[0].lengths[0] >= shape.keys + PAGE // 2:
                for cache in caches:
                    cache.crop(shape.keys - PAGE // 2)
            return float(super()._sample())

    timer = Steps(over_layers([partial(cache.attention, q, new_k, new_v) for cache in caches]))
    error = error_of(timer.output(), q, *caches[-1].values(), causal=True)
    coded = 2 * shape.size * bits / 8 + (0 if bits == 16 else 4 + 4 * shape.size / PAGE)
    read = (shape.keys - PAGE) * coded + PAGE * 4 * shape.size  # on average, a page's worth is exact
    return Contender(timer, error, TOLERANCE, shape.batch * shape.kv_heads * read)


def with_peer(
    prepare: Callable[..., peers.Prepared], bits: int, q: Tensor, layers: list[Tensor]
) -> Contender:
    prepared = [prepare(q, k, v) for k, v in layers]
    timer = timed(over_layers([each.call for each in prepared]), q.is_cuda)
    error = error_of(prepared[-1].finish(timer.output()), q, layers[-1][0], layers[-1][1], causal=False)
    return Contender(timer, error, TOLERANCE if bits == 16 else FP8_TOLERANCE, layers[0].numel() * bits / 8)


def prepare_baseline(q: Tensor, k: Tensor, v: Tensor) -> peers.Prepared:
    attend = peers.sdpa_cudnn if q.is_cuda else peers.sdpa_math
    return peers.Prepared(partial(attend, q, k, v, enable_gqa=True))


def copy_bandwidth(device: str) -> float:
    """In bytes a microsecond, counting both those read and those written."""
    source = torch.randn(2**28 if device == "cuda" else 2**14, device=device)
    # A graph would give copy_ to an engine that is slower than the memory.
    copy = partial(torch.neg, source, out=torch.empty_like(source))
    return 2 * source.nbytes / timed(copy, device == "cuda").microseconds(0.05)


def race(shape: Shape, args: argparse.Namespace, bandwidth: float) -> dict[str, float]:
    """Prints a line for each contender, and gives their speeds over the baseline."""
    random = partial(torch.randn, dtype=torch.bfloat16, device=args.device)
    q = random(shape.batch, shape.heads, shape.queries, shape.size)
    layers = [random(2, shape.batch, shape.kv_heads, shape.keys, shape.size) for _ in range(LAYERS)]
    makers = {"cuDNN bf16": partial(with_peer, prepare_baseline, 16)}
    makers |= {f"vea, {bits} bits": partial(with_cache, shape, bits) for bits in args.bits}
    makers |= {name: partial(with_peer, prepare, 8) for name, prepare in peers.PAGED_FP8.items()}
    contenders = {}
    for name, make in makers.items():
        try:
            contenders[name] = contender = make(q, layers)
        except NotImplementedError:
            continue
        if not contender.error <= contender.tolerance:
            sys.exit(f"{name} is wrong on {shape}: its error is {contender.error:.4f}")
    turns = {name: partial(each.timer.microseconds, args.seconds) for name, each in contenders.items()}
    times = {name: total / LAYERS for name, total in by_turns(turns, rounds=3).items()}
    speeds = {name: next(iter(times.values())) / time for name, time in times.items()}
    print(shape)
    for name, each in contenders.items():
        share = each.bytes / times[name] / bandwidth
        print(f"  {name:22} {times[name]:8.1f} us {speeds[name]:5.2f} x {share:4.0%}  error {each.error:.4f}")
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape",
        type=lambda text: Shape(*map(int, text.split(","))),
        action="append",
        help="BATCH,HEADS,KV_HEADS,KEYS[,SIZE[,QUERIES]]; by default, six shapes of a served model",
    )
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 8, 16], choices=[4, 8, 16])
    parser.add_argument("--seconds", type=float, default=0.1, help="of each turn")
    parser.add_argument(
        "--dry-run", action="store_true", help="a tiny shape on the CPU; its times mean nothing"
    )
    args = parser.parse_args()
    if not args.dry_run and not torch.cuda.is_available():
        sys.exit("decode.py needs a GPU, and a PyTorch built for CUDA; --dry-run needs neither")
    args.device = "cpu" if args.dry_run else "cuda"

    torch.manual_seed(0)
    bandwidth = copy_bandwidth(args.device)
    name = "CPU" if args.dry_run else torch.cuda.get_device_name()
    print(f"{name}: time of a step, speed over the first, share of a copy's {bandwidth / 1e6:.2f} TB/s")
    shapes = args.shape or ([Shape(2, 4, 2, 256, 32)] if args.dry_run else SHAPES)
    races = [race(shape, args, bandwidth) for shape in shapes]
    print("Geometric mean, and the worst shape")
    for name in dict.fromkeys(name for speeds in races for name in speeds):
        own = [speeds[name] for speeds in races if name in speeds]
        print(f"  {name:22} {statistics.geometric_mean(own):5.2f} {min(own):5.2f}")


if __name__ == "__main__":
    main()
