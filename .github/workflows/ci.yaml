name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v6
        with:
          # The tests build the last release from its commit.
          fetch-depth: 0
      # The runner has conda, with which the tests fetch a control plane that includes a kubelet.
      - run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - run: sudo --preserve-env env "PATH=$PATH:/usr/sbin" "HOME=$HOME" .ci/run
  installed:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: .ci/installed
