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
