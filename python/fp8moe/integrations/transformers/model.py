"""`load_model`: transformers builds the model and loads what is not quantized, and then our modules go in."""

import warnings
from collections.abc import Collection, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from fp8moe.checkpoint import names
from fp8moe.checkpoint.errors import CheckpointError
from fp8moe.checkpoint.files import Source
from fp8moe.checkpoint.loading import Device, check_options
from fp8moe.checkpoint.reader import Checkpoint, widen
from fp8moe.integrations.transformers.architecture import Architecture
from fp8moe.integrations.transformers.building import Builder
from fp8moe.integrations.transformers.plan import Plan, plain_name

_NAMES_SHOWN = 3


def load(
    source: Source, format: str | None, ignore: Iterable[str], device: Device | None, options: dict[str, Any]
) -> transformers.PreTrainedModel:
    check_options(format, **options)
    patterns = names.check_patterns("ignore", ignore)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    where = torch.empty(0, device=device).device  # with its index, and an error now if it does not exist
    checkpoint = Checkpoint(source)
    architecture = Architecture(checkpoint)
    plan = Plan(checkpoint, architecture, format, patterns)
    _warn_of_plan(plan, format)

    model = _load_plain_parts(checkpoint, architecture, plan)
    builder = Builder(model, format, where, options)
    progress = transformers.logging.tqdm(total=len(plan.linears) + len(plan.experts), desc="Packing weights")
    with progress:
        for path, pieces in plan.linears.items():
            builder.put_linear(path, pieces)
            progress.update()
        for path, planned in plan.experts.items():
            builder.put_experts(path, planned)
            progress.update()
    _narrow_norms(model)
    loaded: transformers.PreTrainedModel = model.to(where).eval()
    return loaded


def _load_plain_parts(checkpoint: Checkpoint, architecture: Architecture, plan: Plan) -> Any:
    """The model on the CPU, with placeholders for the weights that the plan keeps."""
    generation = checkpoint.files.json("generation_config.json")
    model, report = architecture.model_class.from_pretrained(
        None,
        config=architecture.config,
        state_dict=_plain_tensors(checkpoint, architecture, plan) | _placeholders(architecture, plan),
        dtype=architecture.dtype,
        generation_config=None if generation is None else transformers.GenerationConfig.from_dict(generation),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below, with the checkpoint's name
        use_kernels=False,  # the Hub's kernels replace whole MoE blocks, and would read the placeholders
    )
    source = checkpoint.files.name
    for parameter, stored, expected in report["mismatched_keys"]:
        raise CheckpointError(source, parameter, f"the config makes it {list(expected)}, and it is {list(stored)}")
    if report["missing_keys"]:
        raise CheckpointError(source, _some(report["missing_keys"]), "the model needs this, and no file holds it")
    if report["unexpected_keys"]:
        _warn(f"{source}: the model has no place for {_some(report['unexpected_keys'])}, which is not loaded")
    if unlisted := checkpoint.files.unlisted():
        _warn(f"{source}: the index does not list {_some(unlisted)}, which is not loaded")
    model.name_or_path = model.config.name_or_path = source
    return model


def _placeholders(architecture: Architecture, plan: Plan) -> dict[str, Tensor]:
    """Each has the right shape and takes no memory, so transformers neither allocates nor initialises the weight."""
    parameters = [f"{path}.weight" for path in plan.linears]
    for path in plan.experts:
        parameters += [f"{path}.{name}" for name in architecture.skeleton.get_submodule(path).state_dict()]
    outlines = {name: architecture.parameters[name] for name in parameters}
    return {name: torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape) for name, like in outlines.items()}


def _plain_tensors(checkpoint: Checkpoint, architecture: Architecture, plan: Plan) -> dict[str, Tensor]:
    """What the plan does not keep, under the checkpoint's names, and dequantized where need be."""
    kept = {piece.name: piece.weight_tensors for pieces in plan.linears.values() for piece in pieces}
    for planned in plan.experts.values():
        kept |= {module.name: [*module.parts.values()] for module in planned.stored.modules.values()}
    done = {tensor for tensors in kept.values() for tensor in tensors}
    # transformers reports these by name, unless the model expects them, as it does layers for multi-token prediction.
    unplaced = torch.empty(0)

    tensors: dict[str, Tensor] = {}
    for module in checkpoint.modules.values():
        if module.name in kept:
            continue
        name = plain_name(module)
        if architecture.destination(name) is None:
            tensors[name] = unplaced
            done.update(tensor for suffix, tensor in module.parts.items() if suffix != "bias")
            continue
        # float32 for a router, whose model may want more than 16 bits.
        wide = torch.float32 if names.is_router(module.name) else architecture.dtype
        values = widen(module.view(), wide)
        tensors[name] = values.mT if module.is_transposed else values
        done.update(module.weight_tensors)
    for name in checkpoint.files.shard_of.keys() - done:
        if architecture.destination(name) is not None:
            checkpoint.check_stray(name)
            tensors[name] = checkpoint.files.view(name).clone()
        elif not names.STATIC_SCALE.fullmatch(names.split(name)[1]):
            tensors[name] = unplaced
    return tensors


def _narrow_norms(model: torch.nn.Module) -> None:
    """In transformers 5.17, DeepSeek-V4's float32 norms hand on float32, which no 16-bit layer takes."""
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm":
            module.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))


def _warn_of_plan(plan: Plan, format: str | None) -> None:
    for pattern in sorted(plan.unused_patterns):
        _warn(f"ignore: {pattern!r} names no module")
    for reason, paths in plan.left_wide.items():
        _warn(f"{_some(paths)} will run in 16 bits, since {reason}")
    is_idle = not plan.linears and all(planned.activation is None for planned in plan.experts.values())
    if is_idle and not plan.left_wide:
        remedy = "" if format else '; pass quantize="fp8_block" or another format'
        _warn(f"no layer of this model is quantized, so none runs on fp8moe{remedy}")


def _some(modules: Collection[str]) -> str:
    distinct = sorted(set(modules))
    others = len(distinct) - _NAMES_SHOWN
    return ", ".join(distinct[:_NAMES_SHOWN]) + (f" and {others} more" if others > 0 else "")


def _warn(message: str) -> None:
    warnings.warn(f"fp8moe: {message}", stacklevel=5)
