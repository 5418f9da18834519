name: Tests

on:
  push:
    branches: [main]
  pull_request:
  # Nothing is pinned, so this run meets the newest Keras.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      # Where the namespace can't be made, those tests then fail, and aren't skipped.
      MUST_RUN_PROCESSES: "1"
    strategy:
      fail-fast: false
      matrix:
        # The checks of `.ci/run all`, each on a machine of its own.
        check: [tests, thorough, backends, benchmarks, compiled, manual, examples, unshortened, release, lint]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Allow the network namespace that tests with two processes run in
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install actionlint
        if: matrix.check == 'lint'
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@latest
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: .ci/run ${{ matrix.check }}
