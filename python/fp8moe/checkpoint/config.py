"""A model's config.json, read without any of its weights."""

from typing import Any

from fp8moe.checkpoint.claims import Claims
from fp8moe.checkpoint.errors import CheckpointError
from fp8moe.checkpoint.files import Files

CONFIG = "config.json"
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
# Where models with several parts keep the language model's settings, from the outside in.
_TEXT_CONFIG_KEYS = ("thinker_config", "llm_config", "language_config", "text_config")


class ModelConfig:
    def __init__(self, files: Files, name: str = CONFIG) -> None:
        self.files, self._name = files, name
        self.config = files.json(name)
        top = self.config or {}
        modelopt_file = files.json("hf_quant_config.json")
        try:
            self.text_config: dict[str, Any] = dict(top)
            for key in _TEXT_CONFIG_KEYS:
                self.text_config |= self.text_config.get(key) or {}
            self.claims = Claims(self.text_config | {key: top[key] for key in top if top[key]}, modelopt_file)
            self.transforms_inputs = self.claims.transforms_inputs
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self.config_error(f"its quantization settings are malformed ({error})") from error

    @property
    def model_type(self) -> str:
        """The language model's."""
        return str(self.text_config.get("model_type"))

    def required_config(self) -> dict[str, Any]:
        if self.config is None:
            raise self.config_error("the file is missing")
        return self.config

    def config_error(self, cause: str) -> CheckpointError:
        return CheckpointError(self.files.describe(self._name), cause)
