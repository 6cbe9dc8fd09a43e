"""How far a language model moves when vea computes its attention: perplexity, KL and the top token.

On the CPU the variants' models compute it, with the bits that the GPU would give.
"""

import argparse
import inspect
import math
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import vea_torch

from . import language_model

ROWS_AT_ONCE = 256  # all of a long text's probabilities would take gigabytes
CACHE_HELP = "decode from a vea_torch.Cache: auto, 4, 8, 16 or a pair such as 8,4; may repeat"
PROMPT_HELP = "read N tokens at once, and score the rest one by one (with --cache, half of them)"


class Outcome(NamedTuple):
    logits: Tensor
    calls: str = ""  # how many went to vea, and to PyTorch
    layers: str = ""  # a cache's table


def logits_of(model: Any, tokens: Tensor) -> Tensor:
    """For each token but the first, given all before it."""
    with torch.no_grad():
        logits: Tensor = model(tokens, use_cache=False).logits[0, :-1]
    return logits


def decoded_logits(model: Any, tokens: Tensor, prompt: int, cache: Any) -> Tensor:
    """As `logits_of`, from the first token after the prompt on, with each token read alone."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    read = partial(model, use_cache=True, **{name: cache})
    with torch.no_grad():
        read(tokens[:, :prompt])
        return torch.cat([read(token).logits[0] for token in torch.split(tokens[:, prompt:-1], 1, 1)])


def per_token(logits: Tensor, unchanged: Tensor, tokens: Tensor) -> Tensor:
    """Rows of each token's loss, the KL from the unchanged model, and whether their top tokens agree."""
    parts = []
    for ours, theirs, wanted in zip(
        *(torch.split(x, ROWS_AT_ONCE) for x in (logits, unchanged, tokens[0, 1:])), strict=True
    ):
        log_q, log_p = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
        loss, divergence = -log_q.gather(1, wanted[:, None])[:, 0], (log_p.exp() * (log_p - log_q)).sum(-1)
        parts.append(torch.stack([loss, divergence, (ours.argmax(-1) == theirs.argmax(-1)).double()]))
    return torch.cat(parts, 1)


def setting(text: str) -> dict[str, Any]:
    """The arguments of swap for VARIANT+OPTION+OPTION=VALUE..."""
    variant, *options = text.split("+")
    chosen: dict[str, Any] = {}
    for name, _, value in (option.partition("=") for option in options):
        if name not in vea_torch.Quantizer._fields:
            raise ValueError(f"{name} is none of the options {', '.join(vea_torch.Quantizer._fields)}")
        is_word = name.endswith("granularity")
        chosen[name] = value if is_word else language_model.from_json(value or "true", f"--variant {text}")
    return {"variant": variant, "quantizer": vea_torch.Quantizer(**chosen)}


def cache_bits(text: str) -> str | tuple[int, int]:
    if not re.fullmatch(r"auto|(4|8|16)(,(4|8|16))?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, 4, 8, 16 or a pair such as 8,4")
    return text if text == "auto" else (int(text.split(",")[0]), int(text.split(",")[-1]))


def settings(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    names = args.variant or ([] if args.plan or args.recipe or args.cache else vea_torch.variants())
    named = [(name, setting(name)) for name in names] + [(path.name, {"plan": path}) for path in args.plan]
    for index, text in enumerate(args.recipe, 1):
        fields = (
            language_model.from_json(text, "--recipe") if text.lstrip().startswith("{") else {"base": text}
        )
        name = fields.get("name") or (text if "{" not in text else f"recipe-{index}")
        named.append((name, {"variant": vea_torch.Recipe(**fields)}))
    rows: dict[str, dict[str, Any]] = {}
    for place, (name, arguments) in enumerate(named, 1):  # a kernel and a recipe may share a name
        rows[f"{name} ({place})" if name in rows else name] = arguments
    for arguments in rows.values():  # a typo fails here, before the model takes its time to load
        with warnings.catch_warnings(), vea_torch.swap(**arguments):
            warnings.simplefilter("ignore")
    return rows


def under_swap(model: Any, tokens: Tensor, prompt: int, **arguments: Any) -> Outcome:
    import transformers

    with vea_torch.swap(**arguments) as report:
        if prompt:
            logits = decoded_logits(model, tokens, prompt, transformers.DynamicCache(config=model.config))
        else:
            logits = logits_of(model, tokens)
    return Outcome(logits, calls=f"{report.to_vea}, {report.to_pytorch}")


def from_a_cache(model: Any, tokens: Tensor, prompt: int, bits: str | tuple[int, int]) -> Outcome:
    model.set_attn_implementation("vea")
    cache = vea_torch.Cache(model.config, bits)
    return Outcome(decoded_logits(model, tokens, prompt, cache), layers=str(cache))


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Callable[..., Outcome]]]:
    """The flags, and the function that gives each row of the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    language_model.add_arguments(parser, tokens=4097, dtype="float32")
    add = parser.add_argument
    add("--variant", action="append", help="such as hopper, or hopper+rotate+v_range=2; may repeat (all)")
    add("--plan", action="append", type=Path, default=[], help="a file from vea report --plan; may repeat")
    add("--recipe", action="append", default=[], help='a ready recipe, or fields such as {"q": "nvfp4"}')
    add("--skip", nargs="+", default=[], help="layers to leave to PyTorch, by number or path")
    add("--cache", action="append", type=cache_bits, default=[], metavar="BITS", help=CACHE_HELP)
    add("--prompt", type=language_model.positive, metavar="N", help=PROMPT_HELP)
    args = parser.parse_args()
    skip = [int(name) if name.isdecimal() else name for name in args.skip]
    if skip and args.cache:
        parser.error("--skip does not go with --cache, which serves every layer")
    try:
        rows = {
            name: partial(under_swap, **arguments, skip=skip) for name, arguments in settings(args).items()
        }
    except (OSError, TypeError, ValueError) as cause:
        parser.error(str(cause))
    for bits in args.cache:
        rows["cache auto" if bits == "auto" else f"cache {bits[0]},{bits[1]}"] = partial(
            from_a_cache, bits=bits
        )
    return args, dict(rows)


def main() -> None:
    args, rows = parse_arguments()
    model, tokens = language_model.load(args, with_head=True)
    prompt = args.prompt or (tokens.size(1) // 2 if args.cache else 0)
    if (prompt or args.cache) and prompt > tokens.size(1) - 3:
        sys.exit(
            f"vea-perplexity: a prompt of {prompt} leaves too few of the {tokens.size(1)} tokens to predict"
        )

    unchanged, width = logits_of(model, tokens)[prompt:], max(12, *(len(name) + 1 for name in rows))
    unchanged_loss = per_token(unchanged, unchanged, tokens[:, prompt:])[0]
    after = f", after a prompt of {prompt}" if prompt else ""
    print(f"{args.model}, {len(unchanged)} predicted tokens of {args.text.name}{after}\n")
    titles = f"{'perplexity':>11}{'change':>9}{'std. error':>12}{'KL':>10}{'same top':>10}"
    print(f"{'attention':<{width}}{titles}  calls to vea, to PyTorch")
    print(f"{'unchanged':<{width}}{math.exp(unchanged_loss.mean()):>11.4f}", flush=True)
    tables = {}
    for name, run in rows.items():
        try:
            logits, calls, tables[name] = run(model, tokens, prompt)
        except (ValueError, vea_torch.UnsupportedError) as cause:
            sys.exit(f"vea-perplexity: {cause}")
        loss, divergence, agrees = per_token(logits, unchanged, tokens[:, prompt:])
        added = loss - unchanged_loss
        change, error = math.expm1(added.mean()), float(added.std()) / math.sqrt(len(added))
        figures = f"{math.exp(loss.mean()):>11.4f}{change:>+9.2%}{error:>12.2%}"
        figures += f"{divergence.mean():>10.5f}{agrees.mean():>10.1%}"
        print(f"{name:<{width}}{figures}  {calls}".rstrip(), flush=True)
    for name, table in tables.items():
        if table:
            print(f"\n{name}\n{table}")
