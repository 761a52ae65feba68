name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:  # only: template
          fetch-depth: 0  # the tests start from the first release  # only: template
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of PyTorch
        if: runner.os == 'Linux'
        run: python -m pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
      - run: python -m pip install --editable ".[dev]"
      - run: make lint PYTHON=python
        if: runner.os == 'Linux'
      - run: python -m pytest
