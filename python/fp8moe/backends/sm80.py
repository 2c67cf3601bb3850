"""The weight-only back end, for Ampere and later: weights are decoded in registers and meet 16-bit activations.

The operand is that of `weight_only`. The descriptor's extra integers start with the GPU's shared memory.
"""

import functools

import torch

from fp8moe.backends.base import Layout, Packing, family_refusals, native_workspace_bytes
from fp8moe.backends.weight_only import packing
from fp8moe.runtime import binary, device
from fp8moe.spec.descriptor import Descriptor, Flags, KernelFamily
from fp8moe.spec.problem import Problem

LEAST_SHARED_KB = 99
_PANEL_SLABS = 1  # each warp streams a slab of its own


class Sm80:
    name = "sm80"
    families = (KernelFamily.SM80,)

    def refusals(self, problem: Problem, forced: bool) -> list[str]:
        reasons = _machine_refusals(problem.device) + packing.refusals(problem)
        if problem.options.fp4_activations:
            reasons.append("it keeps activations in 16 bits; pass fp4_activations=False")
        return reasons

    def rounds_activations(self, problem: Problem) -> bool:
        return False

    def values_choose_layout(self, problem: Problem) -> bool:
        return False

    def load_kernels(self, problem: Problem) -> None:
        pass

    def layout(self, problem: Problem) -> Layout:
        extra = [device.accepted_gpu(problem.device).shared_bytes, *packing.descriptor_fields(problem)]
        return Layout(problem.descriptor(KernelFamily.SM80, Flags.NONE, extra), packing.tensor_specs(problem))

    def plan(self, problem: Problem, current: Layout | None = None) -> Packing:
        decoders = packing.describe_decoders(problem, ", and its tiles stop at 64 tokens")
        summary = f"weight-only mma.sync kernels with 16-bit activations, {decoders}"
        return Packing(self.layout(problem), summary, functools.partial(packing.pack, problem, _PANEL_SLABS))

    def workspace_bytes(self, descriptor: Descriptor, tokens: int, top_k: int) -> int:
        return native_workspace_bytes(descriptor, tokens, top_k)


def _machine_refusals(where: torch.device) -> list[str]:
    gpu = device.describe(where)
    if gpu is None:
        return [f"it runs on an NVIDIA GPU, and the weights are on {where}"]
    if gpu.arch < binary.OLDEST_ARCH:
        return [f"it needs capability 8.0 (an A100) or later, and {device.identify(where)}"]
    reasons = binary.portable_build_refusals(gpu) or family_refusals(gpu, KernelFamily.SM80)
    if gpu.shared_bytes < LEAST_SHARED_KB * 1024:
        reasons.append(
            f"it needs a GPU with {LEAST_SHARED_KB} KB of shared memory a block, and {device.identify(where)} "
            f"with {gpu.shared_bytes // 1024} KB"
        )
    return reasons
