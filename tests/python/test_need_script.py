"""scripts/need.sh on a Mac, for which two small scripts stand in."""

import os
import subprocess

from manual import ROOT

BREW = """\
case $1 in
  list) [ "$3" = ninja ] ;;
  install) echo "brew $*" ;;
  *) exit 2 ;;
esac
"""


def test_homebrew_installs_each_missing_formula_once(tmp_path):
    for name, body in {"uname": "echo Darwin", "brew": BREW}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / name).chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    def need(*packages):
        command = [ROOT / "scripts/need.sh", *packages]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    assert need("sh=dash", "ninja-build", "libdnnl-dev") == []
    assert need("libhwy-dev", "libgtest-dev", "libgmock-dev", "no-such-command=cargo")[1:] == [
        "brew install --quiet highway googletest rust"
    ]
