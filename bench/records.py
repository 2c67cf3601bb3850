"""The JSON that the scripts write: what they ran on, and what they measured, one point a line."""

import argparse
import json
import math
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

Record = dict[str, Any]
_SIGNIFICANT_DIGITS = 5
_PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"


def add_option(parser: argparse.ArgumentParser, default: Path | None = None) -> None:
    shown = "; default: %(default)s" if default else ""
    parser.add_argument("--json", type=_new_file, default=default, metavar="FILE", help=f"write every figure{shown}")


def _new_file(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected the name of a file in a folder that exists, got {text}")
    return Path(text)


def start(*packages: str, needs_gpu: bool = True) -> Record:
    """A record of this machine, with the versions of fp8moe, torch, Triton and `packages`, which must be installed."""
    script = f"bench/{Path(sys.argv[0]).name}"
    if needs_gpu and not torch.cuda.is_available():
        raise SystemExit(f"{script} times CUDA kernels, and torch {torch.__version__} sees no CUDA GPU.")
    versions = {package: version(package) for package in packages}
    if missing := [package for package, found in versions.items() if found is None]:
        raise SystemExit(f"{script} needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    machine = {"gpu": torch.cuda.get_device_name(), "driver": _driver()} if needs_gpu else {"gpu": None}
    ours = version("fp8moe") or _checkout_version()
    return machine | {"fp8moe": ours, "torch": str(torch.__version__), "triton": version("triton")} | versions


def version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _checkout_version() -> str:
    return next(line.split('"')[1] for line in _PYPROJECT.read_text().splitlines() if line.startswith("version ="))


def _driver() -> str | None:
    try:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True).partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return None


def write(path: Path | None, record: Record) -> None:
    if path:
        path.parent.mkdir(exist_ok=True)
        path.write_text(_lines(_rounded(record), "") + "\n")


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.{_SIGNIFICANT_DIGITS}g}") if math.isfinite(value) else None
    return value


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _lines(value: Any, indent: str) -> str:
    """Only a list of objects, and an object that holds one, take more than a line."""
    inner = indent + " "
    if _is_table(value):
        brackets, items = "[]", [_lines(item, inner) for item in value]
    elif isinstance(value, dict) and any(map(_is_table, value.values())):
        brackets, items = "{}", [f"{json.dumps(key)}: {_lines(item, inner)}" for key, item in value.items()]
    else:
        return json.dumps(value)
    return brackets[0] + ",".join(f"\n{inner}{item}" for item in items) + f"\n{indent}{brackets[1]}"
