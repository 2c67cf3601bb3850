"""`route` against a float64 oracle, on the twin and on the kernel."""

import itertools
import math

import pytest
import torch

import fp8moe
from twins import assert_same_results

OPS = torch.ops.fp8moe
INF, NAN = math.inf, math.nan
SCORINGS = ("softmax", "sigmoid", "sqrt_softplus")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TILE_SIZES = (32, 64, 128, 256, 512, 1024, 2048)
DEEPSEEK_V3 = {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "group_score": "top2_sum", "scale": 2.5}
NEAR = 4e-6  # relative: scores that differ by less may swap in float32


def route_on(device, logits, top_k, bias=None, **rule):
    bias = None if bias is None else torch.as_tensor(bias).to(device)
    weights, ids = fp8moe.route(torch.as_tensor(logits).to(device), top_k, bias=bias, **rule)
    assert (weights.dtype, ids.dtype, ids.device.type) == (torch.float32, torch.int32, device)
    assert weights.shape == ids.shape == (len(logits), top_k)
    return weights.cpu(), ids.cpu()


def ids_on(device, row, top_k, **rule):
    return route_on(device, [row], top_k, **rule)[1][0].tolist()


def cleaned(value):
    return -INF if math.isnan(value) else min(value, torch.finfo(torch.float32).max)


def exact_scores(logits, scoring):
    if scoring == "softmax":
        powers = [0.0] * len(logits) if (top := max(logits)) == -INF else [math.exp(x - top) for x in logits]
        total = sum(powers) or 1.0
        return [power / total for power in powers]
    if scoring == "sigmoid":
        return [math.exp(min(x, 0)) / (1 + math.exp(-abs(x))) for x in logits]
    return [math.sqrt(max(x, 0) + math.log1p(math.exp(-abs(x)))) for x in logits]


def best_of(values, candidates, count, margins):
    """The best `count` candidates, and whether they and their order survive moving each value by its margin."""
    order = sorted(candidates, key=lambda i: (-values[i], i))
    neighbours = itertools.pairwise(order[: count + 1])
    return order[:count], not any(values[a] - values[b] < margins[a] + margins[b] for a, b in neighbours)


def exact_row(logits, top_k, bias, scoring="softmax", groups=1, top_groups=1, group_score="max"):
    """The scores, the ids, and whether float32 must find the same ids."""
    logits, size = [cleaned(x) for x in logits], len(logits) // groups
    summed = scores = exact_scores(logits, scoring)
    ranked, margins = logits, [0.0] * len(logits)
    if bias is not None:
        ranked = summed = [cleaned(s + b) if x > -INF else x for x, s, b in zip(logits, scores, bias, strict=True)]
        margins = [NEAR * s + 2e-7 * abs(r) if r > -INF else 0.0 for s, r in zip(scores, ranked, strict=True)]
    group_values, group_margins = [], []
    for first in range(0, len(logits), size):
        live = [e for e in best_of(ranked, range(first, first + size), 2, margins)[0] if ranked[e] > -INF]
        if group_score == "max" or not live:
            group_values.append(ranked[live[0]] if live else -INF)
            group_margins.append(margins[live[0]] if live else 0.0)
        else:
            group_values.append(sum(summed[e] for e in live))
            group_margins.append(sum(NEAR * scores[e] + margins[e] for e in live))
    order = best_of(group_values, range(groups), groups, group_margins)[0]
    _, are_groups_sure = best_of(group_values, order[top_groups - 1 :], 1, group_margins)
    eligible = [group * size + i for group in order[:top_groups] for i in range(size)]
    ids, are_ids_sure = best_of(ranked, eligible, top_k, margins)
    return scores, ids, are_groups_sure and are_ids_sure


def assert_matches_oracle(results, logits, bias=None, renormalize=True, scale=1.0, **rule):
    """A row with a near-tie is excused its ids, but not its weights, and most rows must have none."""
    weights, ids = results
    sure_rows = 0
    for row, own_weights, own_ids in zip(logits.tolist(), weights.tolist(), ids.tolist(), strict=True):
        scores, expected_ids, is_sure = exact_row(row, len(own_ids), None if bias is None else bias.tolist(), **rule)
        assert len(set(own_ids)) == len(own_ids) and 0 <= min(own_ids) <= max(own_ids) < len(row)
        assert own_ids == expected_ids or not is_sure
        total = sum(scores[e] for e in own_ids) + 1e-20 if renormalize else 1.0
        assert own_weights == pytest.approx([scores[e] / total * scale for e in own_ids], rel=2e-5, abs=1e-37)
        sure_rows += is_sure
    assert sure_rows >= len(logits) / 2


def check(device, logits, top_k, bias=None, **rule):
    assert_matches_oracle(route_on(device, logits, top_k, bias, **rule), logits, bias, **rule)


def test_the_oracle_rejects_wrong_results():
    logits, bias = torch.randn(8, 64), torch.randn(64) / 4
    weights, ids = route_on("cpu", logits, 4, bias, **DEEPSEEK_V3)
    assert_matches_oracle((weights, ids), logits, bias, **DEEPSEEK_V3)
    for wrong in (
        (weights * 1.0001, ids),
        (weights.flip(1), ids.flip(1)),
        route_on("cpu", logits, 4, None, **DEEPSEEK_V3),
        route_on("cpu", logits, 4, bias, **DEEPSEEK_V3 | {"group_score": "max"}),
        route_on("cpu", logits, 4, bias, **DEEPSEEK_V3 | {"top_groups": 8}),
    ):
        with pytest.raises(AssertionError):
            assert_matches_oracle(wrong, logits, bias, **DEEPSEEK_V3)


@pytest.mark.racecheck
@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("experts", [1, 2, 160, 384, *TILE_SIZES, *(size + 1 for size in TILE_SIZES[:-1]), 2047])
def test_every_tile(any_device, scoring, experts):
    logits, bias = 2 * torch.randn(6, experts), torch.randn(experts) / 4
    logits[0, -1] = logits[1, 0] = 9.0
    check(any_device, logits, min(experts, 32), scoring=scoring)
    check(any_device, logits, min(experts, 9), scoring=scoring, renormalize=False, scale=16.0)
    check(any_device, logits, min(experts, 22), bias, scoring=scoring, scale=1.5)
    check(any_device, logits, 1, bias, scoring=scoring, renormalize=False)


@pytest.mark.parametrize("group_score", ["max", "top2_sum"])
@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top_k"),
    [
        (6, 3, 1, 2),
        (32, 32, 5, 5),
        (64, 2, 1, 32),
        (99, 33, 7, 20),
        (160, 8, 3, 6),
        (255, 3, 2, 9),
        (256, 8, 4, 8),
        (256, 8, 8, 8),
        (256, 128, 127, 10),
        (257, 257, 40, 32),
        (384, 12, 1, 22),
        (1000, 50, 2, 32),
        (2046, 3, 1, 8),
        (2048, 512, 9, 32),
    ],
)
def test_groups(any_device, experts, groups, top_groups, top_k, group_score):
    rule = {"groups": groups, "top_groups": top_groups, "group_score": group_score}
    for scoring in SCORINGS:
        logits = torch.randn(6, experts)
        check(any_device, logits, top_k, scoring=scoring, **rule)
        check(any_device, logits, top_k, torch.randn(experts) / 4, scoring=scoring, **rule)


@pytest.mark.racecheck
@pytest.mark.parametrize(("experts", "groups"), [(160, 8), (640, 160)])
def test_negative_biased_scores_stay_within_the_kept_groups(any_device, experts, groups):
    rule = {"groups": groups, "top_groups": 3, "group_score": "top2_sum"}
    check(any_device, torch.randn(4, experts), 12, torch.randn(experts) - 9, **rule)


@pytest.mark.parametrize("experts", [24, 120, 256, 2040])
def test_ties_go_to_the_lower_id(any_device, experts):
    logits = torch.randint(-2, 1, (8, experts)).float()
    logits[4:] += 3 * (torch.rand(4, experts) < 12 / experts)
    logits[0] = torch.tensor([-0.0, 0.0]).repeat(experts // 2)
    expected = [sorted(range(experts), key=lambda e: (-row[e], e))[:20] for row in logits.tolist()]
    for scoring in SCORINGS:
        for bias in (None, torch.full((experts,), -0.25)):
            assert route_on(any_device, logits, 20, bias, scoring=scoring)[1].tolist() == expected
    check(any_device, logits, 6, groups=8, top_groups=2)


@pytest.mark.parametrize("group_score", ["max", "top2_sum"])
@pytest.mark.parametrize("groups", [4, 70, 300])
def test_tied_groups_go_to_the_lower_id(any_device, groups, group_score):
    """Equal experts then go by id too, and not by their groups' ranks."""
    row = [1.0, 0.0] * (groups - 1) + [1.0, 2.0]
    ids = ids_on(any_device, row, 6, groups=groups, top_groups=3, group_score=group_score)
    assert ids == [2 * groups - 1, 0, 2, 2 * groups - 2, 1, 3]


@pytest.mark.parametrize("scoring", SCORINGS)
def test_scores_that_saturate_or_underflow_keep_their_order(any_device, scoring):
    row = [NAN, -INF, -3e38, -500.0, -400.0, 40.0, 50.0, 3e38, INF]
    assert ids_on(any_device, row, 9, scoring=scoring) == [8, 7, 6, 5, 4, 3, 2, 0, 1]


@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_masked_expert_loses_whatever_its_bias(any_device, scoring):
    row, bias = [-INF, NAN, 5.0, 5.0, -500.0, 0.0, -1.0], [INF, 9.0, NAN, -INF, -3e38, 0.0, INF]
    assert ids_on(any_device, row, 7, bias=bias, scoring=scoring) == [6, 5, 4, 0, 1, 2, 3]


@pytest.mark.parametrize("bias", [None, [-1.0] * 6])
def test_a_masked_expert_does_not_mask_its_group(any_device, bias):
    rule = {"scoring": "sigmoid", "groups": 3, "group_score": "top2_sum", "bias": bias}
    row = [-INF, NAN, -500.0, -500.0, -INF, 3.0]
    assert ids_on(any_device, row, 2, top_groups=1, **rule) == [5, 4]
    assert ids_on(any_device, row, 4, top_groups=2, **rule) == [5, 2, 3, 4]


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("experts", [12, 252, 600])
def test_non_finite_rows_are_valid_and_change_no_other(any_device, scoring, experts):
    clean = torch.randn(12, experts)
    logits = clean.clone()
    logits[0], logits[1], logits[2], logits[3, 2:], logits[4, ::2], logits[5, 7] = NAN, -INF, INF, NAN, -INF, INF
    grouped = {"groups": 4, "top_groups": 3, "group_score": "top2_sum"}
    for bias, rule in ((None, {}), (None, grouped), (torch.randn(experts), grouped)):
        weights, ids = results = route_on(any_device, logits, 8, bias, scoring=scoring, **rule)
        assert_matches_oracle(results, logits, bias, scoring=scoring, **rule)
        assert ids[:2].tolist() == [list(range(8))] * 2 and not weights[:2].any()
        assert_same_results([weights[6:], ids[6:]], route_on(any_device, clean[6:], 8, bias, scoring=scoring, **rule))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_chosen_scores_of_zero_renormalize_to_zero(any_device, scoring):
    weights, ids = route_on(any_device, [[-500.0, 0.0, -600.0]], 2, [5.0, 0.0, 4.0], scoring=scoring)
    assert (weights.tolist(), ids.tolist()) == ([[0.0, 0.0]], [[0, 2]])


@pytest.mark.parametrize(("scoring", "least"), [("sigmoid", -80), ("sqrt_softplus", -160)])
def test_scores_are_accurate_over_their_range(any_device, scoring, least):
    logits = torch.cat([torch.linspace(least, 100, 508), torch.tensor([0.0, -20.0, 1e10, 3e38])])
    check(any_device, logits.view(-1, 32), 32, scoring=scoring, renormalize=False)


@pytest.mark.parametrize("bias_dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(any_device, dtype, bias_dtype):
    logits = torch.randn(8, 200).to(dtype)
    logits[0, :3] = torch.tensor([NAN, -INF, INF])
    check(any_device, logits, 8, (torch.randn(200) / 4).to(bias_dtype), **DEEPSEEK_V3)
    check(any_device, logits - 9, 8)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("experts", [72, 264])
def test_strided_views(any_device, dtype, experts):
    storage = torch.randn(2 * experts, 3 * experts + 1).to(any_device, dtype)
    before = storage.clone()
    views = (storage[1:6, 1 : experts + 1], storage[:experts, :5].T, storage[:10:2, 1::3])
    for logits in (*views, storage[0, :experts].expand(5, -1), storage[:5, :1].expand(-1, experts)):
        for bias in (storage[::2, 3], storage[0, :1].expand(experts)):
            got = fp8moe.route(logits, 8, bias=bias, **DEEPSEEK_V3)
            assert_same_results(got, fp8moe.route(logits.contiguous(), 8, bias=bias.contiguous(), **DEEPSEEK_V3))
            assert all(result.is_contiguous() for result in got)
    assert torch.equal(storage, before)


def test_no_tokens(any_device):
    weights, ids = route_on(any_device, torch.empty(0, 64), 8, torch.zeros(64), **DEEPSEEK_V3)
    assert weights.shape == ids.shape == (0, 8)


@pytest.mark.gpu
@pytest.mark.large
def test_many_tokens_match_the_twin_and_repeat_their_bits():
    logits = torch.randn(70_000, 256).bfloat16()
    rule = {"groups": 8, "top_groups": 3}
    weights, ids = results = route_on("cuda", logits, 8, **rule)
    torch.testing.assert_close(results, route_on("cpu", logits, 8, **rule), rtol=2e-5, atol=0)
    assert_same_results(route_on("cuda", logits, 8, **rule), results)
    assert_same_results(route_on("cuda", logits[-1:], 8, **rule), [weights[-1:], ids[-1:]])


@pytest.mark.gpu
@pytest.mark.large
def test_offsets_beyond_32_bits():
    storage = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device="cuda")
    for strides in ((2**30, 1), (1, 2**25)):
        logits = storage.as_strided((3, 65), strides).copy_(torch.randn(3, 65))
        assert_same_results(fp8moe.route(logits, 32), fp8moe.route(logits.contiguous(), 32))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [0, 3, 300])
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.graph
def test_graph_replays_a_chain_with_new_logits(tokens):
    """Each launch may start before the one ahead of it ends, and must still wait for its data."""
    logits, bias = torch.randn(tokens, 256, device="cuda"), torch.randn(256, device="cuda")

    def chain(between):
        results = [fp8moe.route(logits * 2, 32, bias=bias, **DEEPSEEK_V3)]
        for top_k in (16, 8, 4):
            between()
            results.append(fp8moe.route(results[-1][0], top_k, scale=8.0))
        return results

    chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(lambda: None)
    for _ in range(3):
        logits.normal_(), bias.normal_()
        graph.replay()
        expected = chain(torch.cuda.synchronize)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.compile
def test_compiled_with_dynamic_tokens(any_device):
    def call(logits, bias):
        return [*fp8moe.route(logits, 2), *fp8moe.route(logits, 8, bias=bias, **DEEPSEEK_V3)]

    torch.compiler.reset()
    # Inductor is slow to start, and calls the op in the same way on every device.
    backend = "inductor" if any_device == "cpu" else "aot_eager"
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=backend)
    bias = torch.randn(64, device=any_device, requires_grad=True)
    for tokens in (3, 5, 129, 1, 0):
        logits = torch.randn(tokens, 64, device=any_device, requires_grad=True)
        # torch compiles sizes 0 and 1 apart.
        with torch.compiler.set_stance("fail_on_recompile" if tokens > 3 else "default"):
            got, expected = compiled(logits, bias), call(logits, bias)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        assert not any(tensor.requires_grad for tensor in (*got, *expected))


@pytest.mark.compile
def test_opcheck(any_device):
    logits, bias = torch.randn(64, 5, device=any_device).T, torch.randn(64, device=any_device)
    for arguments in ((logits.half(), 2), (logits, 8, "sigmoid", False, bias, 8, 4, "top2_sum", 2.5)):
        assert set(torch.library.opcheck(OPS.route.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("route", [fp8moe.route, OPS.route], ids=["function", "op"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"logits": x.double()}, TypeError, "logits: expected dtype .*got torch.float64"),
        (lambda x: {"logits": x[0]}, ValueError, r"logits: expected shape \[tokens, experts\], got \[64\]"),
        (lambda x: {"logits": x[:, :0]}, ValueError, "logits: expected 1 to 2048 experts, got 0"),
        (lambda x: {"logits": x.new_ones(1, 2049)}, ValueError, "logits: expected 1 to 2048 experts, got 2049"),
        (lambda x: {"top_k": 0}, ValueError, "top_k: expected .*got 0"),
        (lambda x: {"top_k": 33}, ValueError, "top_k: expected 1 to 32 .*got 33"),
        (lambda x: {"logits": x[:, :3]}, ValueError, "top_k: expected 1 to 3 .*got 4"),
        (lambda x: {"groups": 64, "top_groups": 3}, ValueError, "top_k: expected 1 to 3 .*got 4"),
        (lambda x: {"scoring": "tanh"}, ValueError, "scoring: expected 'softmax', .*got 'tanh'"),
        (lambda x: {"group_score": "sum"}, ValueError, "group_score: expected 'max' or 'top2_sum', got 'sum'"),
        (lambda x: {"groups": 5, "top_groups": 1}, ValueError, "groups: expected a divisor of the 64 experts, got 5"),
        (lambda x: {"groups": 0, "top_groups": 1}, ValueError, "groups: expected .*got 0"),
        (lambda x: {"groups": 4}, ValueError, "top_groups: expected 1 to 4 .*got None"),
        (lambda x: {"groups": 4, "top_groups": 5}, ValueError, "top_groups: expected 1 to 4 .*got 5"),
        (lambda x: {"top_groups": 2}, ValueError, "top_groups: expected None without groups, got 2"),
        (lambda x: {"bias": x[:1]}, ValueError, r"bias: expected shape \[64\], got \[1, 64\]"),
        (lambda x: {"bias": x[0].int()}, TypeError, "bias: expected dtype .*got torch.int32"),
        (lambda x: {"bias": x[0].to("meta")}, ValueError, "bias: expected device .*got meta"),
        (lambda x: {"scale": NAN}, ValueError, "scale: expected a finite number .*got nan"),
        (lambda x: {"scale": -1e39}, ValueError, r"scale: expected a finite number .*got -1e\+39"),
    ],
)
def test_bad_values_are_refused(any_device, route, change, error, message):
    logits = torch.zeros(2, 64, device=any_device)
    with pytest.raises(error, match=f"^{message}"):
        route(**{"logits": logits, "top_k": 4} | change(logits))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", [[0.0]]),
        ("top_k", 2.0),
        ("renormalize", None),
        ("bias", 0.5),
        ("groups", 2.0),
        ("top_groups", "1"),
        ("scale", torch.ones(())),
    ],
)
def test_bad_types_are_refused(name, value):
    with pytest.raises(TypeError, match=f"^{name}: expected .*, got "):
        fp8moe.route(**{"logits": torch.zeros(2, 8), "top_k": 2, name: value})


@pytest.mark.gpu
def test_the_binding_stays_within_its_tensors():
    logits, weights = torch.zeros(3, 64, device="cuda"), torch.zeros(3, 4, device="cuda")
    good = {"logits": logits, "bias": logits[0], "scoring": 0, "renormalize": True, "groups": 32, "top_groups": 2}
    good |= {"group_score": 0, "scale": 1.0, "topk_weights": weights, "topk_ids": weights.int()}
    OPS._route(**good)
    assert good["topk_ids"].tolist() == [[0, 1, 2, 3]] * 3
    for name, value, blamed in [
        ("logits", logits[0], "logits"),
        ("logits", logits.to(torch.uint8), "logits"),
        ("logits", logits.new_zeros(3, 4096), "experts"),
        ("logits", logits.new_zeros(4, 64), "topk_weights"),
        ("bias", logits[0, 1:], "bias"),
        ("bias", logits[0].cpu(), "bias"),
        ("scoring", 3, "scoring"),
        ("groups", 0, "groups"),
        ("groups", 5, "groups"),
        ("top_groups", 33, "top_groups"),
        ("top_groups", 1, "top_k"),
        ("group_score", -1, "group_score"),
        ("topk_weights", weights.half(), "topk_weights"),
        ("topk_weights", weights[:1].expand(3, 4), "topk_weights"),
        ("topk_ids", weights.int()[:2], "topk_ids"),
        ("topk_ids", weights.int()[0], "topk_ids"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=f"{blamed}: expected"):
            OPS._route(**good | {name: value})
