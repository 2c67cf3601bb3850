"""The kinds of argument that commands share: a GPU of this machine, a GPU by name, and a count."""

import argparse
import re

import torch

from fp8moe.runtime.device import Gpu

_CAPABILITIES = {
    (7, 0): ("V100",),
    (7, 5): ("T4",),
    (8, 0): ("A100", "A800", "A30"),
    (8, 6): ("A10", "A10G", "A40", "RTX3090"),
    (8, 9): ("L4", "L40", "L40S", "RTX4090"),
    (9, 0): ("H100", "H200", "H800", "H20", "GH200"),
    (10, 0): ("B100", "B200", "GB200"),
    (10, 3): ("B300", "GB300"),
    (12, 0): ("RTX5090", "RTXPRO6000"),
    (12, 1): ("GB10",),
}
# What a block can opt in to. The other GPUs from Ampere on have the least.
_SHARED_KB, _LEAST_SHARED_KB = {(8, 0): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}, 99


def add_index_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=index, metavar="INDEX", help="default: the first")


def index(text: str) -> int:
    count = torch.cuda.device_count()
    if not 0 <= int(text) < count:
        raise argparse.ArgumentTypeError(f"expected the index of one of the {count} GPUs that torch sees, got {text}")
    return int(text)


def chosen_device(gpu: int | None) -> torch.device:
    return torch.device("cuda", gpu or 0) if torch.cuda.is_available() else torch.device("cpu")


def device(text: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:INDEX, got {text!r}")
    return torch.device("cpu") if text == "cpu" else torch.device("cuda", index(text.partition(":")[2] or "0"))


def named(text: str) -> Gpu:
    """From a name such as A100, or a capability such as 8.0 or sm_80."""
    word = re.sub(r"[ _-]", "", text.upper())
    capability = next((capability for capability, names in _CAPABILITIES.items() if word in names), None)
    if number := re.fullmatch(r"SM(\d+)(\d)A?|(\d+)\.(\d)", word):
        major, minor = (int(group) for group in number.groups() if group is not None)
        capability, word = (major, minor), f"sm_{major}{minor}"
    if capability is None:
        known = ", ".join(name for names in _CAPABILITIES.values() for name in names)
        raise argparse.ArgumentTypeError(f"expected a capability such as 8.0, or one of {known}; got {text!r}")
    return Gpu(word, capability, 1024 * _SHARED_KB.get(capability, _LEAST_SHARED_KB), is_imagined=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)
