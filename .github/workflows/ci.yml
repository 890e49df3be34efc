name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ github.event_name == 'schedule' && 360 || 60 }}
    strategy:
      fail-fast: false
      matrix:
        part: [cpp, python, lint, cuda]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: .toolchain/ccache
          key: ccache-${{ matrix.part }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.part }}-
      # The toolchains need more disk than a runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      # As root, so that the tests on two hosts run.
      - run: sudo .ci/run ${{ github.event_name == 'schedule' && '--full' || '' }} ${{ matrix.part }}
