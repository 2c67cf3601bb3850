"""The experts' activations. A kernel is compiled for one kind: with all of them, its largest tile would spill."""

import triton
import triton.language as tl

from fp8moe.backends.triton import arguments

_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, options: arguments.Activation, KIND: tl.constexpr) -> tl.tensor:
    """A kind without a gate reads only `up`."""
    if KIND == "silu":
        if options.limit != INFINITY_BITS:
            gate, up = _at_most(gate, options.limit), _clamp(up, options.limit)
        activated = _silu(gate) * up
    elif KIND == "gelu":
        activated = _gelu(gate) * up
    elif KIND == "gelu_tanh":
        activated = _gelu_tanh(gate) * up
    elif KIND == "swiglu_oai":
        gate, up = _at_most(gate, options.limit), _clamp(up, options.limit) + _float(options.beta)
        activated = gate * _sigmoid_of_scaled(gate, _float(options.alpha)) * up
    elif KIND == "swiglustep":
        activated = _at_most(_silu(gate), options.limit) * _clamp(up, options.limit)
    elif KIND == "situ":
        if options.up_softcap != INFINITY_BITS:
            up = _soft_cap(up, _float(options.up_softcap))
        activated = _soft_cap(gate, _float(options.gate_softcap)) * _sigmoid_of_scaled(gate, 1.0) * up
    elif KIND == "relu2":
        if options.up_softcap != INFINITY_BITS:
            up = _soft_cap(up, _float(options.up_softcap))
        activated = up * tl.maximum(up, 0.0, _KEEP_NAN)
    elif KIND == "silu_no_mul":
        activated = _silu(up)
    elif KIND == "gelu_no_mul":
        activated = _gelu(up)
    else:
        tl.static_assert(KIND == "gelu_tanh_no_mul", "the Triton kernel lacks this activation")
        activated = _gelu_tanh(up)
    return activated


@triton.jit
def _at_most(values: tl.tensor, limit_bits: tl.tensor) -> tl.tensor:
    return tl.minimum(values, _float(limit_bits), _KEEP_NAN)


@triton.jit
def _clamp(values: tl.tensor, limit_bits: tl.tensor) -> tl.tensor:
    limit = _float(limit_bits)
    return tl.clamp(values, -limit, limit, _KEEP_NAN)


@triton.jit
def _silu(values: tl.tensor) -> tl.tensor:
    return values * _sigmoid_of_scaled(values, 1.0)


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
