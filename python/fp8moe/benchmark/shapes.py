"""The sizes of a layer of routed experts, and one GPU's share of it."""

import dataclasses
import math
from dataclasses import dataclass

from fp8moe.formats.table import ceil_div, round_up
from fp8moe.spec.activation import Activation

_SIZE_LIMIT = 2**24  # far past any model, and low enough that no product of sizes overflows


@dataclass(frozen=True)
class Shape:
    experts: int  # on this GPU
    top_k: int
    hidden: int
    intermediate: int
    gated: bool = True
    remote_experts: int = 0  # that the router can choose too, and other GPUs hold

    def __post_init__(self) -> None:
        sizes = (self.experts, self.top_k, self.hidden, self.intermediate)
        if not all(0 < size < _SIZE_LIMIT for size in sizes) or self.top_k > self.routed_experts:
            raise ValueError(f"expected sizes from 1 to {_SIZE_LIMIT - 1}, with k at most E; got {self}")

    @property
    def routed_experts(self) -> int:
        return self.experts + self.remote_experts

    @property
    def activation(self) -> Activation:
        """SiLU stands for every gated one."""
        return Activation("silu" if self.gated else "relu2")

    @property
    def expert_values(self) -> int:
        return (3 if self.gated else 2) * self.hidden * self.intermediate

    @property
    def reached_share(self) -> float:
        """Of evenly routed tokens, those that have an expert on this GPU."""
        return 1 - math.comb(self.remote_experts, self.top_k) / math.comb(self.routed_experts, self.top_k)

    def expected_experts_used(self, tokens: int) -> float:
        return self.experts * (1 - (1 - self.top_k / self.routed_experts) ** tokens)

    def share(self, *, tp: int = 1, ep: int = 1) -> "Shape":
        """The first rank's, which is the largest."""
        for name, ranks, count in (("tensor", tp, self.intermediate), ("expert", ep, self.experts)):
            if ranks > count:
                raise ValueError(f"{name}-parallel size: expected at most {count} for {self}, got {ranks}")
        experts = ceil_div(self.experts, ep)
        # No cut falls inside a byte of 4-bit values.
        intermediate = self.intermediate if tp == 1 else round_up(ceil_div(self.intermediate, tp), 2)
        remote = self.routed_experts - experts
        return dataclasses.replace(self, experts=experts, intermediate=intermediate, remote_experts=remote)

    def __str__(self) -> str:
        experts = f"{self.experts} of {self.routed_experts}" if self.remote_experts else self.experts
        gate = "" if self.gated else ", no gate"
        return f"E={experts}, k={self.top_k}, H={self.hidden}, I={self.intermediate}{gate}"


MODELS = {
    "deepseek-v2-lite": Shape(64, 6, 2048, 1408),
    "deepseek-v2": Shape(160, 6, 5120, 1536),
    "deepseek-v3": Shape(256, 8, 7168, 2048),
    "deepseek-v4-flash": Shape(256, 6, 4096, 2048),
    "deepseek-v4-pro": Shape(384, 6, 7168, 3072),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "glm-5": Shape(256, 8, 6144, 2048),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880),
    "kimi-k2": Shape(384, 8, 7168, 2048),
    "llama-4-scout": Shape(16, 1, 5120, 8192),
    "llama-4-maverick": Shape(128, 1, 5120, 8192),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "nemotron-3-nano": Shape(128, 6, 2688, 1856, gated=False),
    "nemotron-3-super": Shape(512, 22, 1024, 2688, gated=False),
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
    "qwen3-235b-a22b": Shape(128, 8, 4096, 1536),
    "qwen3-next-80b-a3b": Shape(512, 10, 2048, 512),
    "qwen3.5-35b-a3b": Shape(256, 8, 2048, 512),
}


def parse_sizes(text: str) -> Shape:
    sizes = [size.strip() for size in text.split(",")]
    if len(sizes) != 4 or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"expected four whole numbers, E,k,H,I; got {text!r}")
    experts, top_k, hidden, intermediate = map(int, sizes)
    return Shape(experts, top_k, hidden, intermediate)
