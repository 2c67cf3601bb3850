"""Show a checkpoint's formats and sizes, its problems, and the back ends that it would get. Reads only headers."""

import argparse
import collections
import re
from collections.abc import Iterable, Sequence

from fp8moe.checkpoint.completeness import check_complete, is_meant_whole
from fp8moe.checkpoint.config import CONFIG
from fp8moe.checkpoint.reader import Checkpoint, format_name
from fp8moe.checkpoint.survey import LayerSurvey, Survey
from fp8moe.cli import report, values
from fp8moe.formats import QTensor
from fp8moe.prepare import selection
from fp8moe.runtime import device
from fp8moe.spec.problem import Problem, weight_problem

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a folder, a .safetensors file, or a name on the Hugging Face Hub")
    add(
        "--gpu",
        type=values.named,
        metavar="NAME",
        help="such as A100, H100, B200 or 8.9; default: this machine's first",
    )
    add("--tp", type=values.positive, default=1, metavar="SIZE", help="the tensor-parallel size; default: 1")
    add("--weight-only", action="store_const", const=True, help="keep activations in 16 bits")


def run(arguments: argparse.Namespace) -> int:
    checkpoint = Checkpoint(arguments.checkpoint)
    survey = Survey(checkpoint, arguments.tp, arguments.weight_only)
    _try_whole_model(checkpoint, survey)
    gpu = arguments.gpu or device.describe(values.chosen_device(None))
    files, model_type = checkpoint.files, checkpoint.text_config.get("model_type")
    print(f"- Checkpoint: {report.code(files.name)}, {_size(survey.bytes)}, files: {len({*files.shard_of.values()})}")
    print(f"- Config: model type {report.code(model_type)}, {report.code(checkpoint.quant_config)}")
    print(f"- Back ends are for: {gpu or 'the CPU (--gpu names a GPU)'}, tensor-parallel size {arguments.tp}")

    refusals: list[str] = []
    chooser = _Chooser(gpu, refusals)
    _print_modules(survey, chooser)
    _print_layers(survey.layers, chooser)
    notes = [f"{_collapsed_list(modules)}: {note}" for note, modules in survey.notes.items()]
    problems = [*survey.problems, *refusals]
    for title, lines in (("Notes", notes), ("Problems", problems)):
        print(f"\n{title}:" if lines else f"\n{title}: none")
        report.print_notes(lines)
    return int(bool(problems))


def _try_whole_model(checkpoint: Checkpoint, survey: Survey) -> None:
    if survey.problems or not is_meant_whole(checkpoint):
        return
    name = str(next(iter([*(checkpoint.text_config.get("architectures") or ()), *checkpoint.model_types]), CONFIG))
    with survey.noting_problems():
        check_complete(checkpoint)
        try:
            from fp8moe.integrations.transformers import architecture, model
        except ImportError:
            survey.note(name, "load_model was not checked, since it needs transformers")
            return
        if architecture.find_model_class(checkpoint) is None:
            survey.note(name, "transformers has no such model, so load_model refuses it")
        else:
            model.check(checkpoint)


class _Chooser:
    def __init__(self, gpu: device.Gpu | None, refusals: list[str]) -> None:
        self._gpu, self._refusals = gpu, refusals

    def __call__(self, problem: Problem) -> str:
        try:
            backend = selection.choose_for(self._gpu, problem)
        except RuntimeError as refusal:
            if not self._refusals:  # the others would repeat it with other shapes
                self._refusals.append(str(refusal))
            return "none"
        if self._gpu is None:
            return backend.name
        return f"{backend.name}, {'FP8 activations' if backend.rounds_activations(problem) else 'weight-only'}"


def _print_modules(survey: Survey, choose: _Chooser) -> None:
    groups = collections.defaultdict(list)
    for name, weight in survey.matrices.items():
        groups[_NUMBER.sub("", name), format_name(weight), tuple(weight.shape)].append(name)
    rows = []
    for (_, format, shape), modules in groups.items():
        weight, backend = survey.matrices[modules[0]], ""
        if isinstance(weight, QTensor) and survey.is_dense(modules[0]):
            backend = choose(weight_problem(weight, survey.options_for([weight])))
        parts = weight.tensors() if isinstance(weight, QTensor) else [weight]
        size = _size(len(modules) * sum(part.nbytes for part in parts))
        rows.append([report.code(_collapsed(modules)), str(len(modules)), format, str(list(shape)), size, backend])
    report.print_table(["Modules", "Count", "Format", "Shape", "Size", "Back end"], rows)


def _print_layers(layers: Sequence[LayerSurvey], choose: _Chooser) -> None:
    rows = []
    for layer in layers:
        sizes = collections.Counter(problem.matrices[1].columns for problem in layer.ranks)
        shares = ", ".join(f"{size} on {count}" for size, count in sizes.items())
        backends = "; ".join(dict.fromkeys(map(choose, layer.ranks))) or "none without quantize="
        most = _size(layer.rank_bytes) if layer.ranks else ""
        cells = [layer.experts, layer.hidden, layer.intermediate, layer.activation, shares, most]
        rows.append([report.code(_collapsed(layer.names)), *map(str, cells), backends])
    if rows:
        report.print_table(["Experts", "E", "H", "I", "Activation", "I by ranks", "Most on a rank", "Back end"], rows)


def _collapsed_list(names: Iterable[str]) -> str:
    groups = collections.defaultdict(list)
    for name in names:
        groups[_NUMBER.sub("", name)].append(name)
    shown = [_collapsed(group) for group in groups.values()]
    return ", ".join(shown[:3]) + (" and others" if len(shown) > 3 else "")


def _collapsed(names: Sequence[str]) -> str:
    """Names that differ only in their numbers, as layers.{0-2,5}.mlp."""
    columns = iter(zip(*(_NUMBER.findall(name) for name in names), strict=True))
    return _NUMBER.sub(lambda _: _runs({int(number) for number in next(columns)}), names[0])


def _runs(numbers: set[int]) -> str:
    starts = [number for number in sorted(numbers) if number - 1 not in numbers]
    ends = [number for number in sorted(numbers) if number + 1 not in numbers]
    text = ",".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
    return text if len(numbers) == 1 else f"{{{text}}}"


def _size(count: int) -> str:
    unit, factor = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / factor:.1f} {unit}"
