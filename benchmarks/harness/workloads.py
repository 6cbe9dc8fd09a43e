"""The problems that are timed."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

CHECKED_ROWS = 192
LENGTHS = (1024, 4096, 8192, 16384)


class Workload(NamedTuple):
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_dim: int = 128
    causal: bool = False  # aligned at the bottom right
    pattern: str | None = None  # one of PATTERNS

    @property
    def shape(self) -> str:
        sizes = f"{self.batch},{self.heads}/{self.kv_heads},{self.queries}x{self.keys},{self.head_dim}"
        return sizes + ",causal" * self.causal

    def shrunk(self, length: int) -> "Workload":
        """With a few heads and at most so many rows, for the CPU."""
        group, factor = self.heads // self.kv_heads, max(1, max(self.queries, self.keys) // length)
        queries, keys = (max(min(size, 8), size // factor) for size in (self.queries, self.keys))
        return self._replace(batch=1, heads=group, kv_heads=1, queries=queries, keys=keys)


def grid(batch: int, heads: int, head_dim: int, lengths: list[int]) -> list[Workload]:
    def name(causal: bool, length: int) -> str:
        return "grid-" + "c" * causal + (f"{length // 1024}k" if length % 1024 == 0 else str(length))

    return [
        Workload(name(causal, length), batch, heads, heads, length, length, head_dim, causal)
        for causal in (False, True)
        for length in lengths
    ]


MODELS = [
    Workload("image-4.6k", 1, 24, 24, 4608, 4608),
    Workload("video-33k", 1, 12, 12, 32760, 32760),
    Workload("cross-33kx512", 1, 12, 12, 32760, 512),
    Workload("prefill-512", 1, 32, 8, 512, 512, causal=True),
    Workload("prefill-2k", 1, 32, 8, 2048, 2048, causal=True),
    Workload("prefill-8k", 1, 32, 8, 8192, 8192, causal=True),
    Workload("chunk-512x32k", 1, 32, 8, 512, 32768, causal=True),
    Workload("decode-1x32k", 1, 32, 8, 1, 32768),
    Workload("decode-32x8k", 32, 32, 8, 1, 8192),
    Workload("vit-197", 64, 12, 12, 197, 197, 64),
    Workload("size64-4k", 2, 24, 24, 4096, 4096, 64),
    Workload("size72-4k", 2, 16, 16, 4096, 4096, 72),
    Workload("size256-8k", 1, 16, 8, 8192, 8192, 256, causal=True),
]

DENSE = Workload("dense-32k", 1, 8, 8, 32768, 32768)
PATTERNS = ("window", "packed", "blocks", "padding", "padding-10000", "softcap", "sinks", "bias")


def groups(the_grid: list[Workload]) -> dict[str, list[Workload]]:
    return {
        "grid": the_grid,
        "models": MODELS,
        "patterns": [DENSE, *(DENSE._replace(name=f"{name}-32k", pattern=name) for name in PATTERNS)],
    }


def choose(words: list[str], known: dict[str, list[Workload]]) -> list[Workload]:
    """Each word is a group, the start of a name, or a shape such as 1,32/8,512x4096,128,causal."""
    chosen: list[Workload] = []
    for word in words:
        number = r"([1-9]\d{0,7})"
        if shape := re.fullmatch(rf"{number},{number}/{number},{number}x{number},{number}(,causal)?", word):
            batch, heads, kv_heads, queries, keys, head_dim = map(int, shape.groups()[:6])
            found = [Workload(word, batch, heads, kv_heads, queries, keys, head_dim, bool(shape[7]))]
        else:
            found = known.get(word) or [
                x for group in known.values() for x in group if x.name.startswith(word)
            ]
        if not found:
            raise ValueError(f"{word!r} is no shape, no workload and none of the groups {', '.join(known)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _keywords(work: Workload, device: torch.device) -> dict[str, Any]:
    """Those of vea_torch.attention that make the workload's pattern."""
    length, key = work.keys, torch.arange(work.keys, device=device)
    if work.pattern == "window":
        return {"window": (length // 8 - 1, 0)}
    if work.pattern == "packed":
        starts = torch.tensor([0, 1, 9, 11, 18, 21, 27, 32], device=device) * length // 32
        return {"cu_seqlens_q": starts.int(), "cu_seqlens_k": starts.int()}
    if work.pattern == "blocks":  # a quarter of the tiles, which runs of six row blocks share
        row_blocks, key_blocks = -(-work.queries // 64), -(-length // 128)
        ranks = torch.rand(work.heads, -(-row_blocks // 6), key_blocks, device=device).argsort(-1)
        kept = (ranks < max(1, key_blocks // 4)).repeat_interleave(6, 1)[None, :, :row_blocks]
        return {"block_mask": kept.contiguous()}
    if work.pattern in ("padding", "padding-10000"):
        seen = (key >= length // 100)[None, None, None]
        return {"attn_mask": seen if work.pattern == "padding" else (~seen).bfloat16() * -10000}
    if work.pattern == "softcap":
        return {"softcap": 30.0}
    if work.pattern == "sinks":
        return {"sinks": torch.randn(work.heads, device=device)}
    if work.pattern == "bias":
        return {"attn_mask": torch.randn(1, 1, work.queries, length, device=device, dtype=torch.bfloat16)}
    return {}


class Case:
    """A workload's N(0,1) tensors in bf16, and FP64 attention of some rows of its first and last heads."""

    def __init__(self, work: Workload, device: torch.device, q_factor: float = 1) -> None:
        def normal(heads: int, rows: int) -> Tensor:
            return torch.randn(work.batch, heads, rows, work.head_dim, dtype=torch.bfloat16, device=device)

        self.work, self.keywords = work, _keywords(work, device)
        self.q = normal(work.heads, work.queries) * q_factor
        self.k, self.v = normal(work.kv_heads, work.keys), normal(work.kv_heads, work.keys)
        count = min(CHECKED_ROWS, work.queries)
        self._rows = torch.linspace(0, work.queries - 1, count, dtype=torch.float64).long().to(device)
        # With few queries, more heads are needed for a steady figure.
        spread = torch.linspace(0, work.batch * work.heads - 1, max(2, min(32, CHECKED_ROWS // count)))
        self._heads = [divmod(index, work.heads) for index in sorted(set(spread.long().tolist()))]
        self._truth = torch.stack([self._exact(batch, head) for batch, head in self._heads])

    def _exact(self, batch: int, head: int) -> Tensor:
        work, given, rows = self.work, self.keywords, self._rows
        kv_head, key = head * work.kv_heads // work.heads, torch.arange(work.keys, device=rows.device)
        k, v = self.k[batch, kv_head].double(), self.v[batch, kv_head].double()
        logits = self.q[batch, head, rows].double() @ k.T / work.head_dim**0.5
        ahead = key - (rows[:, None] + work.keys - work.queries)
        seen = ahead <= (0 if work.causal or "window" in given else work.keys + work.queries)
        if "window" in given:
            seen &= ahead >= -given["window"][0]
        if "cu_seqlens_k" in given:
            sequence = (key[:, None] >= given["cu_seqlens_k"]).sum(1)
            seen &= sequence[rows, None] == sequence
        if "block_mask" in given:
            seen &= given["block_mask"][0, head][rows // 64][:, key // 128]
        if "softcap" in given:
            logits = given["softcap"] * (logits / given["softcap"]).tanh()
        if "attn_mask" in given:
            mask = given["attn_mask"][0, 0].expand(work.queries, -1)[rows]
            logits += mask.double().log() if mask.dtype == torch.bool else mask
        logits.masked_fill_(~seen, -torch.inf)
        total = logits.logsumexp(1, keepdim=True)
        if "sinks" in given:
            total = total.logaddexp(given["sinks"][head].double())
        out: Tensor = (logits - total).exp().nan_to_num() @ v
        return out

    def error(self, out: Tensor) -> float:
        """Rel-L1 on the checked rows, and NaN if any value at all is not finite."""
        if out.shape != self.q.shape or not bool(out.isfinite().all()):
            return float("nan")
        got = torch.stack([out[batch, head, self._rows] for batch, head in self._heads]).double()
        return float((got - self._truth).abs().sum() / self._truth.abs().sum())
