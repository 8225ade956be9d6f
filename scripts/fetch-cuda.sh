#!/usr/bin/env bash
# Installs PyPI's CUDA toolkit into FOLDER, where nvcc is then nvidia/cu13/bin/nvcc.
# Usage: scripts/fetch-cuda.sh FOLDER. PYTHON names the interpreter whose pip is used.
set -euo pipefail

"${PYTHON:-python3}" -m pip install --quiet --upgrade --no-warn-conflicts \
  --target "${1:?Usage: $0 FOLDER}" 'cuda-toolkit[nvcc,cudart,cublas,cccl]==13.0.3'
# nvcc looks for its libraries in lib64, and the wheels call that folder lib.
ln -sfn lib "$1/nvidia/cu13/lib64"
