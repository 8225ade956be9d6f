#!/usr/bin/env bash
# Runs every formatter's check, linter and type checker. `make lint` prepares what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."

sources() { git ls-files --cached --others --exclude-standard "$@"; }

sources '*.h' '*.c' '*.cpp' '*.cu' '*.cuh' '*.metal' | xargs clang-format --dry-run --Werror
.venv/bin/ruff format --check .
.venv/bin/ruff check .
.venv/bin/mypy python/logitkit benchmarks examples scripts ascend
for crate in rust rust/logitkit-candle benchmarks/candle; do
  (
    cd $crate
    cargo fmt --check
    cargo clippy --quiet --locked --all-targets -- -D warnings
    RUSTDOCFLAGS="-D warnings" cargo doc --quiet --no-deps
  )
done

for function in $(grep -o '\blk_[a-z_]*(' include/logitkit/c_api.h | tr -d '('); do
  grep -rqw "$function" tests/stress || { echo "tests/stress/ never calls $function" >&2; exit 1; }
done

# The stand-in lets clang read the CUDA sources as C++. One SIMD target is enough to see all code.
# The bindings are read with Python's limited API, as the released wheels compile them.
cmake --preset standin -B build/tidy -DLOGITKIT_PYTHON=ON -DLOGITKIT_EXAMPLES=ON \
  -DLOGITKIT_BENCHMARKS=ON -DLOGITKIT_NATIVE=ON -DLOGITKIT_WERROR=OFF -DSKBUILD_SABI_VERSION=3.10 \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python" >/dev/null
without_llama=$([ -d build/llama ] || echo ':!tests/llama')
sources '*.c' $without_llama |
  xargs -I FILE clang-tidy --quiet FILE -- -std=c11 -Iinclude -isystem build/llama/include
sources '*.cpp' '*.cu' | xargs .venv/bin/python scripts/tidy.py build/tidy
