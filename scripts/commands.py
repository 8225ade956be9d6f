"""Runs a check's commands within a time limit, and counts the tests in their output."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Of each command's output, the report keeps this many characters from each end.
KEPT_CHARACTERS = 100_000


@dataclass(frozen=True)
class Outcome:
    status: str  # "passed", or why not.
    log: str


class Process:
    """A command that runs beside others, with its output in a file."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self.command = command
        self.output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        # Through env, a missing program is one more failed command. In a session of its own, the
        # command can be stopped together with all that it started.
        self.child = subprocess.Popen(
            ["env", *(f"{name}={value}" for name, value in (env or {}).items()), *command],
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def finish(self, deadline: float) -> Outcome:
        try:
            code = self.child.wait(max(0, deadline - time.monotonic()))
            status = "FAILED" if code else "passed"
        except subprocess.TimeoutExpired:
            status = "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
        with self.output:
            self.output.seek(0)
            log = self.output.read()
        if len(log) > 2 * KEPT_CHARACTERS:
            log = f"{log[:KEPT_CHARACTERS]}\n[...]\n{log[-KEPT_CHARACTERS:]}"
        return Outcome(status, f"$ {' '.join(self.command)}\n{log}")


def counts(log: str) -> dict[str, int]:
    """The tests that passed, failed and were skipped, from GoogleTest's and pytest's last lines."""
    found = {}
    for word in "passed", "failed", "skipped":
        pattern = rf"^\[ +{word.upper()} +\] (\d+) test|(\d+) {word}(?=.* in [\d.]+s)"
        found[word] = sum(int(a or b) for a, b in re.findall(pattern, log, re.MULTILINE))
    # GoogleTest's brief output names each failure, but does not count them.
    found["failed"] += len(set(re.findall(r"^\[  FAILED  \] (\w+[./]\S+)", log, re.MULTILINE)))
    return {word: count for word, count in found.items() if count}
