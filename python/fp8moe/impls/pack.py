"""The kernels and fakes of the pack ops, and `workspace_bytes`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8moe.backends import registry
from fp8moe.formats import QTensor, from_storage
from fp8moe.prepare.pack import pack, predict_layout
from fp8moe.runtime import ops
from fp8moe.spec.activation import Activation
from fp8moe.spec.descriptor import Descriptor
from fp8moe.spec.problem import Options, Problem, experts_problem, weight_problem


def _qtensors(
    data: Sequence[Tensor],
    scales: Sequence[Tensor],
    global_scales: Sequence[Tensor | None],
    formats: str,
    blocks: Sequence[int],
    zero_points: Sequence[Tensor | None] | None = None,
) -> list[QTensor]:
    names = formats.split(",")
    if zero_points is None:
        zero_points = [None] * len(data)
    lists = {
        "scales": scales,
        "global_scales": global_scales,
        "formats": names,
        "blocks": blocks,
        "zero_points": zero_points,
    }
    for name, values in lists.items():
        if len(values) != len(data):
            raise ValueError(f"{name}: expected {len(data)} entries like data, got {len(values)}")
    return [from_storage(*parts) for parts in zip(data, scales, names, global_scales, blocks, zero_points, strict=True)]


def _read_pack_experts(
    weights: list[QTensor],
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float | None = None,
    backend: str = "auto",
    weight_only: bool | None = None,
    fp4_activations: bool = False,
    batch_invariant: bool = False,
    beta: float | None = None,
    gate_softcap: float | None = None,
    up_softcap: float | None = None,
) -> tuple[Problem, str]:
    formula = Activation(
        activation, limit=limit, alpha=alpha, beta=beta, gate_softcap=gate_softcap, up_softcap=up_softcap
    )
    options = Options(formula, weight_only, fp4_activations, batch_invariant)
    return experts_problem(weights[:-1], weights[-1], w13_bias, w2_bias, options), backend


def _read_pack_weight(
    weights: list[QTensor],
    backend: str = "auto",
    weight_only: bool | None = None,
    fp4_activations: bool = False,
    batch_invariant: bool = False,
) -> tuple[Problem, str]:
    options = Options(weight_only=weight_only, fp4_activations=fp4_activations, batch_invariant=batch_invariant)
    return weight_problem(weights, options), backend


def _register_pack_op(name: str, read: Callable[..., tuple[Problem, str]]) -> None:
    # The zero points come last, after the options, and like those are left out when they have their default.
    last = len(getattr(torch.ops.fp8moe, name).default._schema.arguments) - 1

    def kernel(*args: Any, fake: bool = False) -> tuple[list[Tensor], Tensor]:
        problem, requested = read(_qtensors(*args[:5], *args[last:]), *args[5:last])
        if fake:
            layout = predict_layout(problem, requested)
            fields = len(layout.descriptor.encode())
            return layout.allocate(problem.device), torch.empty(fields, dtype=torch.int64, device="cpu")
        packed = pack(problem, requested)
        return packed.tensors, torch.tensor(packed.layout.descriptor.encode(), dtype=torch.int64, device="cpu")

    ops.LIBRARY.impl(name, kernel, ops.EVERY_DEVICE)
    torch.library.register_fake(f"fp8moe::{name}", lambda *args: kernel(*args, fake=True), lib=ops.LIBRARY)


def _workspace_bytes(encoded: Sequence[int], tokens: int, top_k: int) -> int:
    return registry.workspace_bytes(Descriptor.decode(encoded), tokens, top_k)


_register_pack_op("pack_experts", _read_pack_experts)
_register_pack_op("pack_weight", _read_pack_weight)
ops.LIBRARY.impl("workspace_bytes", _workspace_bytes, ops.EVERY_DEVICE)
