"""Random weights, layers and batches.

They are drawn on the CPU unless a test asks otherwise, so every back end sees the same numbers.
"""

import dataclasses
import math

import pytest
import torch

import fp8moe
import oracle
from fp8moe import Activation, QTensor

E4M3 = torch.float8_e4m3fn
FORMATS = ["fp8_tensor", "fp8_channel", "fp8_group", "fp8_block", "mxfp8", "nvfp4", "mxfp4", "int4"]
HALF_DTYPES = [torch.bfloat16, torch.float16]
DEFAULT_KIND = "fp8_block"  # unless the test's target has its own
# Each group size, which is 32 for plain int4, without and with zero points.
INT4_KINDS = [f"int4{groups}{zero_points}" for zero_points in ("", "-zp") for groups in ("", "-g64", "-g128", "-row")]
# Every way to store scales: see random_weight.
KINDS = [*FORMATS, "block64", "block32", "e8m0", "int4-g64-zp", "int4-g128", "int4-row-zp"]
TRITON_KINDS = [kind for kind in KINDS if kind not in INT4_KINDS]
# One format for each weight-only decoder. fp8_group gets the one with a scale for each row of a block.
DECODERS = ["fp8_channel", "fp8_block", "fp8_group", "mxfp8", "nvfp4", "mxfp4", "int4", "int4-zp"]
# Each side of every token-tile size, and enough for many tiles.
ROWS_PER_EXPERT = [1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 200, 300, 2150]


@dataclasses.dataclass(frozen=True)
class Target:
    backend: str
    device: str
    weight_only: bool = False
    fp4_activations: bool = False
    only_kind: str | None = None  # of weights, for kernels that take no other or that decode it their own way

    @property
    def layer_bound(self):
        if self.fp4_activations:
            return oracle.FP4_LAYER
        return oracle.WEIGHT_ONLY_LAYER if self.weight_only else oracle.FP8_LAYER

    @property
    def gemm_bound(self):
        """For 16-bit rows."""
        if self.fp4_activations:
            return oracle.FP4_GEMM
        return oracle.TIGHT if self.weight_only else oracle.FP8_GEMM

    @property
    def options(self):
        return {"backend": self.backend, "weight_only": self.weight_only, "fp4_activations": self.fp4_activations}

    def with_its_kind(self, monkeypatch):
        """Makes its only kind the default for the rest of the test."""
        monkeypatch.setitem(globals(), "DEFAULT_KIND", self.only_kind or DEFAULT_KIND)
        return self

    def put(self, value):
        """Moves tensors, QTensors and containers of them to the device. Other values pass through."""
        if isinstance(value, (tuple, list)):
            return [self.put(item) for item in value]
        if isinstance(value, dict):
            return {name: self.put(item) for name, item in value.items()}
        return value.to(self.device) if isinstance(value, (torch.Tensor, QTensor)) else value

    def prepare(self, layer, **options):
        weights = self.put(layer.weights())
        return fp8moe.prepare_experts(**weights, activation=layer.activation, **(self.options | options))

    def prepare_weight(self, weight, **options):
        return fp8moe.prepare_weight(self.put(weight), **(self.options | options))


REFERENCE = Target("reference", "cpu")
WEIGHT_ONLY_REFERENCE = Target("reference", "cpu", weight_only=True)
SM80 = Target("sm80", "cuda", weight_only=True)
SM90 = Target("sm90", "cuda")
SM90_A16 = Target("sm90", "cuda", weight_only=True)
SM90_W4A8 = Target("sm90", "cuda", only_kind="mxfp4")
INT4_REFERENCE = Target("reference", "cpu", weight_only=True, only_kind="int4-zp")
SM80_INT4 = Target("sm80", "cuda", weight_only=True, only_kind="int4-zp")
SM90_INT4 = Target("sm90", "cuda", weight_only=True, only_kind="int4")
TRITON = Target("triton", "cuda")
TRITON_FP4 = Target("triton", "cuda", fp4_activations=True)
ON_SM80 = pytest.param(SM80, marks=pytest.mark.sm80, id="sm80")
ON_SM90 = pytest.param(SM90, marks=pytest.mark.sm90, id="sm90")
ON_SM90_A16 = pytest.param(SM90_A16, marks=pytest.mark.sm90, id="sm90a16")
ON_SM90_W4A8 = pytest.param(SM90_W4A8, marks=pytest.mark.sm90, id="sm90w4a8")
ON_SM80_INT4 = pytest.param(SM80_INT4, marks=pytest.mark.sm80, id="sm80int4")
ON_SM90_INT4 = pytest.param(SM90_INT4, marks=pytest.mark.sm90, id="sm90int4")
ON_TRITON = pytest.param(TRITON, marks=pytest.mark.triton, id="triton")


def triton_for(*kinds):
    """The target for these weights. Skips the test on a GPU that has no tensor cores for them."""
    if set(kinds) & set(INT4_KINDS):
        pytest.skip("no GPU has tensor cores for int4 with scales")
    if torch.cuda.get_device_capability() == (8, 9) and set(kinds) & {"mxfp8", "mxfp4", "nvfp4"}:
        pytest.skip("Ada has no block-scaled tensor cores")
    return TRITON_FP4 if "nvfp4" in kinds else TRITON


@dataclasses.dataclass(frozen=True)
class Layer:
    w13: QTensor | tuple[QTensor, QTensor]
    w2: QTensor
    activation: Activation = dataclasses.field(default_factory=lambda: Activation("silu"))
    w13_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None

    @property
    def experts(self):
        return self.w2.shape[0]

    @property
    def hidden(self):
        return self.w2.shape[1]

    def weights(self):
        return {"w13": self.w13, "w2": self.w2, "w13_bias": self.w13_bias, "w2_bias": self.w2_bias}


def random_weight(experts, rows, columns, kind=None, *, gain=1.0, device="cpu"):
    """Every scale differs from its neighbours, by up to 4x, so that reading the wrong one shows.

    `kind` is a format, or block64, block32, e8m0 (128x128 blocks), halves (fp8_tensor with [E, 2] scales) or one of
    INT4_KINDS.
    """
    kind = kind or DEFAULT_KIND
    if kind in INT4_KINDS:
        return random_int4(experts, rows, columns, kind, gain=gain, device=device)

    def scales(*shape, typical):
        return gain / (typical * math.sqrt(columns)) * 2 ** (2 * torch.rand(experts, *shape, device=device) - 1)

    def exponents(*shape, typical):
        return (scales(*shape, typical=typical).log2().round() + 127).to(torch.uint8)

    def groups(width):
        return math.ceil(columns / width)

    if kind in ("nvfp4", "mxfp4"):
        data = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8, device=device)
        if kind == "mxfp4":
            return QTensor(data, exponents(rows, groups(32), typical=3), kind)
        local = (1 + 3 * torch.rand(experts, rows, groups(16), device=device)).to(E4M3)
        return QTensor(data, local, kind, scales(typical=8))

    data = torch.empty(experts, rows, columns, dtype=E4M3, device=device)
    for expert in data:
        expert.copy_((64 * torch.randn(rows, columns, device=device)).clamp(-448, 448))
    if kind == "mxfp8":
        return QTensor(data, exponents(rows, groups(32), typical=64), kind)
    if kind == "e8m0":
        scale = exponents(math.ceil(rows / 128), groups(128), typical=64)
        return QTensor(data, scale.view(torch.float8_e8m0fnu), "fp8_block")
    if kind in ("fp8_block", "block64", "block32"):
        block = {"block64": 64, "block32": 32}.get(kind, 128)
        scale = scales(math.ceil(rows / block), groups(block), typical=64)
        return QTensor(data, scale, "fp8_block", block=(block, block))
    shape = {"fp8_tensor": (), "halves": (2,), "fp8_channel": (rows, 1), "fp8_group": (rows, groups(128))}[kind]
    return QTensor(data, scales(*shape, typical=64), "fp8_tensor" if kind == "halves" else kind)


def int4_group(kind):
    """The K that this kind of weight needs a multiple of, to keep its groups."""
    if kind not in INT4_KINDS or "row" in kind:
        return 2
    return 128 if "g128" in kind else 64 if "g64" in kind else 32


def random_int4(
    experts, rows, columns, kind="int4", *, scale_bits=3, scale_dtype=torch.float32, gain=1.0, device="cpu"
):
    """Scales have both signs, and zero points run from 0 to 16.

    The kernels round (code - z) * scale to 16 bits, which is exact for scales of 3 significant bits. Where the kind's
    groups do not divide K, the weight has the next smaller ones that do, or else one scale a row.
    """
    group = next((size for size in (128, 64, 32) if size <= int4_group(kind) and columns % size == 0), columns)
    shape = (experts, rows, columns // group)
    data = torch.randint(256, (experts, rows, columns // 2), dtype=torch.uint8, device=device)
    sizes = gain / (4.6 * math.sqrt(columns)) * 2 ** (2 * torch.rand(shape, device=device) - 1)
    scale = significant_bits(sizes.copysign(torch.randn(shape, device=device)), scale_bits).to(scale_dtype)
    if not kind.endswith("-zp"):
        return QTensor(data, scale, "int4")
    # Most lie near the middle. Otherwise a token's sum would dominate its products, and errors would scatter.
    spread = torch.where(torch.rand(shape, device=device) < 1 / 32, 8, 1.25)
    zero_point = (7.5 + spread * torch.randn(shape, device=device)).round().clamp(0, 16)
    return QTensor(data, scale, "int4", zero_point=zero_point.to(torch.uint8))


def significant_bits(values, bits):
    mantissa, exponent = torch.frexp(values)
    return torch.ldexp((mantissa * 2**bits).round() / 2**bits, exponent)


def random_layer(
    experts=4,
    hidden=256,
    intermediate=128,
    kind=None,
    *,
    w2_kind=None,
    pair=False,
    activation="silu",
    biases=(),
    gains=(1.0, 1.0),
    device="cpu",
):
    activation = Activation(activation) if isinstance(activation, str) else activation
    rows = intermediate * (2 if activation.gated else 1)
    count = 2 if pair else 1
    w13 = tuple(random_weight(experts, rows // count, hidden, kind, gain=gains[0], device=device) for _ in range(count))
    w2 = random_weight(experts, hidden, intermediate, w2_kind or kind, gain=gains[1], device=device)
    w13_bias = torch.randn(experts, rows, device=device).bfloat16() if "w13" in biases else None
    w2_bias = torch.randn(experts, hidden, device=device) / 2 if "w2" in biases else None
    return Layer(w13 if pair else w13[0], w2, activation, w13_bias, w2_bias)


def as_shared(layer, gate=None):
    """The arguments that make a layer of one expert the shared expert of another."""
    *w13, w2 = (piece.map(lambda part: part[0]) for piece in (*oracle.pieces(layer.w13), layer.w2))
    return {"shared": (w13 if len(w13) > 1 else w13[0], w2), "shared_gate": gate}


def random_router(experts, hidden, dtype=torch.bfloat16):
    return (torch.randn(experts, hidden) / math.sqrt(hidden)).to(dtype)


def with_codes(weight, codes):
    """The same scales over other data: [E, N, K] integers, one a value. e4m3's two NaN codes become zero."""
    codes = codes.to(torch.uint8)
    if weight.data.dtype == E4M3:
        return dataclasses.replace(weight, data=codes.masked_fill(codes % 128 == 127, 0).view(E4M3))
    return dataclasses.replace(weight, data=codes[..., 0::2] % 16 + codes[..., 1::2] % 16 * 16)


def identity_weight(scale, copies=1):
    """fp8_tensor experts, each `copies` 128 x 128 identity matrices stacked."""
    scale = torch.tensor(scale)
    return QTensor(torch.eye(128).repeat(len(scale), copies, 1).to(E4M3), scale, "fp8_tensor")


def random_tokens(*shape, dtype=torch.bfloat16, device="cpu"):
    """Each token, and each 128 of its values, has its own size."""
    sizes = 2 ** (torch.rand(*shape[:-1], math.ceil(shape[-1] / 128), device=device) - 0.5)
    x = torch.randn(shape, dtype=dtype, device=device)
    return x.mul_(sizes.to(dtype).repeat_interleave(128, -1)[..., : shape[-1]])


def random_batch(layer, tokens, top_k=2, *, dtype=torch.bfloat16, device="cpu"):
    """x, topk_weights and topk_ids. A row may repeat an id."""
    x = random_tokens(tokens, layer.hidden, dtype=dtype, device=device)
    ids = torch.randint(layer.experts, (tokens, top_k), dtype=torch.int32, device=device)
    return x, (0.25 + torch.rand(tokens, top_k, device=device)) / top_k, ids


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def dirty(shape, dtype, device):
    """Every byte is 0xFF, which is NaN in any float type."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(torch.uint8).fill_(0xFF)
    return tensor


def strided_copy(tensor):
    """The same values at an odd offset, with gaps between them that hold 0xFF."""
    view = dirty((*tensor.shape[:-1], 2 * tensor.shape[-1] + 3), tensor.dtype, tensor.device)[..., 1:-2:2]
    return view.copy_(tensor)


def offset_copy(tensor):
    """Contiguous, but aligned to one element only."""
    return dirty((tensor.numel() + 2,), tensor.dtype, tensor.device)[1:-1].view(tensor.shape).copy_(tensor)


def padded_copy(tensor):
    """Aligned rows, each followed by 0xFF bytes."""
    return dirty((*tensor.shape[:-1], tensor.shape[-1] + 64), tensor.dtype, tensor.device)[..., :-64].copy_(tensor)


def transposed_copy(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


VIEWS = [strided_copy, offset_copy, padded_copy, transposed_copy]


def run_fused(target, experts, x, topk_weights, topk_ids, **options):
    x, topk_weights, topk_ids = target.put((x, topk_weights, topk_ids))
    return fp8moe.fused_moe(x, experts, topk_weights, topk_ids, **target.put(options))


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result
