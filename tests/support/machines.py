"""What described GPUs and builds say of themselves."""

from fp8moe.runtime import binary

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
