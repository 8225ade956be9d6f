# The tests on the two systems that .ci/run cannot reach. The Makefile installs what they need.
name: portable

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-15, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: The C++, Python and Rust tests
        run: make --keep-going test CUDA=OFF
      - name: The wheel, outside the checkout
        if: ${{ !cancelled() }}
        run: |
          python -m venv "$RUNNER_TEMP/fresh"
          "$RUNNER_TEMP/fresh/bin/pip" install .
          cd "$RUNNER_TEMP"
          fresh/bin/python "$GITHUB_WORKSPACE/tests/packaging/loss.py"
      - name: The Metal kernels, through candle's launcher and torch's
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        # GitHub's Macs are virtual, and may have no usable GPU. The report then says so.
        continue-on-error: true
        run: make metal-check
      - name: The crate for candle on Metal, with the library that it builds itself
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        continue-on-error: true
        run: cargo test --locked --features metal --manifest-path rust/logitkit-candle/Cargo.toml
