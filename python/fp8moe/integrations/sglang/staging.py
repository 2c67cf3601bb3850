"""A rank's share of a layer's experts as the checkpoint stores them, from its first tensor to its packing.

SGLang's own parameters exist only for the formats, sizes and GPUs that its kernels take, so these replace them. SGLang
still says which expert a tensor belongs to.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8moe.formats import QTensor
from fp8moe.integrations.serving.parameters import RowOrder, read_experts, read_w13_bias
from fp8moe.integrations.serving.shards import Shard
from fp8moe.integrations.sglang.schemes import BIAS, DUMMY_EXPONENT, Scheme, Stored


class _Slot(NamedTuple):
    prefix: str
    stored: Stored

    @property
    def name(self) -> str:
        return self.prefix + self.stored.suffix


class Staging:
    """Models may load from several threads. `on_complete` is called in the one that delivers the last tensor."""

    def __init__(self, layer: Any, scheme: Scheme, size: int, order: RowOrder, on_complete: Callable[[], None]) -> None:
        self._layer, self._scheme, self._order, self._on_complete = layer, scheme, order, on_complete
        cut = Shard.of_equal_room if scheme.is_cut_by_model else Shard.along_blocks
        self._shard = cut(size, scheme.unit, layer.moe_tp_rank, layer.moe_tp_size)
        self._device, self._lock = torch.empty(0).device, threading.Lock()
        tensors = (*scheme.tensors, *([BIAS] if layer.with_bias else []))
        self._slots = [_Slot(prefix, stored) for prefix in ("w13_", "w2_") for stored in tensors]
        self._parameters = {self._register(name): slot for slot in self._slots for name in _names_of(slot)}
        for name in (prefix + suffix for prefix in ("w13_", "w2_") for suffix in scheme.unused):
            self._register(name).data = torch.ones(layer.num_local_experts)
        layer._weight_loader_impl = self._load_matrix
        self._held: torch.nn.Module | None = None
        self._missing: set[tuple[_Slot, int, int]] = set()  # with each expert and projection
        self._hold()

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def check_complete(self, *, but_for_scales: bool = False) -> None:
        missing = [key for key in self._missing if not (but_for_scales and key[0].stored.is_scale)]
        if missing:
            name, expert = min((slot.name, expert) for slot, expert, _ in missing)
            others = f", nor {len(missing) - 1} more of the layer's tensors" if len(missing) > 1 else ""
            raise ValueError(f"nothing has loaded {name} of its expert {expert}{others}")

    def fill_with_dummies(self) -> None:
        for slot in self._slots:
            if slot.stored.is_scale:
                slot.stored.fill_scale(self._tensor(slot), DUMMY_EXPONENT)
        self._missing.clear()

    def read(self) -> tuple[list[QTensor], QTensor, dict[str, Any]]:
        """w13, w2 and the biases."""
        held, allocated, width = self._hold(), self._shard.allocated, self._shard.width
        w13, w2 = read_experts(held, self._scheme.storage, self._order, allocated, width)
        if not self._layer.with_bias:
            return w13, w2, {}
        w13_bias, w2_bias = (self._tensor(_Slot(prefix, BIAS))[..., 0] for prefix in ("w13_", "w2_"))
        return w13, w2, {"w13_bias": read_w13_bias(w13_bias, self._order, width), "w2_bias": w2_bias}

    def release(self) -> None:
        """The parameters stay, with no values, since an update finds its loaders by their names."""
        self._held = None
        for parameter in self._parameters:
            parameter.data = parameter.new_empty(0)

    def _register(self, name: str) -> torch.nn.Parameter:
        parameter = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        vars(parameter)["weight_loader"] = self._load
        self._layer.register_parameter(name, parameter)
        return parameter

    def _hold(self) -> torch.nn.Module:
        with self._lock:
            if self._held is None:
                held, experts = torch.nn.Module(), range(self._layer.num_local_experts)
                for slot in self._slots:
                    tensor = slot.stored.allocate(self._shape(slot), self._layer.params_dtype, self._device)
                    setattr(held, slot.name, tensor)
                for parameter, slot in self._parameters.items():
                    parameter.data = getattr(held, slot.name)
                self._missing = {(s, e, part) for s in self._slots for e in experts for part in range(self._parts(s))}
                self._held = held
            return self._held

    def _tensor(self, slot: _Slot) -> Tensor:
        tensor: Tensor = getattr(self._hold(), slot.name)
        return tensor

    def _parts(self, slot: _Slot) -> int:
        return self._order.parts if slot.prefix == "w13_" else 1

    def _matrix_shape(self, slot: _Slot, channels: int) -> tuple[int, ...]:
        hidden = self._layer.hidden_size
        return slot.stored.shape(channels, hidden) if slot.prefix == "w13_" else slot.stored.shape(hidden, channels)

    def _shape(self, slot: _Slot) -> tuple[int, ...]:
        parts, experts = self._parts(slot), self._layer.num_local_experts
        if slot.stored.is_scalar:
            return (experts, parts) if parts > 1 else (experts,)
        return experts, *self._matrix_shape(slot, parts * self._shard.allocated)

    def _load(self, param: Any, loaded_weight: Tensor, weight_name: str, shard_id: Any, expert_id: Any) -> None:
        if param not in self._parameters:
            return
        try:
            if expert_id is None:
                self._load_stack(self._parameters[param], loaded_weight)
            else:
                self._layer.weight_loader(param, loaded_weight, weight_name, shard_id, expert_id)
        except ValueError as error:
            raise ValueError(f"fp8moe cannot load {weight_name}: {error}") from error

    def _load_matrix(self, param: Any, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int) -> None:
        slot = self._parameters[param]
        stored, is_down, part = slot.stored, slot.prefix == "w2_", int(shard_id == "w3" and self._parts(slot) > 1)
        whole = _with_shape(stored.for_copying(loaded_weight), self._matrix_shape(slot, self._shard.size))
        target, row_axis = self._tensor(slot)[expert_id], int(stored.is_turned)
        if self._parts(slot) > 1:
            target = target[part] if stored.is_scalar else target.chunk(self._parts(slot), row_axis)[part]
        if (stored.columns if is_down else stored.rows) is not None:
            self._shard.copy(target, whole, row_axis ^ is_down)
        elif stored != BIAS or self._layer.moe_tp_rank == 0:  # the ranks' outputs are summed
            target.copy_(whole)
        self._record({(slot, expert_id, part)})

    def _load_stack(self, slot: _Slot, stack: Tensor) -> None:
        """All of the rank's experts, which the model has cut."""
        if not self._scheme.is_cut_by_model:
            raise ValueError("expected one expert's tensor, got a stack")
        target = self._tensor(slot)
        shape = len(target), *self._matrix_shape(slot, self._parts(slot) * len(self._shard.channels))
        if slot.stored.is_scale:
            slot.stored.fill_scale(target, 0)
        target[tuple(map(slice, shape))].copy_(_with_shape(slot.stored.for_copying(stack), shape))
        self._record({key for key in self._missing if key[0] == slot})

    def _record(self, arrived: set[tuple[_Slot, int, int]]) -> None:
        with self._lock:
            is_last = bool(self._missing) and self._missing <= arrived
            self._missing -= arrived
        if is_last:
            self._on_complete()


def _names_of(slot: _Slot) -> list[str]:
    return [slot.prefix + suffix for suffix in (slot.stored.suffix, slot.stored.other_suffix) if suffix]


def _with_shape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Writers differ in their axes of length 1."""
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"expected shape {list(shape)}, got {list(tensor.shape)}")
    return tensor.reshape(shape)
