name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      # The toolchains need more disk than a runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # As root, so that the tests on two hosts run.
      - run: sudo .ci/run
