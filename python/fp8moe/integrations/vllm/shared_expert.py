"""Moves a shared expert's weights, which vLLM loads into dense layers, into the routed experts' packed tensors."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors, schemes
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod

from fp8moe.api.moe import Experts
from fp8moe.formats import QTensor
from fp8moe.integrations.serving.parameters import Storage, read_weights
from fp8moe.integrations.vllm.fp8_linear import Fp8Method
from fp8moe.integrations.vllm.linear import LinearMethod
from fp8moe.integrations.vllm.repacking import IS_PACKED

# These leave the shared expert to the runner, and call only the runner's `forward`.
_ARCHITECTURES = (
    "DeepseekForCausalLM",
    "DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3NextForCausalLM",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)
_MLPS = ("DeepseekV2MLP", "Qwen3MoeMLP")  # down(silu(gate) * up), times the sigmoid of any `expert_gate`
_GATE_UP, _DOWN, _GATE, _ROUTED = "gate_up_proj", "down_proj", "expert_gate", "routed experts"


class SharedExpert:
    """Until the routed experts are packed, it keeps its dense layers from processing their weights."""

    def __init__(self, layers: dict[str, Any], on_joining: Callable[[], None]) -> None:
        self._layers, self._on_joining = layers, on_joining
        self._packed: Experts | None = None
        self._held_back: set[str] = set()
        self._arrived: dict[str, Any] = {}  # in a reload, which comes a layer at a time
        for name, layer in layers.items():
            layer.quant_method = _Part(self, name, layer.quant_method)

    @classmethod
    def of(cls, mlp: Any, on_joining: Callable[[], None]) -> "SharedExpert | None":
        config = get_current_vllm_config()
        is_known = config.model_config.architecture in _ARCHITECTURES and type(mlp).__name__ in _MLPS
        if not is_known or config.weight_transfer_config is not None:  # a trainer may send only part of a block
            return None
        layers = {name: getattr(mlp, name) for name in (_GATE_UP, _DOWN)}
        if not all(map(_is_readable, layers.values())) or mlp.down_proj.reduce_results:
            return None
        if (gate := getattr(mlp, _GATE, None)) is not None:
            if type(gate.quant_method) is not UnquantizedLinearMethod:
                return None
            layers[_GATE] = gate
        return cls(layers, on_joining) if all(layer.bias is None for layer in layers.values()) else None

    def join(self, prepare: Callable[..., Experts], fits: Callable[[QTensor, str], bool]) -> Experts | None:
        """The routed experts with this one. Or None, and then its dense layers run alone again.

        `fits` takes the down projection and its name.
        """
        try:
            parts = {name: self._read(name) for name in self._layers}
            if fits(parts[_DOWN][0], self._layers[_DOWN].prefix):
                self._packed = prepare(**_arguments(parts))
        except (ValueError, RuntimeError):  # if the routed experts are at fault, they fail again alone
            pass
        for name, layer in self._layers.items():
            if self._packed is not None:
                _free(layer)
                continue
            layer.quant_method = layer.quant_method.original
            if name in self._held_back:
                layer.quant_method.process_weights_after_loading(layer)
                layer.update_param_tp_status()
        if self._packed is not None:
            self._on_joining()
        return self._packed

    def update_routed(self, w13: list[QTensor], w2: QTensor, **biases: Any) -> None:
        self._arrive(_ROUTED, {"w13": w13, "w2": w2, **biases})

    def take(self, name: str) -> None:
        """One of its layers has been loaded."""
        layer = self._layers[name]
        if self._packed is None:
            self._held_back.add(name)
        elif not getattr(layer, IS_PACKED, False):
            self._arrive(name, self._read(name))
            _free(layer)

    def check_complete(self) -> None:
        arrived, self._arrived = self._arrived, {}
        if arrived:
            missing = [name for name in (_ROUTED, *self._layers) if name not in arrived]
            raise RuntimeError(
                f"fp8moe reloads {self._layers[_DOWN].prefix.rpartition('.')[0]} together with its routed experts, and "
                f"got {' and '.join(arrived)} without {' and '.join(missing)}; the block keeps its old weights"
            )

    def _arrive(self, name: str, weights: Any) -> None:
        self._arrived[name] = weights
        if self._packed is not None and len(self._arrived) > len(self._layers):
            parts, self._arrived = self._arrived, {}
            self._packed.update(**parts[_ROUTED], **_arguments(parts))

    def _read(self, name: str) -> Any:
        layer = self._layers[name]
        if name == _GATE:
            return layer.weight.data
        storage = Storage.of_fp8(getattr(layer, "weight_block_size", None))
        return list(read_weights(layer, "", storage, layer.output_partition_sizes))


class _Part(LinearMethodBase):
    """Stands in for a dense layer's method, once that has made the parameters."""

    def __init__(self, whole: SharedExpert, name: str, original: Any) -> None:
        self.whole, self.name, self.original = whole, name, original
        self.requantization_source = getattr(original, "requantization_source", None)  # a reload reads it

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self.whole.take(self.name)

    def apply(self, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError(f"fp8moe runs the shared expert with the routed ones, and its {self.name} cannot run alone")

    create_weights = apply


def _is_readable(layer: Any) -> bool:
    """Not weights that are quantized as they arrive, which may be after the routed experts are packed."""
    method = layer.quant_method
    if type(method) is compressed_tensors.CompressedTensorsLinearMethod:
        return type(layer.scheme) is schemes.CompressedTensorsW8A8Fp8
    return type(method) in (Fp8LinearMethod, Fp8Method, LinearMethod) and not method.uses_meta_device


def _arguments(parts: dict[str, Any]) -> dict[str, Any]:
    return {"shared": (parts[_GATE_UP], parts[_DOWN][0]), "shared_gate": parts.get(_GATE)}


def _free(layer: torch.nn.Module) -> None:
    """The names stay, for a reload to find."""
    for parameter in layer.parameters(recurse=False):
        parameter.data = torch.empty(0, dtype=torch.uint8, device=parameter.device)
    setattr(layer, IS_PACKED, True)
