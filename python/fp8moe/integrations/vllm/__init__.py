"""The vLLM plugin. vLLM calls `register` in each of its processes, whether or not fp8moe is asked for."""

from typing import Any, NoReturn

NAME = "fp8moe"
TESTED_VERSIONS = "0.35 and 0.36"


def register() -> None:
    """Makes `--quantization fp8moe` known. It can be called again, and does not touch CUDA."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    config: type
    try:
        from fp8moe.integrations.vllm import all_to_all
        from fp8moe.integrations.vllm.config import Fp8moeConfig as config

        all_to_all.keep_default()
    except Exception as error:  # raising here would stop engines that never asked for fp8moe
        config = _refusing_config(error)
    register_quantization_config(NAME)(config)


def _refusing_config(cause: Exception) -> type:
    from vllm import __version__
    from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

    def refuse(*arguments: Any) -> NoReturn:
        raise RuntimeError(f"fp8moe was tested with vLLM {TESTED_VERSIONS}, and cannot use {__version__}: {cause!r}")

    class Refusing(QuantizationConfig):
        from_config = get_config_filenames = staticmethod(refuse)

        @classmethod
        def override_quantization_method(cls, settings: Any, requested: str | None, **others: Any) -> None:
            if requested == NAME:
                refuse()

    return Refusing
