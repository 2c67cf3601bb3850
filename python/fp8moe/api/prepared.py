"""What `Experts` and `PackedWeight` share: tensors packed for one back end."""

import copy
from typing import NoReturn

from torch import Tensor

from fp8moe.backends import registry
from fp8moe.backends.base import Packing
from fp8moe.prepare import pack, selection
from fp8moe.spec.problem import Problem

NOT_STORED = "packed weights are never stored, as their layout is private; save the QTensors that they were made from"


class Prepared:
    """Holds no reference to the tensors it was made from, and no state that a call changes."""

    def __init__(self, problem: Problem, requested: str) -> None:
        backend = selection.choose_proven(problem, requested)
        self.backend = backend.name
        self.device = problem.device
        self._requested = requested
        self._options = problem.options
        packing = pack.plan(problem, backend)
        self._layout = packing.layout
        self._packed = self._layout.allocate(self.device)
        # Plain values, since every call reads them and torch.compile guards on them.
        descriptor = self._layout.descriptor
        self._descriptor = descriptor.encode()
        self._experts = descriptor.experts
        self._input_width = descriptor.input_width
        self._output_width = descriptor.output_width
        self._load(problem, packing)

    def explain(self) -> str:
        """Why this back end was chosen, and why not the others."""
        return self._explanation

    def tensors(self) -> list[Tensor]:
        """The packed tensors themselves. Each is contiguous, with experts first; the rest of the layout is private."""
        return list(self._packed)

    def descriptor(self) -> list[int]:
        """What torch.ops.fp8moe needs beside `tensors()`."""
        return list(self._descriptor)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._contents}, backend={self.backend!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle {self}: {NOT_STORED}")

    def __copy__(self) -> "Prepared":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> "Prepared":
        twin = copy.copy(self)
        twin._packed = [tensor.clone() for tensor in self._packed]
        return twin

    def _workspace_bytes(self, tokens: int, top_k: int) -> int:
        return registry.workspace_bytes(self._layout.descriptor, tokens, top_k)

    def _update(self, problem: Problem) -> None:
        backend = registry.BACKENDS[self.backend]
        mismatch = f"update: expected weights that pack like {self._contents}, got {problem}"
        if problem.device != self.device or backend.refusals(problem, forced=True):
            raise ValueError(f"{mismatch}; prepare them afresh")
        packing = pack.plan(problem, backend, self._layout)
        if packing.layout != self._layout:
            raise ValueError(f"{mismatch}; prepare them afresh, for {packing.summary}")
        self._load(problem, packing)

    def _load(self, problem: Problem, packing: Packing) -> None:
        pack.write(packing, self._packed)
        self._contents = str(problem)
        self._explanation = selection.explain(problem, self._requested, registry.BACKENDS[self.backend], packing)
