"""How many calls went to vea, and why the others did not."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class SwapReport:
    """How many calls went each way."""

    to_vea: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # why calls were left to PyTorch

    @property
    def to_pytorch(self) -> int:
        return self.reasons.total()

    def clear(self) -> None:
        self.to_vea = 0
        self.reasons.clear()

    def __str__(self) -> str:
        reasons = (f"  {count}: {reason}" for reason, count in self.reasons.most_common())
        return "\n".join([f"attention calls: {self.to_vea} to vea, {self.to_pytorch} to PyTorch", *reasons])
