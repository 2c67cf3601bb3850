"""The transformers model that a checkpoint's config describes, without its weights."""

import copy
import functools
import inspect
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from fp8moe.checkpoint import names
from fp8moe.checkpoint.reader import Checkpoint

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


class Destination(NamedTuple):
    """Where transformers would put one of a checkpoint's tensors."""

    parameter: str
    operations: tuple[Any, ...] = ()  # what it would do on the way
    position: int = 0  # among the tensors that the operations join

    @property
    def module(self) -> str:
        return self.parameter.rpartition(".")[0]


class Architecture:
    def __init__(self, checkpoint: Checkpoint) -> None:
        values = copy.deepcopy(checkpoint.required_config())
        # transformers must not see that the checkpoint is quantized, or its own quantizers would take over.
        for level in (values, values.get("text_config") or {}):
            for key in _QUANTIZATION_KEYS:
                level.pop(key, None)
        self.model_class = _model_class(checkpoint, values)
        try:
            self.config = self.model_class.config_class.from_dict(values)
        except (StrictDataclassError, ValueError) as error:
            raise checkpoint.config_error(f"transformers refuses it: {error}") from error
        stated = self.config.dtype or self.config.get_text_config().dtype
        self.dtype = torch.float16 if stated == torch.float16 else torch.bfloat16
        with torch.device("meta"):
            self.skeleton = self.model_class._from_config(copy.deepcopy(self.config), dtype=self.dtype)
        self.parameters: dict[str, torch.Tensor] = self.skeleton.state_dict()

        transforms = get_model_conversion_mapping(self.skeleton)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def destination(self, tensor: str) -> Destination | None:
        prefix = self.skeleton.base_model_prefix
        parameter, pattern = rename_source_key(tensor, self._renamings, self._converters, prefix, self.parameters)
        if parameter not in self.parameters:
            return Destination(tensor) if tensor in self.parameters else None
        if pattern is None:
            return Destination(parameter)
        converter = next(converter for converter in self._converters if pattern in converter.source_patterns)
        return Destination(parameter, tuple(converter.operations), converter.source_patterns.index(pattern))

    def prefers_wide(self, module: str) -> bool:
        """Whether the model's authors ask for more precision there."""
        model = self.skeleton
        return names.matches_any(module, [*(model._keep_in_fp32_modules or ()), *self._always_float32])

    def is_tied(self, parameter: str) -> bool:
        tied = self.skeleton.all_tied_weights_keys
        return parameter in (*tied, *tied.values())

    def why_weight_is_needed(self, module: str) -> str | None:
        """Why calling a linear layer is not all that the model does with it."""
        if self.is_tied(f"{module}.weight"):
            return "their weights are tied to others"
        if names.matches_any(module, self._always_float32):
            return "the model runs them in float32"
        parts = module.split(".")
        for depth in range(len(parts)):
            owner: type = type(self.skeleton.get_submodule(".".join(parts[:depth])))
            if f"self.{'.'.join(parts[depth:])}.weight" in _source(owner):
                return "the model's code reads their weights"
        return None

    @property
    def _always_float32(self) -> list[str]:
        return [*(self.skeleton._keep_in_fp32_modules_strict or ())]


def _model_class(checkpoint: Checkpoint, values: dict[str, Any]) -> Any:
    """Only transformers' own classes. Code that comes with a checkpoint is never run."""
    for name in values.get("architectures") or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    model_type = str(values.get("model_type"))
    if model_type in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[model_type]
        if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    raise checkpoint.config_error(
        f"transformers {transformers.__version__} has no model for the architectures {values.get('architectures')} "
        f"or the model_type {model_type!r}, and a checkpoint's own code is never run"
    )


@functools.cache
def _source(module_class: type) -> str:
    return inspect.getsource(module_class)
