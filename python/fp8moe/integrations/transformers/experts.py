"""What one of transformers' modules of experts holds and computes."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts

from fp8moe.reference.expert import activate
from fp8moe.spec.activation import KINDS, Activation

# Values on both sides of zero, of the point where the two GELUs differ most, and of any limit.
_SAMPLES = (-1e4, -30.0, -5.0, -2.7, -1.0, -0.25, 0.0, 0.25, 1.0, 2.7, 5.0, 30.0, 1e4)
# These have the parameters of the registry's modules, and in some releases are not among them.
_UNREGISTERED = ("Llama4TextExperts", "Step3p7Experts", "LongcatFlashExperts")


def is_registered(module: torch.nn.Module) -> bool:
    """Whether `experts_implementation` reaches it. The registry's decorator sets `has_gate`."""
    return hasattr(module, "has_gate")


def is_experts(module: torch.nn.Module) -> bool:
    return is_registered(module) or type(module).__name__ in _UNREGISTERED


def first_projection(module: Any) -> str:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"


def is_transposed(module: Any) -> bool:
    return bool(getattr(module, "is_transposed", isinstance(module, Llama4TextExperts)))


def is_interleaved(module: Any) -> bool:
    return not getattr(module, "is_concatenated", True)


def has_only_projections(module: Any) -> bool:
    """Whether two matrices and their biases are all there is to an expert."""
    known = {name + suffix for name in (first_projection(module), "down_proj") for suffix in ("", "_bias")}
    return known.issuperset(module.state_dict()) and not getattr(module, "has_post_expert_norm", False)


def activation_of(module: Any, expected: Activation | None = None) -> Activation | None:
    """Found by running the module's own code, since names and configs mislead. None if no kernel computes it."""
    gated, samples = (
        first_projection(module) == "gate_up_proj",
        torch.tensor(_SAMPLES, dtype=torch.float32, device="cpu"),
    )
    gate, up = torch.cartesian_prod(samples, samples).T.contiguous()
    projected = torch.cat([gate, up]) if gated else up
    theirs = _activate(module, gate[None], up[None])[0] if gated else module.act_fn(up.clone())
    size = 1 + up.abs()
    for candidate in (each for each in (expected, *_candidates(module)) if each and each.gated == gated):
        if torch.allclose(activate(projected, candidate) / size, theirs / size, rtol=1e-5, atol=1e-5):
            return candidate
    return None


def _activate(module: Any, gate: Tensor, up: Tensor) -> Any:
    if not hasattr(module, "_apply_gate"):
        return module.act_fn(gate.clone()) * up
    return module._apply_gate(torch.stack([gate, up], -1 if is_interleaved(module) else -2).flatten(-2))


def _candidates(module: Any) -> list[Activation]:
    def stated(*names: str) -> float | None:
        values = (getattr(module, name, None) for name in names)
        return next((value for value in values if isinstance(value, (int, float)) and 0 < value < torch.inf), None)

    limit, alpha = stated("limit", "swiglu_limit"), stated("alpha", "swiglu_alpha")
    limited = [Activation(kind, limit=limit) for kind in ("silu", "swiglustep")]
    return [*map(Activation, KINDS), *limited, Activation("swiglu_oai", limit=limit, alpha=alpha)]
