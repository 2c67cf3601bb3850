"""Lets `fp8moe bench` measure on the CPU: the layers really run, and every time is made up."""

import contextlib
import types

import torch

from fp8moe.benchmark import roofline, timing
from fp8moe.cli import bench

CEILINGS = roofline.Ceilings(tb_per_s=0.001, bf16_tflop_per_s=0.1, fp8_tflop_per_s=0.2)
ROUTER_US, LAYER_US = 2.0, 100.0


def _time_graph(work):
    outputs = work()
    return sum(ROUTER_US + LAYER_US * output.is_floating_point() for output in outputs), outputs


def install(monkeypatch, free_bytes=2**30, l2_bytes=1000):
    properties = types.SimpleNamespace(name="Test GPU", L2_cache_size=l2_bytes, total_memory=free_bytes)
    cuda = {"get_device_properties": properties, "mem_get_info": (free_bytes,) * 2, "device": contextlib.nullcontext()}
    for name, answer in cuda.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    monkeypatch.setattr(bench, "_gpu_to_measure", lambda _: torch.device("cpu"))
    monkeypatch.setattr(roofline, "measure_ceilings", lambda _: CEILINGS)
    monkeypatch.setattr(timing, "time_graph", _time_graph)
