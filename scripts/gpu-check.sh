#!/usr/bin/env bash
# Builds, tests, sanitises and times the CUDA back end, offline. Run it with no arguments, or name
# some of its steps. Each command is stopped after ten minutes.
# With REHEARSE=1 and no GPU it builds, and runs whatever needs none.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
build=$PWD/build/gpu
export LOGITKIT_BUILD_DIR=$build
export PYTHONPATH=$PWD/python:$build/packages${PYTHONPATH:+:$PYTHONPATH}

run() { timeout 590 "$@"; }

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q '^GPU'; }

on_gpu() {
  if has_gpu; then run "$@"; else echo "Not run, for want of a GPU: $*"; fi
}

# Unpacks the wheels of those packages that this Python lacks.
unpack_wheels() {
  local wheel name
  for wheel in gpu-deps/wheels/*.whl; do
    name=$(basename "$wheel")
    "$python" -c "import importlib.metadata as m; m.version('${name%%-*}')" 2>/dev/null ||
      "$python" -m zipfile -e "$wheel" "$build/packages"
  done
}

step_build() {
  if [[ ! -d gpu-deps ]]; then
    echo "gpu-deps/ is missing: run 'make gpu-deps' where there is a network, and copy it here." >&2
    exit 2
  fi
  unpack_wheels
  run cmake -S . -B "$build" -DLOGITKIT_CUDA=ON -DLOGITKIT_PYTHON=ON -DLOGITKIT_TESTS=ON \
    -DCMAKE_CUDA_ARCHITECTURES="$(has_gpu && echo native || echo 90)" \
    -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" \
    -DLOGITKIT_HIGHWAY_INCLUDE_DIR="$PWD/gpu-deps/include" \
    -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON -DLOGITKIT_GTEST_SOURCE_DIR="$PWD/gpu-deps/googletest"
  run cmake --build "$build" --parallel "$(nproc)" --target logitkit_objects
  run cmake --build "$build" --parallel "$(nproc)"
}

cases=("$build/tests/logitkit_tests" --gtest_brief=1 --gtest_filter='*/cuda')

step_cases() { run "${cases[@]}" | tail -n 100; }

step_python() {
  # Otherwise every test would skip, and the step would pass.
  on_gpu "$python" -c 'import torch, logitkit; assert torch.cuda.is_available() and logitkit.info().cuda_devices'
  run "$python" -m pytest -q -m 'gpu and not model'
}

sanitize() { on_gpu compute-sanitizer --tool "$1" --report-api-errors no --error-exitcode 1 "${cases[@]}"; }
step_memcheck() { sanitize memcheck; }
step_racecheck() { sanitize racecheck; }
step_synccheck() { sanitize synccheck; }

step_bench() {
  local file family
  for file in benchmarks/bench_*.py; do
    family=$(basename "$file" .py)
    run "$python" -c "import sys; sys.path.insert(0, 'benchmarks'); import $family; $family.gpu"
    on_gpu "$python" benchmarks/run.py --device cuda "${family#bench_}" --update docs/benchmarks.md
  done
}

if ! has_gpu && [[ -z ${REHEARSE:-} ]]; then
  echo "No GPU was found. REHEARSE=1 runs the steps that need none." >&2
  exit 2
fi
steps=(build cases python memcheck racecheck synccheck bench)
(($# == 0)) || steps=("$@")
for step in "${steps[@]}"; do
  echo "== $step"
  "step_$step"
done
