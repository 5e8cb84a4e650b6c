# The tests against ComfyUI's master, so that a change there shows before its release.
name: Upstream

on:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1,4"

permissions:
  contents: read

jobs:
  upstream:
    name: ComfyUI's master
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
        with:
          path: shardweave
      - uses: actions/checkout@v4
        with:
          repository: Comfy-Org/ComfyUI
          path: ComfyUI
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Allow the network namespaces that tests/isolated makes
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Tests
        run: python shardweave/tests/run.py --comfyui ComfyUI
