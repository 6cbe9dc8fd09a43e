"""A fingerprint of a model's weights, which tells checkpoints apart and is the same in any dtype.

It reads SHAPES-FIRST-SIGNS-SIZES: digests of the shapes, of some signs in the first matrix, and of some signs
in every weight, and then the weights' sizes. It ends early where weights cannot be read, as when they are
offloaded, and vea 0.2 wrote only the first two parts. Two are compared on the parts that both have.
"""

import hashlib
import math

import torch
from torch import Tensor, nn

from ..problem.masks import is_capturing
from .layers import unwrapped_path

FIRST_SIGNS, SIGNS_OF_A_WEIGHT = 256, 1024
BUCKETS, DIGITS = 23, 3  # weights add their logarithmic sizes to these by turns
STEPS_PER_NAT = 50  # a step is 2%, and rounding to bf16 moves a size by at most 0.4%
SMALLEST_SIZE = 1e-3  # f16 flushes what is much smaller


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_readable(weight: Tensor) -> bool:
    return type(weight) is Tensor and not weight.is_meta and not is_capturing(weight.device)


def _signs(weight: Tensor) -> bytes:
    stride = weight.numel() // SIGNS_OF_A_WEIGHT | 1  # odd, so that it does not keep to one column
    return bytes(weight.flatten()[::stride].float().signbit().tolist())


def _log_size(weight: Tensor) -> float:
    """By the 8-norm of the rows' lengths, which shows a few large channels too."""
    rows = weight.flatten(1) if weight.dim() > 1 else weight.reshape(-1, 1)
    parts = torch.split(rows, max(1, (1 << 22) // rows.size(1)))  # each becomes a copy in f32
    lengths = torch.cat([torch.linalg.vector_norm(part.float(), dim=1) for part in parts])
    size = float(torch.linalg.vector_norm(lengths.cpu().double().nan_to_num(0, 0), 8))
    return math.log(size + SMALLEST_SIZE)


def _sizes(weights: list[Tensor]) -> str:
    sums = (sum(map(_log_size, weights[bucket::BUCKETS])) for bucket in range(min(BUCKETS, len(weights))))
    return "".join(f"{round(STEPS_PER_NAT * total) % 16**DIGITS:0{DIGITS}x}" for total in sums)


def model_id(model: nn.Module) -> str:
    named = [(unwrapped_path(name), weight.data) for name, weight in model.named_parameters()]
    parts = [digest(repr([(name, tuple(weight.shape)) for name, weight in named]))]
    weights = [weight for _, weight in named if weight.numel() > 0 and not weight.is_complex()]
    first = next((weight for weight in weights if weight.dim() > 1), None)
    if first is not None and _is_readable(first) and first.element_size() >= 2:
        parts.append(digest(repr(first.flatten()[-FIRST_SIGNS:].signbit().tolist())))
    else:
        parts.append("")
    if weights and all(map(_is_readable, weights)):
        parts += [digest(b"".join(map(_signs, weights)).hex()), _sizes(weights)]
    return "-".join(parts)


def _are_near(sizes: str, other_sizes: str) -> bool:
    """Within one step, since another dtype may fall on the other side of a rounding."""
    starts = range(0, len(sizes), DIGITS)
    try:
        steps = [int(sizes[at : at + DIGITS], 16) - int(other_sizes[at : at + DIGITS], 16) for at in starts]
    except ValueError:
        return False
    return all((step + 1) % 16**DIGITS <= 2 for step in steps)


def is_same_model(one_id: str, other_id: str) -> bool:
    pairs = list(zip(one_id.split("-"), other_id.split("-"), strict=False))
    digests_agree = all(one == other for one, other in pairs[:3] if one and other)
    return digests_agree and all(_are_near(one, other) for one, other in pairs[3:])
