"""What setup.py compiles, and which GPUs the result serves."""

import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest
import torch

from fp8moe import QTensor
from fp8moe.backends import registry
from fp8moe.prepare import selection
from fp8moe.runtime import binary
from fp8moe.runtime.binary import _MAJORS_WITH_MACHINE_CODE
from fp8moe.spec.descriptor import KernelFamily
from fp8moe.spec.problem import Options, weight_problem
from machines import HEALTHY, SHARED_KB, SUPPORTED, explain, problem, runs

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def setup_py():
    spec = importlib.util.spec_from_file_location("setup", ROOT / "setup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def build_with(setup_py, monkeypatch):
    """What a binary would say of itself, had setup.py built it with this TORCH_CUDA_ARCH_LIST."""

    def build(arch_list, gpus="", nvcc_codes="sm_75 sm_80 sm_90 sm_100 sm_120"):
        outputs = {"nvidia-smi": gpus, "nvcc": nvcc_codes}
        monkeypatch.setattr(setup_py, "output_words", lambda program, *_: outputs[program].split())
        monkeypatch.setattr(setup_py, "notify", print)
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", arch_list)
        macro = setup_py.arch_macro(setup_py.selected_archs("nvcc")).partition("=")[2]
        return binary.Build.decode([13000, 13000, 0, *map(int, re.findall(r"-?\d+", macro))])

    return build


@pytest.mark.parametrize(
    ("arch_list", "served"),
    [
        ("", "8.0 8.6 8.9 9.0 10.0 10.3 12.0 12.1"),
        ("8.0", "8.0 8.6 8.9"),
        ("8.6;8.7 8.9", "8.0 8.6 8.9"),
        ("7.5 Ada", "8.0 8.6 8.9"),
        ("9.0a", "9.0"),
        ("10.3", "10.0 10.3"),
        ("12.1", "12.0 12.1"),
        ("Blackwell", "10.0 10.3 12.0 12.1"),
        ("8.0+PTX", "8.0 8.6 8.9 9.0 10.0 10.3 12.0 12.1 13.0"),
        ("9.0+PTX", "9.0"),
        ("8.6 10.0+PTX", "8.0 8.6 8.9 10.0 10.3 12.0 12.1 13.0"),
        ("12.0+PTX", "12.0 12.1 13.0"),
    ],
)
def test_which_gpus_a_build_serves(machine, build_with, arch_list, served):
    build = build_with(arch_list)
    assert bool(build.ptx_archs) == ("+PTX" in arch_list)
    for capability in SHARED_KB:
        machine(capability, build)
        assert runs("sm80") == ("{}.{}".format(*capability) in served.split()), capability
        assert runs("sm90") == (capability == (9, 0) and 90 in build.archs), capability


@pytest.mark.parametrize("capability", SUPPORTED, ids=str)
def test_the_arch_that_a_refusal_asks_for_cures_it(machine, build_with, capability):
    machine(capability, build_with("8.0" if capability == (9, 0) else "9.0"))
    with pytest.raises(RuntimeError) as refusal:
        selection.choose(problem(), "sm80")
    machine(capability, build_with(re.search(r"(\S+) in TORCH_CUDA_ARCH_LIST", str(refusal.value))[1]))
    assert runs("sm80")


@pytest.mark.parametrize("capability", SUPPORTED, ids=str)
def test_a_native_build_has_one_arch_and_serves_its_gpu(machine, build_with, capability):
    build = build_with("native", gpus="{0}.{1} {0}.{1}".format(*capability))
    machine(capability, build)
    assert len(build.archs) == 1 and runs("sm80") and runs("sm90") == (capability == (9, 0))


def test_a_native_build_without_a_gpu_has_every_arch(build_with):
    assert build_with("native").archs == HEALTHY.archs


def test_every_arch_has_a_wheel_that_refusals_name(setup_py):
    wheels = [f"sm{arch.replace('.', '')}" for arch in setup_py.ARCHS]
    assert f"wheels=({' '.join(wheels)})" in (ROOT / "scripts/wheels").read_text()
    assert [f"{major}.0" for major in _MAJORS_WITH_MACHINE_CODE] == list(setup_py.ARCHS)
    workflow = ROOT / ".github/workflows/wheels.yml"
    if workflow.exists():  # an sdist has none
        assert f"target: [{', '.join(wheels)}, all]" in workflow.read_text()


def test_an_old_nvcc_builds_the_archs_that_it_knows(build_with, capsys):
    assert build_with("", nvcc_codes="sm_80 sm_86 sm_90").archs == (80, 90)
    assert "skipping 10.0, 12.0" in capsys.readouterr().out


def test_hopper_runs_sm80_from_the_ptx_of_an_a100_build(machine, build_with):
    machine(build=build_with("8.0+PTX"))
    explanation = explain(problem())
    assert explanation.startswith("sm80: ")
    assert re.search(r"not sm90: .*built for sm_80, compute_80; .*9\.0 in TORCH_CUDA_ARCH_LIST", explanation)


@pytest.mark.parametrize("backend", ["sm80", "sm90"])
@pytest.mark.parametrize(
    ("build", "message"),
    [
        ("the kernels were not built", "the kernels were not built"),
        (binary.Build(13000, 13000, (80,)), r"built for sm_80; .*the sm90 wheel.*9\.0 in TORCH_CUDA_ARCH_LIST"),
        (
            binary.Build(13000, 12080, (90,)),
            "driver is too old.*to 580 or later, or use a wheel or a build for CUDA 12",
        ),
        (binary.Build(12080, 11080, (90,)), "driver is too old.*to 525 or later$"),
    ],
)
def test_an_unusable_build_says_what_to_do(machine, backend, build, message):
    machine(build=build)
    with pytest.raises(RuntimeError, match=f"{backend}: .*{message}"):
        selection.choose(problem(), backend)


def test_an_older_driver_of_the_same_major_version_is_enough_for_machine_code(machine):
    machine(build=binary.Build(12090, 12020, (80, 90), (80,)))
    assert runs("sm80") and runs("sm90")


def test_ptx_needs_a_driver_as_new_as_its_compiler(machine):
    machine(build=binary.Build(12090, 12020, (80,), (80,)))
    with pytest.raises(RuntimeError, match=r"PTX from CUDA 12\.9.*up to CUDA 12\.2; update the driver"):
        selection.choose(problem(), "sm80")


@pytest.mark.parametrize(
    ("contents", "message"), [(None, "reinstall fp8moe with nvcc"), (b"not a library", "did not load")]
)
def test_a_missing_or_broken_binary_is_a_reason_and_not_an_exception(monkeypatch, tmp_path, contents, message):
    path = tmp_path / "_kernels.so"
    if contents:
        path.write_bytes(contents)
    monkeypatch.setattr(binary, "BINARY_PATH", path)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert message in binary._load_binary()


@pytest.fixture
def sources_with(setup_py, monkeypatch):
    """The files that a build for some archs and FP8MOE_FAMILIES compiles, below csrc/."""

    def sources(families, *archs):
        monkeypatch.chdir(ROOT)
        monkeypatch.setenv("FP8MOE_FAMILIES", families)
        return {str(path.relative_to("csrc")) for path in setup_py.compile_flags(dict.fromkeys(archs, False))}

    return sources


def test_a_whole_build_has_every_source_and_family(setup_py, sources_with):
    every = {str(path.relative_to(ROOT / "csrc")) for kind in ("cu", "cpp") for path in ROOT.glob(f"csrc/**/*.{kind}")}
    assert sources_with("", *setup_py.ARCHS) == every
    assert sources_with("", "8.0") == {source for source in every if "sm90" not in source}
    assert {*setup_py.FAMILIES, "reference"} == {family.label for family in KernelFamily}


def test_one_family_is_built_with_only_what_it_shares(sources_with):
    left_out = sources_with("", "9.0") - sources_with("sm90_w8a8", "9.0")
    assert left_out == {
        source for source in sources_with("", "9.0") if re.search("weight_only|w4a8|sm80|triton", source)
    }


@pytest.mark.parametrize("families", ["sm90", "sm80,sm90_w8a8"])
def test_a_family_that_cannot_be_built_is_an_error(sources_with, families):
    with pytest.raises(SystemExit, match=r"cannot build sm90\w* in FP8MOE_FAMILIES.* for 8.0 are sm80, triton"):
        sources_with(families, "8.0")


def test_a_family_that_was_left_out_is_passed_over(machine):
    machine(build=dataclasses.replace(HEALTHY, omitted_families=1 << KernelFamily.SM90_WEIGHT_ONLY))
    assert selection.choose(problem(), "auto").name == "sm90"
    explanation = explain(problem("nvfp4"))
    assert explanation.startswith("sm80: ")
    assert "not sm90: the sm90_weight_only kernels were left out of this build" in explanation


def test_ccache_is_used_unless_nvcc_has_settings_that_it_cannot_see(setup_py, monkeypatch):
    for name in setup_py.NVCC_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("shutil.which", lambda program: None)
    assert setup_py.compile_command("nvcc") == ["nvcc"]
    monkeypatch.setattr("shutil.which", lambda program: f"/bin/{program}")
    assert setup_py.compile_command("nvcc") == ["/bin/ccache", "nvcc"]
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo")
    assert setup_py.compile_command("nvcc") == ["env", "NVCC_APPEND_FLAGS=-lineinfo", "nvcc"]


def test_values_that_need_a_family_which_was_left_out_are_refused(machine):
    machine(build=dataclasses.replace(HEALTHY, omitted_families=1 << KernelFamily.SM90_WEIGHT_ONLY))
    # Re-basing would flush each row's second block to zero.
    codes, exponents = torch.ones(4, 64).to(torch.float8_e4m3fn), torch.tensor([[127, 117]] * 4, dtype=torch.uint8)
    codes[:, 1:32] = 0
    weight = QTensor(codes, exponents, "mxfp8")
    with pytest.raises(ValueError, match=r"needs its weight-only kernels.*left out of this build"):
        registry.BACKENDS["sm90"].plan(weight_problem(weight, Options()))
