"""Show the GPU, the compiled archs, and the back end that each format gets."""

import argparse
import warnings

import torch

from fp8moe.cli import report, values
from fp8moe.formats.table import FORMATS
from fp8moe.prepare import probes, selection
from fp8moe.spec.problem import Options

_OPTIONS = {
    "By default": Options(),
    "weight_only=True": Options(weight_only=True),
    "fp4_activations=True": Options(fp4_activations=True),
}
_WIDTHS = {"Weights": 11} | dict.fromkeys(_OPTIONS, 20)


add_arguments = values.add_index_option


def run(arguments: argparse.Namespace) -> int:
    where = values.chosen_device(arguments.gpu)
    report.print_machine(where)
    report.print_header(_WIDTHS)
    notes: list[str] = []
    for format in FORMATS:
        cells = [_choice(format, options, where, notes) for options in _OPTIONS.values()]
        report.print_row(_WIDTHS, [format, *cells])
    report.print_notes(notes)
    return 0


def _choice(format: str, options: Options, where: torch.device, notes: list[str]) -> str:
    if options.fp4_activations and format != "nvfp4":
        return ""
    problem = probes.random_problem(probes.layer_probe(format, options, where))
    with warnings.catch_warnings(record=True) as passed_over:
        warnings.simplefilter("always")
        try:
            chosen = selection.choose_checked(problem, "auto").name
        except RuntimeError as refusal:
            chosen = "none"
            notes.append(str(refusal))
    notes += [str(warning.message) for warning in passed_over]
    return chosen
