"""A layer's activation, from the settings that SGLang's Triton runner reads it from."""

import math
from typing import Any

from fp8moe.spec.activation import Activation

# By SGLang's name, and whether there is a gate.
_PLAIN_KINDS = {
    ("silu_rounded", True): "silu",
    ("gelu", True): "gelu",
    ("gelu_tanh", True): "gelu_tanh",
    ("silu", False): "silu_no_mul",
    ("gelu", False): "gelu_no_mul",
    ("gelu_tanh", False): "gelu_tanh_no_mul",
}


def activation_of(config: Any) -> Activation:
    """`config` is a MoeRunnerConfig. Its two numbers mean something else under each name."""
    name, alpha, limit = (config.activation, config.is_gated), config.gemm1_alpha, config.gemm1_clamp_limit
    match name:
        case "silu", True if alpha is not None:
            if limit is None:
                raise ValueError("silu with a gemm1_alpha needs a gemm1_clamp_limit, got None")
            return Activation("swiglu_oai", limit=limit, alpha=alpha, beta=getattr(config, "gemm1_beta", None))
        case "silu", True if limit is not None:
            return Activation("swiglustep", limit=limit)
        case "silu", True:
            return Activation("silu", limit=config.swiglu_limit)
        case "situ", True:
            return Activation("situ", gate_softcap=alpha, up_softcap=math.inf if limit is None else limit)
        case "relu2", False:
            return Activation("relu2", up_softcap=limit)
    has_numbers = (alpha, limit, config.swiglu_limit) != (None, None, None)
    if name not in _PLAIN_KINDS or has_numbers:
        details = f"with{'' if config.is_gated else 'out'} a gate{', and a clamp' if has_numbers else ''}"
        raise ValueError(f"it has no activation {config.activation} {details}")
    return Activation(_PLAIN_KINDS[name])
