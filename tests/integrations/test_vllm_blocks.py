"""Whole MoE blocks of vLLM's own models, which the plugin runs as one call where that gives the same result."""

import contextlib
import copy
import importlib
import types
from unittest import mock

import pytest
import torch

import fp8moe
import models
import oracle
from checkpoints import BFLOAT16, PROJECTIONS, WRITERS, per_expert_layer, random_matrix
from fp8moe.integrations.serving import dense_fp8
from vllm_layers import DEVICE, as_rank, configs, engine, expert_parallel, forward_context, quant_config, reload
from vllm_models import Family, NoAttention, loaded

runner = pytest.importorskip("fp8moe.integrations.vllm.runner")
loading = pytest.importorskip("vllm.model_executor.model_loader.utils")
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []

HIDDEN, WIDTH, EXPERTS, TOP_K, NAME, SILU = 256, 128, 16, 3, "model.layers.0.mlp", fp8moe.Activation("silu")
GROUPS = {"n_group": 4, "topk_group": 2}
V3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "routed_scaling_factor": 2.5}
V2 = {"topk_method": "group_limited_greedy", "norm_topk_prob": False, "routed_scaling_factor": 4.0}
# The model type, what its config says, and its shared expert's width.
FAMILIES = {
    "qwen3": ("qwen3_moe", {"norm_topk_prob": True}, 0),
    "qwen3-next": ("qwen3_next", {"norm_topk_prob": False}, WIDTH),
    "deepseek-v2": ("deepseek_v2", V2 | GROUPS, 2 * WIDTH),
    "deepseek-v3": ("deepseek_v3", V3 | GROUPS, WIDTH),
    "kimi-k2": ("deepseek_v3", V3, WIDTH),
}


class Checkpoint:
    """One block's tensors, and what transformers' router and float64 make of them."""

    def __init__(self, family, writer="block", shared_writer=None, shared_width=None):
        model_type, settings, width = FAMILIES[family]
        self.writer, width = WRITERS[writer], shared_width or width
        sizes = {"num_experts": EXPERTS, "n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K}
        self.config = models.tiny_config(model_type)
        self.config.update(sizes | settings)
        self.config.update({"shared_expert_intermediate_size": width, "n_shared_experts": width // WIDTH})
        self.is_deepseek = model_type.startswith("deepseek")
        self.experts = per_expert_layer(self.writer, EXPERTS, HIDDEN, WIDTH, name=f"{NAME}.experts")
        self.tensors, self.shared, self.gate = dict(self.experts.tensors), [], None

        self.prefix = model_type.title().replace("_", "")
        modeling = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
        self.router = getattr(modeling, self.prefix + ("TopkRouter" if self.is_deepseek else "TopKRouter"))(self.config)
        for name, tensor in self.router.state_dict().items():
            self.tensors[f"{NAME}.gate.{name}"] = tensor.copy_((0.08 * torch.randn_like(tensor)).bfloat16())
        self.mlp = f"{NAME}.shared_expert{'s' * self.is_deepseek}"
        self.is_shared_plain = shared_writer is BFLOAT16
        for role, shape in zip(PROJECTIONS, [(width, HIDDEN)] * 2 + [(HIDDEN, width)], strict=True) if width else ():
            parts, values = (shared_writer or self.writer).module(f"{self.mlp}.{role}", random_matrix(*shape))
            self.tensors |= parts
            self.shared.append(values)
        if width and not self.is_deepseek:
            self.gate = self.tensors[f"{NAME}.shared_expert_gate.weight"] = random_matrix(1, HIDDEN).bfloat16()

    def tokens(self, count):
        """Those whose choice of experts survives the 16-bit logits of vLLM's own gate."""
        x = torch.randn(8 * count + 32, HIDDEN).bfloat16()
        choices = [self.router(x + 0.02 * n * torch.randn(x.shape))[2].sort(1).values for n in (0, *[1] * 12)]
        return x[(torch.stack(choices) == choices[0]).all(2).all(0)][:count]

    def output(self, x):
        _, weights, ids = self.router(x.float())
        y = self.experts.output(x, weights, ids, SILU)
        if not self.shared:
            return y
        *w13, w2 = self.shared
        factor = 1 if self.gate is None else (x.double() @ self.gate.double().T).sigmoid()
        return y + factor * (oracle.activate(x.double() @ torch.cat(w13).T, SILU) @ w2.T)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """With its routers, and dense layers that keep their weights. FP8 ones need no kernel, since none of them runs."""
    if DEVICE == "cpu":
        layers, gpu = "vllm.model_executor.layers", types.SimpleNamespace(is_cpu=lambda: False)
        monkeypatch.setattr(f"{layers}.fused_moe.router.router_factory.current_platform", gpu)
        monkeypatch.setattr(f"{layers}.linear.UnquantizedLinearMethod.process_weights_after_loading", lambda *_: None)
        monkeypatch.setattr(f"{layers}.linear.UnquantizedLinearMethod.apply", plain_product)
        for module in ("fp8", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8"):
            monkeypatch.setattr(f"{layers}.quantization.{module}.init_fp8_linear_kernel", mock.MagicMock())
        monkeypatch.setattr(f"{layers}.quantization.modelopt.init_fp8_linear_kernel", mock.MagicMock())


@pytest.fixture(params=[True, False], ids=["hopper", "other-gpu"])
def whoever_has_dense_fp8(request, monkeypatch):
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: request.param)


@contextlib.contextmanager
def engine_for(checkpoint, **options):
    with engine(**{"weight_only": True} | options) as config:
        config.model_config = copy.copy(config.model_config)
        config.model_config.hf_text_config = checkpoint.config
        config.model_config._architecture = f"{checkpoint.prefix}ForCausalLM"
        yield config


def plain_product(method, layer, x, bias):
    return torch.nn.functional.linear(x, layer.weight, bias)


def make_block(checkpoint, scale_mode="OUTPUT_FP16_GUARD"):
    from vllm.model_executor.models import deepseek_v2, qwen3_moe, qwen3_next
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = configs.get_current_vllm_config()
    config.compilation_config.static_forward_context.clear()
    plain = [f"{checkpoint.mlp}.{role}" for role in PROJECTIONS if checkpoint.is_shared_plain]
    config.quant_config = quant_config(checkpoint.writer, ignored_layers=[*plain, f"{NAME}.gate"])
    config.quant_config.packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}
    with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
        if checkpoint.is_deepseek:
            options = {"prefix": NAME, "routed_scale_mode": deepseek_v2.RoutedScaleMode[scale_mode]}
            block = deepseek_v2.DeepseekV2MoE(checkpoint.config, config.parallel_config, config.quant_config, **options)
        else:
            kind = qwen3_next.Qwen3NextSparseMoeBlock if checkpoint.shared else qwen3_moe.Qwen3MoeSparseMoeBlock
            block = kind(config, NAME)
        reload.record_metadata_for_reloading(block)
    return block


def feed(block, tensors):
    from vllm.model_executor.model_loader.weight_utils import default_weight_loader

    for name, tensor in tensors.items():
        name = name.removeprefix(f"{NAME}.")
        if name.startswith("experts."):
            list(block.experts.load_weights([(name.removeprefix("experts."), tensor)]))
            continue
        shard = [place for place, role in enumerate(PROJECTIONS[:2]) if f".{role}." in name]
        parameter = block.get_parameter(name.replace(PROJECTIONS[shard[0]], "gate_up_proj") if shard else name)
        getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor, *shard)


def load_block(checkpoint, **options):
    block = make_block(checkpoint, **options)
    feed(block, checkpoint.tensors)
    with mock.patch.multiple(loading, maybe_retie_word_embeddings=mock.DEFAULT):
        loading.process_weights_after_loading(block, None, torch.device(DEVICE))
    return block


def reload_block(block, tensors):
    reload.initialize_layerwise_reload(block)
    feed(block, tensors)
    reload.finalize_layerwise_reload(block, configs.get_current_vllm_config().model_config)


def assert_right(block, checkpoint, tokens=40, bound=oracle.WEIGHT_ONLY_LAYER):
    x = checkpoint.tokens(tokens)
    oracle.assert_close(block(x.to(DEVICE)).cpu(), checkpoint.output(x), bound)


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(runner, "moe_block", lambda *a, **k: made.append(a) or fp8moe.moe_block(*a, **k))
    return made


@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_is_one_call(target, family, calls):
    checkpoint = Checkpoint(family)
    with engine_for(checkpoint, **target.options):
        block = load_block(checkpoint)
        for tokens in (1, 4, 70):
            assert_right(block, checkpoint, tokens, target.layer_bound)
        assert len(calls) == 3 and block.experts.holds_shared == bool(checkpoint.shared)
        assert not any(
            each.numel() for name, each in block.named_parameters() if "shared_exp" in name and checkpoint.shared
        )


@pytest.mark.parametrize(
    "writer", ["autofp8", "ct_channel", "ct_block", "ct_nvfp4", "modelopt_mxfp8", "modelopt_nvfp4"]
)
def test_a_shared_expert_joins_in_each_format(whoever_has_dense_fp8, writer):
    checkpoint = Checkpoint("deepseek-v2", writer)
    with engine_for(checkpoint):
        block = load_block(checkpoint)
        assert block.experts.holds_shared
        assert not any(parameter.numel() for parameter in block.shared_experts.parameters())
        assert_right(block, checkpoint)


@pytest.mark.parametrize("family", ["qwen3-next", "deepseek-v3"])
def test_a_compiler_sees_one_op_and_no_shared_expert(family, calls):
    checkpoint, graphs = Checkpoint(family), []
    with engine_for(checkpoint):
        block, x = load_block(checkpoint), checkpoint.tokens(5).to(DEVICE)
        with mock.patch("vllm.platforms.current_platform.is_cpu", return_value=False):  # which would bypass the op
            block.experts._forward_entry = block.experts._select_forward()
        compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
        with torch.no_grad():
            oracle.assert_same_bits(compiled(x), block(x))
    [graph] = graphs
    ops = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
    assert [op for op in ops if "moe" in op or "linear" in op] == ["vllm.moe_forward"]
    assert len(calls) == 2


def test_vllms_own_model_and_loader_join_the_shared_expert(tmp_path, calls):
    checkpoint = Checkpoint("deepseek-v3")
    config = checkpoint.config.to_dict() | checkpoint.writer.config(model_type="deepseek_v3")
    config |= {"architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 1, "first_k_dense_replace": 0}
    stubs = dict.fromkeys(("DeepseekV2MLAAttention", "DeepseekV2Attention"), NoAttention)
    family = Family("model_executor.models.deepseek_v2", stubs, config, checkpoint.tensors, None, SILU, "DeepseekV2MoE")
    with loaded(tmp_path, family, weight_only=True) as (block, _):
        assert_right(block, checkpoint)
        assert len(calls) == 1 and block.experts.holds_shared


@pytest.mark.parametrize("scale_mode", ["ROUTER", "OUTPUT"])
@pytest.mark.parametrize("shared_writer", [None, BFLOAT16], ids=["joined", "16-bit"])
def test_the_scale_applies_once_to_the_routed_experts(scale_mode, shared_writer, calls):
    checkpoint = Checkpoint("deepseek-v3", shared_writer=shared_writer)
    with engine_for(checkpoint):
        block = load_block(checkpoint, scale_mode=scale_mode)
        assert_right(block, checkpoint, bound=oracle.Bound(*(2 * each for each in oracle.WEIGHT_ONLY_LAYER)))
        assert len(calls) == 1 and block.experts.holds_shared == (shared_writer is None)


def test_modelopts_fp8_shared_expert_joins_on_hopper(monkeypatch):
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: True)
    checkpoint = Checkpoint("deepseek-v2", "modelopt_fp8")
    with engine_for(checkpoint):
        block = load_block(checkpoint)
        assert block.experts.holds_shared
        assert_right(block, checkpoint)


@pytest.mark.parametrize("writer", ["modelopt_mxfp8", "autofp8"])
def test_a_shared_expert_of_another_width_gets_its_layers_back(writer, calls, monkeypatch):
    monkeypatch.setattr(dense_fp8, "is_hopper", lambda: True)
    checkpoint = Checkpoint("qwen3-next", writer, shared_width=192)
    with engine_for(checkpoint):
        block = load_block(checkpoint)
        assert_right(block, checkpoint, bound=oracle.Bound(*(2 * each for each in oracle.WEIGHT_ONLY_LAYER)))
        assert len(calls) == 1 and not block.experts.holds_shared


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(("family", "writer"), [("qwen3-next", "block"), ("deepseek-v3", "modelopt_nvfp4")])
def test_a_reload_writes_the_whole_block_in_place(whoever_has_dense_fp8, family, writer, order):
    first, second = Checkpoint(family, writer), Checkpoint(family, writer)
    with engine_for(first):
        block = load_block(first)
        addresses = [parameter.data_ptr() for parameter in block.parameters()]
        for checkpoint in (second, first):
            for parameter in block.parameters():  # as after a sleep that discards the weights
                parameter.data.view(torch.uint8).fill_(255)
            reload_block(block, {name: checkpoint.tensors[name] for name in order(checkpoint.tensors)})
            assert sorted(parameter.data_ptr() for parameter in block.parameters()) == sorted(addresses)
            assert_right(block, checkpoint)


def test_a_reload_of_part_of_a_block_is_refused():
    first, second = Checkpoint("deepseek-v3"), Checkpoint("deepseek-v3")
    with engine_for(first):
        block = load_block(first)
        with pytest.raises(RuntimeError, match="got routed experts without gate_up_proj and down_proj"):
            reload_block(block, second.experts.tensors)
        assert_right(block, first)
        reload_block(block, second.tensors)
        assert_right(block, second)


def test_a_trainers_engine_keeps_the_shared_expert_apart():
    checkpoint = Checkpoint("deepseek-v3", "modelopt_mxfp8")
    with engine_for(checkpoint) as config:
        config.weight_transfer_config = types.SimpleNamespace(backend="nccl")
        assert not load_block(checkpoint).experts.holds_shared


def test_padding_reads_no_experts_of_its_own(calls):
    checkpoint = Checkpoint("deepseek-v3")
    with engine_for(checkpoint):
        block, x = load_block(checkpoint), checkpoint.tokens(5)
        forward_context.get_forward_context().is_padding = torch.arange(8, device=DEVICE) >= 5
        y = block(torch.cat([x, x.new_full((3, HIDDEN), torch.nan)]).to(DEVICE))
        oracle.assert_close(y[:5].cpu(), checkpoint.output(x), oracle.WEIGHT_ONLY_LAYER)
        assert torch.equal(calls[0][0][5:].cpu(), x[:1].expand(3, -1))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_capture_of_the_routing_gets_vllms_router(family, calls, monkeypatch):
    checkpoint, captured = Checkpoint(family), []
    with engine_for(checkpoint):
        block, x = load_block(checkpoint, scale_mode="OUTPUT"), checkpoint.tokens(9)
        _, weights, ids = checkpoint.router(x.float())
        if DEVICE == "cpu":  # vLLM's routers have no kernels there
            routing = weights / getattr(checkpoint.config, "routed_scaling_factor", 1), ids.int()
            monkeypatch.setattr(block.experts.router, "_compute_routing", lambda *_, **__: routing)
        block.experts.router.set_capture_fn(captured.append)
        bound = oracle.Bound(*(2 * each for each in oracle.WEIGHT_ONLY_LAYER))  # its logits have 16 bits
        oracle.assert_close(block(x.to(DEVICE)).cpu(), checkpoint.output(x), bound)
        assert not calls and torch.equal(captured[0].cpu().long().sort(1).values, ids.sort(1).values)


@pytest.mark.parametrize("parallel", [expert_parallel(0, 2), {"dp_size": 2}, {"pcp_size": 2}, {"enable_eplb": True}])
def test_anything_between_the_router_and_the_experts_keeps_vllms_path(parallel):
    checkpoint = Checkpoint("deepseek-v3", "modelopt_mxfp8")
    with engine_for(checkpoint), as_rank(parallel):
        layer = make_block(checkpoint).experts
        assert not layer.is_one_call and layer.routed_experts.quant_method.shared is None


@pytest.mark.gpu
def test_a_captured_graph_sees_new_tokens_and_a_reload():
    first, second = Checkpoint("qwen3-next"), Checkpoint("qwen3-next")
    with engine_for(first):
        block, x = load_block(first), first.tokens(4).cuda()
        block(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = block(x)
        reload_block(block, second.tensors)
        x.copy_(second.tokens(4))
        graph.replay()
        oracle.assert_close(y.cpu(), second.output(x.cpu()), oracle.WEIGHT_ONLY_LAYER)
