"""The weights and options given to `prepare_*`, checked and brought into the one form that back ends read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8moe.formats import QTensor, format_and_block
from fp8moe.runtime.checks import FLOAT_DTYPES, check_flag, check_shape, check_tensor, shape_error
from fp8moe.spec.activation import Activation
from fp8moe.spec.descriptor import Descriptor, Flags, KernelFamily

MAX_EXPERTS = 2048

Weights = QTensor | Sequence[QTensor]


@dataclass(frozen=True)
class Matrix:
    """Every expert's [N, K] weight, as [E, n, K] pieces joined along N. Each piece has its own scales."""

    name: str
    pieces: tuple[QTensor, ...]
    bias: Tensor | None = None
    gated: bool = False  # the first half of the rows is the gate, the second the up projection

    @property
    def experts(self) -> int:
        return self.pieces[0].shape[0]

    @property
    def rows(self) -> int:
        return sum(piece.shape[1] for piece in self.pieces)

    @property
    def parts(self) -> int:
        return 2 if self.gated else 1

    @property
    def part_rows(self) -> int:
        return self.rows // self.parts

    @property
    def columns(self) -> int:
        return self.pieces[0].shape[2]

    @property
    def device(self) -> torch.device:
        return self.pieces[0].device

    def spans(self) -> list[tuple[QTensor, int, int]]:
        """Each piece with its first row and its end."""
        ends = itertools.accumulate(piece.shape[1] for piece in self.pieces)
        return [(piece, end - piece.shape[1], end) for piece, end in zip(self.pieces, ends, strict=True)]

    def __str__(self) -> str:
        formats = " + ".join(map(format_and_block, self.pieces))
        bias = "" if self.bias is None else " with a bias"
        return f"{self.name} {[self.experts, self.rows, self.columns]} in {formats}{bias}"


@dataclass(frozen=True)
class Options:
    activation: Activation = Activation("silu")  # noqa: RUF009 (frozen)
    weight_only: bool | None = None
    fp4_activations: bool = False
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        if self.weight_only is not None:
            check_flag("weight_only", self.weight_only)
        check_flag("fp4_activations", self.fp4_activations)
        check_flag("batch_invariant", self.batch_invariant)


@dataclass(frozen=True)
class SharedExpert:
    matrices: tuple[Matrix, ...]  # w13 and w2, of one expert
    options: Options
    gate: Tensor | None  # [1, H]


@dataclass(frozen=True)
class Problem:
    matrices: tuple[Matrix, ...]  # w13 and w2, or one plain weight
    options: Options
    shared: SharedExpert | None = None  # back ends never read it: it becomes a problem of its own

    @property
    def device(self) -> torch.device:
        return self.matrices[0].device

    def descriptor(self, family: KernelFamily, flags: Flags, extra: Sequence[int] = ()) -> Descriptor:
        first, last = self.matrices[0], self.matrices[-1]
        intermediate = last.columns if len(self.matrices) == 2 else 0
        if self.options.batch_invariant:
            flags |= Flags.BATCH_INVARIANT
        activation = self.options.activation
        return Descriptor(family, first.experts, last.rows, first.columns, intermediate, activation, flags, (*extra,))

    def __str__(self) -> str:
        place = "" if self.device.type == "meta" else f" on {self.device}"
        shared = () if self.shared is None else self.shared.matrices
        gate = " with a gate" if self.shared and self.shared.gate is not None else ""
        return " and ".join(map(str, (*self.matrices, *shared))) + gate + place


def experts_problem(
    w13: Weights, w2: QTensor, w13_bias: Tensor | None, w2_bias: Tensor | None, options: Options, prefix: str = ""
) -> Problem:
    """`prefix` goes before the weights' names in messages."""
    first, second = f"{prefix}w13", f"{prefix}w2"
    w2 = _plain_qtensor(second, w2)
    _check_stack(second, w2, "[E, H, I]")
    _refuse_scale_per_half(second, w2)
    experts, hidden, intermediate = w2.shape
    kind, gated = options.activation.kind, options.activation.gated

    named = _name_pieces(first, w13)
    if len(named) > (2 if gated else 1):
        expected = "a QTensor or the pair (gate, up)" if gated else f"one QTensor, since {kind} has no gate"
        raise ValueError(f"{first}: expected {expected}, got {len(named)} weights")
    holds_both = gated and len(named) == 1
    shape = (experts, 2 * intermediate if holds_both else intermediate, hidden)
    for name, piece in named.items():
        if piece.shape != shape:
            expected = f"[E, {'2I' if holds_both else 'I'}, H] = {list(shape)} to match {second} {list(w2.shape)}"
            raise shape_error(name, expected, piece.shape)
        _check_same_device(name, piece, second, w2)
        if not holds_both:
            _refuse_scale_per_half(name, piece)

    matrices = (Matrix(first, _split_halves(list(named.values())), w13_bias, gated), Matrix(second, (w2,), w2_bias))
    for matrix in matrices:
        if matrix.bias is not None:
            check_tensor(f"{matrix.name}_bias", matrix.bias, FLOAT_DTYPES, w2.device)
            check_shape(f"{matrix.name}_bias", matrix.bias, (experts, matrix.rows))
    return Problem(matrices, options)


def with_shared_expert(routed: Problem, shared: tuple[Weights, QTensor] | None, gate: Tensor | None) -> Problem:
    if shared is None:
        if gate is not None:
            raise ValueError("shared_gate: expected None without a shared expert")
        return routed
    if not isinstance(shared, (tuple, list)) or len(shared) != 2:
        raise TypeError(f"shared: expected the pair (w13, w2), got {type(shared).__name__}")
    w13 = [_with_expert_axis(piece) for piece in _name_pieces("shared w13", shared[0]).values()]
    w2, down = _plain_qtensor("shared w2", shared[1]), routed.matrices[1]
    if w2.shape[:-1] not in ((down.rows,), (1, down.rows)):
        raise shape_error("shared w2", f"[{down.rows}, S]", w2.shape)
    _check_same_device("shared w2", w2, "w2", down.pieces[0])
    takes_fp4 = all(piece.format == "nvfp4" for piece in (*w13, w2))
    options = replace(routed.options, fp4_activations=routed.options.fp4_activations and takes_fp4)
    own = experts_problem(w13[0] if len(w13) == 1 else w13, _with_expert_axis(w2), None, None, options, "shared ")
    if gate is not None:
        check_tensor("shared_gate", gate, FLOAT_DTYPES, routed.device)
        if gate.shape not in ((down.rows,), (1, down.rows)):
            raise shape_error("shared_gate", f"[1, {down.rows}]", gate.shape)
    return replace(routed, shared=SharedExpert(own.matrices, options, gate))


def weight_problem(weight: Weights, options: Options) -> Problem:
    named = {name: _with_expert_axis(piece) for name, piece in _name_pieces("weight", weight).items()}
    first_name, first = next(iter(named.items()))
    for name, piece in named.items():
        _check_stack(name, piece, "[N, K] or [E, N, K]")
        if piece.shape[::2] != first.shape[::2]:
            raise shape_error(name, f"[{first.shape[0]}, N, {first.shape[2]}] to join {first_name}", piece.shape)
        _check_same_device(name, piece, first_name, first)
    return Problem((Matrix("weight", _split_halves(list(named.values()))),), options)


def _name_pieces(name: str, weights: Weights) -> dict[str, QTensor]:
    if not isinstance(weights, (tuple, list)):
        return {name: _plain_qtensor(name, weights)}
    if not weights:
        raise ValueError(f"{name}: expected at least one QTensor, got an empty sequence")
    return {f"{name}[{i}]": _plain_qtensor(f"{name}[{i}]", piece) for i, piece in enumerate(weights)}


def _plain_qtensor(name: str, weight: object) -> QTensor:
    if not isinstance(weight, QTensor):
        got = f"a {weight.dtype} tensor" if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"{name}: expected a QTensor (see fp8moe.quantize), got {got}")
    return weight.unswizzled()


def _check_stack(name: str, weight: QTensor, layout: str) -> None:
    if len(weight.shape) != 3 or 0 in weight.shape:
        raise shape_error(name, f"{layout} with no empty dimension", weight.shape)
    if weight.shape[0] > MAX_EXPERTS:
        raise ValueError(f"{name}: expected at most {MAX_EXPERTS} experts, got {weight.shape[0]}")


def _check_same_device(name: str, weight: QTensor, other_name: str, other: QTensor) -> None:
    if weight.device != other.device:
        raise ValueError(f"{name}: expected device {other.device} like {other_name}, got {weight.device}")


def _refuse_scale_per_half(name: str, weight: QTensor) -> None:
    if weight.has_scale_per_half:
        expected = f"[{weight.shape[0]}], since it has no gate and up halves"
        raise shape_error(f"scale of {name}", expected, weight.scale.shape)


def _with_expert_axis(weight: QTensor) -> QTensor:
    return weight.stack_of_one(()) if len(weight.shape) == 2 else weight


def _split_halves(weights: Sequence[QTensor]) -> tuple[QTensor, ...]:
    """Turns a weight with [E, 2] scales into two pieces, so that no back end needs that special case."""
    pieces: list[QTensor] = []
    for weight in weights:
        if weight.has_scale_per_half:
            halves = zip(weight.data.chunk(2, 1), weight.scale.unbind(1), strict=True)
            pieces += [QTensor(data, scale, weight.format) for data, scale in halves]
        else:
            pieces.append(weight)
    return tuple(pieces)
