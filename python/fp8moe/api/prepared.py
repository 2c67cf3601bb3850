"""What `Experts` and `PackedWeight` share: tensors packed for one back end."""

import copy
from typing import NoReturn

from torch import Tensor

from fp8moe.backends import registry
from fp8moe.prepare.pack import pack, repack
from fp8moe.spec.problem import Problem

NOT_STORED = "packed weights are never stored, as their layout is private; save the QTensors that they were made from"


class Prepared:
    """Holds no reference to the tensors it was made from, and no state that a call changes."""

    def __init__(self, problem: Problem, requested: str) -> None:
        self._state = pack(problem, requested)
        self.backend = self._state.backend.name
        self.device = problem.device
        self._options = problem.options
        # No value of a weight takes part, so an engine's ranks all get the same answer.
        self._may_round_activations = self._state.backend.rounds_activations(problem)
        # Plain values, since every call reads them and torch.compile guards on them.
        descriptor = self._state.layout.descriptor
        self._packed = self._state.tensors
        self._descriptor = descriptor.encode()
        self._experts = descriptor.experts
        self._input_width = descriptor.input_width
        self._output_width = descriptor.output_width

    def explain(self) -> str:
        """Why this back end was chosen, and why not the others."""
        return self._state.explanation

    def tensors(self) -> list[Tensor]:
        """The packed tensors themselves. Each is contiguous, with experts first; the rest of the layout is private."""
        return list(self._packed)

    def descriptor(self) -> list[int]:
        """What torch.ops.fp8moe needs beside `tensors()`."""
        return list(self._descriptor)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._state.contents}, backend={self.backend!r})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle {self}: {NOT_STORED}")

    def __copy__(self) -> "Prepared":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> "Prepared":
        twin = copy.copy(self)
        twin._packed = [tensor.clone() for tensor in self._packed]
        twin._state = self._state._replace(tensors=twin._packed)
        return twin

    def _workspace_bytes(self, tokens: int, top_k: int) -> int:
        return registry.workspace_bytes(self._state.layout.descriptor, tokens, top_k)

    def _update(self, problem: Problem) -> None:
        self._state = repack(problem, self._state)
