"""Decides, for each of a checkpoint's tensors, whether fp8moe runs it or transformers does. It reads no weights."""

import collections
from dataclasses import dataclass
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

from fp8moe.activation import Activation
from fp8moe.checkpoint import names
from fp8moe.checkpoint.layers import StoredLayer, find_layers
from fp8moe.checkpoint.reader import Checkpoint, StoredModule
from fp8moe.formats import GROUP
from fp8moe.integrations.transformers import experts
from fp8moe.integrations.transformers.architecture import Architecture, Destination

# What transformers does to bring experts into its own layout. StoredLayer has no need of them.
_REARRANGING = (MergeModulelist, Concatenate, Transpose)


@dataclass(frozen=True)
class PlannedExperts:
    stored: StoredLayer
    activation: Activation | None  # None leaves them to transformers' module, in 16 bits


class Plan:
    """The keys of `experts` and `linears` are modules of the model. Every other tensor goes to transformers."""

    def __init__(
        self, checkpoint: Checkpoint, architecture: Architecture, format: str | None, ignore: tuple[str, ...]
    ) -> None:
        self.experts: dict[str, PlannedExperts] = {}
        self.linears: dict[str, list[StoredModule]] = {}  # the pieces to join along N
        self.left_wide: dict[str, list[str]] = collections.defaultdict(list)  # by reason, against the user's wish
        tied = [name.rpartition(".")[0] for name in architecture.skeleton.all_tied_weights_keys]  # in no file
        self.unused_patterns = {each for each in ignore if not any(names.matches(name, each) for name in tied)}
        self._architecture, self._format, self._ignore = architecture, format, ignore

        for layer in find_layers(checkpoint).values():
            self._plan_experts(layer)
        taken = {module.name for planned in self.experts.values() for module in planned.stored.modules.values()}
        by_parameter: dict[str, list[tuple[Destination, StoredModule]]] = collections.defaultdict(list)
        for module in checkpoint.modules.values():
            if module.name not in taken and (destination := architecture.destination(plain_name(module))):
                by_parameter[destination.parameter].append((destination, module))
        for sources in by_parameter.values():
            sources.sort(key=lambda source: source[0].position)
            self._plan_matrix(sources[0][0], [module for _, module in sources])

    def _is_ignored(self, *modules: str) -> bool:
        used = {pattern for pattern in self._ignore if any(names.matches(module, pattern) for module in modules)}
        self.unused_patterns -= used
        return bool(used)

    def _plan_experts(self, layer: StoredLayer) -> None:
        architecture = self._architecture
        destination = architecture.destination(f"{layer.name}.down_proj")
        if destination is None or architecture.is_tied(destination.parameter):
            return
        path, module = destination.module, architecture.skeleton.get_submodule(destination.module)
        samples = {role: stored for (role, _), stored in layer.modules.items()}.values()
        routes = [architecture.destination(plain_name(sample)) for sample in samples]
        is_plain = all(isinstance(step, _REARRANGING) for route in routes if route for step in route.operations)
        if not (is_plain and experts.is_experts(module) and experts.has_only_projections(module)):
            return

        layer.is_interleaved = experts.is_interleaved(module)
        refusal = layer.refusal(range(layer.count), self._format)
        _check_experts(layer, module)
        activation = None
        is_wanted = self._format is not None or any(stored.is_quantized for stored in layer.modules.values())
        if not self._is_ignored(path, *(stored.name for stored in layer.modules.values())) and is_wanted:
            activation = None if refusal else experts.activation_of(module)
            if refusal:
                self.left_wide["their formats are mixed (quantize= converts what is stored in 16 bits)"].append(path)
            elif activation is None:
                self.left_wide["no kernel computes their activation"].append(path)
        self.experts[path] = PlannedExperts(layer, activation)

    def _plan_matrix(self, destination: Destination, pieces: list[StoredModule]) -> None:
        architecture, path = self._architecture, destination.module
        module = architecture.skeleton.get_submodule(path)
        all_names = [path, *(piece.name for piece in pieces)]
        is_quantized = [piece.is_quantized for piece in pieces]
        if self._is_ignored(*all_names) or any(map(names.is_router, all_names)):
            return
        if isinstance(module, torch.nn.Embedding):
            return
        if not all(is_quantized):
            is_weight = isinstance(module, torch.nn.Linear) or "expert" in type(module).__name__.lower()
            is_worth = is_weight and all(map(names.is_worth_quantizing, all_names))
            if self._format is None or not is_worth or architecture.prefers_wide(path):
                if any(is_quantized):
                    self.left_wide["they join quantized and 16-bit tensors"].append(path)
                return

        if reason := _why_not_linear(module, destination) or architecture.why_weight_is_needed(path):
            self.left_wide[reason].append(path)
            return
        shape = [sum(piece.outline.shape[0] for piece in pieces), *pieces[0].outline.shape[1:]]
        if shape != [module.out_features, module.in_features]:
            raise pieces[0].error(f"the config makes {path} {list(module.weight.shape)}, and its weight is {shape}")
        self.linears[path] = pieces


def plain_name(module: StoredModule) -> str:
    """The name of the module's weight in a 16-bit checkpoint."""
    return f"{module.name}.weight" if module.data_name.startswith(f"{module.name}.") else module.name


def is_grouped(module: Any) -> bool:
    """Only if its groups all meet a grid of scale blocks in the same way."""
    if not type(module).__name__.endswith("GroupedLinear") or module.bias is not None:
        return False
    height = module.out_features // module.n_groups
    return bool(height % GROUP == 0 or GROUP % height == 0)


def _why_not_linear(module: Any, destination: Destination) -> str | None:
    if type(module) is not torch.nn.Linear and not is_grouped(module):
        return f"fp8moe cannot stand in for {type(module).__name__} with these tensors"
    if not all(isinstance(step, Concatenate) and step.dim == 0 for step in destination.operations):
        return "transformers rearranges their weights"
    return None


def _check_experts(layer: StoredLayer, module: Any) -> None:
    count, hidden, size = module.down_proj.shape
    expected = (count, size, hidden) if experts.is_transposed(module) else (count, hidden, size)
    if (stored := (layer.count, *layer.sizes())) != expected:
        raise layer.error(f"the config makes E, H and I {list(expected)}, and the tensors have {list(stored)}")
    if ("gate" in layer.roles) != (experts.first_projection(module) == "gate_up_proj"):
        raise layer.error(f"its projections are {', '.join(layer.roles)}, which are not those of the config's model")
    has_bias = getattr(module, "down_proj_bias", None) is not None
    for stored_module in layer.modules.values():
        if ("bias" in stored_module.parts) != has_bias:
            raise stored_module.error("its bias is missing" if has_bias else "it has a bias, and the model has none")
