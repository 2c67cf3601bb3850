"""Streams a 16-bit checkpoint into a quantized one."""

import contextlib
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from fp8moe.checkpoint import names
from fp8moe.checkpoint.config import CONFIG
from fp8moe.checkpoint.conventions import SCALE_SUFFIXES, quantization_config
from fp8moe.checkpoint.files import INDEX, SINGLE_FILE, Files
from fp8moe.checkpoint.planning import Plan, expert_name
from fp8moe.quantization import quantize

LARGEST_SHARD = 1 << 30

# What is copied is listed, because weights come under any extension.
_COMPANIONS = (
    *("*.json", "*.txt", "*.md", "*.py", "*.yaml", "*.jinja", "additional_chat_templates/*.jinja"),
    *("*.model", "*.model.v*", "*.tiktoken", "*.spm", "LICENSE*", "NOTICE*"),
)
_ABOUT_THE_OLD_WEIGHTS = (CONFIG, "*.index.json", "params.json")

_Tensors = dict[str, Tensor]


def check_absent(destination: Path) -> None:
    if os.path.lexists(destination):
        raise FileExistsError(f"{destination}: it already exists, and is never overwritten")


def write(plan: Plan, destination: Path, device: torch.device, advance: Callable[[int], object]) -> int:
    """Returns the bytes of the tensors written. `advance` is told the bytes of the source as they are done."""
    files = plan.checkpoint.files
    source_shards: Counter[str] = Counter()
    for tensor, shard in files.shard_of.items():
        source_shards[shard] += files.outline(tensor).nbytes
    with _all_or_nothing(destination) as folder:
        _copy_companions(files, folder)
        config = json.loads((files.folder / CONFIG).read_bytes())  # Files.json would change how infinity is spelled
        _write_json(folder / CONFIG, {**config, "quantization_config": quantization_config(plan.format, plan.ignored)})
        return _write_shards(_converted(plan, device, advance), folder, min(LARGEST_SHARD, max(source_shards.values())))


@contextlib.contextmanager
def _all_or_nothing(destination: Path) -> Iterator[Path]:
    check_absent(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fp8moe-partial-", dir=destination.parent) as private:
        folder = Path(private, "checkpoint")  # a temporary folder itself is closed to other users
        folder.mkdir()
        yield folder
        check_absent(destination)
        destination.mkdir()  # a rename replaces any empty folder, so make sure that it is ours
        try:
            folder.rename(destination)
        except BaseException:
            if folder.exists():
                destination.rmdir()
            raise


def _copy_companions(files: Files, folder: Path) -> None:
    files.fetch(_COMPANIONS)
    for path in {path for pattern in _COMPANIONS for path in files.folder.glob(pattern)}:
        if path.is_file() and not any(path.match(pattern) for pattern in _ABOUT_THE_OLD_WEIGHTS):
            target = folder / path.relative_to(files.folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def _converted(plan: Plan, device: torch.device, advance: Callable[[int], object]) -> Iterator[_Tensors]:
    """One tensor at a time, or one matrix with its scale."""
    files, modules = plan.checkpoint.files, plan.checkpoint.modules
    split = {module.data_name: layer for layer in plan.split_layers for module in layer.modules.values()}
    waiting = set(plan.split_layers)

    def convert(values: Tensor, origin: str, name: str, is_quantized: bool) -> _Tensors:
        if not is_quantized:  # a buffer, such as a mask, may hold infinity
            return {name: _checked(files, origin, values) if names.split(origin)[0] in modules else values}
        weight = quantize(_checked(files, origin, values.to(device).contiguous()), plan.format).to("cpu")
        return {name: weight.data, name.removesuffix("weight") + SCALE_SUFFIXES[plan.format]: weight.scale}

    for tensor in sorted(files.shard_of, key=files.shard_of.__getitem__):
        if tensor not in split:
            module, suffix = names.split(tensor)
            yield convert(files.view(tensor), tensor, tensor, suffix == "weight" and module in plan.quantized)
            advance(files.outline(tensor).nbytes)
        elif (layer := split[tensor]) in waiting:
            waiting.remove(layer)
            is_quantized = names.split(tensor)[0] in plan.quantized
            for role in layer.roles:
                for expert, matrix in enumerate(layer.matrices(role, layer.whole())):
                    assert isinstance(matrix, Tensor)  # the plan refuses quantized sources
                    origin = layer.module(role, expert).data_name
                    yield convert(matrix, origin, f"{expert_name(layer, expert, role)}.weight", is_quantized)
                    advance(matrix.nbytes)


def _checked(files: Files, tensor: str, values: Tensor) -> Tensor:
    if values.is_floating_point() and values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise files.error(tensor, "it holds NaN or infinity")
    return values


def _write_shards(pieces: Iterable[_Tensors], folder: Path, limit: int) -> int:
    """A shard holds at most `limit` bytes, or one piece."""
    shards: list[list[str]] = []
    held: _Tensors = {}
    held_bytes = total = 0
    for piece in pieces:
        size = sum(tensor.nbytes for tensor in piece.values())
        if held and held_bytes + size > limit:
            shards.append(_save(held, folder / str(len(shards))))
            held, held_bytes = {}, 0
        # A view would keep all that was read of its file in memory. One that fills a shard is soon gone.
        for name, tensor in piece.items():
            held[name] = tensor.contiguous() if size >= limit else tensor.clone(memory_format=torch.contiguous_format)
        held_bytes, total = held_bytes + size, total + size
    shards.append(_save(held, folder / str(len(shards))))

    shard_of: dict[str, str] = {}
    for number, tensors in enumerate(shards):
        file = SINGLE_FILE if len(shards) == 1 else f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        shard_of |= dict.fromkeys(tensors, file)
    if len(shards) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": dict(sorted(shard_of.items()))})
    return total


def _save(tensors: _Tensors, path: Path) -> list[str]:
    import safetensors.torch

    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # how it reports a full disk
        raise OSError(f"{path}: a shard could not be written ({error})") from error
    shutil.copymode(path.parent / CONFIG, path)  # safetensors ignores the umask
    return list(tensors)


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
