"""Reads one planned module's weights and puts it into the model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from fp8moe import nn
from fp8moe.api.gemm import prepare_weight
from fp8moe.checkpoint.layers import StoredLayer
from fp8moe.checkpoint.reader import Checkpoint, StoredModule, copy_to, widen
from fp8moe.formats import QTensor, slicing
from fp8moe.formats.quantization import quantize
from fp8moe.integrations.transformers import experts, modules
from fp8moe.integrations.transformers.plan import PlannedExperts, is_grouped


@dataclass(frozen=True)
class Builder:
    model: Any
    checkpoint: Checkpoint
    format: str | None
    device: torch.device
    options: dict[str, Any]

    def put_linear(self, path: str, pieces: list[StoredModule]) -> None:
        original = self.model.get_submodule(path)
        weights = [self._quantized(piece) for piece in pieces]
        options = self.checkpoint.options_for(weights, self.options)
        replacement: torch.nn.Module
        try:
            if is_grouped(original):
                replacement = modules.GroupedLinear(prepare_weight(_by_group(weights[0], original.n_groups), **options))
            else:
                bias = None if original.bias is None else original.bias.detach().to(self.device)
                replacement = nn.Linear(weights, bias, **options)
        except ValueError as error:
            raise pieces[0].error(error) from None
        self.model.set_submodule(path, replacement)

    def put_experts(self, path: str, planned: PlannedExperts) -> None:
        original, stored = self.model.get_submodule(path), planned.stored
        if planned.activation is None:
            self._fill_experts(original, stored)
            return
        prepared = stored.prepare(stored.whole(), self.format, self.device, planned.activation, self.options)
        if experts.is_registered(original):  # its block deals with identity experts
            prepared.identity_ids = range(0)
        if isinstance(original, Llama4TextExperts):
            block = path.rpartition(".")[0]
            self.model.set_submodule(block, modules.Llama4Moe(self.model.get_submodule(block), prepared))
        else:
            self.model.set_submodule(path, modules.RoutedExperts(prepared))

    def _quantized(self, module: StoredModule) -> QTensor:
        weight = copy_to(module.view(), self.device)
        if isinstance(weight, QTensor):
            return weight
        assert self.format is not None  # or the plan would have left it alone
        try:
            return quantize(weight, self.format)
        except ValueError as error:
            raise module.error(f"it cannot be quantized to {self.format}: {error}") from None

    def _fill_experts(self, module: Any, stored: StoredLayer) -> None:
        """transformers' own converters know neither scales nor every writer's names."""
        share, first = stored.whole(), experts.first_projection(module)
        w13_bias, w2_bias = stored.biases(share, self.device)
        for name, roles, bias in ((first, stored.roles[:-1], w13_bias), ("down_proj", ("down",), w2_bias)):
            weight = torch.zeros_like(getattr(module, name), device=self.device, memory_format=torch.contiguous_format)
            rows = (weight.mT if experts.is_transposed(module) else weight)[: stored.count]  # LongCat may have spares
            for role, targets in zip(roles, _parts(rows, len(roles), experts.is_interleaved(module)), strict=True):
                for target, matrix in zip(targets, stored.matrices(role, share, self.device), strict=True):
                    target.copy_(widen(copy_to(matrix, self.device), weight.dtype))
            setattr(module, name, torch.nn.Parameter(weight))
            if bias is not None:
                arranged = torch.empty_like(bias, dtype=weight.dtype)
                places = _parts(arranged, len(roles), experts.is_interleaved(module))
                for target, part in zip(places, bias.chunk(len(roles), 1), strict=True):
                    target.copy_(part)
                setattr(module, f"{name}_bias", torch.nn.Parameter(arranged))


def _by_group(weight: QTensor, groups: int) -> QTensor:
    """[groups * N, K] as [groups, N, K]."""
    height = weight.shape[0] // groups
    parts = (slicing.take_rows(weight, range(g * height, (g + 1) * height)) for g in range(groups))
    return slicing.stack(parts, groups, weight.device)


def _parts(tensor: Tensor, count: int, is_interleaved: bool) -> tuple[Tensor, ...]:
    """Views of the gate's and the up projection's rows, which are the second axis."""
    return tensor.unflatten(1, (-1, count)).unbind(2) if is_interleaved else tensor.chunk(count, 1)
