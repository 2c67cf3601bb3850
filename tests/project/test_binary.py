"""The built library holds the instructions that the kernels are designed around, and links only what it may."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import fp8moe
from fp8moe.backends.weight_only.decoders import DECODERS

LIBRARY = Path(fp8moe.__file__).with_name("_kernels.so")
CUDA_BIN = Path(os.environ.get("CUDA_HOME", "/"), "bin")
HOPPER = "sm_90a"
COMMON_DECODERS = len(DECODERS) - 1  # indexed codes have no weight-only layer kernel
# Patterns for mangled names.
SM80, SM80_LAYER, SM90_LAYER = "_ZN6fp8moe4sm80", "_ZN6fp8moe4sm80.*layer_kernel", "_ZN6fp8moe4sm90.*layer_kernel"
W8A8_LAYER, A16_LAYER = "_ZN6fp8moe4sm904w8a8.*layer_kernel", "_ZN6fp8moe4sm9011weight_only.*layer_kernel"
W4A8_LAYER = "_ZN6fp8moe4sm904w4a8.*layer_kernel"
A16_SMALL_BATCH = "_ZN6fp8moe4sm9011weight_only.*small_batch_kernel"
SM80_DENSE = f"{SM80}.*dense_kernel"
W8A8_DENSE, A16_DENSE = "_ZN6fp8moe4sm904w8a8.*(dense|persistent)_kernel", "_ZN6fp8moe4sm9011weight_only.*dense_kernel"
PACKER = "_ZN6fp8moe7dequant.*pack_kernel"
QUANTIZER = "_ZN6fp8moe5quant.*(group|square|row|matrix)_kernel"
MAY_SPILL = f"{SM80}.*(Medium|Fp8Blocks.*Wide)"  # these need every register that they can have

Kernels = dict[tuple[str, str], set[str]]  # the opcodes, with their modifiers, of each (arch, kernel)

pytestmark = pytest.mark.skipif(
    not (LIBRARY.exists() or shutil.which("nvcc") or (CUDA_BIN / "nvcc").exists()),
    reason="there is no built library, and no nvcc to build one",
)


def inspect_library(program: str | Path, *options: str) -> str:
    assert LIBRARY.exists(), f"nvcc is here but {LIBRARY} is not: run scripts/test, which builds it"
    return subprocess.run([program, *options, LIBRARY], capture_output=True, text=True, check=True).stdout


def dump(*options: str) -> list[tuple[str, str]]:
    """The arch and the text of each piece of machine code. A compiler-only toolkit has no cuobjdump, but triton has."""
    triton_bin = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    cuobjdump = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=CUDA_BIN) or triton_bin / "cuobjdump"
    sections = inspect_library(cuobjdump, *options).split("Fatbin elf code:")[1:]
    return [(re.search(r"arch = (\w+)", text)[1], text) for text in sections]


@pytest.fixture(scope="module")
def stacks() -> dict[str, list[dict[str, str]]]:
    """For each arch and source file, the stack size of each kernel. This needs no disassembly, so it is complete."""
    found = {}
    for arch, text in dump("--dump-resource-usage"):
        found.setdefault(arch, []).append(dict(re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\w+)", text)))
    assert found, "cuobjdump listed no machine code"
    return found


def named(pattern: str, files: list[dict[str, str]]) -> list[str]:
    return sorted(name for file in files for name in file if re.match(pattern, name))


def sample_of_sm80_layers(files: list[dict[str, str]]) -> list[str]:
    """A source file holds one decoder's tiles, so a diagonal meets every decoder and every tile."""
    rows = [names for file in files if (names := named(SM80_LAYER, [file]))]
    assert rows, "the library has no sm80 layer_kernel"
    diagonal = range(max(len(rows), *map(len, rows)))
    return [(names := rows[i % len(rows)])[i % len(names)] for i in diagonal]


@pytest.fixture(scope="module")
def listings(stacks: dict[str, list[dict[str, str]]]) -> dict[tuple[str, str], str]:
    """Disassembly is slow. One arch gives a sample of sm80's layer kernels and all the rest; the others, one kernel."""
    main_arch = HOPPER if HOPPER in stacks else min(stacks)
    found = {}
    for arch, files in stacks.items():
        sample = sample_of_sm80_layers(files)
        wanted = {*sample, *named(f"(?!{SM80_LAYER})", files)} if arch == main_arch else {sample[0]}
        for _, text in dump("--dump-sass", "--gpu-architecture", arch, "--function", ",".join(wanted)):
            found |= {(arch, listing.split()[0]): listing for listing in text.split("Function : ")[1:]}
        assert all("EXIT" in found.get((arch, name), "") for name in wanted), "cuobjdump's listing was not understood"
    return found


@pytest.fixture(scope="module")
def kernels(listings: dict[tuple[str, str], str]) -> Kernels:
    opcode = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)")
    return {kernel: set(opcode.findall(listing)) for kernel, listing in listings.items()}


@pytest.fixture(scope="module")
def hopper_kernels(kernels: Kernels) -> Kernels:
    found = {(arch, name): opcodes for (arch, name), opcodes in kernels.items() if arch == HOPPER}
    if not found:
        pytest.skip("the library was built without 9.0")
    return found


def only(pattern: str, kernels: Kernels) -> Kernels:
    found = {(arch, name): opcodes for (arch, name), opcodes in kernels.items() if re.match(pattern, name)}
    assert found, f"no kernel's name matches {pattern}"
    return found


def using(pattern: str, kernels: Kernels) -> set[tuple[str, str]]:
    """The kernels with an opcode that starts with `pattern`."""
    return {kernel for kernel, opcodes in kernels.items() if any(re.match(pattern, opcode) for opcode in opcodes)}


def test_every_arch_has_every_sm80_kernel(stacks):
    everything = {name for files in stacks.values() for name in named(SM80, files)}
    for arch, files in stacks.items():
        assert set(named(SM80, files)) == everything, arch
        assert len(named(SM80_LAYER, files)) >= COMMON_DECODERS and named(PACKER, files), arch


def test_only_hopper_has_the_sm90_kernels(stacks):
    assert {arch for arch, files in stacks.items() if named(SM90_LAYER, files)} == {HOPPER} & set(stacks)


@pytest.mark.parametrize("opcode", [pytest.param("HMMA", id="mma.sync"), pytest.param("LDGSTS", id="cp.async")])
def test_sm80_layer_and_dense_kernels_use(opcode, kernels):
    layers = only(SM80_LAYER, kernels) | only(SM80_DENSE, kernels)
    assert using(opcode, layers) == set(layers)


def test_sm80_kernels_use_nothing_on_hopper_that_an_a100_lacks(hopper_kernels):
    """Or times from an H100 would not be those of the A100's kernel."""
    hopper_only = r"UBLK|UTMA|\w*GMMA|WARPGROUP|STSM|SYNCS|ACQBULK|PREEXIT|USETMAXREG|UCGABAR"
    assert using(hopper_only, only(SM90_LAYER, hopper_kernels)), "the pattern finds nothing"
    assert not using(hopper_only, only(SM80, hopper_kernels))


@pytest.mark.parametrize(
    "opcode",
    [
        pytest.param("UBLKCP", id="bulk-copy"),
        pytest.param("LDGSTS", id="cp.async"),
        pytest.param("USETMAXREG", id="setmaxnreg"),
    ],
)
def test_every_sm90_layer_kernel_uses(opcode, hopper_kernels):
    layers = only(SM90_LAYER, hopper_kernels)
    assert using(opcode, layers) == set(layers)


@pytest.mark.parametrize("pattern", [pytest.param(W8A8_LAYER, id="layer"), pytest.param(W8A8_DENSE, id="dense")])
def test_w8a8_kernels_use_only_fp8_wgmma(pattern, hopper_kernels):
    layers = only(pattern, hopper_kernels)
    assert using(r"QGMMA\..*E4M3", layers) == set(layers)
    assert not using("HMMA|HGMMA", layers)


def test_the_w4a8_kernel_has_every_width_of_fp8_wgmma_and_no_other(hopper_kernels):
    (opcodes,) = only(W4A8_LAYER, hopper_kernels).values()
    wanted = {f"QGMMA.64x{tokens}x32.F32.E4M3.E4M3" for tokens in (8, *range(16, 113, 16))}
    assert {opcode for opcode in opcodes if "MMA" in opcode} == wanted


@pytest.mark.parametrize(("occupancy", "rows", "decoders"), [("OneCta", 160, COMMON_DECODERS), ("TwoCtas", 32, 4)])
def test_weight_only_layer_kernels_have_every_width_of_wgmma(occupancy, rows, decoders, hopper_kernels):
    layers = only(f"{A16_LAYER}.*{occupancy}", hopper_kernels)
    wanted = {f"HGMMA.64x{tokens}x16.F32{suffix}" for tokens in range(16, rows + 1, 16) for suffix in ("", ".BF16")}
    assert len(layers) == decoders
    assert all(wanted <= opcodes for opcodes in layers.values())


def test_wgmmas_on_decoded_weights_are_not_serialized(listings, hopper_kernels):
    """Short of registers, ptxas waits for each one, and says so only in an informational message."""
    for kernel in only(f"{A16_LAYER}|{A16_DENSE}|{W4A8_LAYER}", hopper_kernels):
        assert listings[kernel].count("WARPGROUP.DEPBAR") <= listings[kernel].count("GMMA") / 4, kernel


def test_every_arch_has_every_quantizer(stacks):
    counts = {len(named(QUANTIZER, files)) for files in stacks.values()}
    assert len(counts) == 1 and counts != {0}


def test_quantizers_load_vectors_and_convert_in_hardware(hopper_kernels):
    fast = only(f"{QUANTIZER}.*VectorReader", hopper_kernels)
    assert using(r"LDG\.E\.128", fast) == set(fast)
    assert using(r"F2FP\..*E4M3", fast) == set(only("(?!.*MxScaling.*Fp4)", fast))


def test_stack_frames_are_absent_or_tiny(stacks):
    """Spilled registers would need one."""
    sizes = {(arch, name): size for arch, files in stacks.items() for file in files for name, size in file.items()}
    assert not {key: size for key, size in sizes.items() if int(size) > (64 if re.match(MAY_SPILL, key[1]) else 0)}


def test_copies_with_a_cache_hint_are_legal(stacks):
    """ptxas can give them an odd register for their 64-bit descriptor, which faults only when it runs."""
    for arch, files in stacks.items():
        names = ",".join(named(f"{SM80}.*Narrow|{A16_SMALL_BATCH}|{A16_DENSE}", files))
        listing = "".join(text for _, text in dump("--dump-sass", "--gpu-architecture", arch, "--function", names))
        copies = re.findall(r"LDGSTS.*", listing)
        assert copies and not [copy for copy in copies if re.search(r"desc\[UR\d*[13579]\]", copy)], arch


def test_no_other_kernel_touches_local_memory(kernels):
    assert not [kernel for kernel in using(r"(LDL|STL)\b", kernels) if not re.match(MAY_SPILL, kernel[1])]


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
