#!/usr/bin/env bash
# Makes dist/cann_bench-*.whl, as CANN Bench expects. It needs setuptools 70.1 or the package wheel.
set -euo pipefail
cd "$(dirname "$0")"

rm -rf build dist
# An evaluation machine may have no network, so the build uses the setuptools that is installed.
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .
rm -rf build cann_bench.egg-info
