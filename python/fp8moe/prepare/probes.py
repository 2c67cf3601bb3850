"""Small random problems that run the same kernels as real ones."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.formats.integers import INT4_LAST_ZERO_POINT, INT4_MIDPOINT
from fp8moe.formats.minifloats import E8M0_BIAS, encode_e4m3
from fp8moe.formats.table import DEFAULT_BLOCK, FORMATS, GROUP, ScaleGrid
from fp8moe.formats.variants import VARIANTS
from fp8moe.spec.activation import Activation
from fp8moe.spec.problem import Matrix, Options, Problem

_LEAST_SIZE = 512  # several tiles along N, and enough of K to split
EXPERTS = 3


class PieceSketch(NamedTuple):
    format: str
    block: tuple[int, int]
    rows: int
    group_size: int | None
    has_zero_point: bool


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


def layer_probe(variant: str, options: Options, device: torch.device, block: tuple[int, int] = DEFAULT_BLOCK) -> Probe:
    w13 = MatrixSketch("w13", (_piece(variant, block, 2 * _LEAST_SIZE),), _LEAST_SIZE, has_bias=True, gated=True)
    w2 = MatrixSketch("w2", (_piece(variant, block, _LEAST_SIZE),), _LEAST_SIZE, has_bias=True, gated=False)
    return Probe((w13, w2), options, device)


def dense_probe(variant: str, options: Options, device: torch.device, block: tuple[int, int] = DEFAULT_BLOCK) -> Probe:
    pieces = (_piece(variant, block, _LEAST_SIZE),)
    weight = MatrixSketch("weight", pieces, _LEAST_SIZE, has_bias=False, gated=False)
    return Probe((weight,), options, device, is_dense=True)


def _piece(variant: str, block: tuple[int, int], rows: int) -> PieceSketch:
    format, group_size, symmetric = VARIANTS[variant]
    return PieceSketch(format, block, rows, FORMATS[format].choose_group_size(group_size, _LEAST_SIZE), not symmetric)


def probe_like(problem: Problem) -> Probe:
    """It runs the same kernels: no back end's choice depends on more of a size than its remainder by 128."""

    def resized(size: int) -> int:
        return _LEAST_SIZE + int(size % GROUP)  # a fake tensor's size is symbolic

    def sketch(matrix: Matrix) -> MatrixSketch:
        parts = matrix.parts if len(matrix.pieces) == 1 else 1
        pieces = [
            PieceSketch(p.format, p.block, parts * resized(p.shape[1] // parts), p.group_size, p.zero_point is not None)
            for p in matrix.pieces
        ]
        if parts == 2 and pieces[0].format == "fp8_block" and matrix.rows <= pieces[0].block[0]:
            # One block covers gate and up, so no scale changes at an odd row. Larger, that takes a pair.
            pieces = [pieces[0]._replace(rows=pieces[0].rows // 2)] * 2
        return MatrixSketch(matrix.name, (*pieces,), resized(matrix.columns), matrix.bias is not None, matrix.gated)

    # A tight clamp would magnify rounding into a failure.
    options = dataclasses.replace(problem.options, activation=Activation(problem.options.activation.kind))
    is_dense = len(problem.matrices) == 1 and int(problem.matrices[0].experts) == 1
    return Probe((*map(sketch, problem.matrices),), options, problem.device, is_dense)


def random_problem(probe: Probe) -> Problem:
    random, matrices = Random(probe.device, seed=0), []
    for sketch in probe.matrices:
        pieces = (*(random.weight(piece, sketch.columns) for piece in sketch.pieces),)
        # Small, so that it hides no error in the products.
        bias = 0.1 * random.normal(EXPERTS, sum(piece.rows for piece in sketch.pieces)).to(probe.device)
        matrices.append(Matrix(sketch.name, pieces, bias if sketch.has_bias else None, sketch.gated))
    return Problem((*matrices,), probe.options)


class Random:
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
        spread = spec.codes.largest / (7 if spec.codes.bits == 8 else 3)
        data = spec.codes.encode(spread * self.normal(EXPERTS, piece.rows, columns))
        grid = ScaleGrid(piece.format, piece.rows, columns, piece.block, piece.group_size)
        scale = self.sizes(EXPERTS, *grid.stored_shape)
        gain, global_scale, zero_point = 0.7 / spread * columns**-0.5, None, None
        if spec.has_global_scale:
            scale, global_scale = encode_e4m3(scale), gain * self.sizes(EXPERTS)
        elif spec.has_exponent_scales:
            scale = ((gain * scale).log2().round() + E8M0_BIAS).to(torch.uint8)
        elif spec.has_signed_scales:
            # The kernels round code times scale to 16 bits, which three significant bits of scale survive.
            mantissa, exponent = torch.frexp(gain * scale.copysign(self.normal(*scale.shape)))
            scale = torch.ldexp((8 * mantissa).round() / 8, exponent)
        else:
            scale *= gain
        if piece.has_zero_point:
            centres = INT4_MIDPOINT + spread * self.normal(*scale.shape)
            zero_point = centres.round().clamp(0, INT4_LAST_ZERO_POINT).to(torch.uint8)
        return QTensor(data, scale, piece.format, global_scale, zero_point, block=piece.block).to(self._device)
