#!/usr/bin/env bash
# Checks which GPUs a build from source would compile for, with a stand-in for nvidia-smi.
# Usage: tests/packaging/gpus.sh NVCC
set -euo pipefail

export CUDACXX=${1:?Usage: $0 NVCC}
source "$(dirname "$0")/steps.sh"
unset CUDAARCHS
mkdir bin
export PATH=$work/bin:$PATH

# Where nvidia-smi runs the command $1, the options after $2 must give the back end $2.
gives() {
  printf '#!/bin/sh\n%s\n' "$1" >bin/nvidia-smi
  chmod +x bin/nvidia-smi
  # Each case keeps what CMake has learnt about the compilers, which takes seconds.
  quietly cmake -S "$root" -B build -G Ninja -U CMAKE_CUDA_ARCHITECTURES -U LOGITKIT_CUDA "${@:3}"
  grep -qx -e "-- logitkit CUDA back end: $2 *" log ||
    fail "after '$1' and with '${*:3}', expected $2, but: $(grep 'CUDA back end' log)"
}

step "a build from source compiles for the GPUs present, or none"
gives "echo 'It could not talk to the driver 580.65.'; exit 9" OFF
gives "echo 6.1" OFF
gives "echo 8.6" "ON 86-real"
grep -q 'code=\[sm_86\]' build/build.ninja || fail "nvcc is not told to compile for sm_86"
gives "echo 9.0; echo 6.1; echo 9.0; echo 7.5" "ON 90-real;75-real"
newest=$("$CUDACXX" --list-gpu-code | tr -dc '0-9\n' | sort -n | tail -1)
gives "echo 99.0" "ON $newest-virtual"
gives "exit 9" "ON 80" -DCMAKE_CUDA_ARCHITECTURES=80
gives "echo 8.6" "ON 75-real;80-real;90.*" -DLOGITKIT_CUDA=ON
gives "echo 8.6" OFF -DLOGITKIT_CUDA=OFF
