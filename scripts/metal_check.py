"""Tests and times the Metal back end on a Mac, and prints a report to paste into a bug report.

`make metal-check` builds the library first. A step that fails never stops the later ones.
"""

import argparse
import os
import platform
import sys
import time
from pathlib import Path

from commands import Outcome, Process, counts

ROOT = Path(__file__).resolve().parents[1]
STEP_SECONDS = 1800
# Of each step's output, the report keeps this many characters from each end.
KEPT_CHARACTERS = 4000
CRATE = ["--quiet", "--locked", "--manifest-path", "rust/logitkit-candle/Cargo.toml"]
CASES = ["build/release/tests/logitkit_tests", "--gtest_brief=1", "--gtest_filter=*etal*"]
PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "--tb=short",
    "tests/python/test_metal.py",
    "-mmetal",
]
BENCH = [sys.executable, "benchmarks/run.py"]
VERSIONS = "import torch, logitkit; print('torch', torch.__version__, logitkit.info())"


def steps_on_a_mac() -> dict[str, list[str]]:
    launcher = Path(os.environ["CARGO_TARGET_DIR"], "debug/examples/libmetal_launcher.dylib")
    return {
        "the GPU": ["system_profiler", "-detailLevel", "mini", "SPDisplaysDataType"],
        "the versions": [sys.executable, "-c", VERSIONS],
        "building candle's launcher": [
            "cargo",
            "build",
            *CRATE,
            "--features=metal",
            "--example=metal_launcher",
        ],
        "the C++ cases, through candle's launcher": [f"LOGITKIT_METAL_LAUNCHER={launcher}", *CASES],
        "the crate's tests": ["cargo", "test", *CRATE, "--features=metal"],
        "the tests on torch's mps": PYTEST,
        "timings beside torch": [*BENCH, "--device=mps", "metal"],
        "timings beside candle": [*BENCH, "--device=mps", "candle"],
    }


STEPS_OF_A_REHEARSAL = {
    "the versions": [sys.executable, "-c", VERSIONS],
    "the C++ cases, on the stand-in": CASES,
    "the tests of torch's launcher, on the stand-in": PYTEST,
}


def report(outcomes: dict[str, Outcome]) -> str:
    summary, logs = f"# Metal check on {platform.platform()}\n\n", ""
    for name, outcome in outcomes.items():
        tally = "".join(f", {count} {word}" for word, count in counts(outcome.log).items())
        summary += f"- {name}: {outcome.status}{tally}\n"
        log = outcome.log.replace(f"{ROOT}/", "").replace(str(Path.home()), "~")
        if len(log) > 2 * KEPT_CHARACTERS:
            log = f"{log[:KEPT_CHARACTERS]}\n[...]\n{log[-KEPT_CHARACTERS:]}"
        logs += f"\n<details><summary>{name}</summary>\n\n````text\n{log}\n````\n</details>\n"
    return summary + logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run what needs no Mac")
    rehearses = parser.parse_args().rehearse
    if not rehearses and (sys.platform, platform.machine()) != ("darwin", "arm64"):
        parser.error("this is no Mac with Apple silicon. REHEARSE=1 runs what needs none.")
    os.chdir(ROOT)
    outcomes = {}
    for name, command in (STEPS_OF_A_REHEARSAL if rehearses else steps_on_a_mac()).items():
        print(f"Running {name}", file=sys.stderr, flush=True)
        outcomes[name] = Process(command).finish(time.monotonic() + STEP_SECONDS)
    print(report(outcomes))
    sys.exit(any(outcome.status != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
