# The cases on AWS's simulator, then AWS's compiler on every kernel. Neither needs a device.
name: Neuron SDK

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # new SDK releases arrive without a commit here
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-sdk:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        stack: [neuron-xla, neuron-standalone, neuron] # NKI 0.5, 0.6, and 0.7 or later
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make install-sdk STACK=${{ matrix.stack }}
      - run: make test-sdk ARGS="--basetemp=$RUNNER_TEMP/sdk-tests"
      - name: Keep the compiler's logs
        if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: compiler-logs-${{ matrix.stack }}
          path: ${{ runner.temp }}/sdk-tests/**/log*.txt
