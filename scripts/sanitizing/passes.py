"""The passes over the tests, and the verdict on each: one under the profiler, and one under each tool."""

import contextlib
import json
import os
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from sanitizing import batches
from sanitizing.batches import GpuTest
from sanitizing.processes import Command, Ending, run_all

# Each tool's last word on a clean run. The slowest starts first.
TOOLS = {
    "racecheck": "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
    "synccheck": "ERROR SUMMARY: 0 errors",
    "memcheck": "ERROR SUMMARY: 0 errors",
}
OUR_KERNELS = ["--kernel-name", "kns=fp8moe", "--kernel-name", "kns=grouped_gemm"]
# Taking a host backtrace leaks the Python frames in it, and with them their tensors, until the GPU is full.
NO_HOST_BACKTRACES = ["--show-backtrace", "device"]
ELIGIBLE = "gpu and not large and not compile"
RECORDER = "sanitizing.recorder"
NO_CACHE = "PYTORCH_NO_CUDA_MEMORY_CACHING"  # or a stray access could land in memory that torch holds


@dataclass(frozen=True)
class Suite:
    root: Path
    files: list[Path]
    logs: Path
    jobs: int
    timeout: float

    def check(self, in_library: set[str], sanitizer: Path, tools: list[str], only_short: bool) -> list[str]:
        """What went wrong."""
        start = time.monotonic()
        shutil.rmtree(self.logs, ignore_errors=True)
        self.logs.mkdir(parents=True)
        if problems := self._run([self._pytest("list", self.files, "--collect-only", "-m", ELIGIBLE)]):
            return problems
        tests = [GpuTest(**fields) for fields in json.loads((self.logs / "list.tests").read_text())]
        short = batches.dealt([test for test in tests if test.is_short], self.jobs)

        problems += self._run([self._batch(f"profile-{i}", batch, "-p", RECORDER) for i, batch in enumerate(short)])
        if not (launchers := self._lines("profile-*.passed")):
            return [*problems, f"no GPU test ran; the logs are in {self.logs}"]
        compiled = in_library | self._lines("profile-*.compiled")
        unlaunched = compiled - self._lines("profile-*.launched")
        print(
            f"{len(launchers)} short tests launch {len(compiled - unlaunched)} of {len(compiled)} kernels", flush=True
        )
        problems += [f"no test marked racecheck launches {name}" for name in sorted(unlaunched)]

        others = [] if only_short else batches.in_runs([test for test in tests if not test.is_short])
        commands = [
            self._sanitized(sanitizer, tool, self._batch(f"{tool}-{i}", batch))
            for tool in TOOLS
            if tool in tools
            for i, batch in enumerate(short + others if tool == "memcheck" else short)
        ]
        problems += self._run(commands)
        for tool in tools:
            passed = self._lines(f"{tool}-*.passed")
            print(f"{tool}: {len(passed)} tests passed")
            if missing := launchers - passed:
                problems.append(f"{tool}: {len(missing)} short tests did not pass, such as {min(missing)}")
        print(f"{'FAILED' if problems else 'clean'} in {time.monotonic() - start:.0f} s; the logs are in {self.logs}")
        return problems

    def _pytest(self, name: str, files: list[Path], *options: str, needs_cache: bool = False) -> Command:
        stem = self.logs / name
        words = [sys.executable, "-m", "pytest", "-v", "--durations=5", "-p", "no:cacheprovider"]
        words += ["-p", "sanitizing.selection", f"--batch={stem}", *options, *map(str, files)]
        environment = {key: value for key, value in os.environ.items() if key != NO_CACHE}
        environment |= {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return Command(words, environment if needs_cache else environment | {NO_CACHE: "1"}, stem.with_suffix(".log"))

    def _batch(self, name: str, tests: list[GpuTest], *options: str) -> Command:
        (self.logs / f"{name}.tests").write_text("\n".join(test.id for test in tests))
        files = sorted({self.root / test.id.partition("::")[0] for test in tests})
        return self._pytest(name, files, *options, needs_cache=any(test.needs_cache for test in tests))

    def _sanitized(self, sanitizer: Path, tool: str, command: Command) -> Command:
        options = ["--tool", tool, "--log-file", str(command.log.with_suffix(".findings")), "--error-exitcode", "86"]
        return command._replace(words=[str(sanitizer), *options, *NO_HOST_BACKTRACES, *OUR_KERNELS, *command.words])

    def _run(self, commands: list[Command]) -> list[str]:
        problems = []
        with contextlib.closing(run_all(commands, self.root, self.jobs, self.timeout)) as endings:
            for count, ending in enumerate(endings, 1):
                name, fault = ending.command.log.stem, _fault(ending)
                print(f"[{count}/{len(commands)}] {name}, {ending.seconds:.0f} s: {fault or 'ok'}", flush=True)
                if fault:
                    problems.append(f"{name}: {fault}")
        return problems

    def _lines(self, pattern: str) -> set[str]:
        return {line for path in self.logs.glob(pattern) for line in path.read_text().splitlines()}


def _fault(ending: Ending) -> str | None:
    """A tool must say that it found nothing, and nothing else: its warnings leave the status at 0."""
    log, findings = ending.command.log, ending.command.log.with_suffix(".findings")
    clean = TOOLS.get(log.stem.partition("-")[0])
    said = [line.strip("= ") for line in findings.read_text(errors="replace").splitlines()] if findings.exists() else []
    if unexpected := [line for line in said if line not in ("", "COMPUTE-SANITIZER", clean)]:
        return f"{unexpected[0]} ({findings})"
    if ending.status is None:
        return f"timed out ({log})"
    if ending.status:
        return f"{'a test failed' if ending.status == 1 else f'exit status {ending.status}'} ({log})"
    if clean and clean not in said:
        return f"the tool gave no summary ({log})"
    return None
