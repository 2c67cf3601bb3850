"""SGLang's layer for DeepEP, with a dispatcher that makes DeepEP's two formats in one process."""

import dataclasses

import pytest
import torch

import fp8moe
import oracle
from checkpoints import per_expert_layer
from fp8moe import Activation
from sglang_layers import (
    DEVICE,
    TARGETS,
    WRITERS,
    engine,
    expert_parallel,
    feed_moe,
    finish_loading,
    make_moe,
    quant_config,
    routed_batch,
    run_moe,
)

formats = pytest.importorskip("sglang.srt.layers.moe.token_dispatcher")
ep_layer = pytest.importorskip("sglang.srt.layers.moe.ep_moe.layer")

SILU, LOCAL, CAPACITY = Activation("silu"), 2, 16


@dataclasses.dataclass
class Dispatcher:
    """One rank's. It sends that rank every token, and its combine returns that rank's term of the sum."""

    rank: int
    mode: str
    encode: object
    dtype: str | None = None

    def set_quant_config(self, settings):
        self.dtype = settings["dispatcher_output_dtype"]

    def dispatch(self, hidden_states, topk_output):
        weights, ids = topk_output.topk_weights, topk_output.topk_ids.long()
        local = (ids - LOCAL * self.rank).where(ids // LOCAL == self.rank, -1)
        if self.mode == "normal":
            return formats.DeepEPNormalDispatchOutput(*self.encode(hidden_states), local, weights, [])
        self._pairs = [(local == expert).nonzero(as_tuple=True) for expert in range(LOCAL)]
        rows = hidden_states.new_ones(LOCAL, CAPACITY, hidden_states.shape[1])
        for expert, (tokens, _) in enumerate(self._pairs):
            rows[expert, : len(tokens)] = hidden_states[tokens]
        counts = torch.tensor([len(tokens) for tokens, _ in self._pairs], dtype=torch.int32, device=DEVICE)
        return formats.DeepEPLLDispatchOutput(*self.encode(rows), ids, weights, counts, CAPACITY)

    def combine(self, combine_input):
        rows, _, weights = combine_input
        assert rows.dtype == torch.bfloat16
        if self.mode == "normal":
            assert combine_input.format.value == "deepep_normal"
            return rows
        assert combine_input.format.value == "deepep_ll"
        y = torch.zeros(len(weights), rows.shape[-1], device=DEVICE)
        for expert, (tokens, slots) in enumerate(self._pairs):
            y[tokens] += weights[tokens, slots, None] * rows[expert, : len(tokens)]
        return y


def in_16_bits(x):
    return x, None


def on_hopper(x):
    sent = fp8moe.quantize(x, "fp8_group")
    return sent.data, sent.scale.mT.contiguous().mT


def on_blackwell(x):
    """Powers of two, four exponents to a word, and the words column by column."""
    groups = x.float().unflatten(-1, (-1, 128))
    exponents = (groups.abs().amax(-1) / 448).log2().ceil()
    data = (groups / 2 ** exponents[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    padded = torch.nn.functional.pad(exponents + 127, (0, -exponents.shape[-1] % 4)).to(torch.uint8)
    return data, padded.view(torch.int32).mT.contiguous().mT


def values_sent(x, encode):
    data, scale = encode(x.to(DEVICE))
    if scale is not None and scale.dtype == torch.int32:
        scale = 2.0 ** (scale.contiguous().view(torch.uint8)[:, : x.shape[1] // 128].double() - 127)
    return (data.double() * (1 if scale is None else scale.double().repeat_interleave(128, 1))).cpu()


@pytest.fixture
def load_ranks(monkeypatch):
    def load(writer, written, mode, encode=in_16_bits, prepare_options=None, **options):
        from sglang.srt.layers.moe.fused_moe_triton import layer as module

        ranks = []
        for rank in range(written.experts // LOCAL):
            monkeypatch.setattr(module, "create_moe_dispatcher", lambda *_, r=rank, **__: Dispatcher(r, mode, encode))
            with engine(prepare_options, moe_a2a_backend="deepep", deepep_mode=mode):
                config, place = quant_config(WRITERS[writer]), expert_parallel(rank, written.experts // LOCAL)
                ranks.append(make_moe(config, written, place, ep_layer.get_moe_impl_class(config), **options))
                feed_moe(ranks[-1], written.tensors)
                finish_loading(ranks[-1])
        return ranks

    return load


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("mode", ["normal", "low_latency"])
@pytest.mark.parametrize(
    ("writer", "encode"),
    [
        *((writer, in_16_bits) for writer in ("block", "modelopt_nvfp4", "ct")),
        *(("block", encode) for encode in (on_hopper, on_blackwell)),
        ("v4_fp4", on_hopper),
    ],
)
def test_the_ranks_sum_to_the_layer_and_leave_the_routed_scaling_factor(load_ranks, target, mode, writer, encode):
    written = per_expert_layer(WRITERS[writer], experts=4, hidden=640 if encode is on_blackwell else 256)
    ranks = load_ranks(writer, written, mode, encode, target.options, routed_scaling_factor=2.5)
    x, weights, ids = routed_batch(written.experts, written.hidden)
    total = sum(run_moe(layer, x, weights, ids).double() for layer in ranks)
    oracle.assert_close(total, written.output(values_sent(x, encode), weights, ids, SILU), target.layer_bound)
    assert all(type(layer) is ep_layer.DeepEPMoE for layer in ranks)


@pytest.mark.parametrize("target", TARGETS)
def test_a_rank_that_receives_no_tokens(load_ranks, target):
    written = per_expert_layer(WRITERS["block"], experts=4)
    layer, _ = load_ranks("block", written, "normal", on_hopper, target.options)
    assert run_moe(layer, *routed_batch(4, written.hidden, tokens=0)).shape == (0, written.hidden)


@pytest.mark.parametrize(
    ("writer", "options", "is_rounded"),
    [("block", {"weight_only": False}, True), ("block", {"weight_only": True}, False), ("ct", {}, False)],
)
def test_tokens_travel_in_fp8_only_to_kernels_that_would_round_them(load_ranks, writer, options, is_rounded):
    ranks = load_ranks(writer, per_expert_layer(WRITERS[writer], experts=4), "normal", prepare_options=options)
    has_fp8 = ranks[0].quant_method.packed.backend != "sm80"
    assert {layer.dispatcher.dtype for layer in ranks} == {"fp8" if is_rounded and has_fp8 else "bf16"}


def test_weights_on_the_input_are_refused_with_low_latency(load_ranks):
    written = per_expert_layer(WRITERS["block"], experts=4)
    with pytest.raises(ValueError, match="the model weights the inputs"):
        load_ranks("block", written, "low_latency", apply_router_weight_on_input=True)
