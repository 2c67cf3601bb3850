"""The plain-torch back end. It packs by copying, so that `update` never writes to a caller's tensors.

Each matrix packs as (data, scale, global scale or zero points) for every piece, and then the bias; absent tensors are
[E, 0].
The descriptor's extra integers give, for each matrix, its piece count and then (format, block size) for each piece.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8moe.backends.base import Layout, Packing, TensorSpec
from fp8moe.formats import QTensor, from_storage
from fp8moe.formats.minifloats import decode_scale
from fp8moe.formats.table import FORMATS
from fp8moe.reference.expert import Network
from fp8moe.spec.descriptor import Descriptor, Flags, KernelFamily
from fp8moe.spec.problem import Matrix, Problem


class Reference:
    name = "reference"
    families = (KernelFamily.REFERENCE,)

    def refusals(self, problem: Problem, forced: bool) -> list[str]:
        reasons = []
        if problem.device.type != "cpu" and not forced:
            reasons.append('it is too slow to be chosen for a GPU; pass backend="reference" to run it anyway')
        if problem.options.fp4_activations:
            reasons.append("it does not round activations to FP4; pass fp4_activations=False")
        return reasons

    def rounds_activations(self, problem: Problem) -> bool:
        return problem.options.weight_only is False

    def values_choose_layout(self, problem: Problem) -> bool:
        return False

    def load_kernels(self, problem: Problem) -> None:
        pass

    def layout(self, problem: Problem) -> Layout:
        extra = []
        for matrix in problem.matrices:
            extra.append(len(matrix.pieces))
            for piece in matrix.pieces:
                extra += [list(FORMATS).index(piece.format), piece.block[0]]
        flags = Flags.ROUNDS_ACTIVATIONS if self.rounds_activations(problem) else Flags.NONE
        absent = (problem.matrices[0].experts, 0)
        specs = (TensorSpec(absent if t is None else tuple(t.shape), dtype) for t, dtype in _sources(problem))
        return Layout(problem.descriptor(KernelFamily.REFERENCE, flags, extra), tuple(specs))

    def plan(self, problem: Problem, current: Layout | None = None) -> Packing:
        layout = self.layout(problem)
        activations = "rounded to FP8" if layout.descriptor.rounds_activations else "not rounded"
        summary = f"plain torch in float32, for checking and not for speed; activations are {activations}"
        return Packing(layout, summary, functools.partial(_pack, problem))

    def workspace_bytes(self, descriptor: Descriptor, tokens: int, top_k: int) -> int:
        return 0


def _pack(problem: Problem, packed: Sequence[Tensor]) -> None:
    for (source, dtype), target in zip(_sources(problem), packed, strict=True):
        if source is not None:
            target.copy_(decode_scale(source) if dtype == torch.float32 else source.view(dtype))


def _sources(problem: Problem) -> list[tuple[Tensor | None, torch.dtype]]:
    """What goes into each packed tensor, and as which type."""
    sources: list[tuple[Tensor | None, torch.dtype]] = []
    for matrix in problem.matrices:
        for piece in matrix.pieces:
            spec = FORMATS[piece.format]
            scale_dtype = torch.float32 if torch.float32 in spec.scale_dtypes else torch.uint8
            third = (piece.zero_point, torch.uint8) if spec.takes_zero_point else (piece.global_scale, torch.float32)
            sources += [(piece.data, torch.uint8), (piece.scale, scale_dtype), third]
        sources.append((matrix.bias, torch.float32))
    return sources


def unpack(packed: Sequence[Tensor], descriptor: Descriptor) -> Network:
    tensors, extra = iter(packed), iter(descriptor.extra)

    def optional() -> Tensor | None:
        tensor = next(tensors)
        return tensor if tensor.numel() else None

    def piece() -> QTensor:
        format, block = list(FORMATS)[next(extra)], next(extra)
        data, scale, third = next(tensors), next(tensors), optional()
        global_scale, zero_point = (None, third) if FORMATS[format].takes_zero_point else (third, None)
        return from_storage(data, scale, format, global_scale, block, zero_point)

    mismatch = f"packed: expected the tensors packed with this descriptor, got {len(packed)} others"
    try:
        names = ("w13", "w2") if descriptor.intermediate_size else ("weight",)
        matrices = [Matrix(name, tuple([piece() for _ in range(next(extra))]), optional()) for name in names]
    except StopIteration:
        raise ValueError(mismatch) from None
    first, last = matrices[0], matrices[-1]
    sizes = (first.experts, last.rows, first.columns, last.columns if descriptor.intermediate_size else 0)
    described = (descriptor.experts, descriptor.output_width, descriptor.input_width, descriptor.intermediate_size)
    if sizes != described or next(tensors, None) is not None:
        raise ValueError(mismatch)
    batch_invariant = Flags.BATCH_INVARIANT in descriptor.flags
    return Network((*matrices,), descriptor.activation, descriptor.rounds_activations, batch_invariant)
