"""The CUDA toolkit's programs, and the kernels that they find in the library."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

# The portable sources are compiled for every arch, even the parts that only another GPU's back end launches.
ONLY_SM90 = r"combine_kernel<\(fp8moe::Overlap\)1,"
ONLY_TRITON = r"fp8moe::triton::|combine_kernel<\(fp8moe::Overlap\)2,"


def find(program: str) -> Path:
    folders = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:  # a compiler-only toolkit has no cuobjdump
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    if not (found := shutil.which(program, path=os.pathsep.join(folders))):
        raise FileNotFoundError(f"{program} is neither on PATH nor in $CUDA_HOME/bin; it comes with the CUDA toolkit")
    return Path(found)


def launchable_kernels(library: Path, capability: tuple[int, int]) -> set[str]:
    """The library's kernels for such a GPU, under the names that torch's profiler gives them."""
    if not library.exists():
        raise FileNotFoundError(f"there is no {library}; building it needs nvcc")
    command = [str(find("cuobjdump")), "--dump-resource-usage", str(library)]
    listing = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    if not (names := kernels_in(listing, capability)):
        raise FileNotFoundError(f"{library} has no machine code for capability {capability[0]}.{capability[1]}")
    return names


def kernels_in(listing: str, capability: tuple[int, int]) -> set[str]:
    names = {
        torch._C._demangle(symbol)
        for section in listing.split("Fatbin elf code:")
        if re.search(rf"arch = sm_{capability[0]}0a?\b", section)
        for symbol in re.findall(r"Function (\S+):", section)
    }
    unable = [ONLY_SM90] * (capability != (9, 0)) + [ONLY_TRITON] * (capability < (8, 9))
    return {name for name in names if not any(re.search(pattern, name) for pattern in unable)}
