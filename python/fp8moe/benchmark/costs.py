"""The time that each family of kernels takes for a layer, given a GPU's data sheet."""

from typing import NamedTuple

from fp8moe.benchmark.roofline import Ceilings, Work, expected_work
from fp8moe.benchmark.shapes import Shape

_MMA_SYNC_SHARE = 0.63  # of Hopper's peak. On the GPUs that sm80 is chosen for, mma.sync has all of it
_FEW_ROWS = 96  # for an expert. Up to here, sm90 can run the combine beside the layer


class Costs(NamedTuple):
    fixed_us: float
    memory_share: float  # of the data sheet's rate
    compute_share: float  # likewise
    decode_us: float  # for a billion weights, however few their rows. The tensor cores' rate does not scale it
    overlap: float = 2  # the order of the norm that joins the memory's time and the arithmetic's: 1 adds them
    cached_share: float = 0  # of the expert outputs, that stay in L2 while experts have few rows

    def layer_us(self, shape: Shape, expert_bytes: float, tokens: int, ceilings: Ceilings, fp8: bool) -> float:
        """The combine follows the GEMMs, and reads back the expert outputs."""
        least, used = expected_work(shape, expert_bytes, tokens), shape.expected_experts_used(tokens)
        rows, weight_bytes = least.flops / (2 * shape.expert_values), used * expert_bytes
        cached_share = self.cached_share if rows <= _FEW_ROWS * shape.experts else 0
        output_bytes = (1 - cached_share) * 2 * rows * shape.hidden
        intermediate_bytes = (1 if fp8 else 2) * rows * shape.intermediate
        gemms = Work(weight_bytes + 2 * intermediate_bytes + output_bytes, least.flops)
        around = Work(least.moved_bytes - weight_bytes + output_bytes, 0)
        decode_us = self.decode_us * used * shape.expert_values / 1e9
        compute_us = ceilings.compute_us(gemms, fp8) / self.compute_share + decode_us
        limits = ceilings.memory_us(gemms) / self.memory_share, compute_us
        gemms_us: float = sum(us**self.overlap for us in limits) ** (1 / self.overlap)
        return self.fixed_us + gemms_us + ceilings.memory_us(around) / self.memory_share


# bench/fit_costs.py prints these, from times on an H200 and an H100.
FITTED = {
    "sm80 W4A16": Costs(16.4, 0.91, 0.41, 37.9, 2, 0),
    "sm80 W8A16": Costs(14.1, 0.95, 0.39, 19.4, 2, 0),
    "sm90 W4A16": Costs(7.16, 0.87, 0.71, 25.4, 2, 0),
    "sm90 W4A8": Costs(10.4, 0.92, 0.5, 10.4, 2, 0),
    "sm90 W8A16": Costs(5.83, 0.92, 0.63, 63, 3.94, 0),
    "sm90 W8A8": Costs(5.84, 0.94, 0.61, 0, 1.87, 0.25),
    "triton W8A8": Costs(16.1, 0.98, 0.36, 99.4, 2, 0),
}


def costs_of(backend: str, weight_bits: int, fp8_activations: bool) -> Costs:
    """Triton's 4-bit kernels are native only where they have not run, so they count as its 8-bit ones."""
    costs = FITTED[f"{backend} W{8 if backend == 'triton' else weight_bits}A{8 if fp8_activations else 16}"]
    return costs._replace(compute_share=costs.compute_share / _MMA_SYNC_SHARE) if backend == "sm80" else costs
