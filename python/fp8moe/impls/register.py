"""What the ops that return new tensors share: registration, and the choice between the binary and its twin."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8moe.runtime import binary, device, ops

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def implements(name: str) -> Callable[[Kernel], Kernel]:
    """For a kernel that checks its arguments and allocates its results, and with `fake=True` does no more."""

    def register(kernel: Kernel) -> Kernel:
        ops.LIBRARY.impl(name, torch.no_grad()(kernel), ops.EVERY_DEVICE)
        # There is no backward pass, so results never require gradients.
        ops.LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"fp8moe::{name}", lambda *args: kernel(*args, fake=True), lib=ops.LIBRARY)
        return kernel

    return register


@functools.cache
def binary_serves(where: torch.device) -> bool:
    gpu = device.describe(where)
    return gpu is not None and not binary.portable_build_refusals(gpu)


def as_stack(tensor: Tensor, leading_dims: int) -> Tensor:
    """The leading dimensions as one. This copies only if there are several, and their strides do not nest."""
    return tensor.reshape(math.prod(tensor.shape[:leading_dims]), *tensor.shape[leading_dims:])


def for_binary(scale: Tensor) -> Tensor:
    """The stable ABI has no e8m0 type, so the binary reads plain bytes as e8m0."""
    return scale.view(torch.uint8) if scale.dtype == torch.float8_e8m0fnu else scale
