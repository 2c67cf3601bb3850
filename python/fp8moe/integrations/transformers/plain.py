"""The tensors that transformers loads itself: all that a plan does not keep, dequantized where need be."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import Concatenate

from fp8moe.checkpoint import names
from fp8moe.checkpoint.files import CheckpointError
from fp8moe.checkpoint.reader import StoredModule, widen
from fp8moe.integrations.transformers.architecture import Destination, missing_error
from fp8moe.integrations.transformers.plan import Plan, plain_name


class _Source(NamedTuple):
    destination: Destination
    module: StoredModule | None = None  # None for a tensor that is loaded as it is


class PlainTensors:
    """Making one reads only headers, and raises unless the checkpoint has what the model needs."""

    def __init__(self, plan: Plan) -> None:
        checkpoint, architecture = plan.checkpoint, plan.architecture
        self._plan, self._files, self._architecture = plan, checkpoint.files, architecture
        self._sources: dict[str, _Source] = {}  # by name in a 16-bit checkpoint
        self._unplaced: list[str] = []

        kept = {piece.name: piece.weight_tensors for pieces in plan.linears.values() for piece in pieces}
        for planned in plan.experts.values():
            kept |= {module.name: [*module.parts.values()] for module in planned.stored.modules.values()}
        done = {tensor for tensors in kept.values() for tensor in tensors} | {*plan.idle_biases}
        for module in checkpoint.modules.values():
            if module.name in kept:
                continue
            if (destination := architecture.destination(name := plain_name(module))) is None:
                self._unplaced.append(name)
                done.update(tensor for suffix, tensor in module.parts.items() if suffix != "bias")
            else:
                self._sources[name] = _Source(destination, module)
                done.update(module.weight_tensors)
        for name in checkpoint.files.shard_of:
            if name in done:
                continue
            if (destination := architecture.destination(name)) is not None:
                checkpoint.check_stray(name)
                self._sources[name] = _Source(destination)
            elif not names.is_static_scale(name) and self._files.outline(name).numel():
                self._unplaced.append(name)
        self._check_needs()
        self._check_unplaced()

    def read(self) -> dict[str, Tensor]:
        """With a placeholder for each weight that the plan keeps.

        It has the right shape and takes no memory, so transformers neither allocates nor initialises the weight.
        """
        for name in self._plan.idle_biases:
            if self._files.view(name).any():
                raise self._no_place(name)
        # transformers reports these by name, unless the model expects them, as it does a draft model's layers.
        tensors = dict.fromkeys(self._unplaced, torch.empty(0))
        for name, (_, module) in self._sources.items():
            if module is None:
                tensors[name] = self._files.view(name).clone()
                continue
            # float32 for a router, whose model may want more than 16 bits.
            values = widen(module.view(), torch.float32 if names.is_router(module.name) else self._architecture.dtype)
            tensors[name] = values.mT if module.is_transposed else values
        tensors = {self._architecture.renamed(name): tensor for name, tensor in tensors.items()}
        for name in self._kept_parameters():
            like = self._architecture.parameters[name]
            tensors[name] = torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)
        return tensors

    def float32_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Those that are stored so, and are loaded unchanged but for their dtype. By parameter."""
        for name, (destination, module) in self._sources.items():
            if module is None and not destination.operations and self._files.outline(name).dtype == torch.float32:
                yield destination.parameter, self._files.view(name)

    def _kept_parameters(self) -> list[str]:
        skeleton = self._architecture.skeleton
        experts = [
            f"{path}.{name}" for path in self._plan.experts for name in skeleton.get_submodule(path).state_dict()
        ]
        return [*(f"{path}.weight" for path in self._plan.linears), *experts]

    def _check_needs(self) -> None:
        architecture, filled = self._architecture, [Destination(name) for name in self._kept_parameters()]
        joined: collections.Counter[str] = collections.Counter()  # the values of each parameter that comes in pieces
        for name, (destination, module) in self._sources.items():
            filled.append(destination)
            shape = list((self._files.outline(name) if module is None else module.outline).shape)
            if module is not None and module.is_transposed:
                shape[-2:] = shape[:-3:-1]
            expected = list(architecture.parameters[destination.parameter].shape)
            if shape != expected and not destination.operations:
                raise self.mismatch(destination.parameter, expected, shape)
            if destination.operations and all(isinstance(step, Concatenate) for step in destination.operations):
                joined[destination.parameter] += math.prod(shape)
        for name, count in joined.items():
            if count != (needed := architecture.parameters[name].numel()):
                cause = f"the config gives it {needed} values, and its pieces have {count}"
                raise CheckpointError(self._files.name, name, cause)
        if missing := architecture.missing(filled):
            raise missing_error(self._files, missing)

    def _check_unplaced(self) -> None:
        """A bias, a norm or an adapter of a module that runs is part of its function, unlike a draft model's layers."""
        architecture = self._architecture
        linears = (piece.name for pieces in self._plan.linears.values() for piece in pieces)
        running = {*linears, *(module.name for _, module in self._sources.values() if module)}
        parents = {module.rpartition(".")[0] for module in running}
        for name in self._unplaced:
            module, suffix = names.split(name)
            parent, _, leaf = module.rpartition(".")
            is_part = (module in running and "bias" in suffix) or (parent in running and "lora" in leaf)
            is_norm = parent in parents and "norm" in leaf and any(part.isdigit() for part in parent.split("."))
            scales_an_activation = parent in parents and suffix == "scales"  # AWQ's
            if (is_part or is_norm or scales_an_activation) and not architecture.is_spare(name):
                raise self._no_place(name)

    def _no_place(self, tensor: str) -> CheckpointError:
        cause = f"the config's {self._architecture.model_class.__name__} has no place for it, and would run without it"
        return CheckpointError(self._files.name, tensor, cause)

    def mismatch(self, parameter: str, expected: list[int], stored: list[int]) -> CheckpointError:
        return CheckpointError(self._files.name, parameter, f"the config makes it {expected}, and it is {stored}")
