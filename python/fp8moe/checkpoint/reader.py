"""A checkpoint as modules, each with a weight in the format that its tensors show."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8moe.checkpoint import grids, names, orientation
from fp8moe.checkpoint.config import ModelConfig
from fp8moe.checkpoint.detection import INTEGERS_READ, PACKED_DTYPES, detect
from fp8moe.checkpoint.files import CheckpointError, Files, Source
from fp8moe.checkpoint.int4 import matrices
from fp8moe.checkpoint.orientation import Parts
from fp8moe.formats import QTensor, format_and_block
from fp8moe.formats.minifloats import E4M3
from fp8moe.runtime.checks import VALUE_DTYPES, either

Weight = QTensor | Tensor
_Read = Callable[[str], Tensor]

# A plain module may have a parameter of one of these names.
_COMMON_WORDS = ("scale", "scales", "scale_2", "scale2")
_WEIGHT_SUFFIXES = {*names.DATA, *names.SCALE, *names.GLOBAL_SCALE} - {*_COMMON_WORDS}
_KNOWN_SUFFIXES = {*_WEIGHT_SUFFIXES, *_COMMON_WORDS, *names.RECORDS, names.ZERO_POINT, *names.OF_INTEGERS, "bias"}
_FUSED_PAIRS = ({"gate_up_proj", "down_proj"}, {"fc1", "fc2"})  # those that some writer transposes


class Checkpoint(ModelConfig):
    """Opening one reads its config and its list of tensors, and no weights."""

    def __init__(self, source: Source, **file_options: Any) -> None:
        super().__init__(files := Files(source, **file_options))
        if self.unsupported:
            raise self.config_error(f"{self.unsupported}, which is not supported")

        by_module: dict[str, dict[str, str]] = {}
        for tensor in files.shard_of:
            module, suffix = names.split(tensor)
            if (other := by_module.setdefault(module, {}).setdefault(suffix, tensor)) != tensor:
                raise files.error(tensor, f"{other} stands for the same thing, so it is unclear which is meant")
        for table in self._give_shards_their_tables_scales(by_module):
            del by_module[table]
        self.modules = {
            name: StoredModule(self, name, parts) for name, parts in by_module.items() if _WEIGHT_SUFFIXES & {*parts}
        }

    def options_for(self, weights: Sequence[Weight], options: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's options for preparing. Unless they say otherwise, MXFP4 gets FP8 activations as the config does.

        The reference stays exact, as it does for the FP8 formats.
        """
        is_open = options.get("weight_only") is None and options.get("backend") != "reference"
        is_mxfp4 = all(format_name(weight) == "mxfp4" and weight.device.type != "cpu" for weight in weights)
        allows_fp8 = is_open and is_mxfp4 and self.quant_config.input_bits("mxfp4") <= 8
        return {**options, **({"weight_only": False} if allows_fp8 else {})}

    def check_stray(self, tensor: str) -> None:
        """A tensor that belongs to no module is loaded as it is, which would drop a quantized one's scales."""
        outline = self.files.outline(tensor)
        is_stray = names.split(tensor)[0] not in self.modules
        if is_stray and outline.dim() in (2, 3) and outline.element_size() == 1 and outline.dtype != torch.bool:
            raise self.files.error(tensor, f"it is {outline.dtype}, under a name that no supported format has")

    @staticmethod
    def _give_shards_their_tables_scales(by_module: dict[str, dict[str, str]]) -> set[str]:
        """Returns those tables, which have no values of their own."""
        tables = set()
        for name, parts in by_module.items():
            if (table := names.table_of(name)) in by_module and not by_module[table].keys() & names.DATA:
                parts |= by_module[table] | parts
                tables.add(table)
        return tables


class StoredModule:
    """The tensors of one module. Matrices come out as [..., N, K], however they lie in the file."""

    def __init__(self, checkpoint: Checkpoint, name: str, parts: dict[str, str]) -> None:
        self.name = name
        self.leaf = name.rpartition(".")[2]
        self.parts = parts  # from suffix to the tensor's name
        self.projection = names.projection(name)
        self.role = None if self.projection is None else self.projection.role
        self._checkpoint = checkpoint
        self._files = checkpoint.files

    @functools.cached_property
    def outline(self) -> Weight:
        """The weight on the meta device. Every error that the headers can show is raised here."""
        return self.int4.outline if self.int4 else self._assemble(self._files.outline, 0)

    @functools.cached_property
    def int4(self) -> matrices.Int4Matrices | None:
        """Its tensors, if they are packed integers."""
        found = matrices.find(self._files, self.parts, self._checkpoint.quant_config.integers)
        if found:
            self._check_for_other_parts(_KNOWN_SUFFIXES - {"bias", *names.RECORDS} - found.layout.suffixes)
        return found

    @property
    def may_have_idle_bias(self) -> bool:
        """Whether its writer gives a bias of zeros to layers that have none."""
        return "bias" in self.parts and self.int4 is not None and self.int4.layout.has_idle_biases

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.outline, QTensor)

    @property
    def is_regridded(self) -> bool:
        """Whether its blocks end off the grid of any block format, so that it comes as fp8_group."""
        return self.is_quantized and not self.int4 and self._regridding is not None

    @property
    def data_name(self) -> str:
        name = self._part(names.DATA)
        if name is None:
            raise self._files.error(next(iter(self.parts.values())), f"{self.name} has this tensor, but no weight")
        return name

    @property
    def weight_tensors(self) -> list[str]:
        """The tensors that `view` accounts for."""
        if self.is_quantized or self._checkpoint.quant_config.has_idle_scales:
            return [name for suffix, name in self.parts.items() if suffix in _KNOWN_SUFFIXES and suffix != "bias"]
        return [self.data_name]

    def view(self, half: int | None = None) -> Weight:
        """The weight in the mapped file, as `Files.view` gives it.

        A caller that reads only the gate's rows (0) or the up projection's (1) gets that half's global scale.
        """
        if self.int4:
            return matrices.without_idle_zero_points([self.int4.read()])[0]
        self._check_zero_point()
        return self._assemble(self._files.view, half)

    def half_with_own_grid(self, half: int, *, outline: bool) -> QTensor:
        """The gate (0) or the up projection (1), of a gate_up that `is_regridded`."""
        if not outline:
            self._check_zero_point()
        data, scale, _ = self.turned(self._files.outline if outline else self._files.view)
        assert scale is not None
        return detect(data.chunk(2, -2)[half], scale.chunk(2, -2)[half], None, self._checkpoint.quant_config.blocks)

    def error(self, cause: object) -> CheckpointError:
        return self._files.error(self.data_name, str(cause))

    @functools.cached_property
    def is_transposed(self) -> bool:
        """Llama-4 and others store fused experts as [E, K, N]."""
        own, sibling = self._data(self._files.outline), self._fused_sibling
        if self.projection is None or own.dim() != 3 or "blocks" in self.parts or self.int4:
            return False
        if sibling is None or sibling.int4:
            return self._checkpoint.family.transposes and "" in self.parts
        if "blocks" in sibling.parts:  # gpt-oss, whose other forms are transposed
            return True
        pair = own, sibling._data(self._files.outline)
        try:
            return pair[1].dim() == 3 and orientation.is_transposed(*pair[:: -1 if self.role == "down" else 1])
        except ValueError as error:
            raise self.error(error) from None

    @property
    def has_gpt_oss_layout(self) -> bool:
        if "bias" not in self.parts or "blocks" in self.parts:
            return "blocks" in self.parts and self.role == "gate_up"
        # Other writers turn or split its experts, but leave its router and its config as they were.
        checkpoint, router_bias = self._checkpoint, f"{self.name.rpartition('experts')[0]}router.bias"
        is_alike = router_bias in self._files.shard_of or bool(checkpoint.text_config.get("swiglu_limit"))
        return self.is_transposed or (checkpoint.is_nameless and is_alike)

    @functools.cached_property
    def is_interleaved(self) -> bool | None:
        """Whether the rows of a gate_up alternate. Values cannot show it, and it is None where nothing else does."""
        stated = self._checkpoint.family.interleaves.get(self.leaf)
        if self.leaf != "gate_up_proj":
            return False if self.leaf == "input_linear" else stated
        if stated is None and self.has_gpt_oss_layout:
            return True if "blocks" in self.parts and self._checkpoint.is_nameless else None
        if not stated or "blocks" in self.parts:
            return bool(stated)
        # compressed-tensors splits the experts into matrices, and joins those again as halves, under a module's names.
        if self._is_stacked_module:
            return False if self.is_from_the_packer else None
        return None if self._is_from_compressed_tensors and self._part(names.SCALE) else True

    @property
    def is_bias_interleaved(self) -> bool | None:
        """The model's own parameter stays as it was, whatever became of the weight."""
        is_models_own = self.parts["bias"] == f"{self.name}_bias"
        return (is_models_own and self._checkpoint.family.interleaves.get(self.leaf)) or self.is_interleaved

    @property
    def is_from_the_packer(self) -> bool:
        """Whether compressed-tensors stacked it, from a gate and an up projection that it had quantized apart."""
        return self._is_stacked_module and self._is_from_compressed_tensors

    @property
    def _is_stacked_module(self) -> bool:
        return self.data_name.startswith(f"{self.name}.") and self._data(self._files.outline).dim() == 3

    @property
    def _is_from_compressed_tensors(self) -> bool:
        return self._checkpoint.quant_config.method == "compressed-tensors" or "weight_packed" in self.parts

    @property
    def _fused_sibling(self) -> "StoredModule | None":
        pair = next((pair for pair in _FUSED_PAIRS if self.leaf in pair), None)
        return self.sibling(*pair - {self.leaf}) if pair else None

    def sibling(self, leaf: str) -> "StoredModule | None":
        return self._checkpoint.modules.get(self.name.removesuffix(self.leaf) + leaf)

    def _part(self, suffixes: tuple[str, ...]) -> str | None:
        found = [self.parts[suffix] for suffix in suffixes if suffix in self.parts]
        if len(found) > 1:
            raise self._files.error(found[0], f"{found[1]} stands for the same thing, so it is unclear which is meant")
        return found[0] if found else None

    def _data(self, read: _Read) -> Tensor:
        data = read(self.data_name)
        return data.flatten(-2) if "blocks" in self.parts and data.dim() > 2 else data

    def _stored(self, read: _Read, half: int | None = 0) -> Parts:
        data = self._data(read)
        if data.dtype in VALUE_DTYPES:
            self._check_plain_parts(data)
            return Parts(data)
        self._check_quantized_parts(data)
        scale_name, global_name = self._part(names.SCALE), self._part(names.GLOBAL_SCALE)
        if scale_name is None:
            stem = self.name + ("." if self.data_name.startswith(f"{self.name}.") else "_")
            expected = either([stem + names.SCALE[0], *names.SCALE[1:]])
            raise self.error(f"it is {data.dtype}, and its scale is missing: expected {expected}{self._claim()}")
        global_scale = None if global_name is None else read(global_name)
        if global_scale is not None and "weight_global_scale" in self.parts:  # compressed-tensors divides by it
            global_scale = global_scale.float().reciprocal()
        if global_scale is not None and global_scale.shape == (len(data), 2) and self.role == "gate_up":
            if half is None:
                raise self.error("gate and up have a global scale each, which no QTensor holds; use load_experts")
            global_scale = global_scale[:, half]
        return Parts(data, read(scale_name), global_scale)

    def turned(self, read: _Read, half: int | None = 0) -> Parts:
        """Its tensors, as for [..., N, K]."""
        parts = self._stored(read, half)
        if not self.is_transposed:
            return parts
        scale = orientation.turn(parts.scale) if parts.scale is not None and self._are_scales_turned else parts.scale
        return Parts(parts.data.mT, scale, parts.global_scale)

    @functools.cached_property
    def _are_scales_turned(self) -> bool:
        checkpoint, sibling, outline = self._checkpoint, self._fused_sibling, self._files.outline
        own, others = self._stored(outline), sibling._stored(outline) if sibling and sibling.is_transposed else None
        try:
            return orientation.are_scales_turned(
                own, others, checkpoint.quant_config.blocks, checkpoint.family.transposes
            )
        except ValueError as error:
            raise self.error(error) from None

    def _assemble(self, read: _Read, half: int | None) -> Weight:
        data, scale, global_scale = self.turned(read, half)
        if scale is None:
            return data
        if self._regridding is not None:
            return self._regridding.apply(data, read)
        quant_config, scale_name = self._checkpoint.quant_config, self._part(names.SCALE)
        try:
            weight = detect(data, scale, global_scale, quant_config.blocks)
        except (TypeError, ValueError) as error:
            raise self.error(f"with {scale_name}, {error}{self._claim()}") from None
        if weight.format == "fp8_tensor" and scale.dim() == data.dim() and quant_config.formats == {"fp8_block"}:
            cause = f"its grid of scales, {list(scale.shape)}, is too small for values {list(data.shape)}"
            raise self.error(f"with {scale_name}, {cause}{self._claim()}")
        return weight

    @functools.cached_property
    def _regridding(self) -> grids.Regridding | None:
        return grids.find(self, self._checkpoint)

    def _check_zero_point(self) -> None:
        zero_point = self.parts.get(names.ZERO_POINT)
        if self.is_quantized and zero_point and self._files.view(zero_point).float().any():
            raise self._files.error(zero_point, "it is not zero, and asymmetric quantization is not supported")

    def _check_plain_parts(self, data: Tensor) -> None:
        own_parameters = () if self.projection else _COMMON_WORDS
        scales = () if self._checkpoint.quant_config.has_idle_scales else names.SCALE
        for suffix, name in self.parts.items():
            if names.INPUT_TRANSFORM.fullmatch(suffix) or (suffix in scales and suffix not in own_parameters):
                raise self.error(f"it is {data.dtype} and yet has {name}, so it is unclear if that was applied")

    def _check_quantized_parts(self, data: Tensor) -> None:
        claimed = self._checkpoint.quant_config.formats
        is_claimed_integer = bool(claimed) and all(format.upper().startswith("INT") for format in claimed)
        if data.dtype != E4M3 and (data.dtype not in PACKED_DTYPES or is_claimed_integer):
            if data.dtype.is_floating_point:
                raise self.error(f"weights in {data.dtype} are not supported, only e4m3, FP4 and INT4{self._claim()}")
            raise self.error(f"it is {data.dtype}, as INT4 or INT8 may be; {INTEGERS_READ}{self._claim()}")
        if data.dim() not in (2, 3):
            raise self.error(f"expected a quantized weight of shape [N, K] or [E, N, K], got {list(data.shape)}")
        self._check_for_other_parts(names.OF_INTEGERS)

    def _check_for_other_parts(self, of_other_formats: Collection[str]) -> None:
        for suffix, name in self.parts.items():
            is_known = is_part_of_a_linear_layer(suffix) or names.ROUTING_TABLE.fullmatch(suffix)
            if not is_known or suffix in of_other_formats:
                cause = f"it is no part of a supported format, and the weight may be wrong without it{self._claim()}"
                raise self._files.error(name, cause)

    def _claim(self) -> str:
        return f"; the config says {self._checkpoint.quant_config}"


def is_part_of_a_linear_layer(suffix: str) -> bool:
    return suffix in _KNOWN_SUFFIXES or names.STATIC_SCALE.fullmatch(suffix) is not None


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
