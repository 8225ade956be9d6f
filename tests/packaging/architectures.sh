#!/usr/bin/env bash
# Compiles the CUDA kernels for the default architectures, where a register spill is an error.
# Usage: tests/packaging/architectures.sh BUILD_DIR JOBS, after configuring that preset.
set -euo pipefail
cd "${1:?Usage: $0 BUILD_DIR JOBS}"

mapfile -t objects < <(ninja -t targets all | sed -n 's/^\(.*\.cu\.o\): .*/\1/p')
ninja -j "$2" -k 0 "${objects[@]}"
# nvcc records each piece of machine code's options beside it.
for architecture in 75 80 90 100 120; do
  missing=$(grep -La -e "-arch sm_$architecture " "${objects[@]}" || true)
  [[ -z $missing ]] || { echo "No machine code for sm_$architecture in: $missing" >&2; exit 1; }
done
echo "${#objects[@]} files carry machine code for sm_75, 80, 90, 100 and 120, without spills."
