# The unit tests and the demo on Windows, with CPU workers.
name: Windows

on:
  workflow_dispatch:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: windows-${{ github.ref }}
  cancel-in-progress: true

jobs:
  windows:
    name: ${{ matrix.name }}
    runs-on: windows-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Unit tests
            command: python tests/run.py tests/unit -m "not thorough"
          - name: Demo
            command: python . demo --rounds 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: ${{ matrix.name }}
        run: ${{ matrix.command }}
        env:
          # A short path, since some of torch's own are long.
          SHARDWEAVE_CACHE: ${{ runner.temp }}\cache
