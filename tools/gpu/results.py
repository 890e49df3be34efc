"""How a program states its results. The supervisor copies such lines into the summary."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence

PASSED = "passed: "
FAILED = "FAILED: "
FIGURE = "figure: "
OUT_OF_TIME = "OUT OF TIME: "

# A check raises an error if it fails, and otherwise describes what it has found.
Check = Callable[[], str]


def figure(text: str) -> None:
    print(FIGURE + text, flush=True)


def outcome(name: str, check: Check) -> str:
    try:
        return f"{PASSED}{name}: {check()}"
    except Exception as error:
        traceback.print_exc()
        return f"{FAILED}{name}: {type(error).__name__}: {' '.join(str(error).split())[:400]}"


def run_checks(checks: Mapping[str, Check], names: Sequence[str]) -> None:
    """Runs the named checks as one rank of a job, and exits with 1 if any fails."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    failed = False
    for name in names:
        line = outcome(name if ranks == 1 else f"{name} on {ranks} ranks", checks[name])
        failed |= line.startswith(FAILED)
        if rank == 0 or failed:
            print(line, flush=True)
        if failed and ranks > 1:
            break  # The ranks are no longer in step.
    sys.exit(int(failed))


def compare_losses(actual: Sequence[float], expected: Sequence[float], share: float = 0.05) -> str:
    """The losses may differ by a share of how far training has moved them.

    A limit on their ratio would also pass a model that learns nothing. The default suits bf16.
    """
    moved = max(expected) - min(expected)
    gaps = [abs(ours - theirs) for ours, theirs in zip(actual, expected)]
    if len(actual) != len(expected) or not all(gap < share * moved for gap in gaps):
        raise AssertionError(f"the losses are {actual}, and not {expected}")
    return f"{len(gaps)} losses agree within {max(gaps):.1e}, and move by {moved:.2g}"
