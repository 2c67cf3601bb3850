"""A layer of experts spread over the ranks of a torch.distributed process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fp8moe.api import sharding
from fp8moe.api.moe import Experts, prepare_experts
from fp8moe.formats import QTensor
from fp8moe.nn import MoE
from fp8moe.runtime.checks import check_choice, check_flag, check_size
from fp8moe.spec import arguments
from fp8moe.spec.problem import Weights

__all__ = ["ParallelMoE", "prepare_share"]


def prepare_share(
    w13: Weights,
    w2: QTensor,
    parallelism: str,
    group: "dist.ProcessGroup | None" = None,
    *,
    device: torch.device | str | int | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    **prepare_options: Any,
) -> Experts:
    """This rank's share of a whole layer: a slice of I for "tensor" parallelism, or a run of experts for "expert".

    Only the share is moved to `device`, which defaults to where the weights are.
    """
    check_choice("parallelism", parallelism, ("tensor", "expert"))
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    sharding.check_rank("the group", rank, size)
    count = sharding.checked_layer(w13, w2, w13_bias, w2_bias).matrices[0].experts
    where, share = w2.device if device is None else torch.device(device), range(count)
    if parallelism == "tensor":
        w13_bias, w2_bias = sharding.shard_biases(w13, w2, rank, size, w13_bias=w13_bias, w2_bias=w2_bias)
        w13, w2 = sharding.shard_experts(w13, w2, rank, size)
    elif size > count:
        raise ValueError(f"expert-parallel size: expected at most {count}, the number of experts, got {size}")
    else:
        share = sharding.even_share(count, rank, size)

    def take(tensor: Tensor) -> Tensor:
        return tensor[share.start : share.stop].to(where)

    experts = prepare_experts(
        [piece.map(take) for piece in ([w13] if isinstance(w13, QTensor) else w13)],
        w2.map(take),
        w13_bias=None if w13_bias is None else take(w13_bias),
        w2_bias=None if w2_bias is None else take(w2_bias),
        **prepare_options,
    )
    if len(share) < count:
        experts.expert_map = sharding.expert_map(count, share, experts.device)
    return experts


class ParallelMoE(MoE):
    """`MoE` on this rank's share, from `prepare_share` or `load_experts`, with the results summed over `group`.

    Every rank passes the same tokens and gets the whole result. With `own_tokens`, each rank passes its own instead.
    Ranks then agree on the most that any has, which syncs with the host, unless `capacity` fixes that number.
    """

    def __init__(
        self,
        experts: Experts,
        group: "dist.ProcessGroup | None" = None,
        *,
        own_tokens: bool = False,
        capacity: int | None = None,
        **moe_options: Any,
    ) -> None:
        super().__init__(experts, **moe_options)
        check_flag("own_tokens", own_tokens)
        if capacity is not None:
            check_size("capacity", capacity, least=1)
            if not own_tokens:
                raise ValueError(f"capacity: expected None, since own_tokens is False, got {capacity}")
        self.group, self.size = group, dist.get_world_size(group)
        sharding.check_rank("the group", dist.get_rank(group), self.size)
        self.own_tokens, self.capacity = own_tokens, capacity

    def _run(self, x: Tensor | QTensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        if not self.own_tokens:
            y = super()._run(x, topk_weights, topk_ids)
            dist.all_reduce(y, group=self.group)
            return y
        data, scale = arguments.split_tokens(x)
        arguments.check_rows(data, scale, self.hidden_size, self.packed.device)
        arguments.check_routing(len(data), topk_weights, topk_ids, None, 1.0, self.packed.device)
        rows = self._padded_rows(len(data))
        if scale is None:
            x = self._gather(data, rows)
        else:
            x = arguments.join_tokens(self._gather(data, rows), self._gather(scale, rows))
        partial = super()._run(x, self._gather(topk_weights, rows), self._gather(topk_ids, rows))
        y = partial.new_empty(rows, self.hidden_size)
        dist.reduce_scatter(y, list(partial.view(self.size, *y.shape)), group=self.group)
        return y[: len(data)]

    def _padded_rows(self, tokens: int) -> int:
        if self.capacity is None:
            most = torch.tensor(max(tokens, 1), device=self.packed.device)
            dist.all_reduce(most, dist.ReduceOp.MAX, self.group)
            return int(most)
        if tokens > self.capacity:
            raise ValueError(f"x: expected at most {self.capacity} tokens, the capacity, got {tokens}")
        return self.capacity

    def _gather(self, tensor: Tensor, rows: int) -> Tensor:
        """Every rank's rows, as bytes, which every transport takes. Padding is all ones, so its ids are -1."""
        mine = torch.full((rows, tensor.shape[1] * tensor.itemsize), 255, dtype=torch.uint8, device=tensor.device)
        mine.view(tensor.dtype)[: len(tensor)] = tensor.detach()
        everyone = mine.new_empty(self.size, *mine.shape)
        dist.all_gather(list(everyone), mine, self.group)
        return everyone.flatten(0, 1).view(tensor.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ranks={self.size}, own_tokens={self.own_tokens}"
