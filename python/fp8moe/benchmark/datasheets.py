"""GPUs' published peaks: memory in TB/s, then dense bf16 and FP8 in TFLOP/s with fp32 sums."""

from fp8moe.benchmark.roofline import Ceilings

# Where a name covers several boards, the one whose figures these are.
DATASHEETS = {
    "A100": ("A100 SXM 80GB", Ceilings(2.039, 312, None)),
    "A800": ("A800 SXM 80GB", Ceilings(2.039, 312, None)),
    "A10": ("A10", Ceilings(0.6, 125, None)),
    "A40": ("A40", Ceilings(0.696, 149.7, None)),
    "L4": ("L4", Ceilings(0.3, 121, 242)),
    "L40": ("L40", Ceilings(0.864, 181, 362)),
    "L40S": ("L40S", Ceilings(0.864, 362, 733)),
    "RTX4090": ("RTX 4090", Ceilings(1.008, 165.2, 330.3)),
    "H100": ("H100 SXM", Ceilings(3.35, 989, 1979)),
    "H800": ("H800 SXM", Ceilings(3.35, 989, 1979)),
    "H200": ("H200 SXM", Ceilings(4.8, 989, 1979)),
    "H20": ("H20 96GB", Ceilings(4.0, 148, 296)),
    "B200": ("B200 in HGX", Ceilings(7.7, 2250, 4500)),
    "RTX5090": ("RTX 5090", Ceilings(1.792, 209.5, 419)),
}
