"""vea_torch.Cache at fixed bits, beside Transformers' own cache."""

import pytest
import tiny
import torch
import vea_torch
from support import rel_l1, same_bits
from vea_torch.dispatch import auto

transformers = pytest.importorskip("transformers")
import every_model  # noqa: E402
import generating  # noqa: E402
from generating import TEXT, generate, prompt, read  # noqa: E402

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_a_gpu)]
ROUNDING = 2e-3  # the kernel multiplies in 16 bits
WITH_WINDOWS = generating.left_padding, generating.beams, generating.rejected_drafts, generating.long_chunks
CASES = [("llama", way) for way in generating.WAYS]
CASES += [("gemma2", way) for way in (*WITH_WINDOWS, generating.short_chunks, generating.second_turn)]
CASES += [
    (name, way) for name in ("mistral", "gpt_oss") for way in (generating.greedy, generating.long_chunks)
]
WITH_GAPS = generating.right_padding, generating.padded_second_turn, generating.short_turn_after_padding
CASES += [("gemma2", way) for way in WITH_GAPS]


def with_the_stock_cache(name, way, device="cpu"):
    """It holds every key, so that it can take drafts back in a window too."""
    return way(tiny.build(name, "eager", device), transformers.DynamicCache())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "way"), CASES)
def test_at_16_bits_it_gives_the_logits_of_the_stock_cache(name, way, device, monkeypatch):
    # On a GPU the prefill kernel would take the prompt, and its FP8 would hide a small fault of the cache.
    monkeypatch.setattr(auto, "choose", lambda *_: "the prompt is to be exact")
    model = tiny.build(name, "vea", device)
    got = way(model, vea_torch.Cache(model.config, bits=16))
    assert rel_l1(got, with_the_stock_cache(name, way, device)) < ROUNDING


@needs_a_gpu
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_with_no_options_prompts_take_the_prefill_kernel_and_the_logits_stay_close(name):
    model, before = tiny.build(name, "vea", "cuda"), vea_torch.auto_report.to_vea
    got = generating.long_chunks(model, vea_torch.Cache(model.config))
    assert rel_l1(got, with_the_stock_cache(name, generating.long_chunks, "cuda")) < 0.05
    assert vea_torch.auto_report.to_vea > before


@pytest.mark.parametrize("way", [generating.left_padding, generating.beams, generating.second_turn])
def test_with_max_tokens_it_gives_the_bits_of_one_that_grows(way):
    model = tiny.build("gemma2", "vea")
    fixed, growing = (way(model, vea_torch.Cache(model.config, 8, max_tokens)) for max_tokens in (250, None))
    assert same_bits(fixed, growing)


def test_fewer_bits_cost_more_error_and_less_memory():
    model, want = tiny.build("llama", "vea"), with_the_stock_cache("llama", generating.long_chunks)
    caches = [vea_torch.Cache(model.config, bits) for bits in (4, [4, (8, 4)], (8, 4), 8, 16)]
    errors = [rel_l1(generating.long_chunks(model, cache), want) for cache in caches]
    assert caches[1].bits == [(4, 4), (8, 4)] and caches[1].errors == [None, None]
    assert errors == sorted(errors, reverse=True) and errors[0] < 0.3
    sizes = [cache.nbytes for cache in caches]
    assert sizes == sorted(set(sizes))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_printing_it_compares_its_memory_with_the_stock_cache(name):
    model = tiny.build(name, "vea")
    ours, stock = vea_torch.Cache(model.config, 4), transformers.DynamicCache(config=model.config)
    assert "%" not in str(ours)
    for cache in (ours, stock):
        read(model, cache, TEXT[:, :300])
    share = ours.nbytes / sum(layer.keys.nbytes + layer.values.nbytes for layer in stock.layers)
    assert f"That is {share:.0%} of Transformers' own" in str(ours)


def test_a_step_reads_the_cache_where_it_is(monkeypatch):
    model = tiny.build("llama", "vea")
    cache = vea_torch.Cache(model.config, 4)
    read(model, cache, TEXT[:, :200])
    for copying in ("values", "converted"):
        monkeypatch.delattr(vea_torch.KVCache, copying)
    for place in range(200, 204):
        assert read(model, cache, TEXT[:, place : place + 1]).isfinite().all()
    assert cache.get_seq_length() == 204


@pytest.mark.parametrize("max_tokens", [None, 300])
def test_after_a_reset_it_is_as_new(max_tokens):
    model = tiny.build("llama", "vea")
    cache = vea_torch.Cache(model.config, 4, max_tokens)
    want = generating.greedy(model, cache)
    for way in (generating.left_padding, generating.several_samples, generating.greedy):
        cache.reset()
        got = way(model, cache)
    assert same_bits(got, want)


def test_under_autocast():
    model = tiny.build("llama", "vea")
    with torch.autocast("cpu", torch.bfloat16):
        got = generating.left_padding(model, vea_torch.Cache(model.config, 16))
    assert rel_l1(got, with_the_stock_cache("llama", generating.left_padding)) < 0.05


@pytest.mark.parametrize(
    ("name", "device"), [("gemma2", "cpu"), pytest.param("llama", "cuda", marks=needs_a_gpu)]
)
def test_generate_compiles_one_step_for_all(name, device):
    model, inputs = tiny.build(name, "vea", device), lambda: generating.prompt(model, 444, (9, 0))
    caches = [vea_torch.Cache(model.config, max_tokens=452) for _ in range(2)]
    want, _ = generating.generate(model, caches[0], inputs(), steps=8, disable_compile=True)
    torch.compiler.reset()
    how = {} if device == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **how)
    config._compile_all_devices = True
    torch._dynamo.utils.counters.clear()
    got, _ = generating.generate(model, caches[1], inputs(), 8, compile_config=config)
    counters = torch._dynamo.utils.counters
    assert rel_l1(got, want) < ROUNDING
    assert caches[1].bits == [(8, 8)] * 2 and caches[1].get_seq_length() == 451
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    caches[1].reset()
    with pytest.raises(ValueError, match="453 tokens do not fit"):
        generating.generate(model, caches[1], inputs(), 12, compile_config=config)


def test_a_compiled_step_that_the_host_does_not_see_asserts_that_it_fits():
    model = tiny.build("llama", "vea")
    cache = vea_torch.Cache(model.config, 8, max_tokens=9)
    read(model, cache, TEXT[:, :9])
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="does not fit in the max_tokens"):
        read(torch.compile(model, backend="eager", fullgraph=True), cache, TEXT[:, :1])


def test_a_compiled_model_takes_a_cache_that_grows():
    model = tiny.build("llama", "vea")

    def two_passes():
        cache = vea_torch.Cache(model.config)
        return [read(model, cache, TEXT[:, start : start + 5]) for start in (0, 5)][-1]

    want = two_passes()
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.self_attn.compile(backend="eager")
    assert same_bits(two_passes(), want)


@needs_a_gpu
@pytest.mark.parametrize("bits", [4, "auto"])
def test_one_cuda_graph_serves_every_step(bits):
    model, text = tiny.build("llama", "vea", "cuda"), TEXT.cuda()
    caches = [vea_torch.Cache(model.config, bits, max_tokens=600) for _ in range(2)]
    for cache in caches:
        read(model, cache, text[:, :439])
        read(model, cache, text[:, 439:440])
    graph, token = torch.cuda.CUDAGraph(), text[:, :1].clone()
    with torch.cuda.graph(graph):
        logits = read(model, caches[0], token)
    for place in range(440, 520):
        token.copy_(text[:, place : place + 1])
        graph.replay()
        assert rel_l1(logits, read(model, caches[1], token)) < 1e-5
    for cache in caches:
        cache.crop(-5)
    assert caches[0].get_seq_length() == 515
    assert rel_l1(*(read(model, cache, text[:, :3]) for cache in caches)) < 1e-5


def test_the_layers_of_a_hybrid_model_that_have_no_attention_stay_its_own():
    config = every_model.tiny_config("qwen3_next")
    eager, model = (every_model.build("qwen3_next", config, name) for name in ("eager", "vea"))
    cache = vea_torch.Cache(model.config, 16)
    assert rel_l1(generating.beams(model, cache), generating.beams(eager, None)) < ROUNDING
    assert cache.bits == [None, (16, 16)] * 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("bart", "has an encoder"),
        ("llama4_text", "chunked attention"),
        ("gemma3n_text", "share their keys"),
        ("xlstm", "no attention heads"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused(name, cause):
    with pytest.raises(vea_torch.UnsupportedError, match=cause):
        vea_torch.Cache(every_model.tiny_config(name))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("jetmoe", "must not change K or V"), ("doge", "a mask of its own"), ("dory", "model loops")],
)
def test_a_model_that_works_on_its_cached_keys_is_refused_before_any_token(name, cause):
    if name not in every_model.NAMES:
        pytest.skip("needs a newer Transformers")
    model = every_model.build(name, every_model.tiny_config(name), "vea")
    with pytest.raises(vea_torch.UnsupportedError, match=cause):
        read(model, vea_torch.Cache(model.config), TEXT[:, :9])


@pytest.mark.parametrize(("of_the_cache", "name"), [("mistral", "llama"), ("llama", "mistral")])
def test_the_config_of_a_model_with_another_window_is_refused(of_the_cache, name):
    cache = vea_torch.Cache(tiny.build(of_the_cache, "vea").config)
    with pytest.raises(vea_torch.UnsupportedError, match="has the window"):
        read(tiny.build(name, "vea"), cache, TEXT[:, :9])


def test_padding_after_text_is_refused_where_a_compiled_window_would_span_it():
    model = tiny.build("mistral", "vea")
    with pytest.raises(vea_torch.UnsupportedError, match="pad on the left"):
        generating.right_padding(model, vea_torch.Cache(model.config, 16, max_tokens=100))


@pytest.mark.parametrize("padding", [(0, 0), (0, 4)])
def test_without_use_cache_a_model_that_does_not_say_so_is_refused_too(padding):
    model = every_model.build("gpt_bigcode", every_model.tiny_config("gpt_bigcode"), "vea")
    with pytest.raises(vea_torch.UnsupportedError, match="use_cache=True"):
        inputs = generating.prompt(model, 9, padding)
        generating.generate(model, vea_torch.Cache(model.config), inputs, use_cache=False)


def test_a_model_whose_layers_always_pass_use_cache_false_is_served():
    model = every_model.build("olmo3", every_model.tiny_config("olmo3"), "vea")
    got = generating.one_token(model, vea_torch.Cache(model.config, 16))
    assert rel_l1(got, generating.one_token(model, None)) < ROUNDING


def test_another_attention_is_refused_before_any_token():
    with pytest.raises(vea_torch.UnsupportedError, match="this one has 'sdpa'"):
        vea_torch.Cache(tiny.build("llama", "sdpa").config)
    cache = vea_torch.Cache(tiny.build("llama", "vea").config)
    with pytest.raises(vea_torch.UnsupportedError, match='loaded with attn_implementation="vea"'):
        read(tiny.build("llama", "sdpa"), cache, TEXT[:, :9])


@pytest.mark.parametrize(
    "arguments",
    [{"bits": 3}, {"bits": "4"}, {"bits": (8, 4, 4)}, {"bits": [4] * 3}, {"bits": True}, {"max_tokens": 0}],
)
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        vea_torch.Cache(tiny.build("llama", "vea").config, **arguments)


def test_a_model_in_place_of_its_config_is_named():
    with pytest.raises(TypeError, match=r"takes model\.config, not a Llama"):
        vea_torch.Cache(tiny.build("llama", "vea"))


@pytest.mark.parametrize("setting", [{"use_cache": False}, {"output_attentions": True}])
def test_a_setting_that_it_cannot_serve_is_refused_and_leaves_the_cache_usable(setting):
    model = tiny.build("llama", "vea")
    cache, fresh = (vea_torch.Cache(model.config, 16) for _ in range(2))
    with pytest.raises(vea_torch.UnsupportedError, match=r"use_cache=True|no attention weights"):
        generate(model, cache, prompt(model, 9), **setting)
    assert same_bits(*(generate(model, each, prompt(model, 9))[0] for each in (cache, fresh)))


@pytest.mark.parametrize("name", ["opt", "gemma3_text"])
def test_use_cache_false_is_refused_where_it_does_not_reach_the_attention(name):
    model = every_model.build(name, every_model.tiny_config(name), "vea")
    with pytest.raises(vea_torch.UnsupportedError, match="use_cache=True"):
        generate(model, vea_torch.Cache(model.config), prompt(model, 9), use_cache=False)


@pytest.mark.parametrize("max_tokens", [None, 30])
def test_after_a_pass_that_was_cut_short_it_goes_on_only_from_a_crop(max_tokens):
    model = tiny.build("llama", "vea")
    cache, untouched = (vea_torch.Cache(model.config, 16, max_tokens) for _ in range(2))
    for each in (cache, untouched):
        read(model, each, TEXT[:, :20])
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        read(model, cache, TEXT[:, :2])
    with pytest.raises(ValueError, match="missed a pass"):
        read(model, cache, TEXT[:, :2])
    cache.crop(20)
    assert same_bits(*(read(model, each, TEXT[:, :3]) for each in (cache, untouched)))


def test_a_step_that_is_refused_changes_nothing():
    model = tiny.build("llama", "vea")
    cache, untouched = (vea_torch.Cache(model.config, 16, max_tokens=30) for _ in range(2))
    for each in (cache, untouched):
        read(model, each, TEXT[:, :20])
    hides_an_old_token = (torch.arange(22) != 5).expand(2, -1)
    for tokens, mask, cause in (
        (TEXT[:, :11], None, "31 tokens do not fit"),
        (TEXT[:1, :2], None, "holds 2 sequences"),
        (TEXT[:, :2], hides_an_old_token, "hides or shows other tokens"),
        (TEXT[:, :2], torch.ones(2, 1, 2, 22, dtype=torch.bool), "a mask of its own"),
    ):
        with pytest.raises((ValueError, vea_torch.UnsupportedError), match=cause):
            read(model, cache, tokens, mask)
    with torch.enable_grad(), pytest.raises(vea_torch.UnsupportedError, match="no gradients"):
        read(model, cache, TEXT[:, :2])
    assert same_bits(*(read(model, each, TEXT[:, :10]) for each in (cache, untouched)))
