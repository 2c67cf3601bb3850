"""One expert's arithmetic, in float32."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fp8moe.formats.quantization import quantize
from fp8moe.spec.activation import OPTIONS, Activation
from fp8moe.spec.arguments import join_tokens
from fp8moe.spec.problem import Matrix


def activate(projected: Tensor, activation: Activation) -> Tensor:
    gate, up = projected.chunk(2, -1) if activation.gated else (projected, projected)
    options = OPTIONS | activation.options
    limit = options["limit"]
    up = _soft_cap(up.clamp(-limit, limit), options["up_softcap"])
    match activation.kind:
        case "silu":
            return functional.silu(gate.clamp(max=limit)) * up
        case "gelu":
            return functional.gelu(gate) * up
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * up
        case "swiglu_oai":
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(options["alpha"] * gate) * (up + options["beta"])
        case "swiglustep":
            return functional.silu(gate).clamp(max=limit) * up
        case "situ":
            return _soft_cap(gate, options["gate_softcap"]) * torch.sigmoid(gate) * up
        case "relu2":
            return up.relu().square()
        case "silu_no_mul":
            return functional.silu(up)
        case "gelu_no_mul":
            return functional.gelu(up)
        case "gelu_tanh_no_mul":
            return functional.gelu(up, approximate="tanh")
    raise NotImplementedError(f"the reference has no formula for the activation {activation.kind}")


def _soft_cap(values: Tensor, cap: float) -> Tensor:
    return values if cap == math.inf else cap * torch.tanh(values / cap)


@dataclass(frozen=True)
class Network:
    """w13 and w2 with the activation between them, or one plain weight."""

    matrices: tuple[Matrix, ...]
    activation: Activation
    round_activations: bool
    batch_invariant: bool

    @property
    def experts(self) -> int:
        return self.matrices[0].experts

    def read(self, x: Tensor, x_scale: Tensor | None) -> Tensor:
        """[rows, K] tokens as the first GEMM sees them."""
        if x_scale is not None:
            return join_tokens(x, x_scale).dequantize()
        return _round_to_fp8(x) if self.round_activations else x.float()

    def apply(self, expert: int, rows: Tensor) -> Tensor:
        weights = [_dequantize(matrix, expert) for matrix in self.matrices]
        with torch.autocast(rows.device.type, enabled=False):
            if not self.batch_invariant:
                return self._forward(weights, rows)
            # BLAS and vectorised maths round differently by batch size, position and alignment. A fresh copy of
            # each row, run alone, has none of these.
            return torch.cat([self._forward(weights, row.clone()) for row in rows.contiguous().split(1)])

    def _forward(self, weights: list[tuple[Tensor, Tensor | None]], rows: Tensor) -> Tensor:
        projected = functional.linear(rows, *weights[0])
        if len(weights) == 1:
            return projected
        activated = activate(projected, self.activation)
        if self.round_activations:
            activated = _round_to_fp8(activated.bfloat16())
        return functional.linear(activated, *weights[1])


def _round_to_fp8(rows: Tensor) -> Tensor:
    return quantize(rows, "fp8_group").dequantize()


def _dequantize(matrix: Matrix, expert: int) -> tuple[Tensor, Tensor | None]:
    pieces = [piece.dequantize_matrix((expert,)) for piece in matrix.pieces]
    weight = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    return weight, None if matrix.bias is None else matrix.bias[expert]
