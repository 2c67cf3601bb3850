"""scripts/sanitize, on a project of a few tests, with stand-ins for compute-sanitizer and the profiler."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fp8moe.backends.triton import launching
from fp8moe.backends.triton.variants import FP8, MXFP8

SCRIPTS = Path(__file__).parents[2] / "scripts"
sys.path.append(str(SCRIPTS))

from sanitizing import __main__ as command  # noqa: E402
from sanitizing import batches, passes, processes, recorder, toolkit  # noqa: E402

SANITIZER = """
import os, subprocess, sys

tool, log = (sys.argv[sys.argv.index(option) + 1] for option in ("--tool", "--log-file"))
status = subprocess.call(sys.argv[sys.argv.index(sys.executable) :], env=os.environ | {"TOOL": tool})
racecheck = "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"
said = os.environ.get("SAYS", racecheck if tool == "racecheck" else "ERROR SUMMARY: 0 errors")
with open(log, "w") as file:
    file.writelines(f"========= {line}\\n" for line in ["COMPUTE-SANITIZER", *said.splitlines()])
sys.exit(status)
"""
RECORDER = """
def pytest_sessionfinish(session):
    batch = session.config.getoption("--batch")
    batch.with_suffix(".launched").write_text("\\n".join(f"{item.name}_kernel" for item in session.items))
    batch.with_suffix(".compiled").write_text(__import__("os").environ.get("COMPILED", ""))
"""
TESTS = """
import os, time
import pytest

pytestmark = pytest.mark.gpu

@pytest.fixture(autouse=True)
def noted(request):
    with open("runs", "a") as runs:
        print(os.environ.get("TOOL"), request.node.name, os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"), file=runs)

@pytest.mark.racecheck
def test_short():
    if "TOOL" in os.environ or "EVERYWHERE" in os.environ:
        exec(os.environ.get("DOES", ""))

def test_long(): pass

@pytest.mark.graph
def test_graph(): pass

@pytest.mark.large
def test_large(): pass
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """A function from the library's kernels, the tools and the stand-ins' variables to the problems found."""
    files = {
        "sanitizer": f"#!{sys.executable}{SANITIZER}",
        "noting.py": RECORDER,
        "test_all.py": TESTS,
        "pytest.ini": "",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "sanitizer").chmod(0o755)
    monkeypatch.setattr(passes, "RECORDER", "noting")
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS), prepend=os.pathsep)

    def run(kernels=("test_short_kernel",), tools=("racecheck",), only_short=False, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        suite = passes.Suite(tmp_path, [tmp_path / "test_all.py"], tmp_path / "logs", jobs=2, timeout=120)
        return suite.check(set(kernels), tmp_path / "sanitizer", list(tools), only_short)

    return run


def test_a_clean_run_gives_each_tool_its_tests_and_only_graphs_the_cache(check, tmp_path):
    assert check(tools=passes.TOOLS, PYTORCH_NO_CUDA_MEMORY_CACHING="0") == []
    assert sorted((tmp_path / "runs").read_text().splitlines()) == [
        "None test_short 1",
        "memcheck test_graph None",
        "memcheck test_long 1",
        "memcheck test_short 1",
        "racecheck test_short 1",
        "synccheck test_short 1",
    ]
    assert "test_long PASSED" in (tmp_path / "logs" / "memcheck-2.log").read_text()


def test_memcheck_may_be_kept_to_the_short_tests(check, tmp_path):
    assert check(tools=["memcheck"], only_short=True) == []
    assert (tmp_path / "runs").read_text() == "None test_short 1\nmemcheck test_short 1\n"


def test_kernels_that_no_short_test_launches_are_named(check):
    assert check(["test_short_kernel", "test_long_kernel"], tools=[], COMPILED="grouped_gemm<fp8>") == [
        "no test marked racecheck launches grouped_gemm<fp8>",
        "no test marked racecheck launches test_long_kernel",
    ]


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"SAYS": "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"}, "racecheck-0: RACECHECK SUMMARY: 1"),
        ({"SAYS": f"Warning: lost track\n{passes.TOOLS['racecheck']}"}, "racecheck-0: Warning: lost track"),
        ({"SAYS": ""}, "racecheck-0: the tool gave no summary"),
        ({"DOES": "assert False"}, "racecheck-0: a test failed"),
        ({"DOES": "os._exit(9)"}, "racecheck-0: exit status 9"),
        ({"DOES": "pytest.skip()"}, "racecheck: 1 short tests did not pass, such as test_all.py::test_short"),
        ({"DOES": "pytest.skip()", "EVERYWHERE": "1"}, "no GPU test ran"),
    ],
    ids=["finding", "warning", "silence", "failure", "crash", "skipped by one tool", "skipped by all"],
)
def test_what_fails_a_run(check, variables, problem):
    assert check(**variables)[0].startswith(problem)


def test_a_process_that_runs_out_of_time_fails_and_takes_its_children_along(tmp_path):
    with open(tmp_path / "lock", "w") as lock:
        words = ["sh", "-c", "flock lock sleep 3600 & wait"]
        hanging = processes.Command(words, dict(os.environ), tmp_path / "memcheck-0.log")
        [ending] = processes.run_all([hanging], tmp_path, jobs=1, timeout=0.5)
        fcntl.flock(lock, fcntl.LOCK_EX)  # a child that lived on would hold it
    assert passes._fault(ending).startswith("timed out")


@pytest.mark.parametrize("jobs", [1, 15, 1000])
def test_batches_hold_each_test_once_and_stay_small(jobs):
    tests = [batches.GpuTest(f"{i:03}", False, needs_cache=i % 7 == 0) for i in range(400)]
    for found in (batches.dealt(tests, jobs), batches.in_runs(tests)):
        assert sorted(test for batch in found for test in batch) == tests
        assert all(0 < len(batch) <= batches.MOST_TESTS for batch in found)
    for batch in batches.in_runs(tests):
        assert len({test.needs_cache for test in batch}) == 1


def test_triton_variants_are_told_apart_and_loading_is_not_launching(monkeypatch):
    monkeypatch.setattr(launching, "load", lambda *_: launching.Loaded({(4, 1, 1): "launcher"}, (), 4, True))
    compiled, launched = set(), set()
    recorder.note_triton_kernels(monkeypatch, compiled, launched)
    launching.load("cuda", FP8, 16, True, "silu")
    assert launching.load("cuda", MXFP8, 64, False, None).kernel[4, 1, 1] == "launcher"
    assert launched == {"grouped_gemm<mxfp8, 64, quantizes=False>"}
    assert compiled - launched == {"grouped_gemm<fp8, 16, quantizes=True>"}


def test_a_gpu_answers_for_the_kernels_of_its_arch_and_its_back_ends():
    symbols = ["_ZN6fp8moe4sm801aEv", "_ZN6fp8moe6triton1bEv", "_ZN6fp8moe14combine_kernelILNS_7OverlapE1ELi2EEEvv"]
    functions = "".join(f" Function {symbol}:\n  REG:8\n" for symbol in symbols)
    listing = "".join(f"Fatbin elf code:\narch = sm_{arch}\n{functions}" for arch in ("80", "90a"))
    assert toolkit.kernels_in(listing, (8, 6)) == {"fp8moe::sm80::a()"}
    assert toolkit.kernels_in(listing, (8, 9)) == {"fp8moe::sm80::a()", "fp8moe::triton::b()"}
    assert len(toolkit.kernels_in(listing, (9, 0))) == 3 and not toolkit.kernels_in(listing, (10, 0))


@pytest.mark.skipif(not command.LIBRARY.exists(), reason="there is no built library")
def test_the_librarys_kernels_pass_the_filter_and_no_two_share_a_name():
    words = [toolkit.find("cuobjdump"), "--dump-resource-usage", command.LIBRARY]
    listing = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    symbols = {line.split()[1].rstrip(":") for line in listing.splitlines() if line.strip().startswith("Function ")}
    assert symbols and all("fp8moe" in symbol for symbol in symbols)
    names = {torch._C._demangle(symbol) for symbol in symbols}
    assert len(names) == len(symbols) and not names & symbols


@pytest.mark.parametrize(
    ("has_gpu", "message"), [(False, "need an NVIDIA GPU"), (True, "compute-sanitizer is neither on PATH nor")]
)
def test_a_machine_that_lacks_something_is_told_before_the_build(monkeypatch, capsys, tmp_path, has_gpu, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert command.main([]) == 1
    assert message in capsys.readouterr().err
