"""No kernel has a backward pass. Autograd would go round a module that has none, and give wrong gradients."""

from typing import Any

import torch
from torch import Tensor


def refusing_backward(result: Tensor, *inputs: object) -> Tensor:
    """`result`, bit for bit. If any of `inputs` requires a gradient, a backward pass through it raises."""
    if torch.is_grad_enabled():
        for each in inputs:
            if isinstance(each, Tensor) and each.requires_grad:
                result = result + _Trap.apply(each)  # type: ignore[no-untyped-call]
    return result


class _Trap(torch.autograd.Function):
    """Gives -0, which changes no sum."""

    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        context.shape = tensor.shape
        return tensor.new_full((), -0.0)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _raise(gradient).expand(context.shape)


# An op, since torch.compile traces a backward pass that may never run.
@torch.library.custom_op("fp8moe::_refuse_backward", mutates_args=())
def _raise(gradient: Tensor) -> Tensor:
    raise RuntimeError("fp8moe's modules are for inference, and have no backward pass")


_raise.register_fake(lambda gradient: torch.empty_like(gradient))
