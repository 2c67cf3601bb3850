"""On a kind of GPU that the tests have never run on, a back end is tried before it is trusted."""

import pytest
import torch

import fp8moe
import oracle
from cases import KINDS, REFERENCE, SM80, Target, random_batch, random_layer, random_weight, run_fused, triton_for
from fp8moe.backends import registry
from fp8moe.backends.reference import Reference
from fp8moe.backends.triton.backend import variants_for
from fp8moe.backends.weight_only import decoders
from fp8moe.prepare import probes, self_check
from fp8moe.runtime import ops
from fp8moe.spec.descriptor import Descriptor
from fp8moe.spec.problem import Options, experts_problem
from oracle import assert_close
from wrong import Faulty, crash, lose_a_few_codes, misplace_an_expert, write_nan

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def candidates(machine, monkeypatch):
    """A function that offers a B200, which the CPU plays, a faulty back end and then a sound one."""

    def offer(fault=None, on_load=None, capability=(10, 0)):
        machine(capability, build="no kernels, so dequantizing stays in torch")
        first, second = Faulty("first", Reference(), fault, on_load), Faulty("second", Reference())
        monkeypatch.setattr(registry, "BACKENDS", {"first": first, "second": second})
        return first, second

    return offer


@pytest.fixture
def nothing_is_proven(monkeypatch, untried):
    monkeypatch.setattr(self_check, "PROVEN_ARCHS", ())


def prepare(layer, **options):
    return fp8moe.prepare_experts(**layer.weights(), **options)


def check(target, experts, layer):
    batch = random_batch(layer, 9)
    assert_close(run_fused(target, experts, *batch), oracle.fused_moe(batch[0], layer, *batch[1:]), target.layer_bound)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"fault": misplace_an_expert}, r"differs from the reference by \d.* on a small problem.*fp8moe selftest"),
        ({"fault": lose_a_few_codes}, "differs from the reference by 0"),
        ({"fault": write_nan}, "differs from the reference by nan"),
        ({"fault": crash}, "do not work on Test GPU.*RuntimeError: the driver said no"),
        ({"on_load": crash}, "do not work on Test GPU.*RuntimeError: the driver said no"),
    ],
    ids=["wrong", "partly-wrong", "nan", "crashes", "does-not-load"],
)
def test_a_wrong_back_end_is_passed_over_with_the_reason(candidates, options, reason):
    candidates(**options)
    layer = random_layer()
    with pytest.warns(RuntimeWarning, match=f"passes over its first back end: .*{reason}") as caught:
        experts = prepare(layer)
    assert [warning.filename for warning in caught] == [__file__]
    assert experts.backend == "second" and "not first: " in experts.explain()
    check(REFERENCE, experts, layer)
    with pytest.raises(RuntimeError, match=f"first: .*{reason}"):
        prepare(layer, backend="first")


def test_plain_weights_are_covered_too(candidates):
    candidates(misplace_an_expert)
    with pytest.warns(RuntimeWarning, match="passes over its first"):
        assert fp8moe.prepare_weight(random_weight(1, 40, 72)).backend == "second"


def test_only_a_single_matrix_is_tried_on_linear(candidates, monkeypatch):
    def lose_the_bias(x, x_scale, packed, descriptor, bias, out, workspace):
        is_on_trial = Descriptor.decode(descriptor).rounds_activations
        linear(x, x_scale, packed, descriptor, None if is_on_trial else bias, out, workspace)

    candidates()
    linear, options = ops.linear, {"backend": "first", "weight_only": False}
    assert fp8moe.prepare_weight(random_weight(1, 40, 64), **options).backend == "first"
    monkeypatch.setattr(ops, "linear", lose_the_bias)
    with pytest.raises(RuntimeError, match=r"first: .*differs from the reference"):
        fp8moe.prepare_weight(random_weight(1, 40, 72), **options)
    assert fp8moe.prepare_weight(random_weight(2, 40, 72), **options).backend == "first"


def test_when_every_back_end_is_wrong_none_is_used(candidates):
    candidates(misplace_an_expert)[1].fault = write_nan
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match=r"first: .*differs.*\n.*second: .*differs"):
        prepare(random_layer())


def test_each_kind_of_problem_is_tried_once(candidates):
    first, _ = candidates()
    for experts, hidden in [(4, 256), (2, 384), (4, 256)]:
        assert prepare(random_layer(experts, hidden)).backend == "first"
    assert first.packs == 3 + 1
    prepare(random_layer(kind="mxfp8"))
    assert first.packs == 4 + 2


def test_a_failure_is_reported_once(candidates):
    first, _ = candidates(misplace_an_expert)
    with pytest.warns(RuntimeWarning):
        prepare(random_layer())
    assert prepare(random_layer()).backend == "second" and first.packs == 1


def test_hopper_is_trusted(candidates):
    first, _ = candidates(capability=(9, 0))
    assert prepare(random_layer()).backend == "first" and first.packs == 1


def test_running_out_of_memory_is_no_verdict(candidates):
    def exhaust(_):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    first, _ = candidates(exhaust)
    with pytest.raises(RuntimeError, match=r"^Triton Error"):
        prepare(random_layer())
    first.fault = None
    assert prepare(random_layer()).backend == "first"


def test_the_trial_ignores_the_callers_defaults_and_leaves_its_generator(candidates):
    candidates()
    layer = random_layer()
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            assert prepare(layer).backend == "first"
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


SHAPES = [
    {"hidden": 256, "intermediate": 128},
    {"hidden": 330, "intermediate": 202, "pair": True, "activation": "swiglu_oai", "biases": ("w13", "w2")},
    {"hidden": 128, "intermediate": 192, "activation": "relu2"},
]


def decoding_of(matrix):
    """What sm80's kernels go by. The period of an int4 scale that covers a row grows with the row."""
    covers_a_row = all(piece.format == "int4" and piece.group_size is None for piece in matrix.pieces)
    return decoders.choose(matrix), "a row" if covers_a_row else decoders.scale_period(matrix)


@pytest.mark.parametrize("options", [{}, {"pair": True}, {"activation": "relu2"}], ids=["whole", "pair", "relu2"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_small_problem_runs_the_same_kernels(machine, kind, options):
    machine((10, 0))
    for intermediate in (8, 16, 24, 32, 64, 88, 128, 192):
        layer = random_layer(1, 64, intermediate, kind, **options)
        real = experts_problem(**layer.weights(), options=Options(layer.activation))
        small = probes.random_problem(probes.probe_like(real))
        assert variants_for(small) == variants_for(real), intermediate
        assert [*map(decoding_of, small.matrices)] == [*map(decoding_of, real.matrices)], intermediate


@pytest.mark.parametrize("shape", SHAPES, ids=["plain", "ragged", "relu2"])
@pytest.mark.parametrize("kind", ["fp8_channel", "fp8_block"])
def test_rounding_to_fp8_stays_well_inside_the_limit(kind, shape):
    layer = random_layer(kind=kind, **shape)
    options = Options(layer.activation, weight_only=False)
    problem = experts_problem(**layer.weights(), options=options)
    error = self_check.worst_error(Reference(), probes.probe_like(problem))
    assert 0.02 < error < 0.7 * self_check.error_limit(Reference(), problem)


@pytest.mark.large
@pytest.mark.parametrize("shape", SHAPES, ids=["plain", "ragged", "relu2"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sm80", "triton")]
)
def test_the_real_kernels_pass(nothing_is_proven, backend, kind, shape):
    target = SM80 if backend == "sm80" else triton_for(kind)
    layer = random_layer(kind=kind, **shape)
    assert target.prepare(layer).backend == target.prepare_weight(layer.w2).backend == backend
    assert target.prepare_weight(random_weight(1, shape["hidden"], shape["intermediate"], kind)).backend == backend
    assert list(self_check._failures.values()) == [None, None, None]


@pytest.mark.triton
def test_real_kernels_on_wrong_weights_give_way_to_sm80(nothing_is_proven, monkeypatch):
    wrong = Faulty("triton", registry.BACKENDS["triton"], lose_a_few_codes)
    wrong.refusals = lambda problem, forced: []
    monkeypatch.setattr(registry, "BACKENDS", {"triton": wrong, "sm80": registry.BACKENDS["sm80"]})
    layer = random_layer()
    with pytest.warns(RuntimeWarning, match="passes over its triton back end: .*differs from the reference"):
        experts = Target("auto", "cuda").prepare(layer)
    assert experts.backend == "sm80"
    check(SM80, experts, layer)
