#!/usr/bin/env bash
# Fills gpu-deps/ with what scripts/gpu_check.py needs on a machine without a network.
# GPU_PYTHON is that machine's Python version.
set -euo pipefail
cd "$(dirname "$0")/.."

rm -rf gpu-deps
mkdir -p gpu-deps/include
cp -r /usr/include/hwy gpu-deps/include/
cp -r /usr/src/googletest gpu-deps/
.venv/bin/pip download --quiet --dest gpu-deps/wheels --only-binary=:all: \
  --python-version "${GPU_PYTHON:-3.12}" --implementation cp \
  --platform "manylinux_2_28_$(uname -m)" --platform "manylinux2014_$(uname -m)" \
  --constraint requirements-dev.txt numpy hypothesis ml_dtypes safetensors pytest-xdist
du -sh gpu-deps
