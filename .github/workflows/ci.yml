name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        environment: [pip, conda, latest]
        include:
          - environment: pip
            # The simulator needs torch's CPU build.
            extra_index: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip installs from the checkout's git URL
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.environment == 'conda'
        with:
          micromamba-binary-path: /home/runner/.local/bin/micromamba
      - run: bash .ci/run ${{ matrix.environment }}
        env:
          PIP_EXTRA_INDEX_URL: ${{ matrix.extra_index }}
