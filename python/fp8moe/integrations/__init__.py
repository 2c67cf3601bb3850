"""Adapters for other libraries. Each imports its library, so `import fp8moe` imports none of them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fp8moe.checkpoint.files import Source
from fp8moe.checkpoint.loading import Device

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def load_model(
    path_or_name: Source,
    *,
    quantize: str | None = None,
    ignore: Iterable[str] = (),
    device: Device | None = None,
    **prepare_options: Any,
) -> "PreTrainedModel":
    """A transformers model whose experts and quantized linear layers run on fp8moe, and stay quantized in memory.

    `quantize` is a format for the layers that are stored in 16 bits, other than routers, embeddings and the output
    head. Modules that `ignore` names run in 16 bits, however they are stored. `device` defaults to the current GPU, or
    else the CPU.
    """
    from fp8moe.integrations.transformers.model import load

    return load(path_or_name, quantize, ignore, device, prepare_options)
