"""Which of a checkpoint's matrices to quantize, so that vLLM loads the result. Only headers are read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fp8moe.checkpoint import names
from fp8moe.checkpoint.conventions import SCALE_SUFFIXES
from fp8moe.checkpoint.layers import StoredLayer, find_layers
from fp8moe.checkpoint.reader import Checkpoint, StoredModule, format_name
from fp8moe.checks import check_choice
from fp8moe.formats import FORMATS

# Siblings that vLLM joins into one matrix, in its order, under the name that it gives the result.
_JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "wk_weights_proj": ("wk", "weights_proj"),
}
_JOINED_NAMES = {part: joined for joined, parts in _JOINED.items() for part in parts}
_STORED_AS_HALVES = ("gate_up_proj", "input_linear")
_REFUSED_MODELS = {
    "gpt_oss": "vLLM has no loader for gpt-oss in standard FP8 or MXFP8",
    "deepseek_v4": "vLLM loads DeepSeek-V4 only in DeepSeek's own layout",
    "gpt2": "GPT-2 stores its matrices transposed, which no FP8 layout allows",
}


@dataclass(frozen=True)
class _Group:
    """Modules that vLLM runs as one, so that all of them are quantized or none."""

    name: str
    modules: list[StoredModule]
    layer: StoredLayer | None = None


class Plan:
    """Making one raises for a source that is quantized already, damaged, or of no use to vLLM in this format."""

    def __init__(self, checkpoint: Checkpoint, format: str, ignore: Iterable[str] = ()) -> None:
        check_choice("format", format, SCALE_SUFFIXES)
        self.checkpoint, self.format = checkpoint, format
        self._patterns = names.check_patterns("ignore", ignore)
        self.quantized: set[str] = set()  # modules
        self.split_layers: list[StoredLayer] = []  # to be written as a matrix for each expert and role
        self.left: dict[str, list[str]] = {}  # from a cause to the modules that it keeps in 16 bits
        self._ignored = {"lm_head"}  # it has no tensor when it is tied to the embedding

        self._check_source()
        layers = find_layers(checkpoint).values()
        for group in (*map(_expert_group, layers), *self._dense_groups()):
            self._decide(group)
        self._check_for_unknown_experts()
        if not self.quantized:
            causes = "".join(f"; {modules[0]}: {cause}" for cause, modules in self.left.items())
            raise checkpoint.config_error(f"no matrix of this model can be quantized to {format}{causes}")
        known = {*(names.split(tensor)[0] for tensor in checkpoint.files.shard_of), *(layer.name for layer in layers)}
        self.idle_patterns = [each for each in self._patterns if not any(names.matches(name, each) for name in known)]

    @property
    def ignored(self) -> list[str]:
        """The config's list. It has exact names only, the one form that all engines read alike."""
        return sorted(self._ignored)

    def _check_source(self) -> None:
        checkpoint = self.checkpoint
        checkpoint.required_config()
        if checkpoint.claims.method:
            raise checkpoint.config_error(f"the checkpoint is already quantized: {checkpoint.claims}")
        if cause := _REFUSED_MODELS.get(checkpoint.model_type):
            raise checkpoint.config_error(f"{cause}, so this model is not written")
        for tensor in checkpoint.files.shard_of:
            checkpoint.files.outline(tensor)
        for module in checkpoint.modules.values():
            if module.is_quantized:
                raise module.error(f"it is already quantized, to {format_name(module.outline)}")

    def _check_for_unknown_experts(self) -> None:
        """vLLM would expect them in FP8, and some of its loaders would convert them without a word."""
        for tensor in self.checkpoint.files.shard_of:
            module, suffix = names.split(tensor)
            shape = self.checkpoint.files.outline(tensor).shape
            is_understood = names.projection(module) or len(shape) < 2 or (len(shape) == 2 and suffix == "weight")
            if is_understood or not names.matches_any(module, ("experts", "moe")) or names.is_router(module):
                continue
            if not names.matches_any(module, self._patterns):
                cause = "it seems to hold experts, in a layout that fp8moe does not know; ignore it to go on"
                raise self.checkpoint.files.error(tensor, cause)
            self._ignored.add(module)

    def _dense_groups(self) -> Iterator[_Group]:
        modules = self.checkpoint.modules
        seen: set[str] = set()
        for name, module in modules.items():
            if name in seen or len(module.outline.shape) != 2 or names.projection(name):
                continue
            leaf = name.rpartition(".")[2]
            parent, joined = name.removesuffix(leaf), _JOINED_NAMES.get(leaf, "")
            siblings = [modules[parent + part] for part in _JOINED.get(joined, ()) if parent + part in modules]
            seen.update(sibling.name for sibling in siblings)
            yield _Group(parent + joined, siblings) if len(siblings) > 1 else _Group(name, [module])

    def _decide(self, group: _Group) -> None:
        members, layer = [module.name for module in group.modules], group.layer
        unwanted = {
            name for name in members if not names.is_worth_quantizing(name) or names.matches_any(name, self._patterns)
        }
        if layer is not None and names.matches_any(layer.name, self._patterns):
            unwanted = set(members)
        other = "a module" if layer is None else "an expert"
        cause = f"vLLM runs it as one with {other} that stays in 16 bits" if unwanted else self._misfit(group)
        if cause is None:
            self.quantized.update(members)
        else:
            self._ignored.update((group.name, *members))
            if others := [name for name in members if name not in unwanted]:
                self.left.setdefault(cause, []).extend(others)

        if layer is not None and any(expert is None or role == "gate_up" for role, expert in layer.modules):
            # One matrix an expert is the only layout that vLLM reads in every format. Its Llama-4 cannot mix layouts.
            is_llama4 = self.checkpoint.model_type.startswith("llama4")
            if cause is None or is_llama4:
                if any(len(module.parts) > 1 for module in group.modules):
                    raise layer.error("vLLM has no FP8 layout for fused experts with biases or other extra tensors")
                self.split_layers.append(layer)
            if cause is not None:  # vLLM asks compressed-tensors about the first expert, however they are stored
                experts = range(layer.count if is_llama4 else 1)
                self._ignored.update(expert_name(layer, expert, role) for expert in experts for role in layer.roles)

    def _misfit(self, group: _Group) -> str | None:
        """Why vLLM could not run the group in the format."""
        parent, _, leaf = group.modules[0].name.rpartition(".")
        if f"{parent}.x_proj" in self.checkpoint.modules:
            return "vLLM does not quantize Mamba-1 mixers"
        if group.layer is None and any(module.parts.keys() - {"weight", "bias"} for module in group.modules):
            return "it has more tensors than a linear layer"
        spec = FORMATS[self.format]
        height, width = spec.rows or 1, spec.columns or 1
        shapes = [module.outline.shape for module in group.modules]
        for *_, columns in shapes:
            if columns % width:
                return f"its {columns} columns are not a multiple of {width}, as vLLM needs for {self.format}"
        if group.layer is None:
            for rows in [shapes[0][0] // 2] if leaf in _STORED_AS_HALVES else [shape[0] for shape in shapes[:-1]]:
                if rows % height:
                    return f"vLLM joins it with its siblings, and {rows} rows are not a multiple of {height}"
        return None


def expert_name(layer: StoredLayer, expert: int, role: str) -> str:
    return f"{layer.name}.{expert}.{role}_proj"


def _expert_group(layer: StoredLayer) -> _Group:
    layer.refusal(range(layer.count), None)  # only for what it raises: missing experts and wrong shapes
    return _Group(layer.name, list(layer.modules.values()), layer)
