"""A checkpoint's layers of experts, and reading one rank's share of one."""

import functools
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8moe import parallel, slicing
from fp8moe.activation import Activation
from fp8moe.checkpoint import names
from fp8moe.checkpoint.config import EXPERT_COUNT_KEYS
from fp8moe.checkpoint.errors import CheckpointError
from fp8moe.checkpoint.reader import Checkpoint, StoredModule, Weight, format_name
from fp8moe.checks import FLOAT_DTYPES, HALF_DTYPES, either
from fp8moe.formats import QTensor
from fp8moe.moe import Experts, prepare_experts
from fp8moe.quantization import quantize

_LAYOUTS = (("gate", "up", "down"), ("gate_up", "down"), ("up", "down"))
META = torch.device("meta")


@dataclass(frozen=True)
class Share:
    """The part of a layer that one rank runs."""

    experts: range
    intermediate: range
    adds_down_bias: bool = True


class StoredLayer:
    """One layer's routed experts, whether each has tensors of its own or all share 3-D ones.

    A role is gate, up or down. Gate and up are read apart even if stored together, so that each keeps its scales.
    """

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.name = name
        self.modules: dict[tuple[str, int | None], StoredModule] = {}  # by stored role and expert
        numbers = re.findall(r"(?:^|\.)(\d+)\.", name)
        self.number = int(numbers[-1]) if numbers else None
        # Whether the rows of gate_up alternate. Their values cannot show it.
        self.is_interleaved = checkpoint.model_type.startswith("gpt_oss") or (
            checkpoint.config is None and f"{name}.gate_up_proj_blocks" in checkpoint.files.shard_of
        )
        self._checkpoint = checkpoint

    @functools.cached_property
    def _stored_roles(self) -> tuple[str, ...]:
        found = {role for role, _ in self.modules}
        layout = next((layout for layout in _LAYOUTS if found == set(layout)), None)
        if layout is None:
            raise self.error(f"expected the projections gate, up and down, and only found {', '.join(sorted(found))}")
        return layout

    @property
    def roles(self) -> tuple[str, ...]:
        return ("up", "down") if self._stored_roles[0] == "up" else ("gate", "up", "down")

    @functools.cached_property
    def count(self) -> int:
        """Also checks that no expert's tensors are missing, and that none would be left out."""
        self._check_for_strays()
        fused = [module for (_, expert), module in self.modules.items() if expert is None]
        for module in fused:
            if len(module.outline.shape) != 3:
                raise module.error(f"expected one matrix for each expert, got shape {list(module.outline.shape)}")
        count = fused[0].outline.shape[0] if fused else 1 + max(expert or 0 for _, expert in self.modules)
        config = self._checkpoint.text_config
        key = next((key for key in EXPERT_COUNT_KEYS if isinstance(config.get(key), int)), None)
        stated = count if key is None else config[key]
        if count > stated or (fused and count < stated):
            raise self.error(f"it has {count} experts, and the config's {key} is {stated}")
        for module in fused:
            if module.outline.shape[0] != count:
                raise module.error(f"it has {module.outline.shape[0]} matrices, and {fused[0].name} has {count}")
        for role in self._stored_roles:
            if (role, None) not in self.modules:
                sample = next(module for (other, _), module in self.modules.items() if other == role)
                for expert in (expert for expert in range(stated) if (role, expert) not in self.modules):
                    missing = re.sub(r"(?<=experts\.)\d+", str(expert), sample.data_name)
                    where = self._checkpoint.files.describe(self._checkpoint.files.shard_of[sample.data_name])
                    raise CheckpointError(where, missing, f"the tensor is missing, of a layer of {stated} experts")
        return count

    @functools.cached_property
    def doubt(self) -> str | None:
        """Where the files could mean something else than the standard reading, and nothing in them tells."""
        fused = self.modules.get(("gate_up", None))
        weight = None if fused is None or self.is_interleaved else fused.outline
        if isinstance(weight, QTensor) and weight.format == "fp8_block":
            size, height = weight.shape[-2] // 2, weight.block[0]
            if size % height > height // 2:
                return (
                    f"gate_up_proj's scales are read as one grid over all its rows; with I = {size}, a grid for gate "
                    "and then one for up would have the same shape, and give wrong results"
                )
        return None

    def error(self, cause: object) -> CheckpointError:
        files = self._checkpoint.files
        first = next(iter(self.modules.values()))
        return CheckpointError(files.describe(files.shard_of[first.data_name]), self.name, cause)

    def module(self, role: str, expert: int) -> StoredModule:
        """The one that holds this projection of this expert."""
        stored = role if role in self._stored_roles else "gate_up"
        return self.modules.get((stored, None)) or self.modules[stored, expert]

    def sizes(self, expert: int = 0) -> tuple[int, int]:
        """H and I."""
        down = self.module("down", expert)
        shape = down.outline.shape
        if len(shape) < 2 or 0 in shape:
            raise down.error(f"expected a matrix [H, I], got shape {list(shape)}")
        return shape[-2], shape[-1]

    def whole(self) -> Share:
        return Share(range(self.count), range(self.sizes()[1]))

    def share(self, tp: tuple[int, int], ep: tuple[int, int], format: str | None) -> Share:
        """`format` is what 16-bit projections will be quantized to."""
        if ep[1] > self.count:
            raise ValueError(f"size of ep: expected at most the layer's {self.count} experts, got {ep[1]}")
        experts = parallel.even_share(self.count, *ep)
        if refusal := self.refusal(experts, format):
            raise refusal
        *first, down = (_quantized(self.module(role, experts[0]).outline, format, META) for role in self.roles)
        return Share(experts, parallel.intermediate_share(first, down, *tp), tp[0] == 0)

    def refusal(self, experts: range, format: str | None) -> CheckpointError | None:
        """Why the kernels cannot run these experts, if their formats are a reason. Wrong shapes raise."""
        hidden, size = self.sizes(experts[0])
        refusal = None
        for role in self._stored_roles:
            shape = (hidden, size) if role == "down" else (2 * size if role == "gate_up" else size, hidden)
            seen: dict[tuple[str, torch.dtype], StoredModule] = {}
            for module in dict.fromkeys(self.module(role, expert) for expert in experts):
                weight = module.outline
                if tuple(weight.shape[(role, None) in self.modules :]) != shape:
                    raise module.error(f"expected {list(shape)} to match the other experts, got {list(weight.shape)}")
                if isinstance(weight, Tensor) and format is None:
                    cause = f'it is {format_name(weight)}, not quantized; pass quantize="fp8_block" or another format'
                    refusal = refusal or module.error(cause)
                    continue
                try:
                    weight = _quantized(weight, format, META)
                except ValueError as error:
                    raise module.error(f"it cannot be quantized to {format}: {error}") from None
                if role != "gate_up" and weight.has_scale_per_half:
                    raise module.error("it has two scales for each expert, which only suits gate_up")
                seen.setdefault((format_name(weight), weight.scale.dtype), module)
            if len(seen) > 1:
                kinds = (f"{module.name} is {name} with {dtype} scales" for (name, dtype), module in seen.items())
                refusal = refusal or self.error(f"its experts must share a format, but {' and '.join(kinds)}")
        return refusal

    def matrices(self, role: str, share: Share, *, outlines: bool = False) -> Iterator[Weight]:
        """Each expert's slice of a projection, as a view of the file or as meta tensors."""
        if self.doubt and not outlines:
            warnings.warn(f"fp8moe: {self._checkpoint.files.name}: {self.doubt}", stacklevel=1)
        for expert in share.experts:
            module = self.module(role, expert)
            weight = module.outline if outlines else module.view(half=int(role == "up"))
            if len(weight.shape) == 3:  # the expert's axis stays for now, since [E, 2] scales need it
                weight = weight[expert][None] if isinstance(weight, Tensor) else weight.stack_of_one((expert,))
            try:
                weight = _take(weight, self._span(role, share), along_rows=role != "down")
            except ValueError as error:
                raise module.error(error) from None
            if len(weight.shape) == 3:
                weight = weight[0] if isinstance(weight, Tensor) else weight.map(lambda part: part[0])
            yield weight

    def biases(self, share: Share, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """Those of w13 and w2."""
        *first, down = (self._bias(role, share) for role in self.roles)
        present = [bias for bias in first if bias is not None]
        if 0 < len(present) < len(first):
            raise self.error("only one of gate and up has a bias")
        w13_bias = torch.cat(present, 1).to(device) if present else None
        return w13_bias, down.to(device) if down is not None and share.adds_down_bias else None

    def stacked(self, role: str, share: Share, format: str | None, device: torch.device) -> QTensor:
        matrices = self.matrices(role, share, outlines=device == META)
        return slicing.stack((_quantized(matrix, format, device) for matrix in matrices), len(share.experts), device)

    def check_activation(self, activation: Activation) -> None:
        if activation.gated != ("gate" in self.roles):
            has = "has no gate projection" if activation.gated else "has a gate projection"
            raise self.error(f"it {has}, which does not fit the activation {activation.kind}")

    def prepare(
        self, share: Share, format: str | None, device: torch.device, activation: Activation, options: dict[str, Any]
    ) -> Experts:
        self.check_activation(activation)
        *w13, w2 = (self.stacked(role, share, format, device) for role in self.roles)
        w13_bias, w2_bias = self.biases(share, device)
        try:
            return prepare_experts(w13, w2, activation=activation, w13_bias=w13_bias, w2_bias=w2_bias, **options)
        except ValueError as error:
            first = share.experts[0]
            raise self.error(f"{error}, counting from expert {first}" if first else error) from None

    def _check_for_strays(self) -> None:
        for name, module in self._checkpoint.modules.items():
            is_inside = name.startswith(f"{self.name}.")
            if is_inside and not (names.projection(name) or names.is_router(name) or names.matches(name, "shared*")):
                raise module.error("it is part of an expert and none of its projections, so it would be left out")
        for (role, expert), module in self.modules.items():
            if expert is not None and (role, None) in self.modules:
                raise module.error(f"{self.modules[role, None].name} holds it too, so it is unclear which is meant")

    def _span(self, role: str, share: Share) -> range:
        """The stored rows, or for down the columns, that hold a share of I."""
        if role in self._stored_roles:
            return share.intermediate
        is_up = role == "up"
        if self.is_interleaved:
            return range(2 * share.intermediate.start + is_up, 2 * share.intermediate.stop, 2)
        return parallel.shifted(share.intermediate, is_up * self.sizes(share.experts[0])[1])

    def _bias(self, role: str, share: Share) -> Tensor | None:
        modules = [self.module(role, expert) for expert in share.experts]
        if not any("bias" in module.parts for module in modules):
            return None
        span, rows = self._span(role, share), []
        for expert, module in zip(share.experts, modules, strict=True):
            if "bias" not in module.parts:
                raise module.error("its bias is missing, and other experts have one")
            bias, expected = self._checkpoint.files.view(module.parts["bias"]), module.outline.shape[:-1]
            if bias.shape != expected or bias.dtype not in FLOAT_DTYPES:
                cause = f"expected floats of shape {list(expected)}, got {bias.dtype} {list(bias.shape)}"
                raise self._checkpoint.files.error(module.parts["bias"], cause)
            bias = bias[expert] if bias.dim() == 2 else bias
            rows.append((bias if role == "down" else bias[span.start : span.stop : span.step]).clone())
        return torch.stack(rows)


def find_layers(checkpoint: Checkpoint) -> dict[str, StoredLayer]:
    layers: dict[str, StoredLayer] = {}
    for module in checkpoint.modules.values():
        if place := names.projection(module.name):
            if place.layer not in layers:
                layers[place.layer] = StoredLayer(checkpoint, place.layer)
            other = layers[place.layer].modules.setdefault((place.role, place.expert), module)
            if other is not module:
                raise module.error(f"{other.name} is the same projection, so it is unclear which is meant")
    return dict(sorted(layers.items(), key=lambda item: (item[1].number or 0, item[0])))


def find_layer(checkpoint: Checkpoint, layer: int | str) -> StoredLayer:
    """By its number in the model, or by its name."""
    layers = find_layers(checkpoint).values()
    if isinstance(layer, str):
        found = [each for each in layers if f"{each.name}.".startswith(f"{layer}.")]
    else:  # the layers that predict further tokens are numbered apart
        found = [each for each in layers if each.number == layer and not names.matches(each.name, "mtp*")]
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"layer {layer!r} could be {either(each.name for each in found)}; pass one of these names"
    elif layers:
        numbers = either(dict.fromkeys(each.name if each.number is None else each.number for each in layers))
        cause = f"layer {layer!r} has no routed experts; expected {numbers}"
    else:
        cause = "it has no routed experts under any name that fp8moe knows"
    raise CheckpointError(checkpoint.files.name, cause)


def _take(weight: Weight, span: range, along_rows: bool) -> Weight:
    if isinstance(weight, QTensor):
        return slicing.take_rows(weight, span) if along_rows else slicing.take_columns(weight, span)
    index = slice(span.start, span.stop, span.step)
    return weight[..., index, :] if along_rows else weight[..., index]


def _quantized(weight: Weight, format: str | None, device: torch.device) -> QTensor:
    if isinstance(weight, QTensor):  # widened, so that it stacks with experts that are quantized here
        return replace(weight, scale=weight.scale.float()) if weight.scale.dtype in HALF_DTYPES else weight
    assert format is not None  # or there was a refusal
    return quantize(weight.to(device), format)
