"""Time a layer of experts against the GPU's roofline, or predict its times from a data sheet."""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from fp8moe.benchmark import configs, prediction, results
from fp8moe.benchmark.cases import DEFAULT_FORMAT
from fp8moe.benchmark.results import FP8, TOKENS, WEIGHT_ONLY, Point, Report
from fp8moe.benchmark.roofline import DATASHEETS
from fp8moe.benchmark.shapes import MODELS, Shape, parse_sizes
from fp8moe.benchmark.sweep import sweep
from fp8moe.cli import report, values
from fp8moe.formats.variants import VARIANTS
from fp8moe.runtime.checks import either
from fp8moe.runtime.device import Gpu
from fp8moe.spec.arguments import check_batch_size

_PLOT_TYPES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models = f"a config.json, its folder or its Hub name; the sizes E,k,H,I; or one of {', '.join(MODELS)}"
    add("model", metavar="MODEL", help=models)
    add("--format", choices=VARIANTS, help=f"of the weights; default: the config's, or else {DEFAULT_FORMAT}")
    add("--tp", type=values.positive, default=1, metavar="SIZE", help="time one tensor-parallel rank's share")
    add("--ep", type=values.positive, default=1, metavar="SIZE", help="time one expert-parallel rank's share")
    add("--tokens", type=values.positive, nargs="+", default=TOKENS, metavar="T", help=f"default: 1 to {TOKENS[-1]}")
    gpus = f"the index of a GPU to measure, by default the first; or a name to predict for: {', '.join(DATASHEETS)}"
    add("--gpu", type=_index_or_name, metavar="GPU", help=gpus)
    backends = "vLLM's back ends to time where it is installed; default: auto marlin; with no name, none"
    add("--vllm", nargs="*", default=["auto", "marlin"], metavar="BACKEND", help=backends)
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    add("--plot", type=Path, metavar="FILE", help=f"draw latency against the roofline, as {either(_PLOT_TYPES)}")


def run(arguments: argparse.Namespace) -> int:
    whole, format = _layer(arguments.model, arguments.format)
    shape, tokens = whole.share(tp=arguments.tp, ep=arguments.ep), sorted(set(arguments.tokens))
    check_batch_size(tokens[-1], shape.top_k)
    _check_outputs(arguments.model, arguments.json, arguments.plot)
    if isinstance(arguments.gpu, Gpu):
        found = prediction.predict(shape, format, arguments.gpu, tokens)
    else:
        where = _gpu_to_measure(arguments.gpu)
        with torch.cuda.device(where):
            found = sweep(shape, format, where, tokens, [*dict.fromkeys(arguments.vllm)])

    _print(found, arguments, tokens)
    if arguments.json:
        given = {"model": arguments.model, "tp": arguments.tp, "ep": arguments.ep}
        arguments.json.write_text(json.dumps(given | dataclasses.asdict(found), indent=1) + "\n")
    if arguments.plot and found.series:
        from fp8moe.benchmark.plot import draw

        draw(found, report.printable(arguments.model) + _ranks(arguments), arguments.plot)
    return int(found.failed)


def _index_or_name(text: str) -> int | Gpu:
    with contextlib.suppress(argparse.ArgumentTypeError):
        gpu = values.index(text) if text.isdecimal() else values.named(text)
        if isinstance(gpu, int) or gpu.name in DATASHEETS:
            return gpu
    count = torch.cuda.device_count()
    raise argparse.ArgumentTypeError(f"expected the index of one of {count} GPUs, {either(DATASHEETS)}; got {text!r}")


def _gpu_to_measure(index: int | None) -> torch.device:
    if not torch.cuda.is_available():
        raise RuntimeError(f"torch sees no GPU to measure; for a prediction, pass --gpu with {either(DATASHEETS)}")
    return values.chosen_device(index)


def _layer(model: str, format: str | None) -> tuple[Shape, str]:
    if not os.path.exists(os.path.expanduser(model)) and "/" not in model:
        if "," in model:
            return parse_sizes(model), format or DEFAULT_FORMAT
        fitting = [name for name in MODELS if f"{name}-".startswith(f"{model.lower()}-")]
        if model.lower() not in MODELS and len(fitting) != 1:
            raise ValueError(f"MODEL: expected a config.json, E,k,H,I, {either(fitting or MODELS)}; got {model!r}")
        return MODELS.get(model.lower(), MODELS[fitting[0]]), format or DEFAULT_FORMAT
    config = configs.read_config(model)
    return configs.shape_of(config), format or configs.format_of(config) or DEFAULT_FORMAT


def _check_outputs(model: str, json_path: Path | None, plot_path: Path | None) -> None:
    """Before the sweep, which takes a while."""
    for path in filter(None, (json_path, plot_path)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{path}: expected the name of a file in a folder that exists")
        if path.resolve() in (Path(model).resolve(), Path(model, "config.json").resolve()):
            raise ValueError(f"{path}: it is the model's config, which is not overwritten")
    if plot_path and plot_path.suffix.lower() not in _PLOT_TYPES:
        raise ValueError(f"--plot: expected a name that ends in {either(_PLOT_TYPES)}, got {plot_path}")
    if plot_path and not importlib.util.find_spec("matplotlib"):
        raise ImportError("--plot needs matplotlib: pip install matplotlib")


def _ranks(arguments: argparse.Namespace) -> str:
    sizes = [f"{name} {size}" for name, size in (("TP", arguments.tp), ("EP", arguments.ep)) if size > 1]
    return f", one rank of {' by '.join(sizes)}" if sizes else ""


def _print(found: Report, arguments: argparse.Namespace, tokens: list[int]) -> None:
    print(f"- Layer: {report.code(arguments.model)}{_ranks(arguments)}: {found.shape}")
    if found.predicted:
        print(f"- **A prediction, not a measurement**, from the data sheet of the {found.gpu}: {found.ceilings}")
    else:
        print(f"- Measured on one {found.gpu}, which reaches {found.ceilings}")
    print("- Times are microseconds a call, and their multiple of the roofline")
    legend = [
        [series.name, series.weights, "FP8" if series.fp8_activations else "bf16", series.kernels]
        + ([] if found.predicted else [f"{max(point.error or 0 for point in series.points):.4f}"])
        for series in found.series
    ]
    report.print_table(["Series", "Weights", "Activations", "Kernels", *([] if found.predicted else ["Error"])], legend)
    columns = [{point.tokens: _cell(point) for point in series.points} for series in found.series]
    rows = [[str(size), *(column.get(size, "") for column in columns)] for size in tokens]
    report.print_table(["Tokens", *(series.name for series in found.series)], rows)
    print()
    for answer in _answers(found):
        print(f"- {'Predicted: ' * found.predicted}{answer}")
    report.print_notes(found.notes)


def _cell(point: Point) -> str:
    return f"{point.us:.1f} ({point.us / point.floor_us:.2f}x){'' if point.cold else ' *'}"


def _answers(found: Report) -> Iterator[str]:
    weight_only, fp8 = (results.points_of(found.series, name) for name in (WEIGHT_ONLY, FP8))
    if not weight_only:
        return
    follows, wins, wins_clearly = dataclasses.astuple(found.crossovers)
    within = f", within {results.ROOFLINE_SLACK - 1:.0%},"
    if follows is None:
        yield f"weight-only follows the memory roofline{within} at none of these batch sizes"
    else:
        is_last = follows == (prediction.MOST_TOKENS if found.predicted else weight_only[-1].tokens)
        yield f"weight-only follows the memory roofline{within} up to {'at least ' * is_last}{follows} tokens"
    if not fp8:
        return
    last = prediction.MOST_TOKENS if found.predicted else min(fp8[-1].tokens, weight_only[-1].tokens)
    for margin, first in ((results.WINNING_MARGIN, wins), (results.CLEAR_MARGIN, wins_clearly)):
        by = f", by over {margin - 1:.0%},"
        yield f"FP8 activations {f'win{by} from {first}' if first else f'do not win{by} at {last}'} tokens"
