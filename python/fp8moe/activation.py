"""The function between an expert's two GEMMs."""

from dataclasses import dataclass, field

from fp8moe.checks import check_choice, check_positive

# Each kind's options and their defaults. A kind's position is its number in a descriptor.
KINDS: dict[str, dict[str, float | None]] = {
    "silu": {"limit": None},
    "gelu": {},
    "gelu_tanh": {},
    "swiglu_oai": {"limit": 7.0, "alpha": 1.702},
    "relu2": {},
}


@dataclass(frozen=True)
class Activation:
    """With g the gate, u the up projection and L the limit:

    silu        silu(min(g, L)) * clamp(u, -L, L), with no limit by default
    gelu        gelu(g) * u
    gelu_tanh   the same with the tanh approximation
    swiglu_oai  g' * sigmoid(alpha * g') * (clamp(u, -L, L) + 1), where g' = min(g, L)
    relu2       max(u, 0)^2, with no gate
    """

    kind: str
    limit: float | None = field(default=None, kw_only=True)
    alpha: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("activation", self.kind, KINDS)
        defaults = KINDS[self.kind]
        for option in ("limit", "alpha"):
            value = getattr(self, option)
            if value is None:
                object.__setattr__(self, option, defaults.get(option))
            elif option in defaults:
                check_positive(option, value)
            else:
                raise ValueError(f"{option}: expected None, since {self.kind} has no {option}, got {value}")

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"
