"""Print the path of a Python that can build and run fp8moe, setting one up when the active one cannot.

Arguments are further needs, each `name`, `name>=version` or `name==version`. The active Python is never changed:
- if it has every need, it is the answer, and nothing is installed;
- if it has torch, the rest goes into a small environment under build/ that also sees the active Python's packages;
- otherwise everything goes into .venv.
"""

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch>=2.10"
NEEDS = (TORCH, "triton", "numpy", "safetensors>=0.6", "huggingface_hub", "tqdm", "setuptools>=64", "ninja")
# Without a GPU there is no driver to match, so take the versions that CI tests.
TESTED_VERSIONS = {TORCH: "torch==2.13.0", "triton": "triton==3.6.0"}


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def is_met(need: str) -> bool:
    name, *bound = re.split("([>=]=)", need)
    if not bound:
        # By module, since torch's builds ship triton under several names. ninja is often a system program.
        return importlib.util.find_spec(name) is not None or (name == "ninja" and shutil.which(name) is not None)
    try:
        installed, wanted = release(importlib.metadata.version(name)), release(bound[1])
    except importlib.metadata.PackageNotFoundError:
        return False
    return installed == wanted if bound[0] == "==" else installed >= wanted


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def unmet_in(python: Path, needs: list[str]) -> list[str]:
    return output_of(python, __file__, "--unmet", *needs).split()


def has_nvidia_gpu() -> bool:
    return subprocess.run("nvidia-smi -L", shell=True, capture_output=True, check=False).returncode == 0


def create_venv(venv: Path, import_paths: list[str]) -> Path:
    """Make `venv` unless it exists, let it import the checkout and `import_paths`, and return its Python."""
    python = venv / "bin" / "python"
    if not (venv / "bin" / "pip").exists():
        print(f"fp8moe: creating {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", venv], stdout=sys.stderr, check=True)
    site_packages = Path(output_of(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (site_packages / "fp8moe-checkout.pth").write_text("\n".join([str(ROOT / "python"), *import_paths, ""]))
    return python


def install_unmet(python: Path, needs: list[str]) -> None:
    if unmet := unmet_in(python, needs):
        packages = unmet if has_nvidia_gpu() else [TESTED_VERSIONS.get(need, need) for need in unmet]
        print(f"fp8moe: installing {' '.join(packages)} into {python.parent.parent}", file=sys.stderr)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], stdout=sys.stderr, check=True)


def python_with(needs: list[str]) -> Path:
    if all(map(is_met, needs)):
        return Path(sys.executable)
    if is_met(TORCH):
        # --system-site-packages would see the base interpreter's packages, not those of an active venv.
        overlay = ROOT / "build" / f"overlay-{zlib.crc32(f'{sys.prefix} {sys.version}'.encode()):08x}"
        python = create_venv(overlay, [path for path in sys.path[1:] if Path(path).is_dir()])
    else:
        python = create_venv(ROOT / ".venv", [])
    install_unmet(python, [TORCH])  # first and alone: a CUDA torch brings the triton that it was built for
    install_unmet(python, needs)
    return python


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--unmet"]:
        print(*(need for need in arguments[1:] if not is_met(need)))
        return
    try:
        print(python_with([*NEEDS, *arguments]))
    except subprocess.CalledProcessError as error:
        raise SystemExit(
            f"fp8moe: set-up failed at `{' '.join(map(str, error.cmd))}`. "
            f"Offline, activate a Python that has {', '.join([*NEEDS, *arguments])}."
        ) from None


if __name__ == "__main__":
    main(sys.argv[1:])
