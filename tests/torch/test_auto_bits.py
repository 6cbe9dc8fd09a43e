"""bits="auto", on one layer's Q, K and V, and on real models."""

import os

import pytest
import torch
import vea_torch
from support import ROOT
from torch.nn.functional import scaled_dot_product_attention

transformers = pytest.importorskip("transformers")
from generating import with_cache  # noqa: E402
from transformers.masking_utils import create_masks_for_generate  # noqa: E402

WORST_HEAD = 0.06


class OneLayer:
    """Calls a cache and the attention function as a model's layer does."""

    def __init__(self, max_tokens=None, **settings):
        self.config = transformers.MistralConfig(
            num_hidden_layers=1, sliding_window=None, attn_implementation="vea"
        )
        self.config.update(settings)
        self.cache = vea_torch.Cache(self.config, max_tokens=max_tokens)

    def read(self, tokens, start, stop, at_once=None, is_text=None):
        results, at_once = [], at_once or stop - start
        for first in range(start, stop, at_once):
            q, k, v = (x[:, :, first : min(first + at_once, stop)] for x in tokens)
            padding = None if is_text is None else is_text[:, : first + q.size(2)]
            mask = create_masks_for_generate(self.config, q[:, 0], padding, self.cache)
            attention = transformers.AttentionInterface()["vea"]
            results.append(attention(None, q, *self.cache.update(k, v, 0), mask)[0].transpose(1, 2))
        return torch.cat(results, 2)


def easy(count, batch=1):
    """Flat attention over values that lie near their mean, which 4 bits suit."""
    q, k, v = torch.randn(3, batch, 2, count, 16)
    return torch.stack([0.2 * q, k, 1 + 0.3 * v])


def hard(count, batch=1):
    """Each query picks a few keys by logits that need more than 4 bits."""
    q, k, v = torch.randn(3, batch, 2, count, 16)
    return torch.stack([4 * q, k, v])


def worst_head(got, tokens, stop):
    want = scaled_dot_product_attention(*tokens[:, :, :, :stop].double(), is_causal=True)[
        :, :, -got.size(2) :
    ]
    return float(((got - want).abs().sum((2, 3)) / want.abs().sum((2, 3))).max())


@pytest.mark.parametrize(
    ("make", "scale", "bits"), [(easy, 1, (4, 4)), (hard, 1, (8, 8)), (hard, 100, (16, 8))]
)
def test_a_prompt_gets_the_cheapest_bits_that_serve_it(make, scale, bits):
    layer, tokens = OneLayer(), make(600)
    tokens[0] *= scale
    layer.read(tokens, 0, 512)
    assert layer.cache.bits == [bits] and 0 < layer.cache.errors[0] <= 0.0175
    assert worst_head(layer.read(tokens, 512, 600, at_once=8), tokens, 600) < WORST_HEAD
    assert str(layer.cache).splitlines()[1].split()[:3] == ["0", *map(str, bits)]


def test_it_keeps_16_bits_until_there_is_enough_text():
    layer, tokens = OneLayer(), easy(900)
    is_text = torch.arange(900)[None] >= 500
    layer.read(tokens, 0, 509, is_text=is_text)
    layer.read(tokens, 509, 883, at_once=17, is_text=is_text)
    assert (layer.cache.bits, layer.cache.errors) == ([(16, 16)], [None])
    layer.read(tokens, 883, 884, is_text=is_text)
    assert layer.cache.bits == [(4, 4)]


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_hardest_sequence_decides_for_the_batch_and_padding_has_no_say(side):
    is_text = torch.arange(712) >= torch.tensor([[0], [200]])
    is_text = is_text if side == "left" else is_text.flip(1)
    for second, bits in ((easy, (4, 4)), (hard, (8, 8))):
        layer, tokens = OneLayer(), torch.cat([easy(712), second(712)], 1)
        layer.read(tokens.where(is_text[:, None, :, None], 100 * tokens), 0, 712, is_text=is_text)
        assert layer.cache.bits == [bits]


def test_text_that_turns_hard_while_decoding_gets_more_bits():
    layer, tokens = OneLayer(), torch.cat([easy(1024), hard(300)], 3)
    layer.read(tokens, 0, 512)
    layer.read(tokens, 512, 1024, at_once=4)
    assert layer.cache.bits == [(4, 4)]
    for start in range(1024, 1300, 12):  # with drafts that are taken back
        layer.read(tokens, start, start + 16)
        layer.cache.crop(-4)
        layer.cache.reorder_cache(torch.tensor([0]))
    assert layer.cache.bits == [(8, 8)]


@pytest.mark.parametrize("window", [None, 400])
def test_a_hard_second_turn_is_stored_at_the_bits_that_it_needs(window):
    layer, tokens = OneLayer(sliding_window=window), torch.cat([easy(512), hard(560)], 3)
    tokens[1, :, :, :512] *= 0.01  # so that only the second turn's keys matter
    layer.read(tokens, 0, 512)
    layer.read(tokens, 512, 1024)
    assert layer.cache.bits == [(8, 8)]
    place = torch.arange(1072)
    distance = place[1024:, None] - place
    seen = (distance >= 0) & (distance < (window or 1072))
    want = scaled_dot_product_attention(tokens[0, :, :, 1024:], *tokens[1:], seen)
    assert (layer.read(tokens, 1024, 1072, at_once=8) - want).abs().sum() < WORST_HEAD * want.abs().sum()


def test_an_f32_layer_takes_the_memory_of_a_16_bit_one_unless_its_values_are_large():
    layers, tokens = [OneLayer() for _ in range(3)], easy(520)
    large = torch.stack([*tokens[:2], 1e5 * tokens[2]])
    for layer, each in zip(layers, (tokens.bfloat16(), tokens, large), strict=True):
        layer.read(each, 0, 512)
        got = layer.read(each, 512, 520)
        assert layer.cache.bits == [(4, 4)] and got.dtype == each.dtype
        assert worst_head(got, each, 520) < WORST_HEAD
    assert layers[0].cache.nbytes == layers[1].cache.nbytes < layers[2].cache.nbytes


def test_a_second_turn_beyond_the_range_of_f16_is_stored_in_f32():
    layer, tokens = OneLayer(), easy(800)
    tokens[2, :, :, 512:] *= 1e6
    layer.read(tokens, 0, 512)
    assert worst_head(layer.read(tokens, 512, 792), tokens, 792) < WORST_HEAD
    assert worst_head(layer.read(tokens, 792, 800), tokens, 800) < WORST_HEAD


def test_a_decoded_token_beyond_the_range_of_f16_returns_the_layer_to_f32():
    layer, tokens = OneLayer(), easy(520)
    tokens[2, :, :, 515] *= 1e6
    layer.read(tokens, 0, 512)
    assert worst_head(layer.read(tokens, 512, 520, at_once=1), tokens, 520) < WORST_HEAD


@pytest.fixture
def in_a_graph(monkeypatch):
    """Takes steps as a captured graph does, where nothing is measured."""

    def read(layer, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr("vea_torch.integrations.generation.layer.is_capturing", lambda _: True)
            return layer.read(*arguments, at_once=8)

    return read


def test_a_cache_for_a_graph_has_the_bits_for_text_that_turns_hard(in_a_graph):
    layer, tokens = OneLayer(max_tokens=1000), torch.cat([easy(512), hard(400)], 3)
    layer.read(tokens, 0, 512)
    assert worst_head(in_a_graph(layer, tokens, 512, 912)[:, :, -64:], tokens, 912) < WORST_HEAD


def test_a_cache_for_a_graph_has_the_bits_for_large_logits_that_a_sink_has_hidden(in_a_graph):
    layer, tokens = OneLayer(max_tokens=1000), hard(912)
    q, k, _ = tokens
    k[..., 1:3], q[..., 1:3] = 30 * k[..., 1:2], torch.tensor([30.0, -30.0])  # these cancel unless rounded
    k[..., 2] += torch.randn(912) / 4
    k[..., 0], q[..., 0] = 0, 0
    k[..., 0, 0], q[..., :512, 0] = 20, 20
    layer.read(tokens, 0, 512)
    assert layer.cache.bits == [(16, 8)]
    assert worst_head(in_a_graph(layer, tokens, 512, 912), tokens, 912) < WORST_HEAD


def test_a_graph_keeps_its_bits_and_refuses_a_prompt_that_needs_more(in_a_graph):
    short, long, tokens = OneLayer(max_tokens=600), OneLayer(max_tokens=600), hard(512)
    for layer, length, bits in ((short, 8, (16, 16)), (long, 400, (8, 8))):
        layer.read(tokens, 0, length)
        in_a_graph(layer, tokens, length, length + 8)
        layer.cache.reset()
        layer.read(tokens, 0, 512)
        assert layer.cache.bits == [bits]
    long.cache.reset()
    tokens[1, :, :, 5] *= 1000
    with pytest.raises(vea_torch.UnsupportedError, match=r"needs \(16, 8\) bits in layer 0"):
        long.read(tokens, 0, 512)


def test_values_that_are_not_finite_keep_16_bits():
    layer, tokens = OneLayer(), easy(512)
    tokens[2, 0, 0, 100] = torch.nan
    layer.read(tokens, 0, 512)
    assert layer.cache.bits == [(16, 16)]


@pytest.mark.skipif(not os.environ.get("VEA_REAL_MODELS"), reason="needs model")
def test_greedy_text_of_a_real_model_is_the_stock_caches_or_parts_at_a_near_tie():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="vea"
    )
    text = (ROOT / "experiments/data/alice.txt").read_text()
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :512]
    settings = {
        "max_new_tokens": 64,
        "min_new_tokens": 64,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    cache = vea_torch.Cache(model.config)
    stock, ours = (model.generate(prompt, **with_cache(model, each), **settings) for each in (None, cache))
    assert sum(map(sum, cache.bits)) <= 8 * 2 * len(cache.bits)
    for logits, want, got in zip(
        stock.logits, stock.sequences[0, 512:], ours.sequences[0, 512:], strict=True
    ):
        if got != want:
            assert logits[0, want] - logits[0, got] < 0.05
            break
