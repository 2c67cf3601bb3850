"""One expert's arithmetic, in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fp8moe.formats.quantization import quantize
from fp8moe.spec.activation import KINDS, OPTIONS, Activation, soft_cap
from fp8moe.spec.arguments import join_tokens
from fp8moe.spec.problem import Matrix


def activate(projected: Tensor, activation: Activation) -> Tensor:
    gate, up = projected.chunk(2, -1) if activation.gated else (projected, projected)
    options = OPTIONS | activation.options
    limit = options["limit"]
    return KINDS[activation.kind].formula(gate, soft_cap(up.clamp(-limit, limit), options["up_softcap"]), options)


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
