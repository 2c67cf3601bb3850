"""The `fp8moe` command."""

import argparse
from collections.abc import Sequence

import torch

from fp8moe.cli import info, selftest


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fp8moe")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {"info": info, "selftest": selftest}.items():
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        options.add_argument("--gpu", type=int, metavar="INDEX", help="default: the first")
        options.set_defaults(run=command.run)
    parsed = parser.parse_args(arguments)

    gpus = torch.cuda.device_count()
    if parsed.gpu is not None and not 0 <= parsed.gpu < gpus:
        parser.error(f"--gpu: expected the index of one of the {gpus} GPUs that torch sees, got {parsed.gpu}")
    return int(parsed.run(torch.device("cuda", parsed.gpu or 0) if torch.cuda.is_available() else torch.device("cpu")))
