"""Runs a call on the CPU, where the plain-torch twin serves it, and on the GPU, and compares the bytes."""

import torch

from cases import SM80
from fp8moe import QTensor
from oracle import assert_same_bits


def tensors_of(result):
    if isinstance(result, QTensor):
        return result.tensors()
    return [result] if isinstance(result, torch.Tensor) else [tensor for item in result for tensor in tensors_of(item)]


def assert_same_results(got, expected, label="result"):
    """Each is a tensor, a QTensor, or a sequence of them."""
    for i, (mine, theirs) in enumerate(zip(tensors_of(got), tensors_of(expected), strict=True)):
        assert mine.shape == theirs.shape, label
        assert_same_bits(mine.to(theirs.device)[None], theirs[None], f"{label}, tensor {i}")


def run_on_gpu(call, inputs):
    """torch hands out memory that it has just freed, so bytes that a kernel forgets to write are likely to be 0xA5."""
    inputs = SM80.put(inputs)
    for tensor in tensors_of(call(*inputs)):
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0xA5)
    del tensor
    return call(*inputs)


def assert_equals_twin(call, *inputs, label="result"):
    """Moving a view to the GPU would make it dense, so `call` takes any views itself."""
    assert_same_results(run_on_gpu(call, inputs), call(*inputs), label)
