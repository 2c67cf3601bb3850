"""What the back ends that live in the binary share: whether it can run on a GPU, and the workspace that it needs."""

import torch

from fp8moe.runtime import device, ops
from fp8moe.spec.descriptor import Descriptor

OLDEST_ARCH = 80
_MAJORS_WITH_MACHINE_CODE = (8, 9, 10, 12)
_FIRST_DRIVER_FOR_CUDA = {12: 525, 13: 580}
# Hopper's code is built as sm_90a, which no later GPU runs, even as PTX.
_ARCH_SPECIFIC = 90


def workspace_bytes(descriptor: Descriptor, tokens: int, top_k: int) -> int:
    return int(torch.ops.fp8moe._workspace_bytes.default(descriptor.encode(), tokens, top_k))


def portable_build_refusals(gpu: device.Gpu) -> list[str]:
    """For the kernels that are compiled for every arch."""
    major = gpu.capability[0]
    return build_refusals(gpu, f"{major}.0" if major in _MAJORS_WITH_MACHINE_CODE else "8.0+PTX", OLDEST_ARCH)


def build_refusals(gpu: device.Gpu, arch_to_add: str, oldest_arch: int) -> list[str]:
    """Why `gpu` cannot run kernels that are compiled for `oldest_arch` and later. `arch_to_add` would serve it."""
    if gpu.is_imagined:  # its machine will have a build of its own
        return []
    build = ops.build()
    if isinstance(build, str):
        return [build]
    own = gpu.arch
    usable = {arch for arch in range(oldest_arch, own + 1) if arch != _ARCH_SPECIFIC or arch == own}
    has_machine_code = any(arch in usable and arch // 10 == own // 10 for arch in build.archs)
    has_ptx = any(arch in usable for arch in build.ptx_archs)
    remedy = f"rebuild fp8moe with {arch_to_add} in TORCH_CUDA_ARCH_LIST"
    if not arch_to_add.endswith("PTX"):
        remedy = f"install the sm{arch_to_add.replace('.', '')} wheel or the one for all archs, or {remedy}"
    reasons = _driver_refusals(build)
    if not has_machine_code and not has_ptx:
        reasons.append(f"the kernels were built for {build.targets}; to run them on {gpu}, {remedy}")
    elif not has_machine_code and not reasons and build.driver_version < build.runtime_version:
        # An older driver of the same major version runs machine code, but cannot compile a newer toolkit's PTX.
        needed, supported = cuda_release(build.runtime_version), cuda_release(build.driver_version)
        reasons.append(
            f"{gpu} would run the kernels as PTX from CUDA {needed}, and the driver compiles PTX up to CUDA "
            f"{supported}; update the driver, or {remedy} and a toolkit no newer than the driver"
        )
    return reasons


def _driver_refusals(build: ops.Build) -> list[str]:
    needed, supported = build.runtime_version // 1000, build.driver_version // 1000
    if supported >= needed:
        return []
    release = f" to {_FIRST_DRIVER_FOR_CUDA[needed]} or later" if needed in _FIRST_DRIVER_FOR_CUDA else ""
    rebuild = f", or use a wheel or a build for CUDA {supported}" if supported in _FIRST_DRIVER_FOR_CUDA else ""
    return [
        f"the driver is too old: it supports CUDA {supported}, and the kernels were built with CUDA {needed}; "
        f"update the driver{release}{rebuild}"
    ]


def cuda_release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
