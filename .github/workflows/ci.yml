name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - name: Run everything
        if: runner.os == 'Linux'
        run: |
          # Ubuntu keeps users from making the network namespaces that the tests run in.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          # The CUDA builds need the room.
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          .ci/run
      - name: Run what this system can
        if: runner.os != 'Linux'
        run: python tests/run
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs-${{ matrix.os }}
          path: .ci/cache/logs
          include-hidden-files: true

  debian-package:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: sudo apt-get update && sudo apt-get install -y python3-venv
      - run: /usr/bin/python3 -m installer.package
      - run: sudo apt-get install -y ./dist/neargpu_*.deb
      - run: neargpu demo --headless
      - uses: actions/upload-artifact@v4
        with:
          name: debian-package
          path: dist/*.deb

  setup-program:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: sudo apt-get update && sudo apt-get install -y nsis
      - run: pip install .
      - run: python -m installer.windows
      - uses: actions/upload-artifact@v4
        with:
          name: setup-program
          path: dist/*.exe

  setup-program-on-windows:
    needs: setup-program
    runs-on: windows-2025
    timeout-minutes: 30
    defaults:
      run:
        shell: pwsh
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: setup-program
      - name: Install
        run: exit (Start-Process (Get-Item NearGPU-*-setup.exe) /S -Wait -PassThru).ExitCode
      - name: Run the demo
        run: |
          Get-Item "$env:APPDATA\Microsoft\Windows\Start Menu\Programs\NearGPU.lnk"
          & "$env:LOCALAPPDATA\Programs\NearGPU\bin\neargpu.exe" demo --headless
      - name: Uninstall
        run: |
          Start-Process "$env:LOCALAPPDATA\Programs\NearGPU\uninstall.exe" /S -Wait
          if (Test-Path "$env:LOCALAPPDATA\Programs\NearGPU") { throw "The folder is still there." }

  application-bundle:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: sh installer/install.sh
      - run: codesign --verify --strict ~/Applications/NearGPU.app
      - name: Open it
        run: |
          open ~/Applications/NearGPU.app
          for _ in {1..60}; do
            ~/.local/bin/neargpu setup state | jq -e .window && exit
            sleep 1
          done
          exit 1
      - run: ~/.local/bin/neargpu demo --headless
