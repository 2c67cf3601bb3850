"""The modules: their results, and what casts, moves, copies and saves of a model do to them."""

import copy
import io
import pickle

import pytest
import torch

import fp8moe
import oracle
from cases import FORMATS, REFERENCE, capture, int32, random_batch, random_layer, random_tokens, random_weight
from fp8moe.nn import Linear, MoE
from memory import contents
from oracle import TIGHT, assert_close, assert_same_bits

WIDTH = 256


class Block(torch.nn.Module):
    def __init__(self, target):
        super().__init__()
        bias = torch.randint(-8, 8, (WIDTH,)) / 8  # exact in every float type
        self.projection = Linear(target.prepare_weight(random_weight(1, WIDTH, WIDTH)), target.put(bias))
        self.moe = MoE(target.prepare(random_layer(3, WIDTH)), expert_map=target.put(int32([2, -1, 0, 1])))

    def forward(self, x, topk_weights, topk_ids):
        return self.moe(self.projection(x), topk_weights, topk_ids)

    def packed_contents(self):
        return contents([*self.projection.packed.tensors(), *self.moe.packed.tensors(), self.moe.expert_map])


def batch_on(target, *leading):
    return target.put((random_tokens(*leading, WIDTH), torch.rand(*leading, 2), torch.randint(4, (*leading, 2))))


def test_linear_prepares_and_joins_weights(target):
    pieces, bias = [random_weight(1, n, 200, "fp8_tensor") for n in (100, 36)], torch.randn(136)
    module = Linear(target.put(pieces), target.put(bias), **target.options)
    assert (module.in_features, module.out_features, module.packed.backend) == (200, 136, target.backend)
    x = fp8moe.quantize(random_tokens(2, 5, 200), "fp8_group")
    assert_close(module(target.put(x)), oracle.linear(x, pieces, bias), TIGHT)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_from_float(any_device, format, has_bias):
    source = torch.nn.Linear(256, 136, has_bias, device=any_device).eval()
    module, x = Linear.from_float(source, format, weight_only=True), random_tokens(3, 256, device=any_device)
    assert not module.training and (module.bias is not None) == has_bias
    expected = x.double() @ oracle.values(fp8moe.quantize(source.weight, format)).T
    if has_bias:
        expected += source.bias.detach()
    for parameter in source.parameters():
        parameter.detach().zero_()
    y = module(x)
    assert not y.requires_grad
    assert_close(y, expected, TIGHT)


def test_a_bias_is_the_only_parameter():
    packed, shared = REFERENCE.prepare_weight(random_weight(1, 8, 16)), torch.nn.Parameter(torch.ones(8))
    assert Linear(packed, shared).bias is shared
    assert not list(Linear(packed).parameters())
    block = Block(REFERENCE)
    assert [(name, p.requires_grad) for name, p in block.named_parameters()] == [("projection.bias", False)]


def test_moe_applies_its_options_to_any_leading_dimensions(target):
    layer = random_layer(3, WIDTH)
    options = {"expert_map": int32([2, -1, 0, 1]), "output_scale": 1.5, "weight_on_input": True}
    module = MoE(target.prepare(layer), **target.put(options))
    assert (module.num_experts, module.hidden_size) == (3, WIDTH)
    x, weights, ids = batch = target.put(random_batch(layer, 6))
    flat = module(*batch)
    assert_close(flat, oracle.fused_moe(x, layer, weights, ids, **options), target.layer_bound)
    assert_same_bits(module(*(tensor.view(2, 3, -1) for tensor in batch)), flat.view(2, 3, -1))
    assert_same_bits(module(*(tensor[0] for tensor in batch)), module(*(tensor[:1] for tensor in batch))[0])
    assert module(*batch_on(target, 2, 0)).shape == (2, 0, WIDTH)
    for format in ("fp8_group", "fp8_channel"):
        y = module(fp8moe.quantize(x.view(2, 3, -1), format), weights.view(2, 3, -1), ids.view(2, 3, -1))
        assert_same_bits(y, module(fp8moe.quantize(x, format), weights, ids).view(2, 3, -1))


def test_repr_shows_sizes_format_and_back_end():
    text = repr(Block(REFERENCE))
    assert "in_features=256, out_features=256, bias=True, PackedWeight(weight [1, 256, 256] in fp8_block" in text
    assert "Experts(w13 [3, 256, 256]" in text and "backend='reference'" in text and "output_scale=1.0" in text


def test_casts_and_moves_to_the_same_device_leave_the_weights(target):
    block, batch = Block(target), batch_on(target, 2, 3)
    expected, before = block(*batch), block.packed_contents()
    for change, bias_dtype in [
        (block.half, torch.float16),
        (block.bfloat16, torch.bfloat16),
        (block.float, torch.float32),
        (lambda: block.type(torch.float16), torch.float16),
        (lambda: block.to(target.device, torch.bfloat16), torch.bfloat16),
        (lambda: block.to(batch[1]), torch.float32),
        (getattr(block, target.device), torch.float32),
    ]:
        assert change() is block
        assert block.projection.bias.dtype == bias_dtype and block.packed_contents() == before
        assert_same_bits(block(*batch), expected)


def test_a_real_move_is_refused_and_loses_nothing(target):
    block, batch = Block(target), batch_on(target, 3)
    expected = block(*batch)
    for device in {"meta", "cpu"} - {target.device}:
        for move in (block.to, block.moe.to, lambda device: block.to_empty(device=device)):
            with pytest.raises(RuntimeError, match=f"device: expected {target.device}.*got {device}.*prepare them"):
                move(device)
    assert_same_bits(block(*batch), expected)


def test_autocast_narrows_float32_tokens(target):
    block, (x, weights, ids) = Block(target), batch_on(target, 3)
    with pytest.raises(TypeError, match=r"x: expected dtype .* got torch\.float32"):
        block(x.float(), weights, ids)
    expected = block(x.half(), weights, ids), block.moe(x.half(), weights, ids)
    with torch.autocast(target.device, torch.float16):
        assert_same_bits(block(x.float(), weights, ids), expected[0])
        assert_same_bits(block.moe(x.float(), weights, ids), expected[1])


def test_every_way_of_saving_is_refused():
    block = Block(REFERENCE)
    with pytest.raises(RuntimeError, match=r"state_dict: projection\.packed is PackedWeight.*save the QTensors"):
        block.state_dict()
    with pytest.raises(RuntimeError, match="state_dict: packed is Experts"):
        block.moe.state_dict()
    for value in (block, block.moe, block.projection.packed):
        for save in (pickle.dumps, lambda value: torch.save(value, io.BytesIO())):
            with pytest.raises(TypeError, match=r"cannot pickle .*save the QTensors"):
                save(value)


def test_loading_sets_the_bias_and_reports_a_weight():
    module = Block(REFERENCE).projection
    module.load_state_dict({"bias": torch.ones(WIDTH)})
    assert (module.bias == 1).all()
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"weight"'):
        module.load_state_dict(torch.nn.Linear(WIDTH, WIDTH).state_dict())


def test_a_deep_copy_has_weights_of_its_own(target):
    block, batch = Block(target), batch_on(target, 3)
    block.tied = Linear(block.projection.packed)
    expected, twin = block(*batch), copy.deepcopy(block)
    assert twin.tied.packed is twin.projection.packed
    block.projection.packed.update(target.put(random_weight(1, WIDTH, WIDTH)))
    block.moe.packed.update(**target.put(random_layer(3, WIDTH).weights()))
    block.moe.expert_map.zero_()
    assert not torch.equal(block(*batch), expected)
    assert_same_bits(twin(*batch), expected)


def test_refusals():
    block, (x, weights, ids) = Block(REFERENCE), batch_on(REFERENCE, 2, 3)
    packed, experts = block.projection.packed, block.moe.packed
    for call, error, message in [
        (lambda: Linear(torch.ones(8, 16)), TypeError, "weight: expected a QTensor"),
        (lambda: Linear(random_weight(2, 8, 16)), ValueError, "weight: expected one .* got 2 experts"),
        (lambda: Linear(packed, torch.ones(8)), ValueError, r"bias: expected shape \[256\], got \[8\]"),
        (lambda: Linear(packed, weight_only=True), TypeError, "weight_only: expected no options"),
        (lambda: Linear.from_float(block, "mxfp8"), TypeError, r"module: expected a torch\.nn\.Linear, got Block"),
        (lambda: MoE(packed), TypeError, "experts: expected the result of prepare_experts"),
        (lambda: MoE(experts, expert_map=torch.ones(3)), TypeError, "expert_map: expected dtype"),
        (lambda: MoE(experts, output_scale="2"), TypeError, "output_scale: expected a float"),
        (lambda: MoE(experts, weight_on_input=1), TypeError, "weight_on_input: expected True or False"),
        (lambda: block.moe([x], weights, ids), TypeError, r"x: expected a torch\.Tensor, got list"),
        (lambda: block.moe(x[..., :8], weights, ids), ValueError, r"x: expected shape \[\.\.\., 256\]"),
        (lambda: block.moe(x, weights, ids.view(3, 2, 2)), ValueError, r"topk_ids: .* x \[2, 3, 256\], got \[3, 2, 2"),
        (lambda: block.moe(x, weights.view(3, 2, 2), ids), ValueError, r"topk_weights: expected shape \[2, 3, 2\]"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.compile
def test_compiled_with_dynamic_leading_dimensions(target):
    torch.compiler.reset()
    block = Block(target)
    block.projection.bias.requires_grad_()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    # The first sizes match no other tensor's, which torch would tie them to.
    for i, leading in enumerate([(11, 13), (3, 70), (1, 1)]):
        batch = batch_on(target, *leading)
        with torch.compiler.set_stance("fail_on_recompile" if i == 1 else "default"):
            assert_same_bits(compiled(*batch), block(*batch))


@pytest.mark.graph
def test_graph_replay(gpu_target):
    block, static = Block(gpu_target), batch_on(gpu_target, 2, 3)
    graph, y = capture(lambda: block(*static))
    for buffer, values in zip(static, batch_on(gpu_target, 2, 3), strict=True):
        buffer.copy_(values)
    graph.replay()
    assert_same_bits(y, block(*static))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.compile)])
@pytest.mark.parametrize("needs_gradient", ["x", "topk_weights", "bias"])
def test_a_backward_pass_raises_and_never_goes_round(needs_gradient, compiles):
    torch.compiler.reset()
    block, (x, weights, ids) = Block(REFERENCE), batch_on(REFERENCE, 2, 3)
    expected = block(x, weights, ids)
    assert not expected.requires_grad
    {"x": x, "topk_weights": weights, "bias": block.projection.bias}[needs_gradient].requires_grad_()
    y = (torch.compile(block, fullgraph=True, backend="aot_eager") if compiles else block)(x, weights, ids)
    assert_same_bits(y.detach(), expected)
    with pytest.raises(RuntimeError, match="fp8moe's modules are for inference"):
        y.add_(1).sum().backward()
