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
    timeout-minutes: 90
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
      - name: The crate for candle on Metal, with the library that it builds itself
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        run: cargo test --locked --features metal --manifest-path rust/logitkit-candle/Cargo.toml
