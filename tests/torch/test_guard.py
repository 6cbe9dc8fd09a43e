"""With no options, attention is right wherever PyTorch's own is."""

import random

import pytest
import torch
import vea_torch
from support import same_bits
from torch.nn.functional import scaled_dot_product_attention
from vea_torch import flash, sage
from vea_torch.dispatch import auto

GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]
BOUNDS = 0.07, 0.2, 0.2
MASKS = "none", "causal", "window", "lengths", "packed", "documents", "blocks", "key bias", "dense bias"
ALL_MASKS = *MASKS, "sparse", "strided", "narrow", "alibi bias"


class Truth:
    """FP64 attention, and the size of each of its channels."""

    def __init__(self, q, k, v, bias=0.0):
        q, k, v = (x.cpu().double() for x in (q, k, v))
        weights = (q @ k.mT * q.size(3) ** -0.5 + bias).softmax(3)
        self.out = weights @ v
        self.sizes = self.out.abs()

    def errors(self, out):
        """In the worst head, once its channels have one size: in total, in a row and in a channel."""
        units = self.sizes.mean(2, keepdim=True).clamp(min=1e-300)
        off, sizes = (out.cpu().double() - self.out).abs() / units, self.sizes / units
        return [float((off.sum(axes) / sizes.sum(axes).clamp(min=1e-300)).max()) for axes in ((2, 3), 3, 2)]

    def holds(self, out):
        return within_bounds(self.errors(out))


def draw_mask(kind, choose, tokens, dtype):
    """The keywords of `attention`; the same as one bias; and the keys that some rows do not see."""
    cut, index = choose.randint(20, tokens - 20), torch.arange(tokens)
    row, key = index[:, None], index[None, :]
    seen, keywords, low = torch.ones(tokens, tokens, dtype=torch.bool), {}, -torch.inf
    if kind == "causal":
        seen, keywords = key <= row, {"is_causal": True}
    elif kind == "window":
        seen, keywords = (key <= row) & (key >= row - 70), {"window": (70, 0)}
    elif kind == "lengths":
        seen, keywords = seen & (key < cut), {"kv_lens": [cut]}
    elif kind == "packed":
        offsets = [0, cut, tokens]
        seen, keywords = (row < cut) == (key < cut), {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    elif kind == "documents":
        seen = (row < cut) == (key < cut)
        keywords = {"attn_mask": seen}
    elif kind == "blocks":
        blocks = torch.arange(-(-tokens // 24))
        shown = (blocks[:, None] + blocks[None, :]) % 3 != 0
        seen, keywords = shown[row // 24, key // 24], {"block_mask": shown, "block_size": (24, 24)}
    elif kind == "sparse":
        seen = seen & torch.isin(
            key, torch.tensor(choose.sample(range(tokens), tokens // choose.choice([3, 8, 30])))
        )
        keywords = {"attn_mask": seen}
    elif kind == "strided":
        seen = (row - key) % choose.choice([2, 4, 16]) == 0
        keywords = {"attn_mask": seen}
    elif kind == "narrow":
        seen, keywords = (key <= row) & (key >= row - 7), {"window": (7, 0)}
    elif kind == "alibi bias":
        seen, low = key == row, -(row - key).abs() * 2 ** -choose.uniform(1, 8)
    elif kind != "none":
        low = choose.choice([-1e4, torch.finfo(dtype).min])
        seen = key < cut if kind == "key bias" else (key <= row) & (key < cut)
    bias = torch.where(seen, 0, low).to(dtype)
    return {"attn_mask": bias} if "bias" in kind else keywords, bias, slice(cut, tokens)


def scale_a_few(choose, tensors, hidden):
    """Scales some rows, some channels or the hidden tokens by orders of magnitude."""
    tensor, factor = choose.choice(tensors), 10 ** choose.uniform(-6, 6)
    rows, channels = (choose.sample(range(n), choose.choice([1, 3, n // 4])) for n in tensor.shape)
    tensor[choose.choice([(rows, slice(None)), (slice(None), channels), (hidden, slice(None))])] *= factor


def make_rows_alike(choose, tensors, hidden):
    """Flattens the attention of most rows, repeats a query, or adds a sink that lacks some channels of V."""
    (q, k, v), factor = tensors, 10 ** choose.uniform(-4, 0)
    rows, channels = (choose.sample(range(n), choose.choice([1, n // 4, n * 9 // 10, n])) for n in q.shape)
    form = choose.choice(["most rows", "each row", "each channel", "repeats", "sink", "scaled"])
    if form == "most rows":
        choose.choice([q, k])[rows] *= factor
    elif form in ("each row", "each channel"):
        tensor = choose.choice([q.T, k.T] if form == "each channel" else [q, k])
        tensor *= factor ** torch.tensor([[choose.random()] for _ in tensor])
    elif form == "repeats":
        q[rows] = q[0].clone()
    elif form == "sink":
        q[:, 0], k[:, 0], k[0] = q.size(1) ** 0.5, 0, 0
        k[0, 0], v[0, channels] = choose.uniform(4, 20), 0
    else:
        scale_a_few(choose, [v], hidden)


def share_weights(choose, tensors, hidden):
    """Makes the rows agree on a few heavy keys, or gives them few distinct weights."""
    q, k, v = tensors
    form = choose.choice(["heavy keys", "clusters", "common part", "low rank", "flat"])
    if form == "heavy keys":
        q *= 10 ** choose.uniform(-1.5, 0)
        q[:, 0], k[:, 0] = q.size(1) ** 0.5, 0
        k[choose.sample(range(len(k)), choose.choice([2, 3, 8])), 0] = choose.uniform(3, 12)
    elif form == "clusters":
        q.copy_(
            q[choose.choices(range(choose.choice([1, 2, 4, 8])), k=len(q))] + q * choose.choice([0, 0.1, 0.3])
        )
    elif form == "common part":
        q.copy_(q[0] * choose.uniform(0.5, 2.5) + q * 10 ** choose.uniform(-1.5, 0))
    elif form == "low rank":
        tensor, rank = choose.choice(tensors), choose.choice([1, 2, 4])
        tensor.copy_(tensor[:, :rank] @ tensor[-rank:] * rank**-0.5)
    else:
        q *= 10 ** choose.uniform(-1.5, 0)
    if choose.random() < 0.5:
        change_values(choose, k, v)


def change_values(choose, k, v):
    """Gives V offsets, heavy tails or a few large rows; makes it cancel; or repeats a few tokens."""
    form = choose.choice(["offsets", "tails", "large rows", "no mean", "values repeat", "tokens repeat"])
    if form == "offsets":
        v += v[0] * 10 ** choose.uniform(-1.5, 0.5)
    elif form == "tails":
        v /= v.roll(1, 0).abs().clamp(min=1e-3) ** choose.choice([0.3, 0.5, 1])
    elif form == "large rows":
        v[choose.sample(range(len(v)), choose.choice([2, 3, 8]))] *= 10 ** choose.uniform(0.5, 4)
    elif form == "no mean":
        v -= v.mean(0)
    else:
        tokens = choose.choices(range(choose.choice([2, 4, 10, 50])), k=len(v))
        for tensor in [v] if form == "values repeat" else [k, v]:
            tensor.copy_(tensor[tokens])


def draw(seed, change, masks):
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = choose.choice([torch.bfloat16, torch.float16, torch.float32])
    tokens, size = choose.randint(130, 300), choose.choice([64, 64, 128, 40])
    keywords, bias, hidden = draw_mask(masks[seed % len(masks)], choose, tokens, dtype)
    tensors = [torch.randn(tokens, size, generator=generator) for _ in "qkv"]
    for _ in range(choose.randint(1, 3)):
        change(choose, tensors, hidden)
    largest = torch.finfo(dtype).max
    return [x.clamp(-largest, largest).to(dtype)[None, None] for x in tensors], keywords, bias


def on(device, keywords):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in keywords.items()}


def errors_where_pytorch_holds(qkv, keywords, bias, device):
    """None if PyTorch's own kernel is past the bounds."""
    truth = Truth(*qkv, bias.double().masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf))
    if not truth.holds(scaled_dot_product_attention(*qkv, bias)):
        return None
    return truth.errors(vea_torch.attention(*(x.to(device) for x in qkv), **on(device, keywords)))


def within_bounds(errors):
    return all(error <= bound for error, bound in zip(errors, BOUNDS, strict=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("change", "masks", "count"),
    [
        (scale_a_few, MASKS, 360),
        (make_rows_alike, MASKS, 180),
        (make_rows_alike, ALL_MASKS, 260),
        (share_weights, ALL_MASKS, 260),
    ],
)
def test_seeded_problems_are_within_the_bounds(change, masks, count, device):
    found = {seed: errors_where_pytorch_holds(*draw(seed, change, masks), device) for seed in range(count)}
    judged = {seed: errors for seed, errors in found.items() if errors}
    assert {seed: errors for seed, errors in judged.items() if not within_bounds(errors)} == {}
    assert len(judged) > 0.8 * count


@pytest.mark.parametrize("device", DEVICES)
def test_few_rows_over_many_keys_are_within_the_bounds(device):
    for seed in range(40):
        choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        rows, keys = choose.choice([1, 2, 5, 15, 16, 24, 65]), choose.randint(300, 1500)
        q, k, v = (torch.randn(n, 64, generator=generator) for n in (2 * rows, keys, keys))
        if seed % 2:
            share_weights(choose, [q, k, v], None)
        q, k, v = (x.half().view(1, -1, n, 64) for x, n in ((q, rows), (k, keys), (v, keys)))
        truth = Truth(q, k, v)
        out = vea_torch.attention(*(x.to(device) for x in (q, k, v)), enable_gqa=True, splits=1 + seed % 3)
        assert truth.holds(out) or not truth.holds(scaled_dot_product_attention(q, k, v, enable_gqa=True)), (
            seed
        )


@pytest.mark.parametrize("device", DEVICES)
def test_alike_rows_over_tokens_that_repeat_as_in_a_text_are_within_the_bounds(device):
    for seed in range(8):
        generator = torch.Generator().manual_seed(seed)
        q, k, v = (torch.randn(n, 64, generator=generator) for n in (64, 3000, 3000))
        tokens = torch.multinomial(1 / torch.arange(1.0, 3001), 3000, True, generator=generator)
        qkv = [x.bfloat16()[None, None] for x in (q[0] + 0.3 * q, k[tokens], v[tokens])]
        assert Truth(*qkv).holds(vea_torch.attention(*(x.to(device) for x in qkv))), seed


@pytest.mark.parametrize("device", DEVICES)
def test_later_tokens_cannot_spoil_earlier_rows(device):
    for seed in range(40):
        choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        qkv = torch.randn(3, 1, 1, 300, 64, generator=generator).bfloat16()
        cut = choose.randint(16, 290)
        truth = Truth(*qkv[..., :cut, :], torch.full((cut, cut), -torch.inf).triu(1))
        for later in qkv[..., cut:, :]:
            later *= choose.choice([1, 10 ** choose.uniform(-6, 6)])
            later += choose.choice([0, 0, 10 ** choose.uniform(0, 6)])
            later[0, 0, choose.randrange(300 - cut)] *= choose.choice([1, 1, 1, torch.inf, torch.nan])
        assert truth.holds(vea_torch.attention(*qkv.to(device), is_causal=True)[:, :, :cut]), seed


def large_logits(device="cpu"):
    """In which INT8 is far off: one channel is large in Q and the same in all keys."""
    q, k, v = (torch.randn(1, 2, 200, 64, dtype=torch.bfloat16, device=device) for _ in "qkv")
    q[:, 0, :, 0], k[:, 0, :, 0] = 1000, 0
    return q, k, v


def by_row(function):
    return lambda *qkv: function(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def swapped(*qkv):
    with vea_torch.swap("hopper" if qkv[0].is_cuda else None):  # or a GPU leaves so small a call to PyTorch
        return scaled_dot_product_attention(*qkv)


def kept(q, k, v):
    return vea_torch.KeptKV(k, v, variant="hopper" if q.is_cuda else None).attention(q)  # as above


ENTRY_POINTS = {
    "swap": swapped,
    "flash": by_row(flash.flash_attn_func),
    "sage": sage.sageattn,
    "kept": kept,
    "compiled": torch.compile(vea_torch.attention, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_every_entry_point_has_the_one_default(name, device):
    qkv = large_logits(device)
    truth = Truth(*qkv)
    out = ENTRY_POINTS[name](*qkv)
    assert truth.holds(out) and same_bits(out, vea_torch.attention(*qkv))
    assert not truth.holds(vea_torch.attention(*qkv, quantizer=vea_torch.Quantizer(guard=False)))


@pytest.mark.parametrize("device", DEVICES)
def test_precision_gives_the_shares(device):
    qkv = large_logits(device)
    assert vea_torch.precision(*qkv) == (0.5, 0.5, 0)
    assert vea_torch.precision(*qkv, quantizer=vea_torch.Quantizer(guard=False)).int8 == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("q_factor", [1, 0.45, 0.3])  # the lesser ones are near the guard's limits
def test_bits_depend_neither_on_the_batch_nor_on_the_kind_of_mask(q_factor, device):
    alone = large_logits(device)
    alone[0].mul_(q_factor)
    both = [torch.cat([x, 100 * x.flip(2)]) for x in alone]
    seen = torch.ones(2, 1, 200, 200, dtype=torch.bool, device=device).tril()
    seen[1, :, :, -1] = False
    lowest = torch.where(seen, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    want = vea_torch.attention(*alone, is_causal=True, splits=1)
    for keywords in ({"is_causal": True}, {"attn_mask": seen}, {"attn_mask": lowest}):
        assert same_bits(vea_torch.attention(*both, splits=1, **keywords)[:1], want)


def test_a_gpu_that_cannot_run_the_default_leaves_the_call_to_pytorch(monkeypatch):
    monkeypatch.setattr(auto, "missing_default", lambda q: "it runs on sm_90")
    qkv, before = large_logits(), vea_torch.auto_report.reasons["it runs on sm_90"]
    for _ in range(2):
        assert same_bits(
            vea_torch.attention(*qkv, scale=0.11), scaled_dot_product_attention(*qkv, scale=0.11)
        )
    assert vea_torch.auto_report.reasons["it runs on sm_90"] == before + 2
    with pytest.warns(UserWarning, match="took no part"), vea_torch.swap() as report:
        scaled_dot_product_attention(*qkv)
    assert (report.to_vea, report.reasons) == (0, {"it runs on sm_90": 1})


def test_no_plan_turns_the_guard_off():
    def plan(version, **options):
        layer = {"name": "layers.0", "variant": "hopper", "options": options}
        return {"format": "vea-plan", "version": version, "layers": [layer]}

    qkv = large_logits()
    with vea_torch.swap(plan=plan(1)):
        out = scaled_dot_product_attention(*qkv)
    assert Truth(*qkv).holds(out)
    with pytest.raises(ValueError, match="turns the guard off"), vea_torch.swap(plan=plan(2, guard=False)):
        pass
