#!/usr/bin/env bash
# Checks and measures a GPU bundle on a host that has PyTorch's wheel. `run.sh --help` lists the steps.
set -euo pipefail

bundle=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH="$bundle/python:$bundle/bench${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python3}" "$bundle/gpu/schedule.py" "$@"
