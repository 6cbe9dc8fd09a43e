"""What vea costs and gains outside its kernels, in four parts.

host: the host's time for a call. swap: four layers of Llama 3 8B under `swap`. models: some layers of four
models with attn_implementation="vea". Both need Transformers. diffusion: some layers of Flux and Wan under
`swap`, which needs diffusers. The weights are random.
"""

import argparse
import importlib
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import vea_torch
from timer import by_turns, on_the_clock
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

PARTS = ("host", "swap", "models", "diffusion")
ROUNDS = 7
SHORT_ROUNDS = 35  # the host's speed drifts, so short passes take turns often
CALLS = 200  # few enough for the GPU's queue to hold, so that the host never waits
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


class Model(NamedTuple):
    kind: str
    sizes: tuple[int, ...]
    more: dict[str, int]
    own: str  # the fastest attention of PyTorch's that computes it
    tokens: int


MODELS = {
    "Llama 3 8B": Model("llama", (4, 4096, 14336, 32, 8, 128), {}, "sdpa", 32768),
    "Gemma 3 12B": Model(
        "gemma3_text", (6, 3840, 15360, 16, 8, 256), {"sliding_window": 1024}, "sdpa", 32768
    ),
    "Gemma 2 9B": Model("gemma2", (2, 3584, 14336, 16, 8, 256), {"sliding_window": 4096}, "eager", 8192),
    "gpt-oss 20B": Model("gpt_oss", (2, 2880, 2880, 64, 8, 64), {"num_local_experts": 32}, "eager", 8192),
}
TINY = (2, 64, 64, 4, 1, 16)
WORK = {
    "512 tokens": (1, 512, 0),
    "4,096": (1, 4096, 0),
    "32,768": (1, 32768, 0),
    "decoding 8 x 8,192": (8, 1, 8192),
}

Setting = Callable[[], AbstractContextManager[Any]]


def seconds_of(
    entries: dict[str, tuple[Setting, Callable[[], object]]], count: int, waits: bool, rounds: int = ROUNDS
) -> dict[str, float]:
    def measure(setting: Setting, call: Callable[[], object]) -> float:
        with setting():
            return 1e-6 * on_the_clock(call, count, waits)

    measures = {name: partial(measure, *entry) for name, entry in entries.items()}
    return by_turns(measures, rounds if torch.cuda.is_available() else 1)


def host_time(device: str, count: int) -> None:
    q, k, v = torch.randn(3, 1, 1, 64, 64, dtype=torch.bfloat16, device=device)
    mask = torch.ones(1, 1, 1, 64, dtype=torch.bool, device=device)
    pytorch, ours = partial(scaled_dot_product_attention, q, k, v), partial(vea_torch.attention, q, k, v)
    entries: dict[str, tuple[Setting, Callable[[], object]]] = {
        "PyTorch": (nullcontext, pytorch),
        **{name: (nullcontext, partial(ours, variant=name)) for name in ("hopper", "hopper_qk16", "auto")},
        **{f"swap({name!r})": (partial(vea_torch.swap, name), pytorch) for name in ("hopper", "auto")},
        "PyTorch, with a mask": (nullcontext, partial(pytorch, mask)),
        "hopper_qk16, with a mask": (nullcontext, partial(ours, mask, variant="hopper_qk16")),
    }
    print_host_times("one small call", entries, count)

    # cuDNN would build a plan for each length, which takes longer than thousands of calls.
    flash = partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION)
    calls: dict[str, Callable[..., object]] = {"PyTorch": scaled_dot_product_attention}
    calls |= {name: partial(vea_torch.attention, variant=name) for name in ("hopper", "auto")}
    cache = torch.randn(2, 1, 1, 65 + count, 64, dtype=q.dtype, device=device)
    query, steps = q[:, :, :1], itertools.cycle([tuple(cache[..., :n, :]) for n in range(64, cache.size(3))])

    def step(attend: Callable[..., object]) -> object:
        return attend(query, *next(steps))

    entries = {name: (flash, partial(step, attend)) for name, attend in calls.items()}
    print_host_times("a call with one more key than the last, beside PyTorch's flash kernel", entries, count)


def print_host_times(what: str, entries: dict[str, tuple[Setting, Callable[[], object]]], count: int) -> None:
    times = seconds_of(entries, count, waits=False, rounds=SHORT_ROUNDS)
    print(f"The host's time for {what}")
    for name, seconds in times.items():
        print(
            f"  {name:<26}{1e6 * seconds:>8.1f} us{seconds / times['PyTorch']:>7.2f} x PyTorch's", flush=True
        )


def forward_pass(model: Any, batch: int, tokens: int, cached: int) -> Callable[[], object]:
    import transformers

    config, like = model.config, {"dtype": model.dtype, "device": model.device}
    embeddings = torch.randn(batch, tokens, config.hidden_size, **like)
    if not cached:
        return partial(model, inputs_embeds=embeddings, use_cache=False)
    cache = transformers.DynamicCache()
    for layer in range(config.num_hidden_layers):
        k, v = torch.randn(2, batch, config.num_key_value_heads, cached - 1, config.head_dim, **like)
        cache.update(k, v, layer)

    def step() -> None:
        model(inputs_embeds=embeddings, past_key_values=cache)
        cache.crop(-1)

    return step


def build(model: Model, device: str) -> Any:
    transformers: Any = importlib.import_module("transformers")  # the host's time does not need it
    sizes = dict(zip(SIZES, TINY if device == "cpu" else model.sizes, strict=True))
    config = transformers.AutoConfig.for_model(
        model.kind, **sizes, **model.more, vocab_size=8, pad_token_id=0
    )
    with torch.device(device):
        settings = {"dtype": torch.bfloat16, "attn_implementation": model.own}
        return transformers.AutoModel.from_config(config, **settings).eval()


def print_swapped(name: str, call: Callable[[], object], variants: list[str], count: int) -> None:
    entries: dict[str, tuple[Setting, Callable[[], object]]] = {"own": (nullcontext, call)}
    entries |= {variant: (partial(vea_torch.swap, variant), call) for variant in variants}
    times = seconds_of(entries, count, waits=True, rounds=SHORT_ROUNDS if count > 1 else 3)
    speeds = "".join(f"  {variant} {times['own'] / times[variant]:.3f}" for variant in variants)
    print(f"  {name:<20}{1e3 * times['own']:>9.2f} ms{speeds}", flush=True)


def swap_speed(device: str, variants: list[str]) -> None:
    model, is_dry = build(MODELS["Llama 3 8B"], device), device == "cpu"
    print("\nFour Llama layers under swap, over their own speed")
    for name, (batch, tokens, cached) in WORK.items():
        shrink = 512 if is_dry else 1
        call = forward_pass(model, batch, max(1, tokens // shrink), cached // shrink)
        print_swapped(name, call, variants, 1 if is_dry else min(4, max(1, 16384 // tokens)))


@contextmanager
def attending_with(model: Any, implementation: str) -> Iterator[None]:
    model.set_attn_implementation(implementation)
    yield


def model_speeds(device: str) -> None:
    print('\nA prefill with attn_implementation="vea", over the speed with the model\'s own')
    for name, model in MODELS.items():
        built = build(model, device)
        call = forward_pass(built, 1, 16 if device == "cpu" else model.tokens, 0)
        entries: dict[str, tuple[Setting, Callable[[], object]]] = {
            each: (partial(attending_with, built, each), call) for each in (model.own, "vea")
        }
        own, ours = seconds_of(entries, 1, waits=True, rounds=3).values()
        print(
            f"  {name:<12}{model.tokens:>7} tokens  {model.own:<6}{1e3 * own:>8.1f} ms  vea {own / ours:.2f}",
            flush=True,
        )


def flux(diffusers: Any, is_tiny: bool) -> tuple[Any, dict[str, torch.Tensor], int]:
    """FLUX.1 at 2048 x 2048: the model, its arguments and the number of tokens."""
    heads, patches, words = (1, 16, 4) if is_tiny else (24, 16384, 512)
    model = diffusers.FluxTransformer2DModel(num_attention_heads=heads, num_layers=1, num_single_layers=2)
    arguments = {
        "hidden_states": torch.randn(1, patches, 64),
        "encoder_hidden_states": torch.randn(1, words, 4096),
        "pooled_projections": torch.randn(1, 768),
        "img_ids": torch.randn(patches, 3),
        "txt_ids": torch.zeros(words, 3),
    }
    return model, arguments, patches + words


def wan(diffusers: Any, is_tiny: bool) -> tuple[Any, dict[str, torch.Tensor], int]:
    """Wan 2.1 14B on 81 frames of 480 x 832."""
    heads, latents = (1, (1, 4, 4)) if is_tiny else (40, (21, 60, 104))
    model = diffusers.WanTransformer3DModel(num_attention_heads=heads, num_layers=2)
    arguments = {
        "hidden_states": torch.randn(1, 16, *latents),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
    }
    return model, arguments, math.prod(latents) // 4


def diffusion_speeds(device: str, variants: list[str]) -> None:
    diffusers = importlib.import_module("diffusers")
    print("\nA denoising step under swap, over its own speed")
    for name, make in (("FLUX.1", flux), ("Wan 14B", wan)):
        with torch.device(device):
            model, arguments, tokens = make(diffusers, device == "cpu")
            arguments["timestep"] = torch.ones(1)
        call = partial(model.bfloat16().eval(), **{key: x.bfloat16() for key, x in arguments.items()})
        print_swapped(f"{name}, {tokens:,}", call, variants, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["auto", *vea_torch.variants()]
    parser.add_argument("--variants", nargs="+", choices=choices, default=["auto", "hopper", "hopper_qk16"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--dry-run", action="store_true", help="runs a tiny model on the CPU, to try the script"
    )
    args = parser.parse_args()
    if not (args.dry_run or torch.cuda.is_available()):
        sys.exit("overhead.py needs a GPU, and a PyTorch built for CUDA")
    device = "cpu" if args.dry_run else "cuda"
    print(f"{'A dry run' if args.dry_run else torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    warnings.filterwarnings("error", "vea took no part")
    with torch.no_grad():
        if "host" in args.parts:
            host_time(device, 1 if args.dry_run else CALLS)
        if "swap" in args.parts:
            swap_speed(device, args.variants)
        if "models" in args.parts:
            model_speeds(device)
        if "diffusion" in args.parts:
            diffusion_speeds(device, args.variants)


if __name__ == "__main__":
    main()
