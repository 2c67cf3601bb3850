"""The Python kernels and fakes of the pack and run ops. The ops are public, so they check their own arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8moe.backends import reference
from fp8moe.backends.triton.backend import launch_gemm
from fp8moe.formats import QTensor, from_storage
from fp8moe.prepare import selection
from fp8moe.reference import layers
from fp8moe.reference.expert import Network
from fp8moe.runtime import ops
from fp8moe.spec import arguments
from fp8moe.spec.activation import Activation
from fp8moe.spec.descriptor import Descriptor
from fp8moe.spec.problem import Options, Problem, experts_problem, weight_problem


def _unpack(packed: Sequence[Tensor], encoded: Sequence[int], is_layer: bool) -> tuple[Network, Descriptor]:
    descriptor = Descriptor.decode(encoded)
    if descriptor.backend != reference.Reference.name:
        build = ops.build()
        reason = build if isinstance(build, str) else "it takes CUDA tensors only"
        raise RuntimeError(f"descriptor: the {descriptor.backend} back end cannot run this call: {reason}")
    if bool(descriptor.intermediate) != is_layer:
        expected, got = ("pack_experts", "pack_weight") if is_layer else ("pack_weight", "pack_experts")
        raise ValueError(f"descriptor: expected one from {expected}, got one from {got}")
    return reference.unpack(packed, descriptor), descriptor


def _fused_moe(
    x: Tensor,
    x_scale: Tensor | None,
    packed: Sequence[Tensor],
    encoded: Sequence[int],
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    output_scale: float,
    weight_on_input: bool,
    out: Tensor,
    workspace: Tensor | None,
) -> None:
    network, descriptor = _unpack(packed, encoded, is_layer=True)
    device = packed[0].device
    arguments.check_rows(x, x_scale, descriptor.input_width, device)
    arguments.check_routing(len(x), topk_weights, topk_ids, expert_map, output_scale, device)
    arguments.check_buffers(x, descriptor.output_width, out, workspace, device)
    layers.fused_moe(x, x_scale, network, topk_weights, topk_ids, expert_map, output_scale, weight_on_input, out)


def _masked_moe(
    x: Tensor,
    x_scale: Tensor | None,
    packed: Sequence[Tensor],
    encoded: Sequence[int],
    counts: Tensor,
    out: Tensor,
    workspace: Tensor | None,
) -> None:
    network, descriptor = _unpack(packed, encoded, is_layer=True)
    device = packed[0].device
    arguments.check_masked_rows(x, x_scale, descriptor.experts, descriptor.input_width, device)
    arguments.check_counts(counts, descriptor.experts, x.shape[0] * x.shape[1], device)
    arguments.check_buffers(x, descriptor.output_width, out, workspace, device)
    layers.masked_moe(x, x_scale, network, counts, out)


def _grouped_gemm(
    x: Tensor,
    x_scale: Tensor | None,
    packed: Sequence[Tensor],
    encoded: Sequence[int],
    counts: Tensor,
    out: Tensor,
    workspace: Tensor | None,
) -> None:
    network, descriptor = _unpack(packed, encoded, is_layer=False)
    device = packed[0].device
    arguments.check_rows(x, x_scale, descriptor.input_width, device)
    arguments.check_counts(counts, descriptor.experts, len(x), device)
    arguments.check_buffers(x, descriptor.output_width, out, workspace, device)
    layers.grouped_gemm(x, x_scale, network, counts, out)


def _linear(
    x: Tensor,
    x_scale: Tensor | None,
    packed: Sequence[Tensor],
    encoded: Sequence[int],
    bias: Tensor | None,
    out: Tensor,
    workspace: Tensor | None,
) -> None:
    network, descriptor = _unpack(packed, encoded, is_layer=False)
    device = packed[0].device
    arguments.check_one_matrix("packed", descriptor.experts)
    arguments.check_rows(x, x_scale, descriptor.input_width, device)
    arguments.check_row_count(len(x))
    arguments.check_bias(bias, descriptor.output_width, device)
    arguments.check_buffers(x, descriptor.output_width, out, workspace, device)
    layers.linear(x, x_scale, network, bias, out)


def _fake_run(*args: Any) -> None:
    """These ops only write to their arguments. A real call comes here too, if any one of its tensors is on meta."""
    values = (value for arg in args for value in (arg if isinstance(arg, (list, tuple)) else (arg,)))
    devices = {value.device.type for value in values if isinstance(value, Tensor)}
    if "meta" in devices and len(devices) > 1:
        raise ValueError(f"expected every tensor on one device, got some on {' and '.join(sorted(devices))}")


def _register_run_op(name: str, kernel: Callable[..., None]) -> None:
    for op in (name, ops.python_twin(name)):
        ops.LIBRARY.impl(op, torch.no_grad()(kernel), ops.EVERY_DEVICE)
        torch.library.register_fake(f"fp8moe::{op}", _fake_run, lib=ops.LIBRARY)


def _qtensors(
    data: Sequence[Tensor],
    scales: Sequence[Tensor],
    global_scales: Sequence[Tensor | None],
    formats: str,
    blocks: Sequence[int],
) -> list[QTensor]:
    names = formats.split(",")
    lists = {"scales": scales, "global_scales": global_scales, "formats": names, "blocks": blocks}
    for name, values in lists.items():
        if len(values) != len(data):
            raise ValueError(f"{name}: expected {len(data)} entries like data, got {len(values)}")
    return [from_storage(*parts) for parts in zip(data, scales, names, global_scales, blocks, strict=True)]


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
    def kernel(*args: Any, fake: bool = False) -> tuple[list[Tensor], Tensor]:
        problem, requested = read(_qtensors(*args[:5]), *args[5:])
        backend = selection.choose_proven(problem, requested)
        if fake:
            layout = backend.layout(problem)
            fields = len(layout.descriptor.encode())
            return layout.allocate(problem.device), torch.empty(fields, dtype=torch.int64, device="cpu")
        packing = selection.plan(problem, backend)
        packed = packing.layout.allocate(problem.device)
        selection.write(packing, packed)
        return packed, torch.tensor(packing.layout.descriptor.encode(), dtype=torch.int64, device="cpu")

    ops.LIBRARY.impl(name, kernel, ops.EVERY_DEVICE)
    torch.library.register_fake(f"fp8moe::{name}", lambda *args: kernel(*args, fake=True), lib=ops.LIBRARY)


def _workspace_bytes(encoded: Sequence[int], tokens: int, top_k: int) -> int:
    return selection.workspace_bytes(Descriptor.decode(encoded), tokens, top_k)


_register_run_op("fused_moe", _fused_moe)
_register_run_op("masked_moe", _masked_moe)
_register_run_op("grouped_gemm", _grouped_gemm)
_register_run_op("linear", _linear)
_register_pack_op("pack_experts", _read_pack_experts)
_register_pack_op("pack_weight", _read_pack_weight)
ops.LIBRARY.impl("workspace_bytes", _workspace_bytes, ops.EVERY_DEVICE)
ops.LIBRARY.impl("_triton_gemm", launch_gemm, "CUDA")
