"""Every MoE architecture in transformers is right through each entry point, or is refused for a known reason."""

import inspect
import re
import warnings

import pytest
import torch

import architectures
import fp8moe
from architectures import EXPERTS, logits_of, random_model
from fp8moe import CheckpointError, nn

blocks = pytest.importorskip("fp8moe.integrations.transformers.blocks")
families = pytest.importorskip("fp8moe.integrations.transformers.families")
pretrained = pytest.importorskip("fp8moe.integrations.transformers.pretrained")
FineGrainedFP8HfQuantizer = pytest.importorskip(
    "transformers.quantizers.quantizer_finegrained_fp8"
).FineGrainedFP8HfQuantizer

MODEL_TYPES = architectures.model_types()
OTHER_FORMATS = ("fp8_channel", "fp8_tensor", "mxfp8")
LOGITS, FP8_LOGITS, LAYER = 0.03, 0.1, 0.006
# Experts that no kernel runs, or whose layout we do not read. They may stay in 16 bits, but never unannounced.
OUT_OF_REACH = re.compile("aria.*|dbrx|ergo|ernie4_5_vl_moe|inkling2_loop.*|jetmoe|muse_spark|nllb-moe|switch_.*")
NOT_FOR_VLLM = re.compile("deepseek_v4|gpt_oss|inkling.*|openai_privacy_filter")


def assert_logits(model, expected, bound=LOGITS):
    errors = (logits_of(model) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.quantile(0.75) < bound  # where a token does not take every expert, rounding may change its choice


def expected_layer(exact):
    """A call of the model's last routed experts, and its result."""
    path = [name for name, _ in exact.named_modules() if name.endswith(".experts") and "vision" not in name][-1]
    module = exact.get_submodule(path)
    hidden = exact.config.get_text_config().hidden_size
    x, weights, ids = torch.randn(8, hidden).bfloat16(), torch.rand(8, 2), torch.rand(8, EXPERTS).argsort(1)[:, :2]
    if type(module).__name__ == "Llama4TextExperts":
        scores = torch.zeros(8, EXPERTS).scatter(1, ids, weights)
        y = module((scores.T[:, :, None] * x.float()).flatten(0, 1)).view(EXPERTS, 8, hidden).sum(0)
    elif "router_logits" in inspect.signature(module.forward).parameters:  # Aria's, in some releases
        weights, ids = (logits := torch.randn(8, EXPERTS)).softmax(1), torch.arange(EXPERTS).repeat(8, 1)
        y = module(x.float(), logits)
    else:
        y = module(x.float(), ids, weights)
    return int(re.findall(r"\.(\d+)\.", path)[-1]), (x, weights, ids), y.detach()


def assert_experts(model_type, folder, exact, run, **options):
    """`load_experts` is right, or else it and `inspect` both refuse."""
    status, text, _ = run("inspect", str(folder))
    if OUT_OF_REACH.fullmatch(model_type) and status:
        with pytest.raises(CheckpointError):
            fp8moe.load_experts(folder, 1, device="cpu", **options)
        return
    assert status == 0, text
    number, (x, weights, ids), expected = expected_layer(exact)
    ranks = [fp8moe.load_experts(folder, number, device="cpu", tp=(rank, 2), **options) for rank in range(2)]
    y = sum(fp8moe.fused_moe(x, experts, weights, ids).float() for experts in ranks)
    assert (y - expected).norm() / expected.norm() < LAYER


@pytest.fixture(scope="module", params=MODEL_TYPES)
def case(request, tmp_path_factory):
    """The model_type, its model in float32, that one's logits, and a folder with it in bf16."""
    torch.manual_seed(0)
    exact, folder = random_model(request.param), tmp_path_factory.mktemp("plain")
    expected = logits_of(exact)
    buffers = {name: buffer.clone() for name, buffer in exact.named_buffers()}
    exact.bfloat16().save_pretrained(folder)
    for name, buffer in exact.float().named_buffers():
        buffer.copy_(buffers[name])
    return request.param, exact, expected, folder


def test_the_sweep_finds_the_architectures():
    assert len(MODEL_TYPES) > 60 and {"dbrx", "kimi_k25", "llama4", "longcat_flash", "step3p7"} <= {*MODEL_TYPES}


def test_load_model(case, any_device):
    model_type, _, expected, folder = case
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fp8moe.load_model(folder, quantize="fp8_channel", device=any_device, weight_only=True)
    assert_logits(model, expected)
    said = " ".join(str(each.message) for each in caught)
    assert "has no place for" not in said
    wide = [type(each).__name__ for each in model.modules() if any(p.dim() > 1 for p in each.parameters(recurse=False))]
    assert all(kind in said for kind in wide if "Expert" in kind and "Norm" not in kind)
    assert OUT_OF_REACH.fullmatch(model_type) or any(isinstance(each, nn.MoE) for each in model.modules())
    for block in model.modules():
        if type(block).__name__ in families.FAMILIES and not getattr(block, "is_hash", False):
            assert isinstance(block, blocks.OneCall), type(block).__name__


def test_load_experts_and_inspect(case, run):
    model_type, exact, _, folder = case
    assert_experts(model_type, folder, exact, run, quantize="fp8_channel")


def quantized(case, run, result, *options):
    """The copy's folder, or None if it is refused, as it may be only for a known reason."""
    model_type, *_, folder = case
    if run("quantize", str(folder), str(result), "--device", "cpu", *options)[0] == 0:
        return result
    assert (OUT_OF_REACH.fullmatch(model_type) or NOT_FOR_VLLM.fullmatch(model_type)) and not result.exists()
    return None


def assert_from_pretrained(case, folder, **options):
    _, exact, expected, _ = case
    model, report = type(exact).from_pretrained(
        folder, experts_implementation="fp8moe", output_loading_info=True, **options
    )
    assert not report["missing_keys"]
    assert_logits(model, expected, FP8_LOGITS)  # compressed-tensors rounds activations, on the CPU too


@pytest.mark.parametrize("is_default", [True, False], ids=["fp8_block", "another"])
def test_what_quantize_writes(case, is_default, run, tmp_path):
    model_type, exact, expected, _ = case
    format = "fp8_block" if is_default else OTHER_FORMATS[MODEL_TYPES.index(model_type) % len(OTHER_FORMATS)]
    if result := quantized(case, run, tmp_path / "result", "--format", format):
        assert_logits(fp8moe.load_model(result, device="cpu"), expected)
        assert_from_pretrained(case, result)
        assert_experts(model_type, result, exact, run)


def test_experts_that_transformers_keeps_in_fp8(case, run, tmp_path, monkeypatch, any_device):
    """Its dense layers would need a download, so they stay in 16 bits. The CPU passes for Hopper."""
    if any_device == "cpu":
        monkeypatch.setattr(pretrained, "_has_fp8_gpu", lambda: True)
        monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    all_but_experts = r"re:(?!.*(\.experts|\.moe\.|sparse_moe\.\w+put_linear))"
    if result := quantized(case, run, tmp_path / "result", "--ignore", all_but_experts):
        assert_from_pretrained(case, result, device_map=None if any_device == "cpu" else any_device)
