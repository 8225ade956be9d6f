#!/usr/bin/env bash
# Installs Triton-Ascend into build/triton-ascend. Then runs the tests of ascend/ that match the
# markers in $1, or without an argument prints the public cases' tiles.
set -euo pipefail
cd "$(dirname "$0")/.."

python=.venv/bin/python tools=build/triton-ascend requirements=tests/ascend/requirements.txt
if [[ $(uname -sm) != "Linux x86_64" ]] || $python -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
  echo "Skipping Ascend, whose tools need Linux on x86-64 and Python 3.10 or 3.11." >&2
  exit 0
fi
if ! cmp -s $requirements $tools/requirements.txt; then
  rm -rf $tools
  $python -m pip install --quiet --no-deps --target $tools -r $requirements
  cp $requirements $tools
fi

export PYTHONPATH=$PWD/$tools:$PWD/ascend:$PWD/python
(($#)) || exec $python ascend/tiles.py
# The interpreter replaces parts of Triton's language, so the compiler needs a process of its own.
lowered=tests/ascend/test_lowered.py
TRITON_INTERPRET=1 $python -m pytest -q -m "$1" tests/ascend --ignore $lowered
TRITON_INTERPRET=0 $python -m pytest -q -m "$1" $lowered
