name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: docker build -f docker/cpu.Dockerfile -t accel-cpu .
      - run: docker run --rm --shm-size=2g accel-cpu .ci/run
