"""Models that do more with their mask or their attention than to hand the one to the other."""

import pytest
import tiny
import torch
import vea_torch
from support import ROOT, rel_l1, same_bits

transformers = pytest.importorskip("transformers")
import every_model  # noqa: E402
from transformers.masking_utils import create_masks_for_generate  # noqa: E402


def masks():
    """Eager's mask, and vea's."""
    embeddings, padding = torch.zeros(2, 40, 0), tiny.left_padded()[0]["attention_mask"]
    configs = (tiny.build("llama", name).config for name in ("eager", "vea"))
    return [create_masks_for_generate(config, embeddings, padding, None) for config in configs]


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.ones(2, 4, 40, 40) + mask,
        lambda mask: mask[:, :, -3:],
        lambda mask: mask.to(torch.bool),
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.maximum(torch.tensor(-1.0), other=mask),
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: mask.contiguous().to("cpu").mT,
    ],
)
def test_whatever_reads_the_mask_reads_eagers(use):
    want, got = (use(mask) for mask in masks())
    assert type(got) is torch.Tensor and same_bits(got, want)


def test_the_mask_moves_to_another_device_without_being_built():
    want, mask = masks()
    moved = mask.to("meta", non_blocking=True)
    assert (moved.device.type, moved.shape, moved.dtype) == ("meta", want.shape, want.dtype)
    assert moved.description.additive is None and (moved + 1).device.type == "meta"


@pytest.mark.parametrize("implementation", ["vea", "vea_hopper_qk16"])
def test_a_change_to_the_mask_counts(implementation):
    def hide_a_key(layer, args, kwargs):
        kwargs["attention_mask"][:, :, 21:, 20] = -torch.inf

    def run(name):
        model = tiny.build("llama", name)
        unchanged = tiny.prefill(model)
        model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
        return tiny.prefill(model) - unchanged

    assert rel_l1(run(implementation), run("eager")) < (1e-4 if implementation == "vea" else 0.5)


@pytest.mark.parametrize("kept", [1, 5])
def test_gemma_4_with_shared_layers_keeps_its_last_logits_causal(kept):
    if "gemma4_text" not in every_model.NAMES:
        pytest.skip("needs a newer Transformers")
    config, tokens = every_model.tiny_config("gemma4_text"), torch.randint(3, 50, (2, 20))
    want, got = (
        every_model.build("gemma4_text", config, x)(tokens, logits_to_keep=kept)[0] for x in ("eager", "vea")
    )
    assert got.size(1) == kept and rel_l1(got, want) < 1e-4


def test_a_model_that_never_calls_vea_is_refused_with_the_cause():
    with pytest.raises(vea_torch.UnsupportedError, match="BloomForCausalLM computes attention itself"):
        every_model.build("bloom", every_model.tiny_config("bloom"), "vea")
    with pytest.raises(vea_torch.UnsupportedError, match="GroupViTTextModel computes attention itself"):
        transformers.GroupViTTextModel(transformers.GroupViTTextConfig(attn_implementation="vea_hopper"))


def test_a_model_with_its_own_code_for_sdpa_uses_that_and_says_so():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    with pytest.warns(UserWarning, match='SamVision.* uses "sdpa" for "vea"'):
        model = transformers.SamVisionModel(transformers.SamVisionConfig(**sizes, attn_implementation="vea"))
    with vea_torch.swap("hopper_qk16") as report:
        model.eval()(torch.randn(1, 3, 32, 32))
    assert report.to_vea == 1


@pytest.mark.parametrize("keyword", ["block_indices", "indices", "sinks", "something_new"])
def test_a_keyword_that_may_change_the_result_is_refused(keyword):
    model = tiny.build("llama", "vea")
    with pytest.raises(vea_torch.UnsupportedError, match=f"keyword '{keyword}'"):
        tiny.prefill(model, **{keyword: torch.zeros(4)})
    harmless = {keyword: None, "token_type_ids": torch.zeros(2, 40), "output_hidden_states": True}
    assert same_bits(tiny.prefill(model, **harmless), tiny.prefill(model))


def test_an_older_transformers_is_refused_and_the_package_asks_for_the_same(monkeypatch):
    loading = pytest.importorskip("vea_torch.integrations.hugging_face.loading")
    assert f'"transformers>={loading.OLDEST_TRANSFORMERS}"' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr(loading, "INSTALLED", "5.3.0")
    with pytest.raises(
        vea_torch.UnsupportedError, match=r"needs Transformers 5\.4 or newer, and this is 5\.3\.0"
    ):
        tiny.build("llama", "vea")
