name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: CUDA ${{ matrix.cuda }}, ${{ matrix.target }}
    runs-on: ubuntu-24.04
    container: nvidia/cuda:${{ matrix.cuda }}-devel-ubuntu22.04
    strategy:
      fail-fast: false
      matrix:
        cuda: ["12.9.1", "13.0.1"]
        target: [sm80, sm90, sm100, sm120, all]
        include:
          - { cuda: "13.0.1", target: sdist }
    steps:
      - uses: actions/checkout@v4
      - name: Install Python, and torch for its headers and link stubs
        run: |
          apt-get update
          apt-get install --yes python3-venv
          python3 -m venv /opt/venv
          /opt/venv/bin/pip install --no-deps torch==2.13.0
          echo /opt/venv/bin >>"$GITHUB_PATH"
      - run: scripts/wheels ${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: cuda-${{ matrix.cuda }}-${{ matrix.target }}
          path: dist/
          if-no-files-found: error
