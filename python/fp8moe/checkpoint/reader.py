"""A checkpoint as modules, each with a weight in the format that its tensors show."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fp8moe.checkpoint import names
from fp8moe.checkpoint.config import ModelConfig
from fp8moe.checkpoint.detection import PACKED_DTYPES, detect
from fp8moe.checkpoint.errors import CheckpointError
from fp8moe.checkpoint.files import Files, Source
from fp8moe.checks import VALUE_DTYPES, either
from fp8moe.formats import GROUP, QTensor, ceil_div, format_and_block
from fp8moe.minifloats import E4M3

Weight = QTensor | Tensor

# A plain module may have a parameter of one of these names.
_COMMON_WORDS = ("scale", "scales")
_WEIGHT_SUFFIXES = {*names.DATA, *names.SCALE, *names.GLOBAL_SCALE} - {*_COMMON_WORDS}
_KNOWN_SUFFIXES = {*_WEIGHT_SUFFIXES, *_COMMON_WORDS, names.ZERO_POINT, "weight_shape", "bias"}


class Checkpoint(ModelConfig):
    """Opening one reads its config and its list of tensors, and no weights."""

    def __init__(self, source: Source) -> None:
        super().__init__(Files(source))
        if self.transforms_inputs:
            raise self.config_error("its transform_config rotates activations at run time, which is not supported")

        by_module: dict[str, dict[str, str]] = {}
        for tensor in self.files.shard_of:
            module, suffix = names.split(tensor)
            by_module.setdefault(module, {})[suffix] = tensor
        self.modules = {
            name: StoredModule(self, name, parts) for name, parts in by_module.items() if _WEIGHT_SUFFIXES & {*parts}
        }

    def check_stray(self, tensor: str) -> None:
        """A tensor that belongs to no module is loaded as it is, which would drop a quantized one's scales."""
        outline = self.files.outline(tensor)
        is_stray = names.split(tensor)[0] not in self.modules
        if is_stray and outline.dim() in (2, 3) and outline.element_size() == 1 and outline.dtype != torch.bool:
            raise self.files.error(tensor, f"it is {outline.dtype}, under a name that no supported format has")


class StoredModule:
    """The tensors of one module. Matrices come out as [..., N, K], however they lie in the file."""

    def __init__(self, checkpoint: Checkpoint, name: str, parts: dict[str, str]) -> None:
        self.name = name
        self.parts = parts  # from suffix to the tensor's name
        self._checkpoint = checkpoint
        self._files = checkpoint.files

    @functools.cached_property
    def outline(self) -> Weight:
        """The weight on the meta device. Every error that the headers can show is raised here."""
        return self._assemble(self._files.outline, 0)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.outline, QTensor)

    @property
    def data_name(self) -> str:
        name = self._part(names.DATA)
        if name is None:
            raise self._files.error(next(iter(self.parts.values())), f"{self.name} has this tensor, but no weight")
        return name

    @property
    def weight_tensors(self) -> list[str]:
        """The tensors that `view` accounts for."""
        if self.is_quantized or self._checkpoint.claims.has_idle_scales:
            return [name for suffix, name in self.parts.items() if suffix in _KNOWN_SUFFIXES and suffix != "bias"]
        return [self.data_name]

    def view(self, half: int | None = None) -> Weight:
        """The weight in the mapped file, as `Files.view` gives it.

        A caller that reads only the gate's rows (0) or the up projection's (1) gets that half's global scale.
        """
        if self.is_quantized and names.ZERO_POINT in self.parts:
            zero_point = self.parts[names.ZERO_POINT]
            if self._files.view(zero_point).float().any():
                raise self._files.error(zero_point, "it is not zero, and asymmetric quantization is not supported")
        return self._assemble(self._files.view, half)

    def error(self, cause: object) -> CheckpointError:
        return self._files.error(self.data_name, str(cause))

    def _part(self, suffixes: tuple[str, ...]) -> str | None:
        found = [self.parts[suffix] for suffix in suffixes if suffix in self.parts]
        if len(found) > 1:
            raise self._files.error(found[0], f"{found[1]} stands for the same thing, so it is unclear which is meant")
        return found[0] if found else None

    def _data(self, read: Callable[[str], Tensor]) -> Tensor:
        data = read(self.data_name)
        return data.flatten(-2) if "blocks" in self.parts and data.dim() > 2 else data

    def _assemble(self, read: Callable[[str], Tensor], half: int | None) -> Weight:
        data, claims = self._data(read), self._checkpoint.claims
        if data.dtype in VALUE_DTYPES:
            self._check_plain_parts(data)
            return data.mT if self.is_transposed else data

        self._check_quantized_parts(data)
        scale_name, global_name = self._part(names.SCALE), self._part(names.GLOBAL_SCALE)
        if scale_name is None:
            stem = self.name + ("." if self.data_name.startswith(f"{self.name}.") else "_")
            expected = either([stem + names.SCALE[0], *names.SCALE[1:]])
            raise self.error(f"it is {data.dtype}, and its scale is missing: expected {expected}{self._claim()}")
        scale, global_scale = read(scale_name), None if global_name is None else read(global_name)
        if global_scale is not None and "weight_global_scale" in self.parts:  # compressed-tensors divides by it
            global_scale = global_scale.float().reciprocal()
        if global_scale is not None and global_scale.shape == (len(data), 2) and self.name.endswith("gate_up_proj"):
            if half is None:
                raise self.error("gate and up have a global scale each, which no QTensor holds; use load_experts")
            global_scale = global_scale[:, half]
        if self.is_transposed:
            data, scale = data.mT, _transposed_scales(scale, data)
        try:
            weight = detect(data, scale, global_scale, claims.blocks)
        except (TypeError, ValueError) as error:
            raise self.error(f"with {scale_name}, {error}{self._claim()}") from None
        if weight.format == "fp8_tensor" and scale.dim() == data.dim() and claims.formats == {"fp8_block"}:
            cause = f"its grid of scales, {list(scale.shape)}, is too small for values {list(data.shape)}"
            raise self.error(f"with {scale_name}, {cause}{self._claim()}")
        return weight

    def _check_plain_parts(self, data: Tensor) -> None:
        own_parameters = () if names.projection(self.name) else _COMMON_WORDS
        scales = () if self._checkpoint.claims.has_idle_scales else names.SCALE
        for suffix, name in self.parts.items():
            if suffix == "pre_quant_scale" or (suffix in scales and suffix not in own_parameters):
                raise self.error(f"it is {data.dtype} and yet has {name}, so it is unclear if that was applied")

    def _check_quantized_parts(self, data: Tensor) -> None:
        claimed = self._checkpoint.claims.formats
        is_claimed_integer = bool(claimed) and all(format.startswith("INT") for format in claimed)
        if data.dtype != E4M3 and (data.dtype not in PACKED_DTYPES or is_claimed_integer):
            kind = "" if data.dtype.is_floating_point else ", as in INT4 or INT8"
            raise self.error(f"weights in {data.dtype}{kind} are not supported, only e4m3 and FP4{self._claim()}")
        if data.dim() not in (2, 3):
            raise self.error(f"expected a quantized weight of shape [N, K] or [E, N, K], got {list(data.shape)}")
        for suffix, name in self.parts.items():
            is_apart = names.STATIC_SCALE.fullmatch(suffix) or names.ROUTING_TABLE.fullmatch(suffix)
            if suffix not in _KNOWN_SUFFIXES and not is_apart:
                cause = f"it is no part of a supported format, and the weight may be wrong without it{self._claim()}"
                raise self._files.error(name, cause)

    def _claim(self) -> str:
        return f"; the config says {self._checkpoint.claims}"

    @functools.cached_property
    def is_transposed(self) -> bool:
        """Llama-4 and others store fused experts as [E, K, N].

        One shape cannot show that, but gate_up and down together do: the layer's H is the same in both.
        """
        stem = self.name.removesuffix("gate_up_proj").removesuffix("down_proj")
        pair = [self._checkpoint.modules.get(stem + role) for role in ("gate_up_proj", "down_proj")]
        if stem == self.name or not stem.endswith("experts.") or pair[0] is None or pair[1] is None:
            return False
        if "blocks" in pair[0].parts or "blocks" in pair[1].parts:  # gpt-oss, whose other forms are transposed
            return "blocks" not in self.parts and self._data(self._files.outline).dim() == 3
        gate_up, down = pair[0]._data(self._files.outline), pair[1]._data(self._files.outline)
        values_per_byte = 2 if gate_up.dtype in PACKED_DTYPES else 1
        if gate_up.dim() != 3 or down.dim() != 3 or gate_up.shape[1] * values_per_byte != down.shape[2]:
            return False
        return gate_up.shape[2] == 2 * down.shape[1] * (2 if down.dtype in PACKED_DTYPES else 1)


def _transposed_scales(scale: Tensor, stored: Tensor) -> Tensor:
    """For [E, K, N] data. Writers transpose the scales with it, unless they quantized before transposing."""
    if scale.dim() == 5:  # ModelOpt's blocks
        return scale.transpose(1, 3)
    if scale.dim() != 3 or (scale.shape[1] == stored.shape[2] and scale.shape[2] != stored.shape[2]):
        return scale
    grid = tuple(ceil_div(size, GROUP) for size in stored.shape[1:])
    return scale if scale.shape[1:] == grid[::-1] != grid else scale.mT


def copy_to(weight: Weight, device: torch.device) -> Weight:
    """A contiguous copy, which no longer needs the file."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

    return weight.map(copy) if isinstance(weight, QTensor) else copy(weight)


def widen(weight: Weight, dtype: torch.dtype) -> Tensor:
    """A plain copy. `dtype` is for a weight that is quantized."""
    return weight.dequantize(dtype) if isinstance(weight, QTensor) else weight.clone()


def format_name(weight: Weight) -> str:
    return format_and_block(weight) if isinstance(weight, QTensor) else str(weight.dtype).removeprefix("torch.")
