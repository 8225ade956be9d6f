"""Runs code in a fresh interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path


def run_python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=3000,
    )


def call_in_child(function, *arguments, **environment):
    """The result of a function of this folder. Both it and the arguments must fit JSON."""
    done = run_python(
        f"import json, sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        f"from {function.__module__} import {function.__name__} as function\n"
        f"print(json.dumps(function(*{arguments!r})))",
        **environment,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr}"
    return json.loads(done.stdout)
