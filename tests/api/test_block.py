"""`moe_block`."""

import pytest
import torch

import fp8moe
import oracle
from cases import (
    HALF_DTYPES,
    REFERENCE,
    VIEWS,
    as_shared,
    capture,
    dirty,
    int32,
    random_layer,
    random_router,
    random_tokens,
)
from oracle import assert_close, assert_same_bits

DEEPSEEK = {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "group_score": "top2_sum", "scale": 2.5}


class Block:
    def __init__(self, target, experts=8, hidden=256, shared_width=128, has_gate=True, **options):
        self.target, self.layer, self.router = target, random_layer(experts, hidden), random_router(experts, hidden)
        self.shared = random_layer(1, hidden, shared_width) if shared_width else None
        self.gate = random_router(1, hidden) if self.shared and has_gate else None
        shared = as_shared(self.shared, self.gate) if self.shared else {}
        self.experts = target.prepare(self.layer, **target.put(shared), **options)
        self.router = target.put(self.router)

    def __call__(self, x, top_k=2, **options):
        return fp8moe.moe_block(self.target.put(x), self.experts, self.router, top_k, **self.target.put(options))

    def check(self, x, y, weights, ids, **options):
        expected = oracle.fused_moe(x, self.layer, weights, ids, **options)
        if self.shared:
            expected += oracle.shared_expert(x, self.shared, self.gate)
        assert_close(y, expected, self.target.layer_bound)


def assert_routes_by(logits, weights, ids, **rule):
    """Rounding may decide a near tie either way, but in few tokens."""
    expected_weights, expected_ids = fp8moe.route(logits.float().cpu(), ids.shape[1], **rule)
    agrees = (ids.cpu() == expected_ids).all(1)
    assert (~agrees).sum() <= len(ids) // 100
    torch.testing.assert_close(weights.cpu()[agrees], expected_weights[agrees], rtol=1e-4, atol=1e-6)


def exact_logits(x, router):
    return x.double().cpu() @ router.double().cpu().T


@pytest.mark.any_kind
@pytest.mark.parametrize(("shared_width", "has_gate"), [(0, False), (128, False), (128, True), (64, True)])
def test_it_routes_and_runs_the_experts(target, shared_width, has_gate):
    block, bias = Block(target, 16, shared_width=shared_width, has_gate=has_gate), torch.randn(16) / 10
    for tokens, rule in [(1, {}), (4, DEEPSEEK | {"bias": bias}), (16, {"renormalize": False}), (130, DEEPSEEK)]:
        x = random_tokens(tokens, 256)
        y, weights, ids = block(x, 3, return_routing=True, **rule)
        assert_routes_by(exact_logits(x, block.router), weights, ids, **rule)
        block.check(x, y, weights, ids)
        assert_same_bits(block(x, 3, **rule), y)
    assert block(random_tokens(0, 256)).shape == (0, 256)


@pytest.mark.racecheck
@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("is_float32", [False, True])
@pytest.mark.parametrize(("experts", "hidden"), [(2, 8), (37, 264), (515, 2120)])
def test_logits_are_float32(any_device, experts, hidden, is_float32, dtype):
    """Every id but the first is another rank's, so that one small expert will do."""
    layer = random_layer(1, hidden, 8, "fp8_channel")
    weights = {name: each.to(any_device) for name, each in layer.weights().items() if each is not None}
    prepared = fp8moe.prepare_experts(**weights, weight_only=True)
    router, bias = (
        random_router(experts, hidden, torch.float32 if is_float32 else dtype),
        torch.randn(experts).to(dtype),
    )
    options = {"expert_map": torch.arange(experts, device=any_device), "return_routing": True, "renormalize": False}
    for tokens, router_bias in [(1, None), (9, bias), (64, None), (100, bias)]:
        x = random_tokens(tokens, hidden, dtype=dtype)
        on_device = None if router_bias is None else router_bias.to(any_device)
        _, *routing = fp8moe.moe_block(
            x.to(any_device), prepared, router.to(any_device), 2, router_bias=on_device, **options
        )
        logits = exact_logits(x, router) + (0 if router_bias is None else router_bias.double())
        assert_routes_by(logits, *routing, renormalize=False)


@pytest.mark.any_kind
@pytest.mark.racecheck
def test_it_has_the_bits_of_fused_moe_with_its_routing(target):
    block, x = Block(target), target.put(random_tokens(5, 256))
    y, weights, ids = block(x, return_routing=True)
    assert_same_bits(fp8moe.fused_moe(x, block.experts, weights, ids), y)


@pytest.mark.any_kind
@pytest.mark.parametrize("options", [{"weight_on_input": True}, {"expert_map": int32([7, -1, 8, 0, 1, 2, -1, 3])}])
@pytest.mark.parametrize("has_gate", [False, True])
def test_the_options_of_fused_moe(target, options, has_gate):
    block, x = Block(target, has_gate=has_gate), random_tokens(12, 256)
    block.check(x, *block(x, return_routing=True, **options), **options)


@pytest.mark.any_kind
@pytest.mark.parametrize("view", VIEWS)
def test_views_and_buffers_give_the_same_bits(target, view):
    block, x = Block(target), target.put(random_tokens(6, 256))
    expected, x, block.router = block(x), view(x), view(block.router)
    workspace = dirty(block.experts.workspace_bytes(6, 2), torch.uint8, target.device)
    assert block(x, out=x, workspace=workspace) is x
    assert_same_bits(x, expected)


@pytest.mark.any_kind
@pytest.mark.parametrize("tokens", [3, 16, 90])
def test_a_nan_stays_in_its_token(target, tokens):
    block, x = Block(target), random_tokens(tokens, 256)
    x[1, 7] = torch.nan
    y, weights, ids = (each.cpu() for each in block(x, return_routing=True))
    others = torch.arange(tokens) != 1
    assert y[1].isnan().all()
    block.check(x[others], y[others], weights[others], ids[others])


@pytest.mark.any_kind
def test_batch_invariance_covers_the_router(target):
    block, x = Block(target, hidden=512, batch_invariant=True), random_tokens(150, 512)
    whole = block(x, return_routing=True)
    for rows in (slice(0, 1), slice(5, 21), slice(70, 150)):
        for got, expected in zip(block(x[rows], return_routing=True), whole, strict=True):
            assert_same_bits(got, expected[rows])


def test_identity_experts_add_the_token():
    block, x = Block(REFERENCE, shared_width=0), random_tokens(20, 256)
    block.experts.identity_ids, block.router = range(8, 12), random_router(12, 256)
    own = x.clone()
    y, weights, ids = block(own, 3, return_routing=True, out=own)
    assert (ids >= 8).any()
    assert_same_bits(y, fp8moe.fused_moe(x, block.experts, weights, ids))


@pytest.mark.any_kind
@pytest.mark.graph
@pytest.mark.parametrize("tokens", [1, 12, 200])
def test_chained_blocks_replay_with_new_tokens(gpu_target, tokens):
    """Each launch may start before the one ahead of it ends, and must still wait for its data."""
    block, x = Block(gpu_target, hidden=2048), gpu_target.put(random_tokens(tokens, 2048))
    workspace = torch.empty(block.experts.workspace_bytes(tokens, 2), dtype=torch.uint8, device="cuda")

    def chain(between):
        y = x
        for _ in range(3):
            y = block(y, workspace=workspace)
            between()
        return y

    chain(lambda: None)
    graph, y = capture(lambda: chain(lambda: None))
    for _ in range(3):
        x.copy_(random_tokens(tokens, 2048))
        graph.replay()
        assert y.isfinite().all()
        assert_same_bits(y, chain(torch.cuda.synchronize))


@pytest.mark.compile
def test_it_compiles_as_one_graph(target):
    block, bias = Block(target), target.put(torch.randn(8))

    def call(x):
        return fp8moe.moe_block(x, block.experts, block.router, 2, bias=bias, return_routing=True, **DEEPSEEK)

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 70):
        x = target.put(random_tokens(tokens, 256))
        for got, expected in zip(compiled(x), call(x), strict=True):
            assert_same_bits(got, expected)
    operands = (block.experts.tensors(), block.experts.descriptor(), block.router, None, None, False)
    torch.library.opcheck(torch.ops.fp8moe.moe_block, (x, *operands, torch.empty_like(x), None, 2))


def test_mistakes_are_named():
    block, x = Block(REFERENCE), random_tokens(3, 256)
    usual = {"x": x, "experts": block.experts, "router_weight": block.router, "top_k": 2}
    for changes, error, message in [
        ({"x": fp8moe.quantize(x, "fp8_group")}, TypeError, "x: expected"),
        ({"router_weight": block.router.half()}, TypeError, "router_weight: expected"),
        ({"router_weight": block.router.T}, ValueError, "router_weight: expected"),
        ({"router_weight": block.router[:7]}, ValueError, "a row for each expert"),
        ({"expert_map": int32(range(9))}, ValueError, "a row for each entry of expert_map"),
        ({"router_bias": torch.ones(7)}, ValueError, "router_bias: expected"),
        ({"top_k": 9}, ValueError, "top_k: expected 1 to 8"),
        ({"scoring": "tanh"}, ValueError, "scoring: expected"),
        ({"groups": 3, "top_groups": 1}, ValueError, "groups: expected a divisor"),
        ({"top_group": 1}, TypeError, "top_group"),
    ]:
        with pytest.raises(error, match=message):
            fp8moe.moe_block(**usual | changes)
