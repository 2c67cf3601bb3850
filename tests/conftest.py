import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest
import torch

from cases import REFERENCE, SM90

MARKERS = {
    "gpu": "needs a Hopper GPU",
    "compile": "runs torch.compile or opcheck",
    "large": "too heavy for compute-sanitizer: real model sizes, many GB, or a fresh process",
}


def pytest_configure(config):
    torch.set_num_threads(2)  # the tensors are small, and a large host would spend its time waking threads
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_runtest_setup(item):
    # Only the hardware is a reason to skip. A missing binary on a Hopper GPU must fail.
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[REFERENCE, pytest.param(SM90, marks=pytest.mark.gpu)], ids=lambda target: target.backend)
def target(request):
    """Runs a test on every back end."""
    return request.param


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
