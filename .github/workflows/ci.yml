name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      CARGO_INCREMENTAL: 0
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust
        run: |
          rustup toolchain install stable --profile minimal --component rustfmt,clippy
          rustup default stable
      - name: Install micromamba, for MPICH
        uses: mamba-org/setup-micromamba@v2
      - name: Keep the Soft-RoCE guest's image
        uses: actions/cache@v4
        with:
          path: ~/.cache/rxe-vm
          key: rxe-vm-ubuntu-24.04-${{ hashFiles('scripts/rxe-vm') }}
      - name: Let the tests make network namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: scripts/test
      - run: scripts/check-toolchain oldest
