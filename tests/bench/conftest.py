import sys
from pathlib import Path

import pytest
import torch

import stand_in_gpu

sys.path.append(str(Path(__file__).parents[2] / "bench"))  # where its scripts import each other from


@pytest.fixture
def script_gpu(monkeypatch):
    """The scripts in bench/ take the CPU for a GPU."""
    import records

    stand_in_gpu.install(monkeypatch)
    versions = {"fp8moe": "1", "triton": "2", "vllm": "3"}
    machine = {"gpu": "Test GPU", "driver": "500"}
    monkeypatch.setattr(records, "start", lambda *_, **__: machine | versions | {"torch": "4"})
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return machine
