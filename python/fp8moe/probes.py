"""Small random problems, and how far a back end is from the reference on them."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe import ops
from fp8moe.activation import Activation
from fp8moe.backends.base import Backend
from fp8moe.backends.reference import Reference
from fp8moe.descriptor import Descriptor
from fp8moe.formats import DEFAULT_BLOCK, FORMATS, GROUP, QTensor, ScaleGrid
from fp8moe.minifloats import E4M3, E8M0_BIAS, encode_e2m1, encode_e4m3
from fp8moe.problem import Matrix, Options, Problem

_LEAST_SIZE = 512  # several tiles along N, and enough of K to split
_EXPERTS = 3
_MEAN_ROWS = (3, 20, 48, 150)  # of an expert: between them they reach each back end's every tile
_CROWD = 20_000  # rows: enough for each of a large GPU's persistent programs to take several tiles of any size


class PieceSketch(NamedTuple):
    format: str
    block: tuple[int, int]
    rows: int


class MatrixSketch(NamedTuple):
    name: str
    pieces: tuple[PieceSketch, ...]
    columns: int
    has_bias: bool
    gated: bool


class Probe(NamedTuple):
    """A small problem without its values."""

    matrices: tuple[MatrixSketch, ...]
    options: Options
    device: torch.device
    is_dense: bool = False  # one plain matrix, which `linear` takes too


def layer_probe(format: str, options: Options, device: torch.device, block: tuple[int, int] = DEFAULT_BLOCK) -> Probe:
    w13 = MatrixSketch("w13", (PieceSketch(format, block, 2 * _LEAST_SIZE),), _LEAST_SIZE, has_bias=True, gated=True)
    w2 = MatrixSketch("w2", (PieceSketch(format, block, _LEAST_SIZE),), _LEAST_SIZE, has_bias=True, gated=False)
    return Probe((w13, w2), options, device)


def dense_probe(format: str, options: Options, device: torch.device, block: tuple[int, int] = DEFAULT_BLOCK) -> Probe:
    pieces = (PieceSketch(format, block, _LEAST_SIZE),)
    weight = MatrixSketch("weight", pieces, _LEAST_SIZE, has_bias=False, gated=False)
    return Probe((weight,), options, device, is_dense=True)


def probe_like(problem: Problem) -> Probe:
    """It runs the same kernels: no back end's choice depends on more of a size than its remainder by 128."""

    def resized(size: int) -> int:
        return _LEAST_SIZE + int(size % GROUP)  # a fake tensor's size is symbolic

    def sketch(matrix: Matrix) -> MatrixSketch:
        parts = matrix.parts if len(matrix.pieces) == 1 else 1
        pieces = [PieceSketch(p.format, p.block, parts * resized(p.shape[1] // parts)) for p in matrix.pieces]
        if parts == 2 and pieces[0].format == "fp8_block" and matrix.rows <= pieces[0].block[0]:
            # One block covers gate and up, so no scale changes at an odd row. Larger, that takes a pair.
            pieces = [pieces[0]._replace(rows=pieces[0].rows // 2)] * 2
        return MatrixSketch(matrix.name, (*pieces,), resized(matrix.columns), matrix.bias is not None, matrix.gated)

    # A tight clamp would magnify rounding into a failure.
    options = dataclasses.replace(problem.options, activation=Activation(problem.options.activation.kind))
    is_dense = len(problem.matrices) == 1 and int(problem.matrices[0].experts) == 1
    return Probe((*map(sketch, problem.matrices),), options, problem.device, is_dense)


def error_limit(backend: Backend, options: Options) -> float:
    """Well above what rounding the activations costs. Reading a wrong scale or row costs about 1."""
    if options.fp4_activations:
        return 0.45
    return 0.02 if options.weight_only or backend.name == "sm80" else 0.15


@torch.inference_mode()
def worst_error(backend: Backend, probe: Probe) -> float:
    """The largest relative error of any result row, against the reference on the CPU. It may be NaN."""
    exact = _results(Reference(), probe._replace(options=Options(probe.options.activation), device=torch.device("cpu")))
    errors = [
        ((got.cpu().float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max()
        for got, expected in zip(_results(backend, probe), exact, strict=True)
    ]
    return torch.stack(errors).max().item()


def random_problem(probe: Probe) -> Problem:
    random, matrices = _Random(probe.device, seed=0), []
    for sketch in probe.matrices:
        pieces = (*(random.weight(piece, sketch.columns) for piece in sketch.pieces),)
        # Small, so that it hides no error in the products.
        bias = 0.1 * random.normal(_EXPERTS, sum(piece.rows for piece in sketch.pieces)).to(probe.device)
        matrices.append(Matrix(sketch.name, pieces, bias if sketch.has_bias else None, sketch.gated))
    return Problem((*matrices,), probe.options)


def _results(backend: Backend, probe: Probe) -> Iterator[Tensor]:
    """Each is [copies, ...]: a GPU gets many copies of the same rows, and the CPU only one."""
    # A seed of their own: a token that equals a row of weights gives one huge value, whose rounding is the whole error.
    problem, random = random_problem(probe), _Random(probe.device, seed=1)
    packing = backend.plan(problem)
    packed, descriptor = packing.layout.allocate(probe.device), packing.layout.descriptor
    packing.write(packed)
    calls = (_masked_layer, _routed_layer) if descriptor.intermediate else (_gemm, _crowded_gemm)
    for rows in _MEAN_ROWS:
        x = random.normal(_EXPERTS, rows, descriptor.input_width).to(probe.device, torch.bfloat16)
        yield from (call(x, packed, descriptor) for call in calls)
    if probe.is_dense:
        yield from _dense_results(random, packed, descriptor)


def _dense_results(random: "_Random", packed: list[Tensor], descriptor: Descriptor) -> Iterator[Tensor]:
    """`linear` on the last expert. Small calls have kernels of their own, and a crowd goes through the grouped ones."""
    where, width = packed[0].device, descriptor.output_width
    operand = [tensor[-1:].clone() for tensor in packed], dataclasses.replace(descriptor, experts=1).encode()
    bias = (0.5 * random.normal(width)).to(where, torch.bfloat16)  # losing it shows, and it hides little else
    crowd = _CROWD // _MEAN_ROWS[-1] if where.type == "cuda" else 1
    for copies, rows in (*((1, rows) for rows in _MEAN_ROWS), (crowd, _MEAN_ROWS[-1])):
        x = random.normal(rows, descriptor.input_width).to(where, torch.bfloat16).repeat(copies, 1)
        out = x.new_zeros(len(x), width)
        ops.linear(x, None, *operand, bias, out, None)
        yield out.view(copies, rows, width)


def _copies(x: Tensor) -> int:
    return _CROWD // (_EXPERTS * x.shape[1]) if x.is_cuda else 1


def _full_counts(x: Tensor) -> Tensor:
    return torch.full((_EXPERTS,), x.shape[1], dtype=torch.int32, device=x.device)


def _gemm(x: Tensor, packed: list[Tensor], descriptor: Descriptor) -> Tensor:
    out = x.new_zeros(1, *x.shape[:2], descriptor.output_width)
    ops.grouped_gemm(x.flatten(0, 1), None, packed, descriptor.encode(), _full_counts(x), out.flatten(0, 2), None)
    return out


def _crowded_gemm(x: Tensor, packed: list[Tensor], descriptor: Descriptor) -> Tensor:
    out = _gemm(x.repeat(1, _copies(x), 1), packed, descriptor)
    return out.view(_EXPERTS, -1, x.shape[1], descriptor.output_width).transpose(0, 1)


def _masked_layer(x: Tensor, packed: list[Tensor], descriptor: Descriptor) -> Tensor:
    out = torch.zeros_like(x)
    ops.masked_moe(x, None, packed, descriptor.encode(), _full_counts(x), out, None)
    return out[None]


def _routed_layer(x: Tensor, packed: list[Tensor], descriptor: Descriptor) -> Tensor:
    """The copies pass for the tokens of further experts, so the tile is still the one for x's rows."""
    copies, tokens = _copies(x), _EXPERTS * x.shape[1] // 2  # with two slots each
    expert_map = torch.arange(copies * _EXPERTS, dtype=torch.int32, device=x.device) % _EXPERTS
    slots = torch.arange(2 * tokens, dtype=torch.int32, device=x.device).view(tokens, 2)
    ids, weights = (slots % _EXPERTS).repeat(copies, 1), (0.5 + slots % 5 / 4).float().repeat(copies, 1)
    x = x.flatten(0, 1)[:tokens].repeat(copies, 1)
    out = torch.zeros_like(x)
    ops.fused_moe(x, None, packed, descriptor.encode(), weights, ids, expert_map, 1.0, False, out, None)
    return out.view(copies, tokens, -1)


class _Random:
    """Gives the same values for every device, and leaves torch's own generator alone."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator("cpu").manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def sizes(self, *shape: int) -> Tensor:
        return self.normal(*shape).clamp(-1.5, 1.5).exp2()

    def weight(self, piece: PieceSketch, columns: int) -> QTensor:
        spec = FORMATS[piece.format]
        # Like a quantizer's, the codes use most of their range.
        encode, spread = (encode_e4m3, 64) if spec.data_dtype == E4M3 else (encode_e2m1, 2)
        data = encode(spread * self.normal(_EXPERTS, piece.rows, columns))
        scale = self.sizes(_EXPERTS, *ScaleGrid(piece.format, piece.rows, columns, piece.block).stored_shape)
        gain, global_scale = 0.7 / spread * columns**-0.5, None
        if spec.has_global_scale:
            scale, global_scale = encode_e4m3(scale), gain * self.sizes(_EXPERTS)
        elif spec.can_swizzle:
            scale = ((gain * scale).log2().round() + E8M0_BIAS).to(torch.uint8)
        else:
            scale *= gain
        return QTensor(data, scale, piece.format, global_scale, block=piece.block).to(self._device)
