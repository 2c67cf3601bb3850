"""Modules that stand in for transformers' own, with their signatures."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

from fp8moe import nn
from fp8moe.api.gemm import PackedWeight, grouped_gemm
from fp8moe.api.gradients import refusing_backward
from fp8moe.api.moe import Experts


class RoutedExperts(nn.MoE):
    """transformers passes the ids before the weights."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(hidden_states, top_k_weights, top_k_index)


class Llama4Moe(Llama4TextMoe):
    """The original runs every expert on every token, with most inputs scaled to zero."""

    def __init__(self, block: Any, experts: Experts) -> None:
        torch.nn.Module.__init__(self)
        self.top_k, self.router, self.shared_expert = block.top_k, block.router, block.shared_expert
        self.experts = nn.MoE(experts)  # type: ignore[assignment]

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden_states.flatten(0, -2)
        scores, logits = self.router(tokens)
        return self.shared_expert(tokens) + self.experts(tokens, *scores.topk(self.top_k)), logits


class GroupedLinear(nn.PackedModule):
    """DeepSeek-V4's block-diagonal projection: [..., groups, K] to [..., groups, N]."""

    packed: PackedWeight

    def __init__(self, packed: PackedWeight) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, x: Tensor) -> Tensor:
        by_group = x.movedim(-2, 0)
        rows = by_group.reshape(-1, x.shape[-1])
        counts = torch.full((len(by_group),), len(rows) // len(by_group), dtype=torch.int32, device=x.device)
        products = refusing_backward(grouped_gemm(rows, self.packed, counts), x)
        return products.view(*by_group.shape[:-1], products.shape[-1]).movedim(0, -2)

    def extra_repr(self) -> str:
        return str(self.packed)
