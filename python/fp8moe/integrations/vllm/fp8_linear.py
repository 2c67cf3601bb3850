"""vLLM's method for a dense FP8 layer on Hopper. vLLM can run such a layer too, and gets back any that we cannot."""

from typing import Any

import torch
from vllm.compilation import backends
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, schemes
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod
from vllm.model_executor.layers.quantization.modelopt import ModelOptLinearMethod
from vllm.model_executor.layers.quantization.utils import quant_utils

from fp8moe.formats import QTensor
from fp8moe.integrations.serving import dense_fp8
from fp8moe.integrations.serving.options import with_activations
from fp8moe.integrations.vllm.linear import LinearMethod

_logger = init_logger("vllm.fp8moe")
_MODELOPT_WEIGHTS = (
    quant_utils.kFp8StaticTensorSym,
    quant_utils.kFp8StaticChannelSym,
    quant_utils.kFp8StaticTokenSym,  # 0.35's name for a scale a channel
    quant_utils.kFp8Static128BlockSym,
)
_TARGET_TAG = "backbone"  # a speculative draft is made under another, but with its target's architecture


def takes(source: Any, layer: torch.nn.Module) -> bool:
    if not isinstance(layer, LinearBase) or not _is_w8a8(source, layer):
        return False
    if getattr(layer, "padding_size", 0):  # which can share a block of scales with the last matrix
        return False
    architecture = get_current_vllm_config().model_config.architecture
    return backends.model_tag == _TARGET_TAG and dense_fp8.is_ours(architecture, layer.prefix, layer.params_dtype)


def _is_w8a8(source: Any, layer: Any) -> bool:
    """By exact types, since a subclass may also rotate or scale its inputs."""
    if type(source) is compressed_tensors.CompressedTensorsLinearMethod:
        return type(layer.scheme) is schemes.CompressedTensorsW8A8Fp8
    if type(source) is ModelOptLinearMethod:
        return source.spec.weight in _MODELOPT_WEIGHTS and source.spec.activation is not None
    return type(source) is Fp8LinearMethod


class Fp8Method(LinearMethod):
    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        """Just as without the flag, with vLLM's kernel and static scales, since the layer may go back to it."""
        self.source.create_weights(layer, *sizes, **attributes)
        for name, parameter in layer.named_parameters(recurse=False):
            self.note_loaded(name, parameter)
        layer.requires_unquantized_input = True  # or a fused norm or activation would quantize for that kernel
        self.requantization_source = None  # it has chosen the loader, and would make a reload stricter than vLLM's

    def process_weights_after_loading(self, layer: Any) -> None:
        try:
            super().process_weights_after_loading(layer)
        except RuntimeError as error:
            if self.packed is not None:
                raise
            _logger.warning("%s; vLLM runs it instead", error)
            layer.quant_method, layer.requires_unquantized_input = self.source, False
            self.source.process_weights_after_loading(layer)

    def options_for(self, weight: QTensor, module: str) -> dict[str, Any]:
        return with_activations(weight, dense_fp8.INPUT_BITS, **self.options)
