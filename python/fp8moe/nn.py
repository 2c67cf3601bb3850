"""`linear` and `fused_moe` as modules, for inference."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from fp8moe.api.gemm import PackedWeight, linear, prepare_weight
from fp8moe.api.gradients import refusing_backward
from fp8moe.api.moe import Experts, check_experts, fused_moe
from fp8moe.api.prepared import NOT_STORED, Prepared
from fp8moe.formats import QTensor
from fp8moe.formats.quantization import quantize
from fp8moe.runtime.checks import FLOAT_DTYPES, check_flag, check_number, check_shape, check_tensor, shape_error
from fp8moe.spec import arguments
from fp8moe.spec.arguments import as_rows
from fp8moe.spec.problem import Weights

__all__ = ["Linear", "MoE"]

_Self = TypeVar("_Self", bound="PackedModule")


class PackedModule(torch.nn.Module):
    """Packed tensors are neither parameters nor buffers, so no cast of a model reaches them."""

    packed: Prepared

    def _apply(self: _Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Self:
        """Every move and cast of a module comes through here, and only shows where it goes by acting on a tensor."""
        here = self.packed.device
        there = fn(torch.empty(0, dtype=torch.uint8, device=here)).device
        if there != here:
            raise RuntimeError(
                f"device: expected {here}, for which {self.packed} was packed, got {there}; "
                f"move the QTensors to {there} and prepare them again, or load the model there"
            )
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> NoReturn:
        # Leaving the weights out would let a save succeed without them.
        raise RuntimeError(f"state_dict: {prefix}packed is {self.packed}, and {NOT_STORED}")


class Linear(PackedModule):
    """`fp8moe.linear` with its weight and bias.

    `weight` is a PackedWeight, or what `prepare_weight` takes, which then gets `prepare_options` too.
    """

    packed: PackedWeight
    bias: torch.nn.Parameter | None

    def __init__(self, weight: PackedWeight | Weights, bias: Tensor | None = None, **prepare_options: Any) -> None:
        super().__init__()
        if not isinstance(weight, PackedWeight):
            weight = prepare_weight(weight, **prepare_options)
        elif prepare_options:
            raise TypeError(f"{', '.join(prepare_options)}: expected no options, since weight is already packed")
        arguments.check_one_matrix("weight", weight._experts)
        arguments.check_bias(bias, weight._output_width, weight.device)
        self.packed = weight
        self.in_features, self.out_features = weight._input_width, weight._output_width
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=False)
        self.register_parameter("bias", bias)

    @classmethod
    def from_float(cls, module: torch.nn.Linear, format: str, **prepare_options: Any) -> "Linear":
        """Quantizes a layer where it lies, and shares nothing with it."""
        if not isinstance(module, torch.nn.Linear):
            raise TypeError(f"module: expected a torch.nn.Linear, got {type(module).__name__}")
        bias = None if module.bias is None else module.bias.detach().clone()
        return cls(quantize(module.weight, format), bias, **prepare_options).train(module.training)

    def forward(self, x: Tensor | QTensor) -> Tensor:
        """[..., in_features] to [..., out_features]."""
        return refusing_backward(linear(_autocast(x), self.packed, self.bias), x, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self.packed}"


class MoE(PackedModule):
    """`fp8moe.fused_moe` with its experts and options. The caller routes."""

    packed: Experts

    def __init__(
        self,
        experts: Experts,
        *,
        expert_map: Tensor | None = None,
        output_scale: float = 1.0,
        weight_on_input: bool | None = None,
    ) -> None:
        super().__init__()
        check_experts(experts)
        arguments.check_expert_map(expert_map, experts.device)
        check_number("output_scale", output_scale)
        if weight_on_input is None:
            weight_on_input = experts.weight_on_input
        check_flag("weight_on_input", weight_on_input)
        self.packed = experts
        self.num_experts, self.hidden_size = experts._experts, experts._input_width
        self.expert_map = expert_map  # as a buffer, `type` and `to_empty` would overwrite it
        self.output_scale, self.weight_on_input = output_scale, weight_on_input

    def forward(self, x: Tensor | QTensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """x and the result are [..., H], and the other two [..., k]."""
        return refusing_backward(self._run_on_rows(_autocast(x), topk_weights, topk_ids), x, topk_weights)

    def _run_on_rows(self, x: Tensor | QTensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        if not isinstance(x, (Tensor, QTensor)) or len(x.shape) == 2:
            return self._run(x, topk_weights, topk_ids)
        data, scale = arguments.split_tokens(x)
        arguments.check_dense_rows(data, scale, self.hidden_size, self.packed.device)
        check_tensor("topk_ids", topk_ids, arguments.INDEX_DTYPES, None)
        check_tensor("topk_weights", topk_weights, FLOAT_DTYPES, None)
        if topk_ids.dim() != data.dim() or topk_ids.shape[:-1] != data.shape[:-1]:
            raise shape_error("topk_ids", f"[..., top_k] to match x {list(data.shape)}", topk_ids.shape)
        check_shape("topk_weights", topk_weights, topk_ids.shape)
        rows = as_rows(data) if scale is None else arguments.join_tokens(as_rows(data), as_rows(scale))
        return self._run(rows, as_rows(topk_weights), as_rows(topk_ids)).view(data.shape)

    def _run(self, x: Tensor | QTensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        return fused_moe(
            x,
            self.packed,
            topk_weights,
            topk_ids,
            expert_map=self.expert_map,
            output_scale=self.output_scale,
            weight_on_input=self.weight_on_input,
        )

    def extra_repr(self) -> str:
        options = f"output_scale={self.output_scale}, weight_on_input={self.weight_on_input}"
        return f"{self.packed}, expert_map={self.expert_map is not None}, {options}"


def _autocast(x: Tensor | QTensor) -> Tensor | QTensor:
    """Under autocast, norms hand on float32, which torch's own layers narrow."""
    if isinstance(x, Tensor) and x.dtype == torch.float32 and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x
