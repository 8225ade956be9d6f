"""Runs clang-tidy on those of the given files that it has not already passed as they are now.

A pass is recorded in the user's cache under a hash of all that decides it: clang-tidy's version and
settings, the file's compile command, and the file with everything that it includes. The checkout's
path is left out, so a new clone checks only what differs.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "logitkit/clang-tidy"


def fingerprint(entry: dict[str, str], settings: bytes) -> str:
    """`entry` is from compile_commands.json."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    del command[output : output + 2]
    # -M lists the files that the compiler reads, as a rule for make.
    rule = subprocess.run(
        [*command, "-M"], cwd=entry["directory"], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    digest = hashlib.sha256(settings + entry["command"].replace(str(ROOT), "").encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        digest.update(Path(entry["directory"], name).read_bytes())
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of compile_commands.json")
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    database = json.loads((arguments.build / "compile_commands.json").read_text("utf-8"))
    entries = {Path(entry["file"]).resolve(): entry for entry in database}
    version = subprocess.check_output(["clang-tidy", "--version"])
    settings = version + (ROOT / ".clang-tidy").read_bytes()
    PASSED.mkdir(parents=True, exist_ok=True)

    def passes(file: Path) -> bool:
        # For a file that the build does not compile, clang-tidy guesses a command.
        entry = entries.get(file.resolve())
        record = PASSED / fingerprint(entry, settings) if entry else None
        if record and record.exists():
            return True
        command = ["clang-tidy", "--quiet", "-p", str(arguments.build), str(file)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout, result.stderr, sep="", flush=True)
        elif record:
            record.touch()
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        sys.exit(not all(list(threads.map(passes, arguments.files))))


if __name__ == "__main__":
    main()
