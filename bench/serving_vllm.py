"""vLLM as bench/serving.py times it."""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from fp8moe.integrations.vllm import NAME, register
from steps import LONGEST_SEQUENCE, Engine, Sizes

KV_BYTES_A_TOKEN = 2048  # in one layer


class Vllm(Engine):
    def __init__(self, folder: str, has_flag: bool, arguments: argparse.Namespace) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the profiler sees only this process
        self._llm = start_engine(folder, NAME if has_flag else None, arguments)
        self.vocabulary = self._llm.model_config.get_vocab_size()
        torch.manual_seed(0)

    def experts(self) -> str:
        return str(self._llm.apply_model(experts_in)[0])

    def generation(self, prompts: list[list[int]], decoded_tokens: int) -> Callable[[], object]:
        from vllm import SamplingParams

        requests = [{"prompt_token_ids": row} for row in prompts]
        sampling = SamplingParams(max_tokens=1 + decoded_tokens, ignore_eos=True, detokenize=False)
        return functools.partial(self._llm.generate, requests, sampling, use_tqdm=False)


def start_engine(folder: str, quantization: str | None, arguments: argparse.Namespace) -> Any:
    from vllm import LLM
    from vllm.model_executor.model_loader import dummy_loader, register_model_loader

    class SmallScales(dummy_loader.DummyModelLoader):  # type: ignore[misc]
        """Both engines get the same weights, so small that a token's own embedding decides its route."""

        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            for name, parameter in model.named_parameters():
                if "weight_scale" in name:
                    vars(parameter)["dummy_weight_value"] = 2**-20 if parameter.is_floating_point() else 127 - 20
            super().load_weights(model, model_config)

    register_model_loader("dummy")(SmallScales)
    register()
    sizes = Sizes.of(arguments)
    return LLM(
        folder,
        quantization=quantization,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        attention_backend=arguments.attention_backend,
        max_model_len=LONGEST_SEQUENCE,
        max_num_seqs=sizes.sequences,
        max_num_batched_tokens=sizes.step_tokens,
        kv_cache_memory_bytes=arguments.layers * sizes.cached_tokens * KV_BYTES_A_TOKEN,
        gpu_memory_utilization=0.1,
        compilation_config={"cudagraph_capture_sizes": arguments.decode} | arguments.compilation_config,
        **arguments.engine_arguments,
    )


def experts_in(model: torch.nn.Module) -> str:
    kernels = (getattr(getattr(module, "quant_method", None), "moe_kernel", None) for module in model.modules())
    return type(next(filter(None, kernels)).fused_experts).__name__
