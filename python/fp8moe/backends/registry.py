"""Every back end, in the order of preference."""

from fp8moe.backends.base import Backend
from fp8moe.backends.reference import Reference
from fp8moe.backends.sm80 import Sm80
from fp8moe.backends.sm90.backend import Sm90
from fp8moe.backends.triton.backend import Triton
from fp8moe.spec.arguments import MAX_TOP_K, check_batch_size
from fp8moe.spec.descriptor import Descriptor
from fp8moe.spec.shared_expert import SharedLayout

REFERENCE = Reference()
_FASTEST_FIRST: tuple[Backend, ...] = (Sm90(), Triton(), Sm80(), REFERENCE)
BACKENDS = {backend.name: backend for backend in _FASTEST_FIRST}
OWNERS = {family: backend for backend in _FASTEST_FIRST for family in backend.families}


def workspace_bytes(descriptor: Descriptor, tokens: int, top_k: int) -> int:
    check_batch_size(tokens, top_k)
    if not descriptor.has_shared_expert:
        return OWNERS[descriptor.family].workspace_bytes(descriptor, tokens, top_k)
    parts = SharedLayout.of(descriptor)
    slices = parts.shared.experts
    folded = workspace_bytes(parts.folded, tokens, min(top_k + slices, MAX_TOP_K)) if parts.is_folded else 0
    return max(folded, workspace_bytes(parts.routed, tokens, top_k), workspace_bytes(parts.shared, tokens, slices))
