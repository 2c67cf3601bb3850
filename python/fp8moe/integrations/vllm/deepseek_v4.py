"""DeepSeek-V4's config. Which class vLLM has for it depends on the platform, so it is imported only when needed."""

from typing import Any

from vllm.model_executor.layers.quantization import get_quantization_config

from fp8moe.integrations.vllm.replacing import Replacing

_Vllms: Any = get_quantization_config("deepseek_v4_fp8")


class DeepseekV4(Replacing, _Vllms):
    def takes_dense(self, source: Any, layer: Any) -> bool:
        """V4.1's pass for MXFP8, but its attention reads their weights directly."""
        return False
