"""Builds, tests, sanitizes and times the CUDA back end, offline and within a time limit.

It is made for a GPU machine that is borrowed for minutes and starts bare, so every call begins with
the build. A step that fails or runs out of time never stops the later ones. The call writes
report.md, and ends with a summary.
"""

import argparse
import importlib.metadata
import os
import re
import sys
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from commands import Outcome, Process, counts

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/gpu"
DEPS = ROOT / "gpu-deps"
CORES = len(os.sched_getaffinity(0))
# Processes that share the GPU. It runs one at a time, so more would only wait for each other.
SHARDS = min(CORES, 8)
CASES = [str(BUILD / "tests/logitkit_tests"), "--gtest_brief=1", "--gtest_filter=*/cuda"]
BENCH = [sys.executable, "benchmarks/run.py", "--device", "cuda"]
FAMILIES = sorted(path.stem.removeprefix("bench_") for path in ROOT.glob("benchmarks/bench_*.py"))
# The rows that matter most: a language model's loss, head and sampler.
HEADLINES = {
    "cross_entropy": "^8192 × 128256 (bf16|f32)$",
    "training": "→ .* bf16$",
    "decoding": "^sample ",
    "ids": "^embedding, .* ids in ",
}


def joined(outcomes: Sequence[Outcome]) -> Outcome:
    status = next((one.status for one in outcomes if one.status != "passed"), "passed")
    return Outcome(status, "\n".join(one.log for one in outcomes))


def together(processes: Sequence[Process], deadline: float) -> Outcome:
    return joined([process.finish(deadline) for process in processes])


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str

    @staticmethod
    def find() -> "Gpu | None":
        query = ["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"]
        outcome = Process(query).finish(time.monotonic() + 30)
        found = re.search(r"^(.+), (\d+)\.(\d)$", outcome.log, re.MULTILINE)
        return Gpu(found[1], found[2] + found[3]) if found else None


NO_GPU = Outcome("not run, for want of a GPU", "")


def unpack_wheels() -> None:
    """Unpacks those of gpu-deps' packages that this Python lacks."""
    for wheel in DEPS.glob("wheels/*.whl"):
        try:
            importlib.metadata.version(wheel.name.partition("-")[0])
        except importlib.metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(BUILD / "packages")


def build(gpu: Gpu | None, deadline: float) -> Outcome:
    settings = {
        "LOGITKIT_CUDA": "ON",
        "LOGITKIT_PYTHON": "ON",
        "LOGITKIT_TESTS": "ON",
        "LOGITKIT_NATIVE": "ON",
        "CMAKE_CUDA_ARCHITECTURES": f"{gpu.architecture if gpu else 90}-real",
        "Python_EXECUTABLE": sys.executable,
        "LOGITKIT_HIGHWAY_INCLUDE_DIR": DEPS / "include",
        "CMAKE_DISABLE_FIND_PACKAGE_GTest": "ON",
        "LOGITKIT_GTEST_SOURCE_DIR": DEPS / "googletest",
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    commands = [
        ["cmake", "-S", ".", "-B", str(BUILD), "-G", "Ninja", *options],
        # Past an error too, since the Python tests can run without the C++ ones, and the reverse.
        ["ninja", "-C", str(BUILD), "-j", str(CORES), "-k", "0"],
    ]
    return joined([Process(command).finish(deadline) for command in commands])


def sharded_cases(prefix: Sequence[str], deadline: float) -> Outcome:
    shards = [
        Process([*prefix, *CASES], {"GTEST_TOTAL_SHARDS": str(SHARDS), "GTEST_SHARD_INDEX": str(i)})
        for i in range(SHARDS)
    ]
    return together(shards, deadline)


def unless_all_skipped(outcome: Outcome, gpu: Gpu | None) -> Outcome:
    """Tests skip if the library cannot use the GPU, and that must not count as passing."""
    if gpu and outcome.status == "passed" and not counts(outcome.log).get("passed"):
        return Outcome("FAILED: no test ran", outcome.log)
    return outcome


def cases(gpu: Gpu | None, deadline: float) -> Outcome:
    return unless_all_skipped(sharded_cases([], deadline), gpu)


def python(gpu: Gpu | None, deadline: float) -> Outcome:
    # A rehearsal runs the CPU's half of the tests that take a device.
    choice = ["-m", "gpu and not model"] if gpu else ["-m", "not model", "-k", "cpu"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rf", "-n", str(SHARDS)]
    outcome = Process([*command, *choice], {"OMP_NUM_THREADS": "2"}).finish(deadline)
    return unless_all_skipped(outcome, gpu)


def sanitizer(tool: str) -> Callable[[Gpu | None, float], Outcome]:
    # Some cases make CUDA's calls fail on purpose.
    prefix = ["compute-sanitizer", "--tool", tool, "--report-api-errors=no", "--error-exitcode=1"]
    return lambda gpu, deadline: (
        unless_all_skipped(sharded_cases(prefix, deadline), gpu) if gpu else NO_GPU
    )


def timings(rows: Mapping[str, str]) -> Callable[[Gpu | None, float], Outcome]:
    """Times the `rows` of each family that it names."""

    def step(gpu: Gpu | None, deadline: float) -> Outcome:
        if not gpu:
            modules = ", ".join(f"bench_{family}" for family in rows)
            check = ["env", "--chdir=benchmarks", sys.executable, "-c", f"import run, {modules}"]
            imported = Process(check).finish(deadline)
            return NO_GPU if imported.status == "passed" else imported
        commands = [[*BENCH, family, "--only", only] for family, only in rows.items()]
        # Compiling the peers takes longer than timing them, so the families first fill torch's
        # cache side by side. Then each has the GPU to itself, and an equal share of the time left.
        now = time.monotonic()
        together([Process([*one, "--compile-only"]) for one in commands], (now + deadline) / 2)
        outcomes = []
        for done, command in enumerate(commands):
            now = time.monotonic()
            share = (deadline - now) * min(1, 2 / (len(commands) - done))
            outcomes.append(Process(command).finish(now + share))
        return joined(outcomes)

    return step


@dataclass(frozen=True)
class Step:
    run: Callable[[Gpu | None, float], Outcome]
    # The time that earlier steps must leave it. It gets whatever they do not use, too.
    reserved_seconds: float


STEPS = {
    "build": Step(build, 0),
    "cases": Step(cases, 40),
    "python": Step(python, 100),
    "headlines": Step(timings(HEADLINES), 120),
    "memcheck": Step(sanitizer("memcheck"), 100),
    "synccheck": Step(sanitizer("synccheck"), 80),
    "racecheck": Step(sanitizer("racecheck"), 120),
    "bench": Step(timings(dict.fromkeys(FAMILIES, "")), 280),
}
GROUPS = {
    "tests": ["cases", "python", "headlines"],
    "sanitizers": ["memcheck", "synccheck", "racecheck"],
}


def run_steps(steps: Mapping[str, Step], gpu: Gpu | None, report: Path, seconds: float) -> bool:
    """Rewrites the report after each step, so that a machine that is taken away leaves one."""
    deadline = time.monotonic() + seconds
    summary = [f"GPU: {gpu.name}, sm_{gpu.architecture}" if gpu else "A rehearsal, without a GPU"]
    logs = ""
    reserved = sum(step.reserved_seconds for step in steps.values())
    # With a short limit, every reservation shrinks alike and the first step still gets its part.
    scale = min(1, 0.6 * seconds / max(reserved, 1))
    passed = True
    for name, step in steps.items():
        print(f"== {name}", flush=True)
        reserved -= step.reserved_seconds
        start = time.monotonic()
        outcome = step.run(gpu, deadline - scale * reserved)
        passed &= outcome.status == "passed" or outcome is NO_GPU
        tally = "".join(f", {count} {word}" for word, count in counts(outcome.log).items())
        summary.append(f"{name}: {outcome.status} ({time.monotonic() - start:.0f} s{tally})")
        logs += f"\n## {name}\n\n````text\n{outcome.log}\n````\n"
        listed = "".join(f"- {line}\n" for line in summary)
        report.write_text(f"# GPU check\n\n{listed}{logs}", "utf-8")
    print("== summary", *summary, f"The report is {report}.", sep="\n")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = [*GROUPS, *STEPS]
    parser.add_argument("steps", nargs="*", default=["tests"], help=", ".join(choices))
    parser.add_argument("--out", type=Path, default=BUILD, help="the folder for report.md")
    parser.add_argument("--seconds", type=float, help="the limit for the whole call")
    parser.add_argument("--rehearse", action="store_true", help="run what needs no GPU")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.steps if name not in choices]:
        parser.error(f"no such step: {', '.join(unknown)}. There are {', '.join(choices)}.")
    if not DEPS.is_dir():
        parser.error("gpu-deps/ is missing: run `make gpu-deps` where there is a network.")
    gpu = Gpu.find()
    if not gpu and not arguments.rehearse:
        parser.error("no GPU was found. REHEARSE=1 runs what needs none.")

    report = arguments.out.resolve() / "report.md"
    report.parent.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    unpack_wheels()
    paths = [ROOT / "python", BUILD / "packages", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
    os.environ |= {"LOGITKIT_BUILD_DIR": str(BUILD), "PYTHONUNBUFFERED": "1"}
    names = ["build", *(step for name in arguments.steps for step in GROUPS.get(name, [name]))]
    # Just under nine minutes. A rehearsal's machine may have few cores, and is not taken away.
    seconds = arguments.seconds or (525 if gpu else 7200)
    sys.exit(not run_steps({name: STEPS[name] for name in names}, gpu, report, seconds))


if __name__ == "__main__":
    main()
