"""The files beside a checkpoint's shards, and which of them go with a quantized copy."""

import fnmatch
import re
import shutil
from pathlib import Path, PurePosixPath

from fp8moe.checkpoint.config import CONFIG
from fp8moe.checkpoint.files import NOT_SAFETENSORS, CheckpointError, Files

# What is copied is listed, because weights come under any extension.
_SMALL_FILES = (
    *("*.json", "*.txt", "*.md", "*.py", "*.yaml", "*.jinja"),
    *("*.model", "*.model.v*", "*.tiktoken", "*.spm", "LICENSE*", "NOTICE*"),
)
_TEMPLATES = PurePosixPath("additional_chat_templates")
_ABOUT_THE_OLD_WEIGHTS = (CONFIG, "*.index.json", "params.json")
_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl"),
    *("*.gguf", "*.onnx", "*.np[yz]", "*.h5", "*.msgpack"),
)
# In its publisher's own layout, in an older format, or earlier in training.
_SAME_MODEL = ("consolidated[.-]*", "original/*", "checkpoint-*/*", "pytorch_model[.-]*", "training_args.bin")
_NAMES_A_PART = re.compile("mtp|draft|eagle|medusa|adapter|lora|proj|head|vision|audio")
_ANOTHER_COPY = "it seems to be another copy of the model"


class Companions:
    """Small files, and weights that the index does not list, such as a draft model's. Those are copied as they are."""

    def __init__(self, files: Files) -> None:
        self.weights: dict[str, list[str]] = {}  # the tensors of each file, if it is in the safetensors format
        self.left_out: dict[str, str] = {}  # why, by file
        self._files = files
        others = files.other_files()
        for file in (file for file in others if _matches(file, _WEIGHTS)):
            if cause := self._why_left_out(file):
                self.left_out[file] = cause
            else:
                self.weights[file] = files.tensors_in(file) if file.endswith(".safetensors") else []
        top = PurePosixPath()
        folders = {top, _TEMPLATES, *(PurePosixPath(file).parent for file in self.weights)}
        self._small_files = [
            str(path)
            for path in map(PurePosixPath, others)
            if path.parent in folders and _matches(path.name, _SMALL_FILES)
            if path.parent != top or not _matches(path.name, _ABOUT_THE_OLD_WEIGHTS)
        ]

    @property
    def beside_the_shards(self) -> dict[str, str]:
        """The file of each tensor that an engine may take for part of the model."""
        return {tensor: file for file, tensors in self.weights.items() if "/" not in file for tensor in tensors}

    @property
    def to_index(self) -> dict[str, str]:
        """vLLM loads every file of a folder with no index. One that has the model's own names would overwrite them."""
        beside = {} if self._files.is_indexed else self.beside_the_shards
        clashing = {file for tensor, file in beside.items() if tensor in self._files.shard_of}
        return {tensor: file for tensor, file in beside.items() if file not in clashing}

    def copy_to(self, folder: Path) -> None:
        copied = [*self._small_files, *self.weights]
        self._files.fetch(copied)
        for file in copied:
            if (folder / file).exists():
                raise CheckpointError(self._files.describe(file), "a shard of the result has the same name")
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._files.folder / file, folder / file)

    def _why_left_out(self, file: str) -> str | None:
        """A damaged file raises."""
        files, path = self._files, PurePosixPath(file)
        is_a_part = _NAMES_A_PART.search(file.lower())
        if not is_a_part and (_matches(file, _SAME_MODEL) or self._is_an_earlier_result(path.parent)):
            return _ANOTHER_COPY
        if path.suffix != ".safetensors":
            return None if is_a_part else "it is not in the safetensors format; copy it yourself if the model needs it"
        try:
            tensors = files.tensors_in(file)
        except CheckpointError as error:
            if not str(error).endswith(NOT_SAFETENSORS):
                raise
            return NOT_SAFETENSORS
        is_a_stale_shard = file.startswith("model") and "/" not in file and not is_a_part
        return _ANOTHER_COPY if is_a_stale_shard and files.shard_of.keys() >= {*tensors} else None

    def _is_an_earlier_result(self, folder: PurePosixPath) -> bool:
        config = self._files.json(str(folder / CONFIG)) or {}
        return config.pop("quantization_config", None) is not None and config == self._files.json(CONFIG)


def _matches(file: str, globs: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(file, glob) for glob in globs)
