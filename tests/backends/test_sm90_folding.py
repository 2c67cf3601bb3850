"""Which MXFP4 weights get sm90's W4A8 kernels. No kernel runs."""

import pytest
import torch

from cases import random_layer, random_weight, with_codes
from fp8moe.backends.sm90.backend import Sm90
from fp8moe.backends.sm90.folding import WidestRow, widest_row
from fp8moe.spec.descriptor import KernelFamily
from fp8moe.spec.problem import Options, experts_problem, weight_problem


def flat(weight):
    """No code is zero, and every scale is the same."""
    weight = with_codes(weight, torch.randint(1, 8, weight.shape))
    weight.scale.fill_(120)
    return weight


def layer_spanning(octaves, **options):
    layer = random_layer(3, 200, 72, "mxfp4", pair=True)
    gate, up, down = map(flat, (*layer.w13, layer.w2))
    up.scale[2, 5, 6] -= octaves  # in a block that is cut short
    return experts_problem((gate, up), down, None, None, Options(**{"weight_only": False, **options}))


@pytest.mark.parametrize(
    ("octaves", "family", "words"),
    [
        (14, KernelFamily.SM90_W4A8, "W4A8 wgmma kernels with FP8 activations for all but the smallest batches"),
        (
            15,
            KernelFamily.SM90_WEIGHT_ONLY,
            "16-bit activations, because the scales in row 77 of expert 2 of w13 span 15",
        ),
    ],
)
def test_the_widest_row_chooses_the_family(machine, octaves, family, words):
    machine()
    problem = layer_spanning(octaves)
    packing, predicted = Sm90().plan(problem), Sm90().layout(problem)
    assert packing.layout.descriptor.family is family and words in packing.summary
    assert packing.layout.descriptor.rounds_activations == (family is KernelFamily.SM90_W4A8)
    # What torch.compile is told holds for either.
    assert predicted.tensors == packing.layout.tensors
    assert len(predicted.descriptor.encode()) == len(packing.layout.descriptor.encode())


def test_only_weight_only_false_allows_fp8(machine):
    machine()
    packing = Sm90().plan(layer_spanning(0, weight_only=None))
    assert packing.layout.descriptor.family is KernelFamily.SM90_WEIGHT_ONLY
    assert "only with weight_only=False" in packing.summary
    assert "every batch" in Sm90().plan(layer_spanning(0, batch_invariant=True)).summary


def test_blocks_of_zeros_do_not_count():
    weight = flat(random_weight(2, 8, 128, "mxfp4"))
    weight.data[0, 1], weight.scale[0, 1] = 0, torch.tensor([0, 254, 3, 90])
    weight.data[1, 2, :32], weight.scale[1, 2] = 0x88, torch.tensor([0, 254, 120, 117])
    assert widest_row(weight_problem(weight, Options())) == WidestRow(3, "weight", 1, 2)


@pytest.mark.parametrize("shape", [(40, 64, 1024), (2, 1100, 1024)], ids=["many experts a batch", "part of one"])
def test_every_batch_of_rows_is_measured(shape):
    weight = flat(random_weight(*shape, "mxfp4"))
    weight.scale[-1, -1, 0] = 140
    assert widest_row(weight_problem(weight, Options())) == WidestRow(20, "weight", shape[0] - 1, shape[1] - 1)
