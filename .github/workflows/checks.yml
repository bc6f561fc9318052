name: checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 3 * * 0"

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    # This is Debian, for which .ci/install-tools is written.
    container:
      image: python:3.11-bookworm
      # Without an init process, nothing would reap the processes that some tests kill.
      options: --init --shm-size=2g
    strategy:
      fail-fast: false
      matrix:
        session: >-
          ${{ fromJSON(github.event_name == 'schedule'
          && '["long", "fuzz", "installs", "libraries", "newest", "runtimes"]'
          || '["lint", "site", "types", "core", "xnnpack", "nxp", "coreml", "qnn", "integration", "vision"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - if: ${{ !contains(fromJSON('["lint", "site", "types"]'), matrix.session) }}
        run: .ci/install-tools
      - run: pip install nox
      - run: nox -s ${{ matrix.session }}
