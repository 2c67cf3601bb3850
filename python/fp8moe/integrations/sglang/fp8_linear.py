"""A method for a dense FP8 layer on Hopper. SGLang can run such a layer too, and gets back any that we cannot."""

import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.layers import dp_attention
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors, schemes
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8LinearMethod

from fp8moe.api.gemm import prepare_weight
from fp8moe.formats import QTensor
from fp8moe.integrations.serving import dense_fp8
from fp8moe.integrations.serving.options import with_activations
from fp8moe.integrations.serving.parameters import Storage, read_weights
from fp8moe.integrations.sglang import settings
from fp8moe.integrations.sglang.linear import PackedMethod
from fp8moe.integrations.sglang.moe import adopt, naming
from fp8moe.integrations.sglang.schemes import DUMMY_EXPONENT

_logger = logging.getLogger("fp8moe")
_architecture: contextvars.ContextVar[str | None] = contextvars.ContextVar("architecture", default=None)


@contextlib.contextmanager
def making(architecture: str) -> Iterator[None]:
    """A layer is not told which model it belongs to."""
    token = _architecture.set(architecture)
    try:
        yield
    finally:
        _architecture.reset(token)


def takes(source: Any, layer: Any, prefix: str) -> bool:
    if not _is_w8a8(source, layer) or not dense_fp8.is_ours(_architecture.get(), prefix, layer.params_dtype):
        return False
    return not dp_attention.is_dp_attention_enabled()  # each rank would hold all of the attention's weights twice


def _is_w8a8(source: Any, layer: Any) -> bool:
    """By exact types, since a subclass may also rotate or scale its inputs."""
    if type(source) is compressed_tensors.CompressedTensorsLinearMethod:
        return type(layer.scheme) is schemes.CompressedTensorsW8A8Fp8
    if type(source) not in (Fp8LinearMethod, ModelOptFp8LinearMethod):
        return False
    return bool(source.quant_config.is_checkpoint_fp8_serialized) and not getattr(source, "use_mxfp8", False)


class Fp8Method(PackedMethod):
    """SGLang's method makes the parameters."""

    packed: Any

    def __init__(self, source: Any, prefix: str) -> None:
        super().__init__(source.quant_config, prefix)
        self.source = source

    def create_weights(self, layer: Any, *sizes: Any, weight_loader: Callable[..., None], **others: Any) -> None:
        # The layer chooses its loader by the name of its method's class.
        loader = getattr(layer, "weight_loader_v2", weight_loader)
        self.source.create_weights(layer, *sizes, weight_loader=loader, **others)
        self._stored = {name: each for name, each in layer.named_parameters() if name.startswith("weight")}

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.packed is not None:
            return
        for name, parameter in self._stored.items():
            if "scale" in name and settings.loads_dummy_weights():
                parameter.data.fill_(2.0**DUMMY_EXPONENT)
        try:
            weights = self._read(layer)
            self.packed = prepare_weight(weights, **with_activations(weights[0], dense_fp8.INPUT_BITS, **self.options))
        except (ValueError, RuntimeError) as error:
            _logger.warning("fp8moe cannot run %s: %s; SGLang runs it instead", self._prefix, error)
            layer.quant_method = self.source
            self.source.process_weights_after_loading(layer)
            return
        adopt(layer, self.packed)
        for parameter in self._stored.values():  # only now, since a model may have replaced their loaders
            parameter._weight_loader = functools.partial(self._update, layer, parameter.weight_loader)

    def repack(self, layer: Any) -> None:
        """In place, so that captured graphs see it."""
        with naming(self._prefix):
            self.packed.update(self._read(layer))

    def _update(self, layer: Any, load: Callable[..., None], *arguments: Any, **options: Any) -> None:
        with self._lock:
            load(*arguments, **options)
            self.repack(layer)

    def _read(self, layer: Any) -> list[QTensor]:
        block = getattr(layer, "weight_block_size", None) or getattr(self.source, "weight_block_size", None)
        return list(read_weights(layer, "", Storage.of_fp8(block), layer.logical_widths))
