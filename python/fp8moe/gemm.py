"""One GEMM over rows that are sorted by expert."""

import torch
from torch import Tensor

from fp8moe import ops
from fp8moe.arguments import check_buffers, check_counts, check_rows, default_out_dtype, split_tokens
from fp8moe.formats import QTensor
from fp8moe.prepared import Prepared
from fp8moe.problem import Options, Weights, weight_problem


class PackedWeight(Prepared):
    """A weight packed by `prepare_weight`."""

    def workspace_bytes(self, rows: int) -> int:
        """Enough for `grouped_gemm` on up to `rows` rows."""
        return self._workspace_bytes(rows, 1)

    def update(self, weight: Weights) -> None:
        """Replaces the weight in place, so that captured graphs see it. A refusal leaves the old one intact."""
        self._update(weight_problem(weight, self._options))


def prepare_weight(
    weight: Weights, *, backend: str = "auto", weight_only: bool | None = None, fp4_activations: bool = False
) -> PackedWeight:
    """Checks and packs an [N, K] or [E, N, K] weight, or a sequence of them joined along N."""
    options = Options(weight_only=weight_only, fp4_activations=fp4_activations)
    return PackedWeight(weight_problem(weight, options), backend)


def grouped_gemm(
    x: Tensor | QTensor,
    packed: PackedWeight,
    counts: Tensor,
    *,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Multiplies the first counts[0] rows of x by expert 0's transposed weight, the next counts[1] by expert 1's, ...

    x is [rows, K] and the result [rows, N]. Remaining rows of `out` are left untouched, and are zero when it is
    allocated here.
    """
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed: expected the result of prepare_weight, got {type(packed).__name__}")
    data, scale = split_tokens(x)
    device, width = packed.device, packed._output_width
    check_rows(data, scale, packed._input_width, device)
    check_counts(counts, packed._experts, data.shape[0], device)
    check_buffers(data, width, out, workspace, device)
    if out is None:
        out = torch.zeros(data.shape[0], width, dtype=default_out_dtype(data), device=device)
    ops.grouped_gemm(data, scale, packed._packed, packed._descriptor, counts, out, workspace)
    return out
