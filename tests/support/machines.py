"""What described GPUs and builds say of themselves, and problems for them, whose weights are on the meta device."""

from cases import random_layer
from fp8moe.backends import registry
from fp8moe.prepare import selection
from fp8moe.runtime import binary
from fp8moe.spec.problem import Options, experts_problem

HEALTHY = binary.Build(runtime_version=13000, driver_version=13010, archs=(80, 90, 100, 120))
# The shared memory that a block can opt in to. 13.0 is a GPU that this release has not heard of.
SHARED_KB = {
    (7, 5): 64,
    (8, 0): 163,
    (8, 6): 99,
    (8, 9): 99,
    (9, 0): 227,
    (10, 0): 227,
    (10, 3): 227,
    (12, 0): 99,
    (12, 1): 99,
    (13, 0): 227,
}
SUPPORTED = [capability for capability in SHARED_KB if capability >= (8, 0)]


def problem(kind="fp8_block", intermediate=128, w2_kind=None, **options):
    layer = random_layer(2, 128, intermediate, kind, w2_kind=w2_kind)
    return experts_problem(layer.w13.to("meta"), layer.w2.to("meta"), None, None, Options(**options))


def explain(case, requested="auto"):
    backend = selection.choose(case, requested)
    return selection.explain(case, requested, backend, backend.plan(case))


def runs(backend):
    return not registry.BACKENDS[backend].refusals(problem(), forced=True)
