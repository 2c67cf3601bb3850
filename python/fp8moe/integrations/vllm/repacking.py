"""What the MoE and linear methods share: vLLM's own method makes and loads the parameters, and then they are packed."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.online import requantization

from fp8moe.api.prepared import Prepared
from fp8moe.checkpoint.int4.headers import SHAPE
from fp8moe.checkpoint.names import STATIC_SCALE
from fp8moe.checkpoint.quant_config import QuantConfig
from fp8moe.formats import QTensor
from fp8moe.integrations.serving.options import ONLINE_INPUT_BITS, with_activations
from fp8moe.integrations.vllm import settings

_logger = init_logger("vllm.fp8moe")  # under vLLM's name, to get its handlers
# vLLM can process a layer twice in one load. It removes this attribute when the layer has new weights.
IS_PACKED = "_already_called_process_weights_after_loading"
# --load-format dummy would draw scales from a range that has negative values.
_DUMMY_SCALES = {
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scales"), 2**-9),
    **dict.fromkeys(("weight_scale_2", "weight_global_scale"), 1.0),
}


class Repacking(requantization.OnlineRequantizationMixin):
    """As a requantization, a method gets its source's weight loaders, and is reloaded a layer at a time."""

    def __init__(self, source: Any, checkpoint: QuantConfig | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.source, self.checkpoint = source, checkpoint
        self.uses_meta_device = source.uses_meta_device  # true for 16-bit weights, which are packed as they arrive
        if not self.uses_meta_device:
            self.set_requantization_source(source)
        self.options = settings.prepare_options()
        self.packed: Any = None
        self._loaded: list[str] = []

    def create_weights(self, layer: torch.nn.Module, *sizes: Any, **attributes: Any) -> None:
        before = dict(layer.named_parameters(recurse=False))
        maker: Any = super() if self.uses_meta_device else self.source  # a 16-bit source would only limit sizes
        with requantization.skip_checkpoint_backend_selection():
            maker.create_weights(layer, *sizes, **attributes)
        made: dict[str, Any] = {
            name: each for name, each in layer.named_parameters(recurse=False) if name not in before
        }
        for name, parameter in made.items():
            if loader := self.unused_loader(_suffix(name)):
                # A reload, which packs once it has counted a layer's values, would miscount these.
                parameter.weight_loader, parameter.weight_loader_numel = loader, 0
                if parameter.dim() > 1:
                    parameter.data = parameter.data.new_empty(0)
                continue
            self.note_loaded(name, parameter)

    def note_loaded(self, name: str, parameter: Tensor) -> None:
        """A parameter that the checkpoint fills, and that is freed once the layer is packed."""
        self._loaded.append(name)
        if _suffix(name) in _DUMMY_SCALES and parameter.is_floating_point():
            vars(parameter).setdefault("dummy_weight_value", _DUMMY_SCALES[_suffix(name)])

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, IS_PACKED, False):
            return
        is_first = self.packed is None
        try:
            self.pack(layer)
        except (ValueError, RuntimeError) as error:
            raise RuntimeError(f"fp8moe cannot run {self.name_of(layer)}: {error}") from error
        if is_first:
            _logger.info_once("fp8moe %s", "; ".join(map(str.strip, self.packed.explain().splitlines()[:2])))
        self._replace_parameters(layer, self.packed)
        setattr(layer, IS_PACKED, True)

    def pack(self, layer: Any) -> None:
        """Sets `self.packed`, or updates it in place, so that captured graphs see a reload."""
        raise NotImplementedError

    def name_of(self, layer: Any) -> str:
        raise NotImplementedError

    def parameter_names(self) -> Iterator[str]:
        """Not the checkpoint's, so that a model which reads its weights directly finds none, and fails."""
        return (f"packed_{i}" for i in itertools.count())

    def unused_loader(self, suffix: str) -> Callable[..., bool] | None:
        """For a parameter that we do not read."""
        return discard if STATIC_SCALE.fullmatch(suffix) or suffix == SHAPE else None

    def options_for(self, weight: QTensor, module: str) -> dict[str, Any]:
        bits = self.checkpoint.input_bits(weight.format, module) if self.checkpoint else ONLINE_INPUT_BITS
        return with_activations(weight, bits, **self.options)

    def _replace_parameters(self, layer: torch.nn.Module, packed: Prepared) -> None:
        """As parameters, the packed tensors follow their experts when vLLM balances the load."""
        for name in self._loaded:
            # The name stays, because the loader looks it up for other ranks' experts too.
            getattr(layer, name).data = torch.empty(0, dtype=torch.uint8, device=packed.device)
        for name, tensor in zip(self.parameter_names(), packed.tensors(), strict=False):
            layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))


def _suffix(name: str) -> str:
    return name.removeprefix("w13_").removeprefix("w2_")


def discard(param: Tensor, *arguments: Any, **options: Any) -> bool:
    return True
