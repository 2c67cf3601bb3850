"""The `fp8moe` command."""

import argparse
import sys
from collections.abc import Sequence

from fp8moe.cli import bench, generate, info, inspect, quantize, report, selftest

_COMMANDS = (info, selftest, bench, inspect, quantize, generate)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fp8moe")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        options = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(options)
        options.set_defaults(run=command.run)
    parsed = parser.parse_args(arguments)
    try:
        return int(parsed.run(parsed))
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(*map(report.printable, f"fp8moe: {error}".splitlines()), sep="\n", file=sys.stderr)
        return 1
