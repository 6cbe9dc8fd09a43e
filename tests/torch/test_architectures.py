"""Under swap, real architectures give vea every call and stay close to their own output."""

import pytest
import tiny
import torch
import vea_torch
from support import rel_l1, same_bits
from vea_torch.problem.types import Backend

BOUND = 0.05


def assert_takes_every_call(run, calls):
    want = run()
    for variant in ("hopper", "hopper_qk16"):
        with vea_torch.swap(variant) as report:
            got = run()
        assert (report.to_vea, dict(report.reasons)) == (calls, {})
        assert 0 < rel_l1(got, want) < BOUND
    return want


@pytest.mark.parametrize(
    ("name", "use"),
    [
        *(("llama", use) for use in tiny.CALLS),
        *(
            (name, use)
            for name in ("mistral", "gemma3_text", "deepseek_v3")
            for use in (tiny.prefill, tiny.generation)
        ),
        ("modernbert", tiny.prefill),
        ("t5", tiny.prefill),
    ],
)
def test_a_language_model(name, use):
    model = tiny.build(name, "sdpa")
    want = assert_takes_every_call(lambda: use(model), 6 if name == "t5" else tiny.CALLS[use])
    with vea_torch.swap(WithoutMasks()):
        assert rel_l1(use(model), want) > 2 * BOUND  # so the bound would show a mask that was lost


class WithoutMasks(Backend):
    def attend(self, problem, request):
        return torch.nn.functional.scaled_dot_product_attention(*problem[:3], enable_gqa=True), None


def text(width):
    return torch.randn(2, 24, width), (torch.arange(24) < torch.tensor([[24], [9]])).long()


def pixart(diffusers):
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "cross_attention_dim": 32,
        "caption_channels": 16,
    }
    model = diffusers.PixArtTransformer2DModel(
        **sizes, num_layers=2, sample_size=16, use_additional_conditions=False
    )
    words, is_text = text(16)
    arguments = {
        "encoder_hidden_states": words,
        "encoder_attention_mask": is_text,
        "timestep": torch.tensor([5, 5]),
    }
    return model, torch.randn(2, 4, 16, 16), arguments, 4


def qwen_image(diffusers):
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "joint_attention_dim": 16,
        "axes_dims_rope": (8, 4, 4),
    }
    model = diffusers.QwenImageTransformer2DModel(**sizes, num_layers=2, in_channels=16, out_channels=4)
    words, is_text = text(16)
    arguments = {
        "encoder_hidden_states": words,
        "encoder_hidden_states_mask": is_text,
        "timestep": torch.ones(2),
    }
    return model, torch.randn(2, 64, 16), arguments | {"img_shapes": [(1, 8, 8)] * 2}, 2


def hunyuan_video(diffusers):
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "text_embed_dim": 16,
        "pooled_projection_dim": 8,
    }
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    model = diffusers.HunyuanVideoTransformer3DModel(
        **sizes, **layers, in_channels=4, out_channels=4, rope_axes_dim=(8, 4, 4)
    )
    words, is_text = text(16)
    arguments = {
        "encoder_hidden_states": words,
        "encoder_attention_mask": is_text,
        "pooled_projections": torch.randn(2, 8),
    }
    return (
        model,
        torch.randn(2, 4, 2, 8, 8),
        arguments | {"timestep": torch.ones(2), "guidance": torch.ones(2)},
        3,
    )


def flux(diffusers):
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "joint_attention_dim": 16,
        "pooled_projection_dim": 8,
    }
    model = diffusers.FluxTransformer2DModel(
        **sizes, num_layers=1, num_single_layers=1, in_channels=4, axes_dims_rope=(8, 4, 4)
    )
    arguments = {
        "encoder_hidden_states": text(16)[0],
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.ones(2),
    }
    return (
        model,
        torch.randn(2, 64, 4),
        arguments | {"img_ids": torch.randn(64, 3), "txt_ids": torch.zeros(24, 3)},
        2,
    )


MAKERS = pixart, qwen_image, hunyuan_video, flux


@pytest.mark.parametrize("make", MAKERS)
def test_a_diffusion_model(make):
    model, latents, arguments, calls = make(pytest.importorskip("diffusers"))
    assert_takes_every_call(lambda: model.eval()(latents, **arguments).sample, calls)


def test_a_compiled_diffusion_model():
    model, latents, arguments, calls = flux(pytest.importorskip("diffusers"))
    with vea_torch.swap("hopper_qk16"):
        want = model.eval()(latents, **arguments).sample
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    with vea_torch.swap("hopper_qk16") as report:
        assert same_bits(model(latents, **arguments).sample, want)
    assert report.to_vea == calls


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("make", "backend"), [(flux, "inductor"), *((make, "aot_eager") for make in MAKERS)])
def test_on_a_gpu_a_diffusion_model_stays_close_and_compiles_as_one_graph(make, backend):
    with torch.device("cuda"):
        model, latents, arguments, calls = make(pytest.importorskip("diffusers"))
    model.eval().cuda()
    want = assert_takes_every_call(lambda: model(latents, **arguments).sample, calls)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend=backend)
    with vea_torch.swap("hopper_qk16") as report:
        got = model(latents, **arguments).sample
    assert (report.to_vea, report.to_pytorch) == (calls, 0)
    assert got.is_cuda and 0 < rel_l1(got, want) < BOUND
