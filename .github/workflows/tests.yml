name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  run:
    name: ${{ matrix.script }}
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        script: [.ci/run, tools/sanitize.sh]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash ${{ matrix.script }}
