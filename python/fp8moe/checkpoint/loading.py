"""`load_weight` and `load_experts`."""

import difflib
from typing import Any

import torch

from fp8moe.api import sharding
from fp8moe.api.moe import Experts
from fp8moe.backends.registry import BACKENDS
from fp8moe.checkpoint import formula
from fp8moe.checkpoint.files import CheckpointError, Source
from fp8moe.checkpoint.layers import find_layer
from fp8moe.checkpoint.reader import Checkpoint, Weight, copy_to
from fp8moe.formats.table import FORMATS
from fp8moe.runtime.checks import check_choice
from fp8moe.spec.activation import Activation
from fp8moe.spec.problem import Options

Device = torch.device | str | int


def load_weight(path: Source, module: str, *, device: Device = "cpu") -> Weight:
    """One module's weight as stored: a QTensor, or a plain tensor if it is not quantized.

    `path` is a folder, a .safetensors file or a name on the Hugging Face Hub. Matrices come as [..., N, K].
    """
    if not isinstance(module, str):
        raise TypeError(f"module: expected a str, got {type(module).__name__}")
    checkpoint = Checkpoint(path)
    stored = checkpoint.modules.get(module.removesuffix(".weight"))
    if stored is None:
        neighbours = [name for name in checkpoint.modules if name.endswith(module.rpartition(".")[2])]
        nearest = difflib.get_close_matches(module, neighbours or checkpoint.modules, n=1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise CheckpointError(checkpoint.files.name, module, f"there is no such module{hint}")
    return copy_to(stored.view(), torch.device(device))


def load_experts(
    path: Source,
    layer: int | str,
    *,
    device: Device,
    tp: tuple[int, int] = (0, 1),
    ep: tuple[int, int] = (0, 1),
    quantize: str | None = None,
    activation: str | Activation | None = None,
    **prepare_options: Any,
) -> Experts:
    """A layer's routed experts, prepared, with the checkpoint's activation, biases and use of the router's weights.

    `layer` is its number or its name. `tp` and `ep` are (rank, size); only that rank's share is read, and the outputs
    of all ranks sum to the whole. Under `ep` the result carries its expert map, so `fused_moe` takes global ids.
    `quantize` is the format for projections that are stored in 16 bits; the others are never requantized.
    """
    if not isinstance(layer, (int, str)):
        raise TypeError(f"layer: expected an int or a str, got {type(layer).__name__}")
    for name, group in (("tp", tp), ("ep", ep)):
        if not isinstance(group, (tuple, list)) or len(group) != 2:
            raise TypeError(f"{name}: expected the pair (rank, size), got {group!r}")
        sharding.check_rank(name, *group)
    check_options(quantize, **prepare_options)
    checkpoint, where = Checkpoint(path), torch.device(device)
    formula.check_kernel(checkpoint)
    stored = find_layer(checkpoint, layer)
    if activation is None:
        activation = stored.activation()
    elif not isinstance(activation, Activation):
        activation = Activation(activation)
    share = stored.share(tp, ep, quantize)
    for error in checkpoint.files.unlisted(f"{stored.name}.").values():
        raise error
    experts = stored.prepare(share, quantize, where, activation, prepare_options)
    if ep[1] > 1:
        experts.expert_map = sharding.expert_map(stored.count, share.experts, experts.device)
    return experts


def check_options(quantize: str | None, *, backend: str = "auto", **options: Any) -> None:
    """Before anything is read, since reading can take minutes."""
    check_choice("quantize", quantize, (None, *FORMATS))
    check_choice("backend", backend, ("auto", *BACKENDS))
    for name in options:
        if name not in ("weight_only", "fp4_activations", "batch_invariant"):
            raise TypeError(
                f"{name}: expected one of the options backend, weight_only, fp4_activations, batch_invariant"
            )
    Options(**options)
