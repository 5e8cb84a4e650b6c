# The tests that the default run leaves out, in parts that each fit GitHub's limit for a job.
name: Thorough

on:
  workflow_dispatch:
  schedule:
    - cron: "43 2 * * 0,3"

permissions:
  contents: read

jobs:
  thorough:
    name: Part ${{ matrix.part }}
    runs-on: ubuntu-latest
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        part: [1, 2, 3, 4, 5, 6]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Allow the network namespaces that tests/isolated makes
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Tests
        run: python tests/run.py -m thorough --part=${{ matrix.part }}/${{ strategy.job-total }}
