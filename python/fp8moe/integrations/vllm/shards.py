"""Which channels of I a rank holds, and the loader for shards that vLLM's even cut would leave off the scales' grid."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config

from fp8moe.checkpoint.int4.layouts import NIBBLES_PER_WORD
from fp8moe.integrations.serving.parameters import RowOrder, Storage
from fp8moe.integrations.serving.shards import Shard

_PLACES = {"w1": 0, "w3": 1, "w2": 0}


class Cut:
    """vLLM's own: equal shards, which a model can pad."""

    def __init__(self, moe: Any, storage: Storage, order: RowOrder) -> None:
        self.storage, self.order = storage, order
        self.shard = self._choose(moe, moe.intermediate_size_per_partition_unpadded)

    def _choose(self, moe: Any, even: int) -> Shard:
        channels = range(moe.tp_rank * even, (moe.tp_rank + 1) * even)
        return Shard(channels, even * moe.tp_size, moe.intermediate_size_per_partition)

    def loader(self, layer: Any, vllms: Callable[..., Any]) -> Callable[..., Any]:
        return vllms

    def check_loaded(self) -> None:
        """Raises if the parameters may hold another cut."""

    def count_values(self, name: str, parameter: Tensor) -> int:
        """Those that loading writes. A reload packs the layer once it has counted them."""
        axis, parts = self._channel_axis(name, parameter, name.startswith("w13_"))
        if axis is None:
            return parameter.numel()
        room = parameter.shape[axis] // parts
        return parameter.numel() // room * len(self.shard.span(room))

    def _channel_axis(self, name: str, parameter: Tensor, is_w13: bool) -> tuple[int | None, int]:
        """The axis along I, if there is one, and how many projections share it."""
        parts = self.order.parts if is_w13 else 1
        if parameter.dim() < 3:
            return (-1 if is_w13 and "bias" in name else None), parts
        rows, columns = (-1, -2) if getattr(parameter, "is_transposed", False) else (-2, -1)
        return (rows if is_w13 else columns), parts


class GptOssCut(Cut):
    """The model cuts its stacks of experts itself."""

    def _choose(self, moe: Any, even: int) -> Shard:
        return Shard.of_equal_room(even * moe.tp_size, self.storage.unit, moe.tp_rank, moe.tp_size)


class CutAlongBlocks(Cut):
    def __init__(self, moe: Any, storage: Storage, order: RowOrder) -> None:
        if order.is_interleaved:
            raise ValueError(f"fp8moe needs interleaved rows in shards of whole blocks of {storage.unit} channels")
        super().__init__(moe, storage, order)
        self._is_loaded = get_current_vllm_config().load_config.load_format == "dummy"

    def _choose(self, moe: Any, even: int) -> Shard:
        return Shard.along_blocks(even * moe.tp_size, self.storage.unit, moe.tp_rank, moe.tp_size)

    def loader(self, layer: Any, vllms: Callable[..., Any]) -> Callable[..., Any]:
        def weight_loader(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool | None:
            axis, parts = self._channel_axis(weight_name, param, shard_id != "w2")
            if axis is None:
                return vllms(param, loaded_weight, weight_name, shard_id, expert_id, return_success)  # type: ignore[no-any-return]
            if "scale" in weight_name and (shard_id, expert_id) == ("w3", 0):
                self._check_own_grid(loaded_weight, weight_name)
            local = layer._map_global_expert_id_to_local_expert_id(expert_id)
            if local >= 0:
                target = param.data if loaded_weight.dim() == param.dim() else param.data[local]
                self.shard.copy(target.chunk(parts, axis)[_PLACES[shard_id]], loaded_weight, axis)
            self._is_loaded = True
            return local >= 0 if return_success else None

        vars(weight_loader).update(vars(vllms))  # models read marks on a loader
        return weight_loader

    def check_loaded(self) -> None:
        if not self._is_loaded:
            raise ValueError("its shards are off the grid of its scales, and the model cuts them with its own loader")

    def _check_own_grid(self, up_scales: Tensor, name: str) -> None:
        """vLLM halves a stacked gate and up, and their scales, even where one block has rows of both.

        If the last block is over half full, the halves have the right shape, and show only by lying in one tensor.
        """
        has_right_shape = 2 * (self.shard.size % self.storage.unit) > self.storage.unit
        if self.storage.block and has_right_shape and up_scales.storage_offset() == up_scales.numel():
            raise ValueError(f"fp8moe cannot load {name}: gate and up share a grid of scales, which I ends inside")


def choose_cut(moe: Any, source: Any, storage: Storage, order: RowOrder) -> Cut:
    if getattr(source, "weight_dtype", None) == "gpt_oss_mxfp4":
        return GptOssCut(moe, storage, order)
    even = moe.intermediate_size_per_partition_unpadded
    if storage.integers and storage.unit == 1 and even % NIBBLES_PER_WORD:
        raise ValueError(f"fp8moe needs INT4 with a scale a row in shards of whole words, and got {even} channels")
    is_on_grid = even % storage.unit == 0
    return (Cut if is_on_grid else CutAlongBlocks)(moe, storage, order)
