"""The experts' activations. A kind that has no branch here gives NaN."""

import triton
import triton.language as tl

from fp8moe.backends.triton import arguments
from fp8moe.spec.activation import KINDS


def _numbers(*kinds: str) -> list[tl.constexpr]:
    return [tl.constexpr(list(KINDS).index(kind)) for kind in kinds]


_SILU, _GELU, _GELU_TANH = _numbers("silu", "gelu", "gelu_tanh")
_SWIGLU_OAI, _SWIGLUSTEP, _SITU, _RELU2 = _numbers("swiglu_oai", "swiglustep", "situ", "relu2")
_SILU_NO_MUL, _GELU_NO_MUL, _GELU_TANH_NO_MUL = _numbers("silu_no_mul", "gelu_no_mul", "gelu_tanh_no_mul")
_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def activate_with_gate(gate: tl.tensor, up: tl.tensor, activation: arguments.Activation) -> tl.tensor:
    limit = _float(activation.limit)
    if activation.limit != INFINITY_BITS:
        up = tl.clamp(up, -limit, limit, _KEEP_NAN)
        if activation.kind != _SWIGLUSTEP:
            gate = tl.minimum(gate, limit, _KEEP_NAN)
    if (activation.kind == _SILU) | (activation.kind == _SWIGLU_OAI):
        if activation.kind == _SWIGLU_OAI:
            up += _float(activation.beta)
        activated = gate * _sigmoid_of_scaled(gate, _float(activation.alpha)) * up
    elif activation.kind == _GELU:
        activated = _gelu(gate) * up
    elif activation.kind == _GELU_TANH:
        activated = _gelu_tanh(gate) * up
    elif activation.kind == _SWIGLUSTEP:
        activated = tl.minimum(gate * _sigmoid_of_scaled(gate, 1.0), limit, _KEEP_NAN) * up
    elif activation.kind == _SITU:
        if activation.up_softcap != INFINITY_BITS:
            up = _soft_cap(up, _float(activation.up_softcap))
        activated = _soft_cap(gate, _float(activation.gate_softcap)) * _sigmoid_of_scaled(gate, 1.0) * up
    else:
        activated = gate + float("nan")
    return activated


@triton.jit
def activate(up: tl.tensor, activation: arguments.Activation) -> tl.tensor:
    if activation.kind == _RELU2:
        if activation.up_softcap != INFINITY_BITS:
            up = _soft_cap(up, _float(activation.up_softcap))
        activated = up * tl.maximum(up, 0.0, _KEEP_NAN)
    elif activation.kind == _SILU_NO_MUL:
        activated = up * _sigmoid_of_scaled(up, 1.0)
    elif activation.kind == _GELU_NO_MUL:
        activated = _gelu(up)
    elif activation.kind == _GELU_TANH_NO_MUL:
        activated = _gelu_tanh(up)
    else:
        activated = up + float("nan")
    return activated


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _gelu(values: tl.tensor) -> tl.tensor:
    return values * (0.5 * tl.erf(values * 0.70710678) + 0.5)


@triton.jit
def _gelu_tanh(values: tl.tensor) -> tl.tensor:
    """(1 + tanh(z)) / 2 is sigmoid(2z), and the factor is 2 sqrt(2 / pi)."""
    return values * _sigmoid_of_scaled(0.044715 * values * values * values + values, 1.59576912)


@triton.jit
def _soft_cap(values: tl.tensor, cap: tl.tensor) -> tl.tensor:
    scaled = values * (1.0 / cap)
    return cap * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [scaled], tl.float32, True, 1)


@triton.jit
def _sigmoid_of_scaled(values: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """tl.sigmoid divides, which takes several times as many instructions."""
    denominator = 1.0 + tl.exp2(values * (-1.44269504 * factor))
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
