"""KVCache on the CPU model. test_kv_cache_gpu.py holds the GPU to the same bits."""

import copy
import pickle
import random

import pytest
import torch
from caches import (
    PAGE,
    RECENT,
    drawn_settings,
    drawn_steps,
    exact_attention,
    filled,
    new_tokens,
    same_contents,
    tokens,
)
from safetensors.torch import load_file
from support import ROOT, rel_l1, same_bits
from vea_torch import KVCache, UnsupportedError

BOUND = 0.006  # from FP64 attention over values()
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def error_over_values(cache, q, **options):
    want, _ = exact_attention(q, *cache.values(), cache.lengths, **options)
    return rel_l1(cache.attention(q, **options), want)


# ---- Attention ----


@pytest.mark.parametrize("seed", range(40))
def test_attention_is_that_of_fp64_over_the_values(seed):
    settings = drawn_settings(seed)
    cache = KVCache(**settings)
    for method, arguments, keywords in drawn_steps(seed, cache):
        before, old_lengths = cache.values(), cache.lengths
        got = getattr(cache, method)(*arguments, **keywords)
        if method != "attention":
            continue
        q, *fresh = arguments
        values = cache.values()
        if q.size(2) > RECENT:  # it reads full pages as they are now, and other tokens as they came
            held = old_lengths.view(-1, 1, 1, 1)
            key = torch.arange(values[0].size(2)).view(-1, 1)
            is_coded = key < torch.minimum(held, cache.lengths.view_as(held) - RECENT) // PAGE * PAGE
            if settings["window"] is not None and settings["bits"] != 16:
                continue  # values() no longer shows those pages
            values = [x.clone() for x in values]
            for now, old, new in zip(values, before, fresh, strict=True):
                for b, (start, end) in enumerate(zip(old_lengths, cache.lengths, strict=True)):
                    as_coded = is_coded[b, :, :start] & (settings["window"] is None)
                    now[b, :, :start] = torch.where(as_coded, now[b, :, :start], old[b, :, :start])
                    now[b, :, start:end] = new[b, :, : end - start]
        options = {name: keywords.get(name) for name in ("lens", "scale", "softcap", "sinks")}
        want, lse = exact_attention(q, *values, cache.lengths, window=settings["window"], **options)
        assert rel_l1(got[0], want) < BOUND if want.any() else not got[0].any()
        torch.testing.assert_close(got[1].double(), lse, atol=2e-3, rtol=0)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_128k_keys_in_one_part(bits):
    cache = KVCache(1, 1, 32, 2**17, bits=bits)
    k, v = new_tokens(cache, 2**17)
    cache.append(k, v)
    q = tokens(cache, 1, 2)
    want, _ = exact_attention(q, *cache.values(), cache.lengths)
    assert rel_l1(cache.attention(q, splits=1), want) < BOUND


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("size", [1e-20, 1e6, 1e30])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_values_past_the_range_of_f16(bits, size, dtype):
    cache = KVCache(1, 1, 64, 600, bits=bits, dtype=dtype)
    cache.append(*(x * size for x in new_tokens(cache, 600)))
    assert error_over_values(cache, tokens(cache, 2, 4) / size) < BOUND


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_hard_heads_of_a_real_model(bits, dtype):
    recording = load_file(ROOT / "experiments/data/pythia-160m.safetensors")
    for layer in (name.removesuffix(".q") for name in recording if name.endswith(".q")):
        q, k, v = (recording[f"{layer}.{role}"].to(dtype) for role in "qkv")
        cache = KVCache(*k.shape[:2], k.size(3), k.size(2), bits=bits, dtype=dtype)
        cache.append(k, v)
        assert error_over_values(cache, q[:, :, -RECENT:]) < BOUND, layer


def test_a_step_has_the_bits_of_an_append_and_then_attention():
    cache = filled(180)
    other = cache.converted()
    for n in (1, 5, 7, 64, 64):
        q, k, v = tokens(cache, n, 8), *new_tokens(cache, n)
        other.append(k, v)
        assert same_bits(cache.attention(q, k, v), other.attention(q))


def test_with_splits_a_sequence_has_the_same_bits_in_any_batch():
    cache = KVCache(3, 2, 64, 1000, bits=4)
    cache.append(*new_tokens(cache, 900), lens=[900, 500, 3])
    q = tokens(cache, 1, 8)
    for splits in (1, 20):
        alone = cache.converted(indices=[1]).attention(q[1:2], splits=splits)
        assert same_bits(cache.attention(q, splits=splits)[1:2], alone)


def test_strided_tensors_and_rows_that_do_not_count():
    cache, other = KVCache(2, 2, 64, 400, bits=4), KVCache(2, 2, 64, 400, bits=4)
    q, k, v = torch.randn(2, 300, 3, 2, 65).bfloat16()[..., 1:].permute(2, 0, 3, 1, 4)
    clean = [x.contiguous() for x in (q, k, v)]
    for x in (q, k, v):
        x[1, :, 200:] = torch.nan
    out = cache.attention(q, k, v, lens=[300, 200])
    assert same_bits(out, other.attention(*clean, lens=[300, 200])) and not out[1, :, 200:].any()
    assert same_contents(cache, other)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("bits", [4, 16])
def test_a_nan_spoils_its_own_head_alone(side, bits):
    cache = KVCache(2, 2, 32, 400, bits=bits)
    fresh = new_tokens(cache, 400)
    fresh[side][0, 1, 77, 3] = torch.nan
    cache.append(*fresh)
    spoiled = cache.attention(tokens(cache, 1)).isnan().any(-1).squeeze(-1)
    assert spoiled.tolist() == [[False, True], [False, False]]


# ---- What it holds ----


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_the_first_and_newest_tokens_are_exact_and_others_within_half_a_step(dtype, bits):
    cache = KVCache(1, 2, 64, 1000, bits=bits, dtype=dtype)
    fresh = new_tokens(cache, 3 * PAGE + RECENT)
    fresh[0][:, :, 0] *= 1000  # a sink must not coarsen its page
    cache.append(*fresh)
    for held, given in zip(cache.values(), fresh, strict=True):
        error = (held - given.float()).abs()
        assert not error[:, :, 0].any() and not error[:, :, -RECENT:].any()
        assert error.max() <= {4: 0.3, 8: 0.02, 16: 1e-4 if dtype == torch.float32 else 0}[bits]
        assert error.any() or bits == 16


def holding(settings, sequences):
    """A new cache with these lists of tokens, each appended at once."""
    cache = KVCache(**settings | {"total_tokens": None})
    k, v = (x.fill_(torch.nan) for x in new_tokens(cache, max(len(each) for each in sequences)))
    for b, sequence in enumerate(sequences):
        for side, x in enumerate((k, v) if sequence else ()):
            x[b, :, : len(sequence)] = torch.stack([token[side] for token in sequence], 1)
    cache.append(k, v, lens=[len(each) for each in sequences])
    return cache


@pytest.mark.parametrize("seed", range(25))
def test_what_it_holds_depends_on_its_tokens_alone(seed):
    rng = random.Random(seed)
    settings = drawn_settings(seed) | {"batch": 3, "head_dim": 8, "v_dim": 8, "max_tokens": 4000}
    total_tokens = rng.choice([None, 3 * 4 * PAGE + 3])
    cache, lists = KVCache(**settings, total_tokens=total_tokens), [[], [], []]
    for _ in range(40):
        kind, before = rng.choice(["append", "append", "draft", "free", "reorder"]), cache.converted()
        try:
            if kind == "reorder":
                indices = [rng.randrange(3) for _ in lists]
                cache.reorder(indices)
                lists = [list(lists[i]) for i in indices]
            elif kind == "free":
                freed = rng.randrange(3)
                cache.crop([0 if b == freed else len(each) for b, each in enumerate(lists)])
                lists[freed] = []
            else:
                n = rng.choice([1, 9, RECENT] if kind == "draft" else [1, 63, PAGE, 200])
                k, v = new_tokens(cache, n)
                lens = kept = [rng.randint(0, n) for _ in lists]
                if kind == "draft":
                    lens = [n] * 3
                    for b, count in enumerate(kept):
                        k[b, :, count:], v[b, :, count:] = 1e4, torch.nan
                cache.append(k, v, lens)
                for b, count in enumerate(kept):
                    lists[b] += zip(k[b].unbind(1)[:count], v[b].unbind(1), strict=False)
                cache.crop([len(each) for each in lists])
        except ValueError as refusal:
            assert "pool" in str(refusal) and same_contents(cache, before)
        assert same_contents(cache, holding(settings, lists))
    cache.crop(0)
    cache.append(*new_tokens(cache, total_tokens // 3 if total_tokens else 4000))  # so no page was lost


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 100, 128, 300, 447, 520])
def test_a_deep_crop_keeps_the_values_last_read_and_leaves_copies_alone(dtype, length):
    cache = filled(600, dtype=dtype)
    cache.reorder([0, 0])
    before = cache.values()
    cache.crop([length, 600])
    for now, old in zip(cache.values(), before, strict=True):
        recent = max(length - RECENT, 0) // PAGE * PAGE  # from here on they are rounded to the dtype
        assert same_bits(now[0, :, :recent], old[0, :, :recent])
        assert same_bits(now[0, :, recent:length], old[0, :, recent:length].to(dtype).float())
    cache.append(*new_tokens(cache, 300), lens=[300, 0])
    assert all(same_bits(now[1, :, :600], old[1]) for now, old in zip(cache.values(), before, strict=True))
    assert error_over_values(cache, tokens(cache, 1)) < BOUND


def test_copies_share_their_pages():
    cache = KVCache(4, 1, 8, 4000, bits=4, total_tokens=3000)
    cache.append(*new_tokens(cache, 2000), lens=[2000, 0, 0, 0])
    cache.reorder([0, 0, 0, 0])
    cache.append(*new_tokens(cache, 40))
    assert cache.lengths.tolist() == [2040] * 4


def test_a_window_gives_pages_back():
    cache = KVCache(1, 1, 8, 10**6, bits=4, window=200)
    assert cache.nbytes < 150_000
    for n in (5000, 1, 300, 64):
        cache.append(*new_tokens(cache, n))
        q = tokens(cache, RECENT)
        want, _ = exact_attention(q, *cache.values(), cache.lengths, window=200)
        assert rel_l1(cache.attention(q), want) < BOUND


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
def test_4_bits_take_under_30_percent_of_bf16(head_dim):
    assert KVCache(2, 8, head_dim, 32768, bits=4).nbytes <= 0.3 * (2 * 8 * 32768 * head_dim * 2 * 2)


def test_converting_grows_recodes_and_selects():
    wide = KVCache(2, 2, 32, 700, bits=16)
    k, v = new_tokens(wide, 700)
    wide.append(k, v, lens=[700, 300])
    direct = KVCache(2, 2, 32, 700, bits=(8, 4))
    direct.append(k, v, lens=[700, 300])
    assert same_contents(wide.converted(bits=(8, 4)), direct) and same_contents(copy.deepcopy(direct), direct)
    assert same_bits(direct.converted(bits=8).values()[0], direct.values()[0])
    for indices in ([1], [1, 0, 1, 1, 0]):
        grown = direct.converted(max_tokens=2000, indices=indices)
        more = new_tokens(grown, 900)
        grown.append(*more)
        for b, index in enumerate(indices):
            alone, length = KVCache(1, 2, 32, 2000, bits=(8, 4)), int(direct.lengths[index])
            alone.append(
                *(torch.cat([x[index, :, :length], y[b]], 1)[None] for x, y in zip((k, v), more, strict=True))
            )
            assert same_contents(grown.converted(indices=[b]), alone)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_step(backend):
    step = torch.compile(lambda cache, *inputs: cache.attention(*inputs), fullgraph=True, backend=backend)
    cache = filled(126, max_tokens=130)
    eager = cache.converted()
    for _ in range(4):
        inputs = tokens(cache, 1, 4), *new_tokens(cache, 1)
        assert same_bits(step(cache, *inputs), eager.attention(*inputs))
    for refused in (step, KVCache.attention):
        with pytest.raises(ValueError, match="max_tokens"):
            refused(cache, *inputs)


# ---- What has gone wrong in other caches. tests/cache/engine_spec.lua tries a caller's table. ----


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_earlier_owners_values_leave_no_trace(dtype):
    used, clean = (KVCache(1, 1, 32, 600, bits=4, dtype=dtype) for _ in range(2))
    used.append(*(x.fill_(torch.nan) for x in new_tokens(used, 600)))
    used.crop(0)
    for n in (1, 127, 1, 63, 64, 1):
        step = tokens(used, n), *new_tokens(used, n)
        assert same_bits(used.attention(*step), clean.attention(*step))


def test_an_empty_sequence_gives_zeros():
    cache = KVCache(2, 1, 32, bits=4)
    cache.append(*new_tokens(cache, 5), lens=[0, 5])
    out, lse = cache.attention(tokens(cache, 1), return_lse=True)
    assert not out[0].any() and lse[0].item() == -torch.inf and out[1].all()


@pytest.mark.parametrize(
    ("limit", "cause"), [({"max_tokens": 300}, "max_tokens, 300"), ({"total_tokens": 400}, "pool")]
)
def test_an_append_that_does_not_fit_changes_nothing(limit, cause):
    cache = filled(200, **{"max_tokens": 1000} | limit)
    before, fresh = cache.converted(), new_tokens(cache, 400)
    with pytest.raises(ValueError, match=cause):
        cache.append(*fresh, lens=[1, 400])
    with pytest.raises(ValueError, match=cause):
        cache.attention(tokens(cache, 400), *fresh)
    assert same_contents(cache, before)
    cache.append(*new_tokens(cache, 1))


def test_later_larger_values_never_clip():
    cache = filled(300, 1, 1, 32, bits=8, max_tokens=1000)
    fresh = [x * 1e4 for x in new_tokens(cache, 500)]
    cache.append(*fresh)
    assert all(rel_l1(held[:, :, 300:], x) < 0.01 for held, x in zip(cache.values(), fresh, strict=True))


def test_a_rollback_behind_a_window_is_exact_or_refused():
    cache = filled(1000, window=100, bits=16)
    before = cache.converted()
    cache.append(*new_tokens(cache, RECENT))
    cache.crop(1000)
    with pytest.raises(ValueError, match="window of 100 has given back"):
        cache.crop(500)
    with pytest.raises(ValueError, match="window of 100 has given back"):
        cache.attention(tokens(cache, 500))
    assert same_contents(cache, before)


# ---- Wrong calls ----


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bits": 5}, "bits must be 4, 8 or 16"),
        ({"bits": (4, 8, 16)}, "bits must be"),
        ({"head_dim": 257}, "head_dim must be from 1 to 256"),
        ({"batch": 0}, "batch must be"),
        ({"max_tokens": 2**30}, "max_tokens must be"),
        ({"total_tokens": 0}, "total_tokens must be"),
        ({"window": -1}, "window must be"),
        ({"dtype": torch.float64}, "dtype must be"),
    ],
)
def test_wrong_settings(options, cause):
    with pytest.raises(ValueError, match=cause):
        KVCache(**{"batch": 1, "kv_heads": 1, "head_dim": 8, "bits": 4} | options)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c, q, k: c.append(k.float(), k.float()), "bf16"),
        (lambda c, q, k: c.append(k[:1], k[:1]), r"\[2, 2, 3, 64\]"),
        (lambda c, q, k: c.append(k, k, lens=[1, 4]), r"lens\[1\]"),
        (lambda c, q, k: c.append(k, k, lens=[1, -(2**40)]), r"lens\[1\]"),
        (lambda c, q, k: c.append(k, k, lens=[1.5, 1]), "whole numbers"),
        (lambda c, q, k: c.attention(q, lens=[4, 1]), r"lens\[0\]"),
        (lambda c, q, k: c.attention(q, k), "together"),
        (lambda c, q, k: c.append(k[:, :, :0], k), "same number of tokens"),
        (lambda c, q, k: c.attention(q[:, :, :0], k, k), "same number of tokens"),
        (lambda c, q, k: c.attention(q, k, k, scale="1"), "scale must be a number"),
        (lambda c, q, k: c.attention(q[:, :3], k, k), "no multiple"),
        (lambda c, q, k: c.attention(q, k, k, scale=-1.0), "scale"),
        (lambda c, q, k: c.attention(q, k, k, softcap=-1.0), "softcap"),
        (lambda c, q, k: c.attention(q, k, k, splits=257), "splits"),
        (lambda c, q, k: c.attention(q, k, k, sinks=torch.zeros(3)), "sinks"),
        (lambda c, q, k: c.crop([5, 11]), "crop sequence 1"),
        (lambda c, q, k: c.reorder([0, 2]), r"indices\[1\]"),
        (lambda c, q, k: c.reorder([0]), "one for each"),
        (lambda c, q, k: c.converted(max_tokens=5), "cannot shrink"),
    ],
)
def test_a_wrong_call_names_its_cause_and_changes_nothing(call, cause):
    cache = filled(10)
    before = cache.converted()
    with pytest.raises(ValueError, match=cause):
        call(cache, tokens(cache, 3, 4), tokens(cache, 3))
    assert same_contents(cache, before)


@pytest.mark.parametrize("name", ["scale", "softcap"])
def test_an_option_in_a_tensor_is_read_at_each_call(name):
    cache, number = filled(10), torch.tensor(0.25)
    q = tokens(cache, 1)
    cache.attention(q, **{name: number})
    assert same_bits(cache.attention(q, **{name: number.mul_(2)}), cache.attention(q, **{name: 0.5}))


def test_pickling_is_refused_with_the_way_to_save():
    with pytest.raises(TypeError, match="save its values"):
        pickle.dumps(filled(10))


def test_gradients_are_refused():
    cache = filled(10)
    with torch.enable_grad(), pytest.raises(UnsupportedError, match="gradients"):
        cache.attention(tokens(cache, 1).requires_grad_())
