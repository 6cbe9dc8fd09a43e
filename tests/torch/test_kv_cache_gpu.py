"""What only a GPU can show of KVCache: the model's bits, CUDA graphs, and pools past 2^31 bytes."""

import os

import pytest
import torch
from caches import drawn_settings, drawn_steps, exact_attention, filled, new_tokens, same_contents, tokens
from support import rel_l1, same_bits
from vea_torch import KVCache

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(x):
    return x.cuda() if isinstance(x, torch.Tensor) else x


def needs_the_modelled_gpu():
    properties = torch.cuda.get_device_properties()
    if properties.major != 9 or properties.multi_processor_count != 132:
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("seed", range(int(os.environ.get("VEA_SEEDS", "60"))))
def test_the_gpu_gives_the_models_bits(seed):
    needs_the_modelled_gpu()
    settings = drawn_settings(seed)
    model, gpu = KVCache(**settings), KVCache(**settings, device="cuda")
    for method, arguments, keywords in drawn_steps(seed, model):
        want = getattr(model, method)(*arguments, **keywords)
        got = getattr(gpu, method)(*map(on_gpu, arguments), **keywords)
        assert same_contents(gpu, model), (settings, method)
        if method == "attention":
            assert same_bits(got[0], want[0]), (settings, keywords, rel_l1(got[0].cpu(), want[0]))
            torch.testing.assert_close(got[1].cpu(), want[1], rtol=1e-6, atol=1e-6)
    assert same_contents(gpu.converted(bits=(8, 16)), model.converted(bits=(8, 16)))


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("size", [1e-30, 1e6, 1e30])
def test_the_gpu_gives_the_models_bits_at_extreme_sizes(bits, size):
    needs_the_modelled_gpu()
    caches = [KVCache(1, 2, 64, 1000, bits=bits, device=device) for device in ("cpu", "cuda")]
    q, k, v = tokens(caches[0], 2, 8) * 8 / size, *(x * size for x in new_tokens(caches[0], 700))
    for cache in caches:
        cache.append(k.to(cache.device), v.to(cache.device))
    assert same_bits(caches[0].attention(q), caches[1].attention(q.cuda()))


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


@pytest.mark.parametrize("window", [None, 100])
def test_one_graph_serves_every_step_across_page_ends(window):
    cache = filled(100, 3, 2, 128, max_tokens=1000, window=window, device="cuda")
    eager = cache.converted()
    q, k, v, lens = (
        tokens(cache, 2, 8),
        *new_tokens(cache, 2),
        torch.zeros(3, dtype=torch.int32, device="cuda"),
    )
    graph, out = captured(lambda: cache.attention(q, k, v, lens))
    for _ in range(300):
        q.normal_(), k.normal_(), v.normal_(), lens.random_(3)
        graph.replay()
        assert same_bits(out, eager.attention(q, k, v, lens))
    assert same_contents(cache, eager)


@pytest.mark.parametrize(
    ("limit", "cause"), [({"max_tokens": 256}, "max_tokens"), ({"total_tokens": 256}, "pool")]
)
def test_in_a_graph_what_does_not_fit_gives_nan_and_the_next_call_says_why(limit, cause):
    cache = KVCache(2, 2, 64, **{"max_tokens": 1000} | limit, bits=4, device="cuda")
    cache.append(*new_tokens(cache, 256), lens=[256, 10])
    before, step = cache.values()[0], (tokens(cache, 1, 4), *new_tokens(cache, 1))
    graph, out = captured(lambda: cache.attention(*step))
    graph.replay()
    assert out[0].isnan().all() and out[1].isfinite().all()
    assert cache.lengths.tolist() == [256, 11]
    with pytest.raises(ValueError, match=cause):
        cache.attention(step[0])
    assert same_bits(cache.values()[0][0], before[0])


def test_a_graph_holds_crops_and_reorders():
    cache = filled(300, device="cuda")
    eager, drafts, order = cache.converted(), new_tokens(cache, 8), torch.tensor([1, 1], device="cuda")

    def draft(cache):
        cache.append(*drafts)
        cache.crop(cache.lengths - 3)
        cache.reorder(order)

    graph, _ = captured(lambda: draft(cache))
    for _ in range(40):
        graph.replay(), draft(eager)
    assert same_contents(cache, eager)


def test_a_compiled_step_runs_in_the_compilers_graph():
    step = torch.compile(
        lambda cache, q, k, v: 2 * cache.attention(q, k, v), fullgraph=True, mode="reduce-overhead"
    )
    cache = filled(120, device="cuda")
    eager = cache.converted()
    for _ in range(12):
        inputs = tokens(cache, 1, 4), *new_tokens(cache, 1)
        assert same_bits(step(cache, *inputs), 2 * eager.attention(*inputs))


@pytest.mark.parametrize("bits", [4, 16])
def test_pages_past_2_to_the_31_bytes_and_128k_keys(bits):
    cache = KVCache(2, 8 * 16 // bits, 256, 2**17 + 1, bits=bits, device="cuda")
    for _ in range(8):
        cache.append(*torch.randn(2, *cache._format[:2], 2**14, 256, dtype=cache.dtype, device="cuda"))
    cache = cache.converted(indices=[0, 1, 1, 1, 1])
    cache.crop([2**17, 2**17, 0, 0, 0])
    for _ in range(8):
        k, v = torch.randn(2, *cache._format[:2], 2**14, 256, dtype=cache.dtype, device="cuda")
        cache.append(k, v, lens=[0, 0, 2**14, 2**14, 2**14])
    assert cache.nbytes > 2**32
    q = tokens(cache, 1)
    last = cache.converted(indices=[4]).values()
    want, _ = exact_attention(q[4:, :2], last[0][:, :2], last[1][:, :2], cache.lengths[4:])
    assert rel_l1(cache.attention(q)[4:, :2], want) < 0.006
