name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pipx run build
      - name: Check that the wheel installs, and has the tag's version
        run: |
          pip install dist/*.whl
          test "$(recbench --version)" = "recbench ${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist/
