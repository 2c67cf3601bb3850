"""The built library holds the instructions that the kernels are designed around, and links only what it may."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import fp8moe

LIBRARY = Path(fp8moe.__file__).with_name("_kernels.so")
CUDA_BIN = Path(os.environ.get("CUDA_HOME", "/"), "bin")

pytestmark = pytest.mark.skipif(
    not (LIBRARY.exists() or shutil.which("nvcc") or (CUDA_BIN / "nvcc").exists()),
    reason="there is no built library, and no nvcc to build one",
)


def inspect_library(program: str | Path, *options: str) -> str:
    assert LIBRARY.exists(), f"nvcc is here but {LIBRARY} is not: run scripts/test, which builds it"
    return subprocess.run([program, *options, LIBRARY], capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def dump() -> str:
    """Resource usage and machine code. A compiler-only toolkit has no cuobjdump, but triton carries one."""
    triton_bin = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    cuobjdump = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=CUDA_BIN) or triton_bin / "cuobjdump"
    return inspect_library(cuobjdump, "--dump-resource-usage", "--dump-sass")


@pytest.fixture(scope="module")
def sections(dump: str) -> list[tuple[str, str]]:
    """The arch and the text of each piece of machine code."""
    return [(re.search(r"arch = (\w+)", text)[1], text) for text in dump.split("Fatbin elf code:")[1:]]


@pytest.fixture(scope="module")
def kernels(sections: list[tuple[str, str]]) -> dict[tuple[str, str], set[str]]:
    """The opcodes, with their modifiers, of each (arch, kernel)."""
    found = {
        (arch, listing.split()[0]): set(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing))
        for arch, text in sections
        for listing in text.split("Function : ")[1:]
    }
    assert found, "cuobjdump listed no kernels"
    assert all("EXIT" in opcodes for opcodes in found.values()), "cuobjdump's listing was not understood"
    return found


@pytest.fixture(scope="module")
def layer_kernels(kernels: dict[tuple[str, str], set[str]]) -> dict[tuple[str, str], set[str]]:
    found = {
        (arch, name): code for (arch, name), code in kernels.items() if arch == "sm_90a" and "layer_kernel" in name
    }
    assert found, "the library has no layer_kernel for sm_90a"
    return found


def using(pattern: str, kernels: dict[tuple[str, str], set[str]]) -> set[tuple[str, str]]:
    """The kernels with an opcode that starts with `pattern`."""
    return {kernel for kernel, opcodes in kernels.items() if any(re.match(pattern, opcode) for opcode in opcodes)}


def test_has_machine_code_for_hopper(kernels):
    assert "sm_90a" in {arch for arch, _ in kernels}


@pytest.mark.parametrize(
    "opcode",
    [
        pytest.param(r"QGMMA\..*E4M3", id="fp8-wgmma"),
        pytest.param("UBLKCP", id="bulk-copy"),
        pytest.param("LDGSTS", id="cp.async"),
        pytest.param("USETMAXREG", id="setmaxnreg"),
    ],
)
def test_every_layer_kernel_uses(opcode, layer_kernels):
    assert using(opcode, layer_kernels) == set(layer_kernels)


def test_no_layer_kernel_uses_mma_sync(layer_kernels):
    assert not using("HMMA", layer_kernels)


def test_no_kernel_has_a_stack_frame(dump, kernels):
    usage = re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\w+)", dump)
    assert {name for name, _ in usage} >= {name for _, name in kernels}
    assert not {name: stack for name, stack in usage if stack != "0"}


def test_no_kernel_touches_local_memory(kernels):
    assert not using(r"(LDL|STL)\b", kernels)


def test_no_kernel_has_floating_point_atomics(kernels):
    """Their order varies from run to run, and the same call must give the same bits."""
    assert not using(r"(ATOM[GS]?|REDG?|UBLKRED)\..*F(16|32|64)", kernels)


def test_no_kernel_has_compare_and_swap_loops(kernels):
    """A floating-point atomic on shared memory compiles to one, with no type in the opcode."""
    assert not using(r"ATOMS\.CAST", kernels)


def test_links_torch_but_neither_cuda_nor_python():
    dynamic_section = inspect_library("readelf", "--dynamic", "--wide")
    needed = set(re.findall(r"\(NEEDED\).*\[(lib[^.]+)", dynamic_section))
    assert {"libtorch", "libtorch_cpu"} <= needed
    assert not {name for name in needed if re.match("lib(cuda|python|c10|torch_cuda|torch_python)", name)}
    assert not re.search(r"\(R(UN)?PATH\)", dynamic_section)


def test_imports_only_the_stable_abi():
    symbols = inspect_library("nm", "--dynamic", "--undefined-only", "--demangle", "--format=posix").splitlines()
    assert any(symbol.startswith("aoti_torch_") for symbol in symbols)
    assert not [symbol for symbol in symbols if re.search(r"\b(c10|at|torch|caffe2)::|^_?Py|^_*cu(da)?[A-Z]", symbol)]


def test_keeps_its_cuda_runtime_private():
    """An exported runtime could be bound in place of torch's, or the other way round."""
    symbols = inspect_library("nm", "--dynamic", "--defined-only", "--format=posix").splitlines()
    assert not [symbol for symbol in symbols if re.match("_*cuda", symbol)]
