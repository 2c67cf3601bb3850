"""Choosing a back end. Most machines here are described, not real: their weights live on the meta device."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fp8moe
import oracle
from cases import FORMATS, TRITON, Target, int32, random_batch, random_layer, random_tokens, random_weight, run_fused
from fp8moe.backends import registry
from fp8moe.formats import table
from fp8moe.integrations.serving.options import with_one_layout
from fp8moe.prepare import selection
from fp8moe.runtime import binary
from fp8moe.spec.descriptor import Flags, KernelFamily
from fp8moe.spec.problem import Options, experts_problem, weight_problem
from machines import SHARED_KB, explain, problem
from oracle import TIGHT, assert_close


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel", "fp8_tensor", "e8m0", "block32"])
@pytest.mark.parametrize("weight_only", [None, False])
def test_hopper_gets_sm90s_w8a8_kernels(machine, kind, weight_only):
    machine()
    case = problem(kind, weight_only=weight_only)
    descriptor = selection.choose(case, "auto").layout(case).descriptor
    assert descriptor.family is KernelFamily.SM90_W8A8 and descriptor.rounds_activations
    assert "with FP8 activations" in explain(case)


@pytest.mark.parametrize(
    ("kind", "w2_kind", "weight_only", "why"),
    [
        *((kind, None, True, "weight_only=True") for kind in FORMATS),
        ("fp8_group", None, None, "w13 is fp8_group"),
        ("nvfp4", None, False, "w13 is nvfp4"),
        ("mxfp4", "fp8_block", None, "w13 is mxfp4"),
        ("mxfp8", "nvfp4", False, "w2 is nvfp4"),
    ],
)
def test_hopper_gets_sm90s_weight_only_kernels_and_says_why(machine, kind, w2_kind, weight_only, why):
    machine()
    case = problem(kind, w2_kind=w2_kind, weight_only=weight_only)
    layout, on_sm80 = selection.choose(case, "auto").layout(case), selection.choose(case, "sm80").layout(case)
    assert (layout.descriptor.family, layout.descriptor.flags) == (KernelFamily.SM90_WEIGHT_ONLY, Flags.NONE)
    assert (layout.tensors, layout.descriptor.extra) == (on_sm80.tensors, on_sm80.descriptor.extra[1:])
    assert f"weight-only wgmma kernels with 16-bit activations, because {why}" in explain(case)


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (10, 0), (10, 3), (12, 0), (12, 1)], ids=str)
def test_other_gpus_get_triton_for_their_native_formats_and_otherwise_sm80(machine, capability):
    machine(capability)
    native = FORMATS[:4] if capability == (8, 9) else {*FORMATS} - {"nvfp4", "int4"} if capability >= (10, 0) else []
    for kind in FORMATS:
        for weight_only in (None, True, False):
            case = problem(kind, weight_only=weight_only, batch_invariant=True)
            assert selection.choose(case, "auto").name == ("triton" if kind in native and not weight_only else "sm80")
            assert selection.choose(case, "sm80").layout(case).descriptor.extra[0] == 1024 * SHARED_KB[capability]
    with pytest.raises(RuntimeError, match=r"sm90: it needs capability 9\.0.*Test GPU"):
        selection.choose(problem(), "sm90")


@pytest.mark.parametrize("capability", [(10, 0), (10, 3), (12, 0)], ids=str)
def test_nvfp4_meets_fp4_activations_only_when_asked(machine, capability):
    machine(capability)
    assert "not triton: NVFP4 tensor cores take FP4 activations, which cost accuracy" in explain(problem("nvfp4"))
    assert "Triton kernels on NVFP4 activations" in explain(problem("nvfp4", fp4_activations=True))


@pytest.mark.parametrize(
    ("capability", "options", "message"),
    [
        ((8, 6), {}, r"it needs capability 8\.9, .*Test GPU"),
        ((8, 9), {"kind": "mxfp8"}, "no block-scaled tensor cores"),
        ((8, 9), {"w2_kind": "mxfp4"}, "no block-scaled tensor cores"),
        ((10, 0), {"w2_kind": "int4"}, "no mainloop for int4"),
        ((10, 0), {"weight_only": True}, "it quantizes activations"),
        ((10, 0), {"kind": "mxfp4", "fp4_activations": True}, "only nvfp4 weights meet FP4 activations"),
    ],
)
def test_what_triton_refuses(machine, capability, options, message):
    machine(capability)
    with pytest.raises(RuntimeError, match=f"triton: .*{message}"):
        selection.choose(problem(**options), "triton")


def test_triton_joins_only_float_scaled_formats(machine):
    machine((10, 0))
    fp8, channel, mx = (random_weight(2, 32, 128, kind).to("meta") for kind in ("fp8_block", "fp8_channel", "mxfp8"))
    assert selection.choose(weight_problem([fp8, channel], Options()), "auto").name == "triton"
    with pytest.raises(RuntimeError, match=r"triton: .*weight joins fp8_block and mxfp8"):
        selection.choose(weight_problem([fp8, mx], Options()), "auto")


@pytest.mark.parametrize(("backend", "lack"), [("sm90", "decoder"), ("sm80", "decoder"), ("triton", "mainloop")])
def test_a_format_that_is_only_described_is_refused(machine, monkeypatch, backend, lack):
    machine()
    monkeypatch.setitem(table.FORMATS, "novel", table.FORMATS["mxfp8"])
    weight = dataclasses.replace(random_weight(2, 32, 128, "mxfp8").to("meta"), format="novel")
    with pytest.raises(RuntimeError, match=f"{backend}: it has no {lack} for novel"):
        selection.choose(weight_problem(weight, Options()), backend)


def test_hopper_gets_triton_only_by_name(machine):
    machine()
    assert "not triton: on Hopper it is for checking" in explain(problem())
    assert selection.choose(problem(), "triton").name == "triton"


@pytest.mark.parametrize(
    ("capability", "shared_kb", "message"),
    [
        ((7, 5), None, r"capability 8\.0 .*or later.*Test GPU \(capability 7\.5\)"),
        ((13, 0), None, r"Test GPU \(capability 13\.0\).* 8\.0\+PTX in TORCH_CUDA_ARCH_LIST"),
        ((8, 6), 98, "99 KB of shared memory.* 98 KB"),
    ],
)
def test_an_unsupported_gpu_is_refused_and_never_gets_the_reference_unasked(machine, capability, shared_kb, message):
    machine(capability, shared_kb=shared_kb)
    with pytest.raises(RuntimeError, match=rf'sm80: .*{message}.*\n.*backend="reference"'):
        selection.choose(problem(), "auto")
    assert selection.choose(problem(), "reference").name == "reference"


@pytest.mark.parametrize("backend", ["sm80", "sm90"])
@pytest.mark.parametrize(("kind", "weight_only"), [("nvfp4", None), ("mxfp8", True)])
def test_a_refusal_lists_everything_that_is_missing(machine, kind, weight_only, backend):
    machine()
    pieces = [random_weight(2, 32, 128, each).to("meta") for each in (kind, "fp8_block")]
    with pytest.raises(
        RuntimeError, match=rf"weight joins {kind} and fp8_block; fp8moe.quantize.*\n.*fp4_activations="
    ):
        selection.choose(weight_problem(pieces, Options(weight_only=weight_only, fp4_activations=True)), backend)


@pytest.mark.parametrize("backend", ["sm80", "sm90"])
def test_explain_warns_of_the_slow_decoder(machine, backend):
    machine()
    fast, slow = (explain(problem(intermediate=i, weight_only=True), backend) for i in (192, 88))
    assert "slower" in slow and "slower" not in fast
    assert ("64 tokens" in slow) == (backend == "sm80")


def test_explain_warns_of_fine_scales(machine):
    machine()
    coarse, fine = (explain(problem(intermediate=i)) for i in (128, 192))
    assert "slower" in fine and "slower" not in coarse


def test_auto_explains_its_choice(target):
    weights = target.put(random_layer().weights())
    experts = fp8moe.prepare_experts(**weights, weight_only=target.weight_only)
    has_sm90 = not registry.BACKENDS["sm90"].refusals(experts_problem(**weights, options=Options()), forced=False)
    expected = "sm90" if has_sm90 else target.backend
    assert experts.backend == expected
    assert experts.explain().startswith(f"{expected}: ")
    assert ("16-bit activations" in experts.explain()) == target.weight_only
    assert all(f"\nnot {other}: " in experts.explain() for other in registry.BACKENDS if other != expected)


@pytest.mark.gpu
def test_the_reference_runs_on_a_gpu_only_when_forced():
    layer, forced = random_layer(2, kind="nvfp4"), Target("reference", "cuda")
    assert fp8moe.prepare_experts(**forced.put(layer.weights())).backend != "reference"
    experts = forced.prepare(layer, weight_only=True)
    x, weights, ids = random_batch(layer, 5)
    assert_close(run_fused(forced, experts, x, weights, ids), oracle.fused_moe(x, layer, weights, ids), TIGHT)
    stacked, counts = random_tokens(2, 4, 256), int32([4, 1])
    y = fp8moe.masked_moe(stacked.cuda(), experts, counts.cuda())
    assert_close(y, oracle.masked_moe(stacked, layer, counts), TIGHT)
    y = fp8moe.grouped_gemm(x.cuda(), fp8moe.prepare_weight(layer.w13.to("cuda"), backend="reference"), counts.cuda())
    assert_close(y, oracle.grouped_gemm(x, layer.w13, counts), TIGHT)


FORK_AFTER_IMPORT = """
import os, sys, torch, fp8moe, cases, oracle

assert not torch.cuda.is_initialized()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
target, layer = cases.Target(*sys.argv[1:3], sys.argv[3] == "True"), cases.random_layer()
x, weights, ids = cases.random_batch(layer, 20)
y = cases.run_fused(target, target.prepare(layer), x, weights, ids)
oracle.assert_close(y, oracle.fused_moe(x, layer, weights, ids), target.layer_bound)
"""


@pytest.mark.large
def test_fork_after_import_with_no_compiler_and_no_jit(target):
    path = os.pathsep.join([str(Path(fp8moe.__file__).parents[1]), *sys.path])
    environment = {**os.environ, "PATH": "", "PYTHONPATH": path}
    if target == TRITON:  # Triton builds its launchers with the C compiler
        folders = [
            folder for folder in os.get_exec_path() if Path(folder, "gcc").exists() or not Path(folder, "nvcc").exists()
        ]
        environment["PATH"] = os.pathsep.join(folders)
    if target.device == "cpu" or not binary.describe().ptx_archs:  # a build that was asked for PTX may depend on it
        environment["CUDA_DISABLE_PTX_JIT"] = "1"
    command = [sys.executable, "-c", FORK_AFTER_IMPORT, target.backend, target.device, str(target.weight_only)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("capability", "kind", "backend", "weight_only"),
    [
        ((9, 0), "mxfp8", "auto", True),
        ((9, 0), "mxfp8", "triton", None),
        ((9, 0), "fp8_block", "auto", None),
        ((10, 0), "mxfp8", "auto", None),
    ],
)
def test_only_a_layout_that_values_choose_is_fixed_for_an_engines_ranks(
    machine, capability, kind, backend, weight_only
):
    machine(capability)
    options = with_one_layout(random_weight(2, 64, 128, kind).to("meta"), backend=backend)
    assert (options["backend"], options.get("weight_only")) == (backend, weight_only)
