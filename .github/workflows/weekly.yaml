name: weekly
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  tests:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: lower bounds, python: "3.11", run: .ci/versions oldest}
          - {name: newest versions, python: "3.13", run: .ci/versions newest}
          - {name: slow tests, python: "3.11", run: make test-all}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.run }}
  systems:
    name: demo on ${{ matrix.system }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt .
      - run: litloom demo --preset tiny --out runs/demo
      - name: Run it again, which resumes from its checkpoints and replaces its export
        run: litloom demo --preset tiny --out runs/demo
