#!/usr/bin/env bash
# Stands in for compute-sanitizer, which needs a real GPU. It refuses options that the real tool
# lacks, and then runs the program, whose loads and stores the simulator checks by itself.
set -euo pipefail

while [[ $1 == --* ]]; do
  case "$1 $2" in
    "--tool memcheck" | "--tool racecheck" | "--target-processes all" | "--error-exitcode 1") shift 2 ;;
    *)
      echo "compute-sanitizer's stand-in does not know '$1 $2'." >&2
      exit 2
      ;;
  esac
done
exec "$@"
