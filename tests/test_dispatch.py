"""Choosing a back end. Most machines here are described, not real: their weights live on the meta device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import fp8moe
import oracle
from cases import SM90, Target, int32, random_batch, random_layer, random_tokens, run_fused
from fp8moe import device, dispatch, ops
from fp8moe.problem import Options, experts_problem
from oracle import TIGHT, assert_close

HEALTHY = ops.Build(runtime_version=13000, driver_version=13010, archs=(90,))


@pytest.fixture
def machine(monkeypatch):
    def describe(capability=(9, 0), build=HEALTHY):
        monkeypatch.setattr(device, "describe", lambda _: device.Gpu("Test GPU", capability))
        monkeypatch.setattr(ops, "build", lambda: build)

    return describe


def problem(kind="fp8_block", intermediate=128, **options):
    layer = random_layer(2, 128, intermediate, kind)
    return experts_problem(layer.w13.to("meta"), layer.w2.to("meta"), None, None, Options(**options))


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_channel", "fp8_tensor", "e8m0", "block32"])
@pytest.mark.parametrize("weight_only", [None, False])
def test_hopper_gets_sm90(machine, kind, weight_only):
    machine()
    assert dispatch.choose(problem(kind, weight_only=weight_only), "auto").name == "sm90"


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6), (8, 9), (10, 0), (10, 3), (12, 0), (12, 1), (13, 0)])
def test_other_gpus_are_refused_and_never_get_the_reference_unasked(machine, capability):
    machine(capability)
    message = rf'sm90: .*9\.0.*Test GPU \(capability {capability[0]}\.{capability[1]}\).*\n.*backend="reference"'
    with pytest.raises(RuntimeError, match=message):
        dispatch.choose(problem(), "auto")
    assert dispatch.choose(problem(), "reference").name == "reference"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        ("the kernels were not built", "sm90: the kernels were not built"),
        (ops.Build(13000, 13000, (80,)), r"built for sm_80; .*9\.0 in TORCH_CUDA_ARCH_LIST"),
        (ops.Build(13000, 12080, (90,)), "driver is too old.*to 580 or later, or build fp8moe with CUDA 12"),
        (ops.Build(12080, 11080, (90,)), "driver is too old.*to 525 or later\n"),
    ],
)
def test_an_unusable_build_says_what_to_do(machine, build, message):
    machine(build=build)
    with pytest.raises(RuntimeError, match=message):
        dispatch.choose(problem(), "auto")


def test_an_older_driver_of_the_same_major_version_is_enough(machine):
    machine(build=ops.Build(12090, 12020, (90,)))
    assert dispatch.choose(problem(), "auto").name == "sm90"


def test_a_refusal_lists_everything_that_is_missing(machine):
    machine()
    with pytest.raises(RuntimeError, match=r"(?s)w13 is nvfp4.*w2 is nvfp4.*weight_only=None.*fp4_activations=False"):
        dispatch.choose(problem("nvfp4", weight_only=True, fp4_activations=True), "sm90")


def test_explain_warns_of_fine_scales(machine):
    machine()
    coarse, fine = (dispatch.explain(problem(intermediate=i), "auto", dispatch.BACKENDS["sm90"]) for i in (128, 192))
    assert "slower" in fine and "slower" not in coarse


@pytest.mark.parametrize(
    ("contents", "message"), [(None, "reinstall fp8moe with nvcc"), (b"not a library", "did not load")]
)
def test_a_missing_or_broken_binary_is_a_reason_and_not_an_exception(monkeypatch, tmp_path, contents, message):
    path = tmp_path / "_kernels.so"
    if contents:
        path.write_bytes(contents)
    monkeypatch.setattr(ops, "BINARY_PATH", path)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert message in ops._load_binary()


def test_auto_explains_its_choice(target):
    experts = fp8moe.prepare_experts(**target.put(random_layer().weights()))
    other = "sm90" if target.backend == "reference" else "reference"
    assert experts.backend == target.backend
    assert experts.explain().startswith(f"{target.backend}: ") and f"\nnot {other}: " in experts.explain()


@pytest.mark.gpu
def test_the_reference_runs_on_a_gpu_only_when_forced():
    layer, forced = random_layer(2, kind="nvfp4"), Target("reference", "cuda")
    with pytest.raises(RuntimeError, match="w13 is nvfp4"):
        fp8moe.prepare_experts(**SM90.put(layer.weights()))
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
target, layer = cases.Target(*sys.argv[1:]), cases.random_layer()
x, weights, ids = cases.random_batch(layer, 20)
y = cases.run_fused(target, target.prepare(layer), x, weights, ids)
oracle.assert_close(y, oracle.fused_moe(x, layer, weights, ids), oracle.FP8_LAYER)
"""


@pytest.mark.large
def test_fork_after_import_with_no_compiler_and_no_jit(target):
    path = os.pathsep.join([str(Path(fp8moe.__file__).parents[1]), str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "PATH": "", "CUDA_DISABLE_PTX_JIT": "1", "PYTHONPATH": path}
    command = [sys.executable, "-c", FORK_AFTER_IMPORT, target.backend, target.device]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 0, result.stderr
