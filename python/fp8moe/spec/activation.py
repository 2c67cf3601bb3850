"""The function between an expert's two GEMMs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

from torch import Tensor
from torch.nn.functional import gelu, silu

from fp8moe.runtime.checks import check_choice, check_number, check_positive

# Each option, and the value with which a formula is as it would be without it.
OPTIONS = {"limit": math.inf, "alpha": 1.0, "beta": 0.0, "gate_softcap": math.inf, "up_softcap": math.inf}
_LARGEST = 1e18  # a value over such a cap is still a normal float32


Values = Mapping[str, float]  # of every option


@dataclass(frozen=True)
class Kind:
    gated: bool
    formula: Callable[[Tensor, Tensor, Values], Tensor]  # of the gate, and of `up` once it is clamped and capped
    defaults: dict[str, float | None] = field(default_factory=dict)  # of the options that it takes


def soft_cap(values: Tensor, cap: float) -> Tensor:
    return values if cap == math.inf else cap * (values / cap).tanh()


def _swiglu_oai(gate: Tensor, up: Tensor, options: Values) -> Tensor:
    gate = gate.clamp(max=options["limit"])
    return gate * (options["alpha"] * gate).sigmoid() * (up + options["beta"])


def _situ(gate: Tensor, up: Tensor, options: Values) -> Tensor:
    return soft_cap(gate, options["gate_softcap"]) * gate.sigmoid() * up


# The gated kinds come first, so that a kernel tells them by one comparison.
KINDS = {
    "silu": Kind(True, lambda gate, up, options: silu(gate.clamp(max=options["limit"])) * up, {"limit": None}),
    "gelu": Kind(True, lambda gate, up, _: gelu(gate) * up),
    "gelu_tanh": Kind(True, lambda gate, up, _: gelu(gate, approximate="tanh") * up),
    "swiglu_oai": Kind(True, _swiglu_oai, {"limit": 7.0, "alpha": 1.702, "beta": 1.0}),
    "swiglustep": Kind(True, lambda gate, up, options: silu(gate).clamp(max=options["limit"]) * up, {"limit": 7.0}),
    "situ": Kind(True, _situ, {"gate_softcap": 4.0, "up_softcap": 25.0}),
    "relu2": Kind(False, lambda gate, up, _: up.relu().square(), {"up_softcap": None}),
    "silu_no_mul": Kind(False, lambda gate, up, _: silu(up)),
    "gelu_no_mul": Kind(False, lambda gate, up, _: gelu(up)),
    "gelu_tanh_no_mul": Kind(False, lambda gate, up, _: gelu(up, approximate="tanh")),
}


@dataclass(frozen=True)
class Activation:
    """With g the gate, u the up projection, L the limit, and cap(v, c) = c * tanh(v / c):

    silu        silu(min(g, L)) * clamp(u, -L, L), with no limit by default
    gelu        gelu(g) * u
    gelu_tanh   the same with the tanh approximation
    swiglu_oai  g' * sigmoid(alpha * g') * (clamp(u, -L, L) + beta), where g' = min(g, L)
    swiglustep  min(silu(g), L) * clamp(u, -L, L)
    situ        cap(g, gate_softcap) * sigmoid(g) * cap(u, up_softcap)
    relu2       max(cap(u, up_softcap), 0)^2, with no gate, and plain u by default
    silu_no_mul, gelu_no_mul, gelu_tanh_no_mul
                that function of u, with no gate

    An `up_softcap` of infinity leaves u as it is.
    """

    kind: str
    _: KW_ONLY
    limit: float | None = None
    alpha: float | None = None
    beta: float | None = None
    gate_softcap: float | None = None
    up_softcap: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.kind, KINDS)
        defaults = KINDS[self.kind].defaults
        for option in OPTIONS:
            value = getattr(self, option)
            if value is not None:
                if option not in defaults:
                    raise ValueError(f"{option}: expected None, since {self.kind} has no {option}, got {value}")
                _check_option(option, value)
            object.__setattr__(self, option, defaults.get(option) if value is None else value)

    @property
    def gated(self) -> bool:
        return KINDS[self.kind].gated

    @property
    def options(self) -> dict[str, float]:
        """Those that are set."""
        return {option: getattr(self, option) for option in OPTIONS if getattr(self, option) is not None}

    def __str__(self) -> str:
        return ", ".join([self.kind, *(f"{option} {value:g}" for option, value in self.options.items())])


def _check_option(option: str, value: float) -> None:
    check_number(option, value)
    if option == "beta":
        if not abs(value) <= _LARGEST:
            raise ValueError(f"beta: expected a number of at most {_LARGEST:g} in size, got {value}")
    elif (option, value) != ("up_softcap", math.inf):
        check_positive(option, value)
        if option.endswith("softcap") and value > _LARGEST:
            raise ValueError(f"{option}: expected at most {_LARGEST:g}, got {value}")
