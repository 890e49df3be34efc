"""Fails unless two runs in bf16 have the same losses, as far as their rounding allows."""

import json
import sys
from pathlib import Path

_TOLERANCE = 1e-2


def losses(metrics: str) -> list[float]:
    return [json.loads(line)["loss"] for line in Path(metrics).read_text().splitlines()]


def main() -> None:
    expected, actual = map(losses, sys.argv[1:])
    gaps = [abs(ours / theirs - 1) for ours, theirs in zip(actual, expected)]
    if len(actual) != len(expected) or not all(gap < _TOLERANCE for gap in gaps):
        sys.exit(f"The losses differ: {actual} against {expected}")
    print(f"The {len(gaps)} losses agree within {max(gaps):.1e} of their value.")


if __name__ == "__main__":
    main()
