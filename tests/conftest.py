import dataclasses
import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch

import fp8moe.cli
import fp8moe.prepare.self_check
import fp8moe.runtime.binary
import fp8moe.runtime.device
from cases import (
    INT4_REFERENCE,
    ON_SM80,
    ON_SM80_INT4,
    ON_SM90,
    ON_SM90_A16,
    ON_SM90_INT4,
    ON_SM90_W4A8,
    ON_TRITON,
    REFERENCE,
    WEIGHT_ONLY_REFERENCE,
)
from conversions import Conversion
from machines import HEALTHY, SHARED_KB

MARKERS = {
    "gpu": "needs a GPU of capability 8.0 or more",
    "sm80": "runs the sm80 back end, and needs no other in the build; implies gpu",
    "sm90": "runs the sm90 back end, so needs capability 9.0 exactly; implies gpu",
    "triton": "runs the triton back end, so needs capability 8.9 or more; implies gpu",
    "any_kind": "leaves the kind of its weights open, so also runs on the targets that take only one",
    "compile": "runs torch.compile or opcheck",
    "large": "too heavy for compute-sanitizer: real model sizes, many GB, or a fresh process",
    "racecheck": "short calls for the slowest sanitizers, which together launch every compiled kernel",
    "graph": "captures a CUDA graph, so needs torch's allocator cache even under compute-sanitizer",
}


def pytest_addoption(parser):
    parser.addoption("--shared-kb", type=int, help="choose tiles as if a CTA could have this much shared memory")
    parser.addoption("--random-cases", type=int, default=25, help="seeds for each random test, on each back end")
    parser.addoption("--soak-replays", type=int, default=2000, help="graph replays in the soak, on each back end")


def pytest_configure(config):
    torch.set_num_threads(2)  # the tensors are small, and a large host would spend its time waking threads
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_itemcollected(item):
    if any(item.get_closest_marker(backend) for backend in ("sm80", "sm90", "triton")):
        item.add_marker("gpu")


def pytest_collection_modifyitems(items):
    def can_run(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return item.get_closest_marker("any_kind") or not any(getattr(value, "only_kind", None) for value in values)

    items[:] = filter(can_run, items)


def pytest_runtest_setup(item):
    # Only the hardware is a reason to skip. A missing binary on a GPU that could run it must fail.
    if not item.get_closest_marker("gpu"):
        return
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    if item.get_closest_marker("sm90") and capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("triton") and capability < (8, 9):
        pytest.skip("needs a GPU with FP8 tensor cores")
    if capability < (8, 0):
        pytest.skip("needs a GPU of capability 8.0 or more")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def limit_shared_memory(monkeypatch):
    """A function that makes every GPU report so many KB of shared memory, for the rest of the test."""
    describe = fp8moe.runtime.device.describe

    def limit(kb):
        def limited(device):
            gpu = describe(device)
            return gpu and dataclasses.replace(gpu, shared_bytes=kb * 1024)

        monkeypatch.setattr(fp8moe.runtime.device, "describe", limited)

    return limit


@pytest.fixture
def untried(monkeypatch):
    """No back end has been tried yet, and what this test finds is forgotten."""
    monkeypatch.setattr(fp8moe.prepare.self_check, "_failures", {})


@pytest.fixture
def machine(monkeypatch, untried):
    """A function that makes every device pass for a described GPU, for the rest of the test."""

    def describe(capability=(9, 0), build=HEALTHY, shared_kb=None):
        gpu = fp8moe.runtime.device.Gpu("Test GPU", capability, 1024 * (shared_kb or SHARED_KB[capability]))
        monkeypatch.setattr(fp8moe.runtime.device, "describe", lambda _: gpu)
        monkeypatch.setattr(fp8moe.runtime.binary, "describe", lambda: build)

    return describe


@pytest.fixture(autouse=True)
def shared_kb_option(request, limit_shared_memory):
    if kb := request.config.getoption("--shared-kb"):
        limit_shared_memory(kb)


GPU_TARGETS = [ON_SM80, ON_SM80_INT4, ON_SM90, ON_SM90_A16, ON_SM90_INT4, ON_SM90_W4A8, ON_TRITON]


@pytest.fixture(
    params=[pytest.param(REFERENCE, id="reference"), pytest.param(INT4_REFERENCE, id="referenceint4"), *GPU_TARGETS]
)
def target(request, monkeypatch):
    """Runs a test on every back end, and on each of sm90's families of kernels."""
    return request.param.with_its_kind(monkeypatch)


@pytest.fixture(params=GPU_TARGETS)
def gpu_target(request, monkeypatch):
    return request.param.with_its_kind(monkeypatch)


@pytest.fixture(params=[pytest.param(WEIGHT_ONLY_REFERENCE, id="reference"), ON_SM80, ON_SM90_A16])
def weight_only_target(request):
    """Runs a test on the back ends that take every format and keep activations in 16 bits."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    """For tests of plain torch code, which no back end takes part in."""
    return request.param


@pytest.fixture
def run(capsys):
    """A function from a command's words to its status, its text and its table's rows."""

    def run_command(*words):
        status, text = fp8moe.cli.main(words), capsys.readouterr().out
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
        return status, text, rows[2:]

    return run_command


@pytest.fixture
def conversion(tmp_path, capsys):
    return Conversion(tmp_path, capsys)


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    """tests/native/native.cpp, compiled for this Python."""
    source = Path(__file__).parent / "native" / "native.cpp"
    library = tmp_path_factory.mktemp("native") / "native.so"
    includes = [source.parents[2] / "csrc", pybind11.get_include(), sysconfig.get_path("include")]
    flags = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", *(f"-I{path}" for path in includes)]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    spec = importlib.util.spec_from_file_location("native", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
