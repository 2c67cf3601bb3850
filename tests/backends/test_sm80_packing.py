"""The Python half of the weight-only packing, on the CPU. The tables are read back the way a kernel reads them."""

import dataclasses
import math

import pytest
import torch

import oracle
from cases import E4M3, FORMATS, INT4_KINDS, VIEWS, dirty, random_layer, random_weight
from fp8moe import QTensor
from fp8moe.backends.sm80 import Sm80
from fp8moe.backends.sm90.backend import Sm90
from fp8moe.backends.weight_only import tables
from fp8moe.runtime import device
from fp8moe.spec.problem import Options, experts_problem, weight_problem

SHARED_BYTES = 163 * 1024
FP8, FP8_BLOCKS, FP8_ROW_BLOCKS, MXFP8, NVFP4, MXFP4, _, INT4, INT4_ZERO_POINTS = range(9)
INTEGERS = INT4, INT4_ZERO_POINTS
BLOCK_BYTES = [2048, 2080, 2304, 2112, 1152, 1088, 1088, 1024, 1024]
UNWRITTEN = -1.0


def place(rows, gate_rows):
    """The slab, g and r of each row."""
    if not gate_rows:
        return rows // 32, rows % 32 // 4, rows % 4
    part, column = rows // gate_rows, rows % gate_rows
    return column // 16, column % 16 // 2, 2 * (column % 2) + part


def decode(source, decoder):
    if decoder not in (NVFP4, MXFP4, *INTEGERS):
        return source.view(E4M3).float().double()
    values = range(16) if decoder in INTEGERS else oracle.E2M1 + [-value for value in oracle.E2M1]
    table = torch.tensor(values, dtype=torch.float64)
    return table[torch.stack([source % 16, source // 16], -1).flatten(-2).long()]


class FakeKernel:
    """Stands in for the CUDA kernel. It checks the op's contract, and keeps what the blocks would hold beside them."""

    def __init__(self):
        self.blocks = {}
        self.panel_slabs = set()

    def held_by(self, data):
        """The values, their scales, and which row of which call's grid those came from: each [E, slabs, 8, 4, K]."""
        storage, (_, slabs, chunks, _) = data.untyped_storage(), data.shape
        shape = (3, storage.nbytes() // data.stride(0), slabs, 8, 4, 64 * chunks)
        whole = self.blocks.setdefault(storage.data_ptr(), torch.full(shape, UNWRITTEN, dtype=torch.float64))
        first = data.storage_offset() // data.stride(0)
        return whole[:, first : first + len(data)]

    def __call__(self, source, scale, zero_point, height, width, decoder, first_row, gate_rows, panel_slabs, *packed):
        data, row_scale, records = packed
        assert source.dtype == data.dtype == torch.uint8 and len(source) == len(data) == len(row_scale) == len(records)
        assert not records.any() and (zero_point is None or decoder == INT4_ZERO_POINTS)
        assert data.is_contiguous() and data.shape[3] == BLOCK_BYTES[decoder] and not data.any()
        self.panel_slabs.add(panel_slabs)
        values = decode(source, decoder)
        experts, rows, columns = values.shape
        if decoder == FP8:
            assert scale is None
            grid = torch.ones(experts, 1, 1)
        elif decoder in (FP8_BLOCKS, FP8_ROW_BLOCKS):
            assert scale.dtype == torch.float32 and ((scale >= 0) & (scale < 2)).all()
            grid = scale
        elif decoder in INTEGERS:
            assert scale.dtype == torch.float32
            grid, values = scale, values - (8 if zero_point is None else zero_point.repeat_interleave(width, 2))
        else:
            assert (scale.dtype, height, width) == (torch.uint8, 1, 16 if decoder == NVFP4 else 32)
            grid = scale.view(E4M3).float() if decoder == NVFP4 else 2.0 ** (scale.double() - 127)
        assert grid.shape == (experts, math.ceil(rows / height), math.ceil(columns / width))
        grid_row = torch.arange(rows) // height
        scales = grid.double()[:, grid_row][:, :, torch.arange(columns) // width]
        origin = (first_row + grid_row).double()[:, None].expand_as(values)
        slab, g, r = place(first_row + torch.arange(rows), gate_rows)
        self.held_by(data)[:, :, slab, g, r, :columns] = torch.stack([values, scales, origin])


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    monkeypatch.setattr(device, "describe", lambda _: device.Gpu("Test GPU", (8, 0), SHARED_BYTES))
    fake = FakeKernel()
    with torch.library._scoped_library("fp8moe", "IMPL") as library:
        library.impl("_weight_only_pack", fake, "CPU")
        yield fake


def pack(problem):
    """For each matrix: its tensors, its decoder and its scale period."""
    packing = Sm80().plan(problem)
    layout = packing.layout
    packed = [dirty(shape, dtype, "cpu") if all(shape) else torch.empty(shape) for shape, dtype in layout.tensors]
    packing.write(packed)
    extra = layout.descriptor.extra
    assert len(packed) == 4 * len(problem.matrices) and len(extra) == 1 + 2 * len(problem.matrices)
    return [(packed[4 * i : 4 * i + 4], *extra[1 + 2 * i : 3 + 2 * i]) for i in range(len(problem.matrices))]


def check_matrix(kernel, packed, weight, bias=None, gated=False):
    """Returns the decoder, the scale period and G."""
    (data, row_scale, packed_bias, records), decoder, period = packed
    expected = torch.cat([oracle.values(piece) for piece in oracle.pieces(weight)], 1)
    experts, rows, columns = expected.shape
    slabs, groups = math.ceil(rows / 32), row_scale.shape[2]
    slab, g, r = place(torch.arange(rows), rows // 2 if gated else 0)
    padding = torch.ones(slabs, 8, 4, dtype=torch.bool).index_put((slab, g, r), torch.tensor(False))
    assert data.shape == (experts, slabs, math.ceil(columns / 64), BLOCK_BYTES[decoder])
    assert row_scale.shape == (experts, slabs, groups, 4)

    values, scales, origins = kernel.held_by(data)[..., :columns]
    assert (origins[:, padding] == UNWRITTEN).all()
    result = (values * scales)[:, slab, g, r]
    record_shape = (slabs, 2 * data.shape[2] / period, 64 if decoder == INT4 else 128) if decoder in INTEGERS else (0,)
    assert records.shape == (experts, *record_shape)
    if decoder in (MXFP8, MXFP4, *INTEGERS):
        assert row_scale.dtype == torch.uint8 and groups == 8 and not row_scale.any()
    else:
        assert row_scale.dtype == torch.float32 and row_scale.isfinite().all()
        assert groups == 1 or not row_scale[:, padding].any()
        result = result * row_scale[:, slab, g % groups, r, None]
    assert torch.equal(result, expected)

    if decoder == FP8_BLOCKS:  # A block has room for one scale for each r % 2.
        assert torch.equal(origins[:, slab, g, r], origins[:, slab, 0, r % 2])
    if decoder in (FP8_BLOCKS, FP8_ROW_BLOCKS, *INTEGERS):  # The kernel applies a scale once a period.
        assert torch.equal(scales, scales[..., torch.arange(columns) // (32 * period) * 32 * period])
    if bias is None:
        assert packed_bias.shape == (experts, 0)
    else:
        assert packed_bias.shape == (experts, slabs, 8, 4) and packed_bias.dtype == torch.float32
        assert torch.equal(packed_bias[:, slab, g, r], bias.float()) and not packed_bias[:, padding].any()
    return decoder, period, groups


def check_layer(kernel, layer):
    w13, w2 = pack(experts_problem(**layer.weights(), options=Options(layer.activation)))
    return (
        check_matrix(kernel, w13, layer.w13, layer.w13_bias, layer.activation.gated),
        check_matrix(kernel, w2, layer.w2, layer.w2_bias),
    )


def check_weight(kernel, weight):
    (packed,) = pack(weight_problem(weight, Options()))
    return check_matrix(kernel, packed, weight)


@pytest.mark.parametrize(
    ("intermediate", "options", "w13", "w2"),
    [
        (256, {}, (FP8_BLOCKS, 4, 1), (FP8_BLOCKS, 4, 1)),
        (48, {}, (FP8_BLOCKS, 4, 1), (FP8_BLOCKS, 4, 1)),
        (50, {}, (FP8_BLOCKS, 4, 1), (FP8_BLOCKS, 4, 1)),  # gate and up share their one block
        (176, {"kind": "e8m0"}, (FP8_BLOCKS, 4, 1), (FP8_BLOCKS, 4, 1)),  # the second block ends at up's row 80
        (88, {}, (FP8_ROW_BLOCKS, 4, 8), (FP8_BLOCKS, 4, 1)),  # the first ends at up's row 40
        (88, {"pair": True, "w2_kind": "block64"}, (FP8_BLOCKS, 4, 1), (FP8_BLOCKS, 2, 1)),
        (77, {"kind": "block32"}, (FP8_ROW_BLOCKS, 1, 8), (FP8_BLOCKS, 1, 1)),
        (77, {"kind": "block32", "activation": "relu2"}, (FP8_BLOCKS, 1, 1), (FP8_BLOCKS, 1, 1)),
        (77, {"kind": "fp8_tensor"}, (FP8, 1, 1), (FP8, 1, 1)),
        (77, {"kind": "halves", "w2_kind": "fp8_channel"}, (FP8, 1, 1), (FP8, 1, 8)),
        (200, {"kind": "fp8_channel", "w2_kind": "fp8_group"}, (FP8, 1, 8), (FP8_ROW_BLOCKS, 4, 8)),
        (200, {"kind": "fp8_group", "w2_kind": "mxfp8"}, (FP8_ROW_BLOCKS, 4, 8), (MXFP8, 1, 8)),
        (88, {"kind": "mxfp8", "w2_kind": "nvfp4"}, (MXFP8, 1, 8), (NVFP4, 1, 1)),
        (88, {"kind": "nvfp4", "pair": True, "w2_kind": "mxfp4"}, (NVFP4, 1, 1), (MXFP4, 1, 8)),
        (88, {"kind": "mxfp4", "activation": "relu2"}, (MXFP4, 1, 8), (MXFP4, 1, 8)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("hidden", "biases"), [(256, ()), (302, ("w13", "w2"))], ids=["whole", "ragged-bias"])
def test_experts(kernel, hidden, biases, intermediate, options, w13, w2):
    assert check_layer(kernel, random_layer(3, hidden, intermediate, biases=biases, **options)) == (w13, w2)


@pytest.mark.parametrize(
    ("gate", "up", "expected"),
    [
        ("fp8_block", "fp8_tensor", (FP8_BLOCKS, 4, 1)),
        ("fp8_channel", "block64", (FP8_BLOCKS, 2, 8)),
        ("fp8_block", "block32", (FP8_BLOCKS, 1, 1)),
        ("fp8_tensor", "fp8_channel", (FP8, 1, 8)),
        ("fp8_block", "fp8_group", (FP8_ROW_BLOCKS, 4, 8)),
        ("fp8_group", "block64", (FP8_ROW_BLOCKS, 2, 8)),
        ("block32", "fp8_group", (FP8_ROW_BLOCKS, 1, 8)),
    ],
)
def test_gate_and_up_in_different_formats(kernel, gate, up, expected):
    w13 = (random_weight(2, 150, 200, gate), random_weight(2, 150, 200, up))
    assert check_layer(kernel, dataclasses.replace(random_layer(2, 200, 150), w13=w13))[0] == expected


@pytest.mark.parametrize(
    ("columns", "kinds", "expected"),
    [
        (96, ["int4"], (INT4, 1)),
        (384, ["int4-g64-zp"], (INT4_ZERO_POINTS, 2)),
        (384, ["int4-g128", "int4-row"], (INT4, 4)),
        (384, ["int4-row-zp", "int4"], (INT4_ZERO_POINTS, 1)),
        (330, ["int4-row"], (INT4, 12)),
    ],
    ids=str,
)
def test_int4_has_a_record_for_each_of_its_finest_groups(kernel, columns, kinds, expected):
    assert check_weight(kernel, [random_weight(2, 45, columns, kind) for kind in kinds])[:2] == expected


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([(160, "fp8_block"), (96, "block64"), (7, "e8m0")], (FP8_BLOCKS, 2, 1)),
        ([(144, "fp8_block"), (100, "fp8_block")], (FP8_ROW_BLOCKS, 4, 8)),
        ([(32, "fp8_channel"), (160, "fp8_block"), (50, "fp8_tensor")], (FP8_BLOCKS, 4, 8)),
        ([(45, "fp8_channel"), (83, "fp8_block"), (50, "fp8_tensor")], (FP8_ROW_BLOCKS, 4, 8)),
        ([(32, "fp8_block"), (1, "fp8_group")], (FP8_ROW_BLOCKS, 4, 1)),
        ([(64, "fp8_tensor"), (33, "fp8_tensor")], (FP8, 1, 1)),
        ([(200, "halves")], (FP8, 1, 8)),
        ([(1, "fp8_tensor")], (FP8, 1, 1)),
        ([(64, "nvfp4"), (33, "nvfp4")], (NVFP4, 1, 1)),
        ([(48, "nvfp4"), (33, "nvfp4")], (NVFP4, 1, 8)),
        ([(45, "mxfp4"), (33, "mxfp4")], (MXFP4, 1, 8)),
    ],
    ids=str,
)
def test_joined_weights(kernel, pieces, expected):
    assert check_weight(kernel, [random_weight(2, rows, 200, kind) for rows, kind in pieces]) == expected


@pytest.mark.parametrize("kind", ["fp8_block", "fp8_group"])
@pytest.mark.parametrize("gain", [0.0, 2.0**-130, 2.0**-100, 2.0**127, 1.0], ids=str)
def test_a_grid_row_keeps_its_size_in_the_row_factor(kernel, kind, gain):
    weight = random_weight(2, 160, 300, kind)
    weight.scale.uniform_(0.25, 1.99).mul_(gain)
    (packed,) = pack(weight_problem(weight, Options()))
    check_matrix(kernel, packed, weight)
    data, row_scale, *_ = packed[0]
    assert (torch.frexp(row_scale).mantissa == 0.5).all() and (row_scale >= torch.finfo(torch.float32).tiny).all()
    assert gain < 2.0**-126 or (kernel.held_by(data)[1].amax(-1) >= 1).all()


@pytest.mark.parametrize("kind", ["fp8_tensor", "fp8_channel", "fp8_group", "fp8_block"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_scales(kernel, kind, dtype):
    weight = random_weight(2, 160, 200, kind)
    check_weight(kernel, dataclasses.replace(weight, scale=weight.scale.to(dtype)))


@pytest.mark.parametrize("kind", ["e8m0", "fp8_group", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("view", VIEWS)
def test_views(kernel, kind, view):
    weight = random_weight(2, 160, 200, kind)
    data, scale = (
        view(t.view(torch.uint8)).view(t.dtype) if t.itemsize == 1 else view(t) for t in (weight.data, weight.scale)
    )
    check_weight(kernel, QTensor(data, scale, weight.format, weight.global_scale))


@pytest.mark.parametrize("kind", FORMATS)
def test_experts_go_in_batches(kernel, monkeypatch, kind):
    monkeypatch.setattr(tables, "_BATCH_ELEMENTS", 300)
    check_layer(kernel, random_layer(7, 64, 32, kind, biases=("w13", "w2")))


@pytest.mark.parametrize("kind", [*FORMATS, "block32"])
def test_temporaries_are_small_however_many_experts_there_are(kind):
    one = random_weight(1, 1024, 64, kind)
    tensors = {name: value for name, value in vars(one).items() if isinstance(value, torch.Tensor)}
    weight = dataclasses.replace(one, **{name: t.expand(2048, *t.shape[1:]) for name, t in tensors.items()})
    (matrix,) = weight_problem(weight, Options()).matrices
    batch = range(2048)[tables.expert_batches(matrix)[0]]
    assert 4 * len(batch) * (matrix.rows + one.scale.numel()) <= 256 * 1024


@pytest.mark.parametrize("kind", [*FORMATS, "block64", "block32", "e8m0"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(64, 64), (192, 192), (2880, 2880), (7168, 256)])
def test_packed_size_is_close_to_the_checkpoints(kind, hidden, intermediate):
    layer = random_layer(2, hidden, intermediate, kind, device="meta")
    stored = sum(weight.data.nbytes + weight.scale.nbytes for weight in (layer.w13, layer.w2))
    specs = Sm80().layout(experts_problem(**layer.weights(), options=Options())).tensors
    packed = sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)
    # fp8_group is for activations. As a weight, its scales are repeated for each 32 of K.
    assert packed <= stored * (1.125 if kind == "fp8_group" else 1.05)


@pytest.mark.parametrize("kind", INT4_KINDS)
@pytest.mark.parametrize(("hidden", "intermediate"), [(7168, 256), (2048, 768), (2048, 1408), (4096, 128)])
def test_int4_stays_within_its_documented_size(kind, hidden, intermediate):
    """Checkpoints have 16-bit scales, and two zero points a byte."""
    layer = random_layer(2, hidden, intermediate, kind, device="meta")
    has_zero_points = layer.w2.zero_point is not None
    stored = sum(w.data.nbytes + (2 + has_zero_points / 2) * w.scale.numel() for w in (layer.w13, layer.w2))
    specs = Sm80().layout(experts_problem(**layer.weights(), options=Options())).tensors
    assert sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs) <= stored * (
        1.1 if has_zero_points else 1.03
    )


def test_sm90_asks_for_panels_of_four_slabs_and_the_same_tables(kernel):
    layer = random_layer(3, 302, 88, "fp8_block", w2_kind="nvfp4", biases=("w13", "w2"))
    problem = experts_problem(**layer.weights(), options=Options(weight_only=True))
    operands = []
    for backend, panel_slabs in ((Sm80(), 1), (Sm90(), 4)):
        kernel.panel_slabs.clear()
        packing = backend.plan(problem)
        operands.append(packing.layout.allocate("cpu"))
        packing.write(operands[-1])
        assert kernel.panel_slabs == {panel_slabs}
    assert all(torch.equal(*tensors) for tensors in zip(*operands, strict=True))


def test_the_descriptor_gives_the_shared_memory_and_each_matrixs_decoder_and_period():
    layer = random_layer(3, 256, 192, "block64", w2_kind="nvfp4")
    descriptor = Sm80().layout(experts_problem(**layer.weights(), options=Options())).descriptor
    assert descriptor.extra == (SHARED_BYTES, 1, 2, 4, 1) and not descriptor.rounds_activations
    assert Sm80().layout(weight_problem(layer.w2, Options())).descriptor.extra == (SHARED_BYTES, 4, 1)
