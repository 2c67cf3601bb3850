"""What a sweep over batch sizes finds, and the crossovers that follow from it."""

import itertools
from dataclasses import dataclass, field

from fp8moe.benchmark.roofline import Ceilings
from fp8moe.benchmark.shapes import Shape

FP8, WEIGHT_ONLY, BF16 = "FP8", "weight-only", "bf16"
# Closer together from where the crossovers can lie.
TOKENS = sorted({2**power for power in range(15)} | {3 * 2**power for power in range(5, 13)})
# No kernel meets the roofline exactly, and two runs differ by a few percent.
ROOFLINE_SLACK, WINNING_MARGIN = 1.2, 1.05
CLEAR_MARGIN = 1.2  # FP8's lead climbs steeply here, so this crossover is the easier to predict


@dataclass(frozen=True)
class Point:
    tokens: int
    us: float
    memory_us: float
    compute_us: float
    error: float | None = None
    cold: bool = True

    @property
    def floor_us(self) -> float:
        return max(self.memory_us, self.compute_us)


@dataclass
class Series:
    name: str
    weights: str
    fp8_activations: bool
    kernels: str
    points: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class Crossovers:
    """In tokens. None where it happens at no batch size that was looked at."""

    weight_only_follows_roofline_up_to: int | None
    fp8_wins_from: int | None
    fp8_wins_clearly_from: int | None


@dataclass
class Report:
    """The names of its fields, and of theirs, are the keys of `fp8moe bench --json`."""

    predicted: bool
    gpu: str
    shape: Shape
    ceilings: Ceilings
    series: list[Series]
    crossovers: Crossovers
    notes: list[str]
    failed: bool = False  # one of fp8moe's own series is missing or cut short


def points_of(series: list[Series], name: str) -> list[Point]:
    return next((each.points for each in series if each.name == name), [])


def find_crossovers(series: list[Series], slack: float) -> Crossovers:
    """Small batches may miss the roofline by their fixed cost, so only the largest that meets it counts."""
    weight_only = points_of(series, WEIGHT_ONLY)
    following = (point.tokens for point in weight_only if point.us <= slack * point.memory_us)
    pairs = [*zip(points_of(series, FP8), weight_only, strict=False)]

    def fp8_wins_from(margin: float) -> int | None:
        wins = itertools.takewhile(lambda pair: pair[0].us * margin < pair[1].us, reversed(pairs))
        return min((fp8.tokens for fp8, _ in wins), default=None)

    return Crossovers(max(following, default=None), fp8_wins_from(WINNING_MARGIN), fp8_wins_from(CLEAR_MARGIN))
