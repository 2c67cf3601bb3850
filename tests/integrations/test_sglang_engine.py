"""The whole SGLang engine with `--moe-runner-backend fp8moe`, under CUDA graphs. As a script, this is that engine."""

import gzip
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROMPT, NEW_TOKENS = list(range(3, 19)), 4
ARGUMENTS = {
    **{"moe_runner_backend": "fp8moe", "skip_tokenizer_init": True, "dtype": "bfloat16", "log_level": "info"},
    **{"attention_backend": "triton", "sampling_backend": "pytorch", "grammar_backend": "none"},
    **{"context_length": 64, "max_running_requests": 4, "max_total_tokens": 1024},
    **{"cuda_graph_bs_decode": [1], "disable_prefill_cuda_graph": True},
}


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs SGLang")
@pytest.mark.parametrize("writer", ["block", "ct_mxfp8"])
def test_it_generates_with_our_kernels_before_and_after_an_update(tmp_path, writer):
    from sglang_layers import WRITERS, save_model

    saved = [save_model(tmp_path / name, "qwen3_moe", WRITERS[writer]) for name in ("old", "new")]
    _announce_plugin(tmp_path)
    settings = {
        "PYTHONPATH": os.pathsep.join([*sys.path, str(tmp_path)]),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (tmp_path / "ranks").as_uri(),
    }
    command = [sys.executable, __file__, tmp_path, *(each.folder for each in saved)]
    subprocess.run(command, env=os.environ | settings, check=True, timeout=600)

    [trace] = (tmp_path / "profile").glob("*.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    kernels = " ".join({event["name"] for event in events if event.get("cat") == "kernel"})
    assert "fp8moe" in kernels and "fused_moe_kernel" not in kernels
    if torch.cuda.get_device_capability() == (9, 0):  # where the dense FP8 layers are ours too
        assert "per_token_group_quant" not in kernels and "deep_gemm" not in kernels
    for each, (tokens, logprobs) in zip(saved, json.loads((tmp_path / "replies.json").read_text()), strict=True):
        logits = each.exact(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -NEW_TOKENS:].detach()
        difference = torch.tensor(logprobs) - logits
        assert difference.std(1).norm() / logits.std(1).norm() < 0.06


def _announce_plugin(folder):
    """As installing fp8moe does."""
    metadata = folder / "fp8moe-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: fp8moe\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\nfp8moe = fp8moe.integrations.sglang:register\n")


def serve(out, old, new):
    import sglang

    def generate():
        vocabulary = json.loads(Path(old, "config.json").read_text())["vocab_size"]
        sampling = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        asked = {"return_logprob": True, "token_ids_logprob": list(range(vocabulary))}
        reply = engine.generate(input_ids=PROMPT, sampling_params=sampling, **asked)
        steps = reply["meta_info"]["output_token_ids_logprobs"]
        return reply["output_ids"], [[logprob for logprob, *_ in step] for step in steps]

    engine = sglang.Engine(model_path=old, **ARGUMENTS)
    replies = [generate()]
    is_updated, message, *_ = engine.update_weights_from_disk(new)
    assert is_updated, message
    engine.start_profile(output_dir=f"{out}/profile", activities=["GPU"])
    replies.append(generate())
    engine.stop_profile()
    Path(out, "replies.json").write_text(json.dumps(replies))
    engine.shutdown()


if __name__ == "__main__":
    serve(*sys.argv[1:])
