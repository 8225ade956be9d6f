"""The crate for candle beside candle's own functions, timed by the program in candle/."""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from harness import Settings, Table, ms, ratio

_PACKAGE = Path(__file__).with_name("candle")


def _lines_of(features: str, *arguments: str) -> list[str]:
    # Peers get their best setting, and candle's own loops vectorise only as far as this allows.
    environment = {"RUSTFLAGS": "-C target-cpu=native", **os.environ}
    command = ["cargo", "run", "--quiet", "--release", f"--features={features}", "--", *arguments]
    return subprocess.check_output(command, cwd=_PACKAGE, env=environment, text=True).splitlines()


def _tables(settings: Settings, features: str) -> Iterator[Table]:
    locked = re.findall(r'"candle-core"\nversion = "(.*)"', (_PACKAGE / "Cargo.lock").read_text())
    table = Table(
        f"Beside candle {locked[0]} (ms)",
        ["job", "logitkit", "candle", "speed-up", "floor of backward()"],
    )
    wanted = filter(settings.wants, _lines_of(features))
    for line in _lines_of(features, str(settings.repeats), *wanted):
        name, *cells = line.split("\t")
        ours, theirs, *floor = map(float, cells)
        table.add(name, ms(ours), ms(theirs), ratio(theirs, ours), "".join(map(ms, floor)))
    yield table


def cpu(settings: Settings) -> Iterator[Table]:
    return _tables(settings, "")


def mps(settings: Settings) -> Iterator[Table]:
    return _tables(settings, "metal")
