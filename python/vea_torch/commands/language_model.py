"""Loading a Hugging Face model and a text, for the commands in this folder."""

import argparse
import json
import logging
import sys
from pathlib import Path
from typing import Any

import torch

from .._core.paths import EXPERIMENTS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
OTHER_MODELS = "Run it in a script of your own, under vea_torch.swap or vea-record --script"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def usable_device(text: str) -> str:
    try:
        torch.empty(0, device=text)
    except (AssertionError, ImportError, RuntimeError) as cause:  # PyTorch raises each, by its build
        first_line = str(cause).partition("\n")[0]
        raise argparse.ArgumentTypeError(f"cannot use {text!r}: {first_line}") from None
    return text


def from_json(text: str, flag: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as cause:
        raise ValueError(f"{flag}: {text!r} is not JSON, such as true, 2 or an object ({cause})") from None


def add_arguments(parser: argparse.ArgumentParser, tokens: int, dtype: str) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder (%(default)s)")
    parser.add_argument(
        "--text", type=Path, default=EXPERIMENTS / "data/alice.txt", help="a UTF-8 file (data/alice.txt)"
    )
    parser.add_argument(
        "--tokens", type=positive, help=f"how many to take ({tokens}, if the model takes them)"
    )
    parser.set_defaults(usual_tokens=tokens)
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default=dtype,
        help="of the model, where auto is the checkpoint's (%(default)s)",
    )
    parser.add_argument(
        "--device", type=usable_device, default="cpu", help="where the model runs (%(default)s)"
    )


def _load_model(name: str, dtype: str, with_head: bool) -> Any:
    import transformers

    loader: Any = transformers.AutoModelForCausalLM if with_head else transformers.AutoModel
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)  # or it lists the weights of a head that is not wanted
    try:
        model, found = loader.from_pretrained(
            name, dtype=dtype, attn_implementation="sdpa", output_loading_info=True
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    if model.main_input_name != "input_ids":
        raise ValueError(f"it reads {model.main_input_name}, not text. {OTHER_MODELS}")
    # Transformers fills these with random values. A pooler comes after the last attention.
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
        raise ValueError(f"its checkpoint lacks {missing[0]}, which {type(model).__name__} needs")
    return model


def _sees_later_tokens(model: Any, tokens: torch.Tensor) -> bool:
    """Whether changing the second token moves the first one's logits by more than rounding would."""
    pairs = tokens[:, :2].repeat(2, 1)
    pairs[1, 1] = int(pairs[0, 1] == 0)
    with torch.no_grad():
        first, second = model(pairs, use_cache=False).logits.float().diff(dim=0)[0].abs().sum(1)
    return bool(first > 0.05 * second)


def load(args: argparse.Namespace, with_head: bool) -> tuple[Any, torch.Tensor]:
    """The model, and the text's first tokens as [1, tokens]. Exits with one line where it cannot.

    `with_head` asks for a model that predicts the next token.
    """
    try:
        import transformers  # only these commands need it

        text = args.text.read_text(encoding="utf-8-sig")
    except (ImportError, OSError, ValueError) as cause:
        raise SystemExit(f"cannot load {args.model} and {args.text}: {cause}") from None
    try:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call, unused-ignore]
        model = _load_model(args.model, args.dtype, with_head)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except (ImportError, OSError, ValueError) as cause:
        raise SystemExit(f"cannot load {args.model}: {cause}") from None
    limit = getattr(model.config, "max_position_embeddings", sys.maxsize)
    count = args.tokens or min(args.usual_tokens, limit)
    tokens = torch.tensor([tokenizer(text, verbose=False)["input_ids"][:count]], device=args.device)
    if tokens.numel() < 2:
        raise SystemExit(f"{args.text} gives fewer than two tokens")
    if tokens.numel() > limit:
        raise SystemExit(f"{args.model} takes at most {limit} tokens: lower --tokens")
    model = model.to(args.device).eval()
    if with_head and _sees_later_tokens(model, tokens):
        raise SystemExit(f"{args.model} sees later tokens, so it has no perplexity. {OTHER_MODELS}")
    return model, tokens


def padded_batch(tokens: torch.Tensor, size: int, side: str) -> dict[str, torch.Tensor]:
    """A model's arguments for a batch whose entries hold ever fewer tokens, from all down to 1 / size."""
    count = tokens.size(1)
    lengths = (torch.arange(size, 0, -1, device=tokens.device)[:, None] * count // size).clamp(min=1)
    position = torch.arange(count, device=tokens.device) - (count - lengths if side == "left" else 0)
    is_text = (position >= 0) & (position < lengths)
    position = position.clamp(min=0).expand(size, -1)
    arguments = {"input_ids": tokens[0, position] * is_text, "attention_mask": is_text.long()}
    return arguments | {"position_ids": position} if side == "left" else arguments
