"""The quantizers' own arithmetic and walks, on the CPU. This is also the only test of what an A100 encodes with."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

from fp8moe import quantize
from fp8moe.formats.table import KERNEL_FORMATS, ROUNDINGS
from oracle import assert_same_bits


@pytest.fixture(scope="module")
def quant(tmp_path_factory):
    source, library = Path(__file__).with_name("quant.cpp"), tmp_path_factory.mktemp("quant") / "quant.so"
    flags = ["-std=c++20", "-O1", "-ffp-contract=off", "-shared", "-fPIC", f"-I{source.parents[2] / 'csrc'}"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    return ctypes.CDLL(library)


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def blocks_of_eight():
    """Every bf16 as a maximum; then as a value under a scale of 1, with its float32 neighbours, which break ties."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    maxima = bits.view(torch.float32)
    scaled = torch.cat([maxima, maxima * (2 * torch.rand(len(bits), 7) - 1)], 1)
    neighbours = (bits + torch.arange(-3, 4, dtype=torch.int32)).view(torch.float32)
    capped = [neighbours[maxima[:, 0].abs() < largest] for largest in (6, 448)]
    return torch.cat([scaled, *map(lambda x, top: torch.nn.functional.pad(x, (1, 0), value=top), capped, (6, 448))])


@pytest.mark.parametrize(
    ("format", "rounding", "scale"),
    [
        ("fp8_group", None, None),
        *((format, rounding, None) for format in ("fp8_group", "mxfp8", "mxfp4") for rounding in ("up", "floor")),
        *(("nvfp4", None, scale) for scale in (1.0, 0.37, 2e-38, 1e35)),
    ],
)
def test_arithmetic_equals_the_twin(quant, format, rounding, scale):
    values = blocks_of_eight()
    expected = quantize(values, format, rounding=rounding, scale=scale)
    codes, scales = torch.empty_like(expected.data), torch.empty_like(expected.scale)
    options = (list(KERNEL_FORMATS).index(format), ROUNDINGS.index(rounding), ctypes.c_float(scale or 0))
    quant.quantize(*options, address(values), len(values), address(codes), address(scales))
    assert_same_bits(scales, expected.scale)
    assert_same_bits(codes, expected.data)


@pytest.mark.parametrize("rows", [1, 8, 9, 128, 131])
def test_every_walk_visits_each_piece_once(quant, rows):
    for pieces in (1, 15, 16, 17, 128, 129, 896, 2048, 2049, 4100):
        visits = torch.zeros(4, 2, rows, pieces, dtype=torch.int32)
        quant.walk(2, rows, pieces, address(visits))
        assert (visits == 1).all(), pieces
