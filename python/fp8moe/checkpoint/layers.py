"""A checkpoint's layers of experts, and reading one rank's share of one."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fp8moe.api import sharding
from fp8moe.api.moe import Experts, prepare_experts
from fp8moe.checkpoint import formula, names
from fp8moe.checkpoint.files import CheckpointError
from fp8moe.checkpoint.int4.matrices import without_idle_zero_points
from fp8moe.checkpoint.reader import Checkpoint, StoredModule, Weight, format_name, is_part_of_a_linear_layer
from fp8moe.formats import QTensor, slicing
from fp8moe.formats.quantization import quantize
from fp8moe.runtime.checks import FLOAT_DTYPES, HALF_DTYPES, either
from fp8moe.spec.activation import Activation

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
        self.strays: list[str] = []  # tensors among the experts that are no part of a projection
        numbered = re.fullmatch(r"(.*\.|)(\d+)\..*", name)
        self.number = int(numbered[2]) if numbered else None
        # Layers that predict further tokens may be numbered apart, and so have no place in the config's lists.
        self.place = None if numbered is None or names.is_draft(numbered[1]) else self.number
        self._checkpoint = checkpoint

    @functools.cached_property
    def _stored_roles(self) -> tuple[str, ...]:
        found = {role for role, _ in self.modules}
        layout = next((layout for layout in _LAYOUTS if found == set(layout)), None)
        if layout is None:
            cause = f"expected the projections gate, up and down, and only found {', '.join(sorted(found))}"
            raise self.error(f"{cause}; some are missing, or in a layout that fp8moe does not know")
        return layout

    @property
    def roles(self) -> tuple[str, ...]:
        return ("up", "down") if self._stored_roles[0] == "up" else ("gate", "up", "down")

    @functools.cached_property
    def count(self) -> int:
        """Also checks that no expert's tensors are missing, and that none would be left out."""
        self._check_for_strays()
        by_role = {role: self._matrices_of(role) for role in self._stored_roles}
        key = self._checkpoint.expert_count_key
        count: int = self._checkpoint.text_config[key] if key else max(by_role.values())
        if ("down", None) in self.modules and not key:
            count = by_role["down"]
        # transformers 5.17 saves a gate and an up projection for LongCat's identity experts too, and never uses them.
        spares = formula.identity_experts(self._checkpoint)
        for role, found in by_role.items():
            module = self.modules.get((role, None))
            if found != count and (module or found > count) and (role == "down" or found != count + spares):
                if key:
                    raise self.error(f"it has {found} experts, and the config's {key} is {count}")
                raise self.module(role, found - 1).error(
                    f"it has {found} matrices, and {self.module('down', 0).name} has {count}"
                )
            if module is None:
                self._check_each_expert_has(role, count)
        return count

    def activation(self) -> Activation:
        """The config's."""
        checkpoint = self._checkpoint
        is_gpt_oss = any(each.role in ("gate", "gate_up") and each.has_gpt_oss_layout for each in self.modules.values())
        is_named = checkpoint.text_config.get("model_type") and "gate_up_proj" in checkpoint.family.interleaves
        if is_gpt_oss and checkpoint.config is not None and not is_named:
            raise checkpoint.config_error(
                f"{self.name} has gpt-oss's layout, whose activation no config names, and model_type does not say "
                "gpt_oss; set it, or pass activation= to load_experts"
            )
        return formula.activation_of(checkpoint, self.place)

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
        experts = sharding.even_share(self.count, *ep)
        if refusal := self.refusal(experts, format):
            raise refusal
        *first, down = (_quantized(self._read(role, experts[0], True)[0], format, META) for role in self.roles)
        return Share(experts, sharding.intermediate_share(first, down, *tp), tp[0] == 0)

    def refusal(self, experts: range, format: str | None) -> CheckpointError | None:
        """Why the kernels cannot run these experts, if their formats are a reason. Wrong shapes raise."""
        hidden, size = self.sizes(experts[0])
        refusal = None
        for role in self._stored_roles:
            shape = (hidden, size) if role == "down" else (2 * size if role == "gate_up" else size, hidden)
            seen: dict[tuple[str, torch.dtype], StoredModule] = {}
            for module in dict.fromkeys(self.module(role, expert) for expert in experts):
                weight = module.outline
                if role == "gate_up" and module.is_interleaved is None:
                    raise module.error("neither its writer nor the model_type shows if its gate and up rows alternate")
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

    def matrices(self, role: str, share: Share, device: torch.device | None = None) -> Iterator[Weight]:
        """Each expert's slice of a projection, as a view of the file, unless `device` is meta or unpacks INT4."""
        outlines = device == META
        for expert in share.experts:
            module = self.module(role, expert)
            weight, is_joined = self._read(role, expert, outlines or bool(module.int4))
            span = self._span(role, share, module.is_interleaved) if is_joined else share.intermediate
            if module.int4 and not outlines:
                rows, columns = (None, span) if role == "down" else (span, None)
                yield module.int4.read(expert, rows, columns, device)
                continue
            if len(weight.shape) == 3:  # the expert's axis stays for now, since [E, 2] scales need it
                weight = weight[expert][None] if isinstance(weight, Tensor) else weight.stack_of_one((expert,))
            try:
                weight = _take(weight, span, along_rows=role != "down")
            except ValueError as error:
                raise module.error(error) from None
            if len(weight.shape) == 3:
                weight = weight[0] if isinstance(weight, Tensor) else weight.map(lambda part: part[0])
            yield weight

    def check_biases(self) -> None:
        self.biases(self.whole(), META)

    def biases(self, share: Share, device: torch.device) -> tuple[Tensor | None, Tensor | None]:
        """Those of w13 and w2."""
        *first, down = (self._bias(role, share, device) for role in self.roles)
        present = [bias for bias in first if bias is not None]
        if 0 < len(present) < len(first):
            raise self.error("only one of gate and up has a bias")
        may_be_idle = device != META and self.module("down", share.experts[0]).may_have_idle_bias
        if may_be_idle and not any(bias is not None and bias.any() for bias in (*present, down)):
            return None, None
        w13_bias = torch.cat(present, 1).to(device) if present else None
        return w13_bias, down.to(device) if down is not None and share.adds_down_bias else None

    def stacked(self, role: str, share: Share, format: str | None, device: torch.device) -> QTensor:
        matrices = self.matrices(role, share, device)
        return slicing.stack((_quantized(matrix, format, device) for matrix in matrices), len(share.experts), device)

    def check_activation(self, activation: Activation) -> None:
        if activation.gated != ("gate" in self.roles):
            has = "has no gate projection" if activation.gated else "has a gate projection"
            raise self.error(f"it {has}, which does not fit the activation {activation.kind}")

    def prepare(
        self, share: Share, format: str | None, device: torch.device, activation: Activation, options: dict[str, Any]
    ) -> Experts:
        self.check_activation(activation)
        *w13, w2 = without_idle_zero_points([self.stacked(role, share, format, device) for role in self.roles])
        w13_bias, w2_bias = self.biases(share, device)
        options = self._checkpoint.options_for([*w13, w2], options)
        try:
            experts = prepare_experts(w13, w2, activation=activation, w13_bias=w13_bias, w2_bias=w2_bias, **options)
        except ValueError as error:
            first = share.experts[0]
            raise self.error(f"{error}, counting from expert {first}" if first else error) from None
        experts.weight_on_input = formula.weighs_input(self._checkpoint)
        if share.adds_down_bias and 0 in share.experts:  # on one rank, so that they count once
            experts.identity_ids = range(self.count, self.count + formula.identity_experts(self._checkpoint))
        return experts

    def _read(self, role: str, expert: int, outline: bool) -> tuple[Weight, bool]:
        """The stored weight that holds a projection, and whether it holds both gate and up."""
        module, half = self.module(role, expert), int(role == "up")
        if role not in self._stored_roles and module.is_regridded:
            return module.half_with_own_grid(half, outline=outline), False
        return module.outline if outline else module.view(half), role not in self._stored_roles

    def _matrices_of(self, role: str) -> int:
        module = self.modules.get((role, None))
        if module is None:
            return 1 + max(expert or 0 for other, expert in self.modules if other == role)
        if len(module.outline.shape) != 3:
            raise module.error(f"expected one matrix for each expert, got shape {list(module.outline.shape)}")
        return module.outline.shape[0]

    def _check_each_expert_has(self, role: str, count: int) -> None:
        files = self._checkpoint.files
        sample = next(module for (other, _), module in self.modules.items() if other == role)
        for expert in (expert for expert in range(count) if (role, expert) not in self.modules):
            missing = re.sub(r"(?<=experts\.)\d+", str(expert), sample.data_name)
            where = files.describe(files.shard_of[sample.data_name])
            raise CheckpointError(where, missing, f"the tensor is missing, of a layer of {count} experts")

    def _check_for_strays(self) -> None:
        files = self._checkpoint.files
        for tensor in self.strays:
            if files.outline(tensor).numel():
                raise files.error(
                    tensor, "it is part of an expert and none of its projections, so it would be left out"
                )
        for (role, expert), module in self.modules.items():
            if expert is not None and (role, None) in self.modules:
                raise module.error(f"{self.modules[role, None].name} holds it too, so it is unclear which is meant")

    def _span(self, role: str, share: Share, is_interleaved: bool | None) -> range:
        """The rows of a gate_up that hold a share of the gate, or of the up projection."""
        is_up = role == "up"
        if is_interleaved:
            return range(2 * share.intermediate.start + is_up, 2 * share.intermediate.stop, 2)
        return sharding.shifted(share.intermediate, is_up * self.sizes(share.experts[0])[1])

    def _bias(self, role: str, share: Share, device: torch.device) -> Tensor | None:
        modules = [self.module(role, expert) for expert in share.experts]
        if not any("bias" in module.parts for module in modules):
            return None
        files, rows = self._checkpoint.files, []
        for expert, module in zip(share.experts, modules, strict=True):
            if "bias" not in module.parts:
                raise module.error("its bias is missing, and other experts have one")
            bias, expected = (
                (files.outline if device == META else files.view)(module.parts["bias"]),
                module.outline.shape[:-1],
            )
            if bias.shape != expected or bias.dtype not in FLOAT_DTYPES:
                cause = f"expected floats of shape {list(expected)}, got {bias.dtype} {list(bias.shape)}"
                raise files.error(module.parts["bias"], cause)
            bias, span = bias[expert] if bias.dim() == 2 else bias, share.intermediate
            if role not in self._stored_roles:
                span = self._span(role, share, module.is_bias_interleaved)
            rows.append((bias if role == "down" else bias[span.start : span.stop : span.step]).clone())
        return torch.stack(rows)


def find_layers(checkpoint: Checkpoint) -> dict[str, StoredLayer]:
    layers: dict[str, StoredLayer] = {}
    for module in checkpoint.modules.values():
        if place := module.projection:
            if place.layer not in layers:
                layers[place.layer] = StoredLayer(checkpoint, place.layer)
            other = layers[place.layer].modules.setdefault((place.role, place.expert), module)
            if other is not module:
                raise module.error(f"{other.name} is the same projection, so it is unclear which is meant")
    for tensor in checkpoint.files.shard_of:
        start, experts, _ = tensor.partition("experts.")
        if experts and (layer := layers.get(f"{start}experts")) and _is_stray(checkpoint, tensor, layer):
            layer.strays.append(tensor)
    return dict(sorted(layers.items(), key=lambda item: (item[1].number or 0, item[0])))


def check_for_experts(checkpoint: Checkpoint) -> None:
    """For a checkpoint with no layers that we know. It is fine if the model is dense."""
    files, key = checkpoint.files, checkpoint.expert_count_key
    for tensor in files.shard_of:
        if names.is_among_experts(names.split(tensor)[0]) and files.outline(tensor).dim() > 1:
            raise files.error(tensor, "it seems to hold experts, in a layout that fp8moe does not know")
    if key and checkpoint.text_config[key] > 1 and any(files.outline(name).dim() == 3 for name in files.shard_of):
        raise checkpoint.config_error(f"{key} counts experts, and none is under a name that fp8moe knows")


def find_layer(checkpoint: Checkpoint, layer: int | str) -> StoredLayer:
    """By its number in the model, or by its name."""
    layers = find_layers(checkpoint).values()
    if isinstance(layer, str):
        found = [each for each in layers if f"{each.name}.".startswith(f"{layer}.")]
    else:
        found = [each for each in layers if each.number == layer and not names.is_draft(each.name)]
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


def _is_stray(checkpoint: Checkpoint, tensor: str, layer: StoredLayer) -> bool:
    name, suffix = names.split(tensor)
    if name in checkpoint.modules and checkpoint.modules[name].projection:
        return not is_part_of_a_linear_layer(suffix)
    if names.is_static_scale(tensor):  # w4afp8 has them under w1, w2 and w3, whatever the weights' names
        return False
    inside = tensor.removeprefix(f"{layer.name}.")
    return not (names.is_router(inside) or names.is_shared_expert(inside) or names.ROUTING_TABLE.fullmatch(suffix))


def _take(weight: Weight, span: range, along_rows: bool) -> Weight:
    if isinstance(weight, QTensor):
        return slicing.take_rows(weight, span) if along_rows else slicing.take_columns(weight, span)
    index = slice(span.start, span.stop, span.step)
    return weight[..., index, :] if along_rows else weight[..., index]


def _quantized(weight: Weight, format: str | None, device: torch.device) -> QTensor:
    if isinstance(weight, QTensor):
        # Widened, so that it stacks with experts that are quantized here. INT4 has too many scales for that.
        widens = weight.scale.dtype in HALF_DTYPES and weight.format != "int4"
        return replace(weight, scale=weight.scale.float()) if widens else weight
    assert format is not None  # or there was a refusal
    return quantize(weight.to(device), format)
