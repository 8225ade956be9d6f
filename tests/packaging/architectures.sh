#!/usr/bin/env bash
# Compiles the CUDA kernels for the default architectures, where a register spill is an error.
# Usage: tests/packaging/architectures.sh BUILD_DIR JOBS, after configuring that preset.
set -euo pipefail
build=$(realpath "${1:?Usage: $0 BUILD_DIR JOBS}")
source "$(dirname "$0")/steps.sh"
cd "$build"

mapfile -t objects < <(ninja -t targets all | sed -n 's/^\(.*\.cu\.o\): .*/\1/p')
ninja -j "$2" -k 0 "${objects[@]}"
carry_every_architecture "${objects[@]}"
echo "${#objects[@]} files carry machine code for sm_75, 80, 90, 100 and 120, without spills."
