"""The binary that holds the CUDA kernels: loading it, what it was built for, and whether it can run on a GPU."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fp8moe.runtime import device
from fp8moe.runtime import ops as ops  # the binary implements its schemas

BINARY_PATH = Path(__file__).parents[1] / "_kernels.so"
OLDEST_ARCH = 80
_MAJORS_WITH_MACHINE_CODE = (8, 9, 10, 12)
_FIRST_DRIVER_FOR_CUDA = {12: 525, 13: 580}
# Hopper's code is built as sm_90a, which no later GPU runs, even as PTX.
_ARCH_SPECIFIC = 90


@dataclass(frozen=True)
class Build:
    """CUDA versions are 1000 * major + 10 * minor; the driver's is 0 when there is no driver."""

    runtime_version: int
    driver_version: int
    archs: tuple[int, ...]  # with machine code, as 10 * major + minor
    ptx_archs: tuple[int, ...] = ()
    omitted_families: int = 0  # a bit for each kernel family that the binary lacks

    @classmethod
    def decode(cls, values: Sequence[int]) -> "Build":
        """setup.py lists an arch again, negated, when it ships PTX too."""
        runtime_version, driver_version, omitted_families, *archs = values
        machine_code, ptx = tuple(arch for arch in archs if arch > 0), tuple(-arch for arch in archs if arch < 0)
        return cls(runtime_version, driver_version, machine_code, ptx, omitted_families)

    @property
    def targets(self) -> str:
        names = [*(f"sm_{arch}" for arch in self.archs), *(f"compute_{arch}" for arch in self.ptx_archs)]
        return ", ".join(names) or "no GPU"


def _load_binary() -> str | None:
    """Returns why the binary is unusable, if it is. Loading does not initialise CUDA."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support; install a CUDA build of torch"
    if not BINARY_PATH.exists():
        return f"the kernels were not built ({BINARY_PATH} is missing); reinstall fp8moe with nvcc on the PATH"
    try:
        torch.ops.load_library(str(BINARY_PATH))
    except (OSError, RuntimeError) as error:
        return f"{BINARY_PATH} did not load ({error.__cause__ or error}); rebuild fp8moe, and use torch 2.10 or later"
    return None


_LOAD_FAILURE = _load_binary()


@functools.cache
def describe() -> Build | str:
    """What the binary holds, or why there is none and how to get one."""
    if _LOAD_FAILURE is not None:
        return _LOAD_FAILURE
    return Build.decode(torch.ops.fp8moe._build_info.default())


def portable_build_refusals(gpu: device.Gpu) -> list[str]:
    """For the kernels that are compiled for every arch."""
    major = gpu.capability[0]
    return build_refusals(gpu, f"{major}.0" if major in _MAJORS_WITH_MACHINE_CODE else "8.0+PTX", OLDEST_ARCH)


def build_refusals(gpu: device.Gpu, arch_to_add: str, oldest_arch: int) -> list[str]:
    """Why `gpu` cannot run kernels that are compiled for `oldest_arch` and later. `arch_to_add` would serve it."""
    if gpu.is_imagined:  # its machine will have a build of its own
        return []
    build = describe()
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


def _driver_refusals(build: Build) -> list[str]:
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
