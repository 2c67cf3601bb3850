"""The time that each family of kernels takes for a layer, given a GPU's data sheet."""

import math
from typing import NamedTuple

from fp8moe.benchmark.roofline import Ceilings, Work, expected_work
from fp8moe.benchmark.shapes import Shape

_MMA_SYNC_SHARE = 0.63  # of Hopper's peak. On the GPUs that sm80 is chosen for, mma.sync has all of it


class Costs(NamedTuple):
    fixed_us: float
    memory_share: float  # of the data sheet's rate
    compute_share: float  # likewise
    idle_rows: float  # an expert takes as long as if it had so many more, for decoding and partly empty tiles

    def layer_us(self, shape: Shape, expert_bytes: float, tokens: int, ceilings: Ceilings, fp8: bool) -> float:
        """The combine follows the GEMMs, and reads back the expert outputs."""
        least, used = expected_work(shape, expert_bytes, tokens), shape.expected_experts_used(tokens)
        rows, weight_bytes = least.flops / (2 * shape.expert_values), used * expert_bytes
        output_bytes, intermediate_bytes = 2 * rows * shape.hidden, (1 if fp8 else 2) * rows * shape.intermediate
        gemms = Work(
            weight_bytes + 2 * intermediate_bytes + output_bytes,
            2 * (rows + self.idle_rows * used) * shape.expert_values,
        )
        around = Work(least.moved_bytes - weight_bytes + output_bytes, 0)
        limits = ceilings.memory_us(gemms) / self.memory_share, ceilings.compute_us(gemms, fp8) / self.compute_share
        gemms_us = math.hypot(*limits)  # memory and arithmetic overlap imperfectly, which a maximum would miss
        return self.fixed_us + gemms_us + ceilings.memory_us(around) / self.memory_share


# bench/fit_costs.py prints these, from times on an H200.
FITTED = {
    "sm80 W4A16": Costs(16, 0.91, 0.41, 7.6),
    "sm80 W8A16": Costs(14, 0.95, 0.39, 3.8),
    "sm90 W4A16": Costs(7.2, 0.87, 0.71, 8.9),
    "sm90 W4A8": Costs(10, 0.92, 0.5, 5.2),
    "sm90 W8A16": Costs(5.4, 0.92, 0.7, 0),
    "sm90 W8A8": Costs(5.5, 0.93, 0.62, 11),
    "triton W8A8": Costs(16, 0.98, 0.36, 36),
}


def costs_of(backend: str, weight_bits: int, fp8_activations: bool) -> Costs:
    """Triton's 4-bit kernels are native only where they have not run, so they count as its 8-bit ones."""
    costs = FITTED[f"{backend} W{8 if backend == 'triton' else weight_bits}A{8 if fp8_activations else 16}"]
    return costs._replace(compute_share=costs.compute_share / _MMA_SYNC_SHARE) if backend == "sm80" else costs
