"""The whole vLLM engine with `--quantization fp8moe`, under CUDA graphs. Run as a script, this file is that engine."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch

PROMPT = list(range(3, 19))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")
@pytest.mark.parametrize(("writer", "compilation"), [("block", 0), ("16-bit", 0), ("modelopt_nvfp4", 3)])
def test_it_generates_with_our_kernels(tmp_path, writer, compilation):
    import checkpoints
    import models

    writer = checkpoints.WRITERS.get(writer, checkpoints.BFLOAT16)
    saved = models.save_model(tmp_path, "qwen3_moe", writer)
    if writer.settings:
        plain = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
        saved.edit(quantization_config=writer.settings | {"ignore": plain, "modules_to_not_convert": plain})
    settings = {
        **{"PYTHONPATH": os.pathsep.join(sys.path), "VLLM_CACHE_ROOT": str(tmp_path / "cache")},
        **{"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"},
    }
    command = [sys.executable, __file__, saved.folder, str(compilation), tmp_path / "reply.json"]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)
    reply = json.loads((tmp_path / "reply.json").read_text())

    assert any("fp8moe" in name for name in reply["kernels"])
    assert not any("fused_moe_kernel" in name or "marlin" in name.lower() for name in reply["kernels"])
    with torch.no_grad():
        expected = saved.exact(torch.tensor([PROMPT + reply["tokens"][:-1]])).logits[0, len(PROMPT) - 1 :]
    got, expected = (rows - rows.mean(1, keepdim=True) for rows in (torch.tensor(reply["logprobs"]), expected))
    assert (got - expected).norm() / expected.norm() < (0.1 if writer.format is None else 0.06)


def generate(folder, compilation, reply_path):
    from vllm import LLM, SamplingParams

    from fp8moe.integrations.vllm import register

    register()
    sizes = {"max_model_len": 64, "max_num_seqs": 4, "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.05}
    llm = LLM(
        folder,
        quantization="fp8moe",
        skip_tokenizer_init=True,
        max_logprobs=-1,
        attention_backend="TRITON_ATTN",
        compilation_config={"mode": int(compilation)},
        **sizes,
    )
    sampling = SamplingParams(max_tokens=4, temperature=0, logprobs=-1, detokenize=False, ignore_eos=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        [reply] = llm.generate([{"prompt_token_ids": PROMPT}], sampling, use_tqdm=False)[0].outputs
    logprobs = [[step[token].logprob for token in sorted(step)] for step in reply.logprobs]
    kernels = [event.key for event in profile.key_averages()]
    with open(reply_path, "w") as file:
        json.dump({"tokens": list(reply.token_ids), "logprobs": logprobs, "kernels": kernels}, file)
    os._exit(0)  # vLLM's shutdown fails under a torch that is older than its own


if __name__ == "__main__":
    generate(*sys.argv[1:])
