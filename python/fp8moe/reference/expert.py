"""One expert's arithmetic, in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fp8moe.formats.quantization import quantize
from fp8moe.reference.adapters import NO_ADAPTER, Adapter
from fp8moe.spec.activation import KINDS, OPTIONS, Activation, soft_cap
from fp8moe.spec.arguments import join_tokens
from fp8moe.spec.problem import Matrix

_Weight = tuple[Tensor, Tensor | None]  # with its bias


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

    def apply(self, expert: int, rows: Tensor, adapter: Adapter = NO_ADAPTER, exact: Tensor | None = None) -> Tensor:
        """An adapter reads `exact`: the rows before any rounding."""
        weights = [_dequantize(matrix, expert) for matrix in self.matrices]
        rows = rows.contiguous()  # BLAS rounds a transposed operand differently
        exact = rows if exact is None else exact.contiguous()
        with torch.autocast(rows.device.type, enabled=False):
            if not self.batch_invariant:
                return self._forward(weights, adapter, rows, exact)
            # BLAS and vectorised maths round differently by batch size, position and alignment. A fresh copy of
            # each row, run alone, has none of these.
            pairs = zip(rows.split(1), exact.split(1), strict=True)
            return torch.cat([self._forward(weights, adapter, row.clone(), own.clone()) for row, own in pairs])

    def _forward(self, weights: list[_Weight], adapter: Adapter, rows: Tensor, exact: Tensor) -> Tensor:
        projected = functional.linear(rows, *weights[0])
        if len(weights) == 1:
            return projected
        projected = adapter.add(("gate", "up") if self.activation.gated else ("up",), exact, projected)
        activated = activate(projected, self.activation)
        rounded = _round_to_fp8(activated.bfloat16()) if self.round_activations else activated
        return adapter.add(("down",), activated, functional.linear(rounded, *weights[1]))


def _round_to_fp8(rows: Tensor) -> Tensor:
    return quantize(rows, "fp8_group").dequantize()


def _dequantize(matrix: Matrix, expert: int) -> _Weight:
    pieces = [piece.dequantize_matrix((expert,)) for piece in matrix.pieces]
    weight = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    return weight, None if matrix.bias is None else matrix.bias[expert]
