#!/usr/bin/env bash
# Installs a wheel into a fresh environment of each Python, and uses it with no compiler in reach.
# Usage: tests/packaging/wheel.sh [--cuda] WHEEL PYTHON...
# With --cuda it must carry the kernels for every GPU that packages serve.
set -euo pipefail

has_cuda=false
if [[ ${1:-} == --cuda ]]; then has_cuda=true && shift; fi
: "${2:?Usage: $0 [--cuda] WHEEL PYTHON...}"
wheel=$(realpath "$1")
pythons=()
for python in "${@:2}"; do pythons+=("$("$python" -c 'import sys; print(sys.executable)')"); done
source "$(dirname "$0")/steps.sh"
unset PYTHONPATH

alone() { env -i PATH="$work/fresh/bin" "$@"; }

for python in "${pythons[@]}"; do
  step "$(basename "$wheel"), in a fresh environment of $("$python" --version)"
  quietly "$python" -m venv --clear fresh
  # pip keeps the variables that name its index.
  quietly env PATH="$work/fresh/bin" pip install --only-binary :all: --no-compile "$wheel"
  prints_the_loss alone python "$here/loss.py"
  prints_the_loss alone logitkit loss logits.npy labels.npy
  quietly alone logitkit compare logits.npy logits.npy
done
extension=(fresh/lib/python*/site-packages/logitkit/_native*.so)
needs_only_the_system "${extension[0]}"
if $has_cuda; then carry_every_architecture "${extension[0]}"; fi
