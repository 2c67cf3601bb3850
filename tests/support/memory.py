"""What tensors hold, and what computing them allocates."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def contents(tensors):
    return [tensor.flatten().view(torch.uint8).cpu().numpy().tobytes() for tensor in tensors if tensor.numel()]


class Temporaries(TorchDispatchMode):
    """Records the size of everything an op computes into new memory. Outputs come from torch.empty instead."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_new = all(value.alias_info is None for value in func._schema.returns)
        if is_new and isinstance(result, torch.Tensor) and func != torch.ops.aten.empty.memory_format:
            self.sizes.append(result.numel())
        return result
