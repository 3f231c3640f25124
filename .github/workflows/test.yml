name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # The CPU build of torch, which is a twentieth of the size.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  slow:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-all ARGS='-m slow'
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  versions:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {end: oldest, python: "3.10"}
          - {end: newest, python: "3.14"}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.end }}
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
