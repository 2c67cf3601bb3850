"""One GEMM: on a single matrix, or on rows that are sorted by expert."""

import itertools

import torch
from torch import Tensor

from fp8moe.api.prepared import Prepared
from fp8moe.formats import QTensor
from fp8moe.runtime import ops
from fp8moe.spec.arguments import (
    as_rows,
    check_bias,
    check_buffers,
    check_counts,
    check_dense_rows,
    check_one_matrix,
    check_rows,
    default_out_dtype,
    split_tokens,
)
from fp8moe.spec.problem import Options, Weights, weight_problem


class PackedWeight(Prepared):
    """A weight packed by `prepare_weight`."""

    def workspace_bytes(self, rows: int) -> int:
        """Enough for `grouped_gemm` and `linear` on up to `rows` rows."""
        return self._workspace_bytes(rows, 1)

    def update(self, weight: Weights) -> None:
        """Replaces the weight in place, so that captured graphs see it. A refusal leaves the old one intact."""
        self._update(weight_problem(weight, self._options))


def prepare_weight(
    weight: Weights,
    *,
    backend: str = "auto",
    weight_only: bool | None = None,
    fp4_activations: bool = False,
    batch_invariant: bool = False,
) -> PackedWeight:
    """Checks and packs an [N, K] or [E, N, K] weight, or a sequence of them joined along N.

    Joined weights keep their own scales, so no value changes. The options are those of `prepare_experts`.
    """
    options = Options(weight_only=weight_only, fp4_activations=fp4_activations, batch_invariant=batch_invariant)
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
    _check_packed(packed)
    data, scale = split_tokens(x)
    device, width = packed.device, packed._output_width
    check_rows(data, scale, packed._input_width, device)
    check_counts(counts, packed._experts, data.shape[0], device)
    check_buffers(data, width, out, workspace, device)
    if out is None:
        out = torch.zeros(data.shape[0], width, dtype=default_out_dtype(data), device=device)
    ops.grouped_gemm(data, scale, packed._packed, packed._descriptor, counts, out, workspace)
    return out


def linear(
    x: Tensor | QTensor,
    packed: PackedWeight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Multiplies x [..., K] by the transposed [N, K] weight, and adds `bias` [N] in float32 before rounding once.

    The result is [..., N], and `out` may be x.
    """
    _check_packed(packed)
    check_one_matrix("packed", packed._experts)
    data, scale = split_tokens(x)
    device, width = packed.device, packed._output_width
    check_dense_rows(data, scale, packed._input_width, device)
    check_bias(bias, width, device)
    check_buffers(data, width, out, workspace, device)
    shape = data.shape
    is_flat = len(shape) == 2
    if not is_flat:
        data, scale = as_rows(data), None if scale is None else as_rows(scale)
    if out is not None and (is_flat or _has_evenly_spaced_rows(out)):
        ops.linear(data, scale, packed._packed, packed._descriptor, bias, out if is_flat else as_rows(out), workspace)
        return out

    result = torch.empty(
        data.shape[0], width, dtype=default_out_dtype(data) if out is None else out.dtype, device=device
    )
    ops.linear(data, scale, packed._packed, packed._descriptor, bias, result, workspace)
    if not is_flat:
        result = result.view(*shape[:-1], width)
    if out is not None:
        with torch.no_grad():  # like the op, which writes to an `out` that requires gradients
            return out.copy_(result)
    return result


def _check_packed(packed: object) -> None:
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed: expected the result of prepare_weight, got {type(packed).__name__}")


def _has_evenly_spaced_rows(tensor: Tensor) -> bool:
    """Whether `as_rows` gives a view."""
    if tensor.is_contiguous():
        return True
    axes = [(tensor.shape[i], tensor.stride(i)) for i in range(tensor.dim() - 1) if tensor.shape[i] != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
