"""vLLM's method for a dense MXFP8 or NVFP4 layer."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, schemes
from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.quantization.online.mxfp8 import Mxfp8OnlineLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Static, kNvfp4Static

from fp8moe.api.gemm import linear, prepare_weight
from fp8moe.checkpoint.quant_config import QuantConfig
from fp8moe.formats import QTensor
from fp8moe.formats.minifloats import E4M3
from fp8moe.formats.quantization import quantize
from fp8moe.integrations.serving.parameters import Storage, read_weights
from fp8moe.integrations.vllm.repacking import Repacking

# Models set these on a layer whose weight they use as something other than one matrix.
_OTHER_USES = ("is_bmm", "_retain_weight_for_gather")
_LAYOUTS = "fp8moe_layouts"


def takes(source: Any, layer: torch.nn.Module) -> bool:
    """By exact types, since a subclass may also rotate or scale its inputs."""
    if not isinstance(layer, LinearBase):
        return False
    if type(source) is compressed_tensors.CompressedTensorsLinearMethod:
        return type(layer.scheme) in (schemes.CompressedTensorsW8A8Mxfp8, schemes.CompressedTensorsW4A4Fp4)
    if type(source) is ModelOptLinearMethod:
        return source.spec.weight in (kMxfp8Static, kNvfp4Static)
    return type(source) is Mxfp8OnlineLinearMethod


class LinearMethod(Repacking, OnlineLinearBase):
    def __init__(self, source: Any, checkpoint: QuantConfig | None) -> None:
        super().__init__(source, checkpoint)
        self._compile_key = get_current_vllm_config().additional_config

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        super().create_weights(layer, *sizes, **attributes)
        if padding := getattr(layer, "padding_size", 0):  # vLLM would wait for its scales too
            for parameter in (getattr(layer, name) for name in self._loaded if "scale" in name):
                has_one_a_matrix = parameter.dim() == 1
                parameter.weight_loader_numel = parameter[: -1 if has_one_a_matrix else -padding].numel()

    def pack(self, layer: Any) -> None:
        for use in _OTHER_USES:
            if getattr(layer, use, False):
                raise ValueError(f"the model sets {use} on it, which needs the weight unpacked")
        weights = _matrices(layer)
        if self.packed is None:
            self.packed = prepare_weight(weights, **self.options_for(weights[0], layer.prefix))
            # A compiled model holds the descriptor, which other values or another release can change.
            layout = zlib.crc32(f"{layer.prefix} {self.packed.descriptor()}".encode())
            self._compile_key[_LAYOUTS] = self._compile_key.get(_LAYOUTS, 0) + layout
            if hasattr(layer, "_use_min_latency_gemm"):  # DeepSeek's way around the method, for a bf16 weight
                layer._use_min_latency_gemm = False
        else:
            self.packed.update(weights)

    def name_of(self, layer: Any) -> str:
        return str(layer.prefix)

    def parameter_names(self) -> Iterator[str]:
        """Latent attention asks `weight` for its device, and knows from its uint8 that it is packed."""
        return itertools.chain(["weight"], super().parameter_names())

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype == E4M3:  # latent attention's FP8 prefill widens its cache only for a weight that is not packed
            x = x.to(layer.params_dtype)
        return linear(x, self.packed, bias)


def _matrices(layer: Any) -> list[QTensor]:
    """A merged layer can end in padding, which is a matrix of zeros whose scales nothing loads."""
    storage = Storage.of_fp8(getattr(layer, "weight_block_size", None))
    matrices = read_weights(layer, "", storage, layer.logical_widths)
    if not (padding := getattr(layer, "padding_size", 0)):
        return list(matrices)
    first, *others = itertools.islice(matrices, len(layer.logical_widths) - 1)
    return [first, *others, quantize(torch.zeros(padding, first.shape[-1], device=first.device), first.format)]
