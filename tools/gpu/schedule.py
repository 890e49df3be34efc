"""Checks and measures a GPU bundle within 540 seconds.

Each result is printed and added to $OUT/summary.txt as it comes, and $OUT/log.txt gets the output
of every program. OUT is ./results by default, and PYTHON is the interpreter that has PyTorch. With
no GPU, the steps run on the CPU with tiny models.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import cpp_steps
import python_steps
from host import Host
from supervisor import Supervisor

_DEADLINE = 540
# For killing the last programs, and deleting their files.
_RESERVE = 5

# Each step's budget in seconds.
_USUAL = {
    "python": (60, python_steps.features),
    "llama": (120, python_steps.llama),
    "ranks": (60, python_steps.two_ranks),
    "speed": (90, python_steps.speed),
    "memcheck": (50, cpp_steps.memcheck),
    "tests": (160, cpp_steps.tests),
}
_STEPS = {
    **_USUAL,
    "job": (100, cpp_steps.main_job),
    "nccl": (160, cpp_steps.tests_over_nccl),
    "racecheck": (30, cpp_steps.racecheck),
    "rehearsal": (60, cpp_steps.rehearsal),
    "benchmarks": (130, cpp_steps.benchmarks),
    "offload": (60, cpp_steps.offload),
}


def _parse() -> argparse.Namespace:
    width = max(map(len, _STEPS))
    listing = [
        f"  {name:{width}} {budget:4} s  {step.__doc__}" for name, (budget, step) in _STEPS.items()
    ]
    parser = argparse.ArgumentParser(
        prog="run.sh",
        description=__doc__,
        epilog="\n".join(["steps:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "steps", nargs="*", metavar="STEP", help=f"or `all`; default: {' '.join(_USUAL)}"
    )
    parser.add_argument("--filter", help="picks the tests of every step, as --gtest_filter does")
    parser.add_argument("--small", action="store_true", help="use tiny models")
    parser.add_argument("--slowdown", type=float, default=1, help="multiplies every time limit")
    parser.add_argument("--sanitizer", help="default: compute-sanitizer on PATH, or beside nvcc")
    options = parser.parse_args()
    options.steps = list(_STEPS) if options.steps == ["all"] else options.steps or list(_USUAL)
    if unknown := set(options.steps) - set(_STEPS):
        parser.error(f"there is no step {min(unknown)}. The steps are: {' '.join(_STEPS)}")
    return options


def main() -> int:
    start = time.monotonic()
    options = _parse()
    supervisor = Supervisor(Path(os.environ.get("OUT", "results")))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: supervisor.cancel())
    allowed = _DEADLINE * options.slowdown
    supervisor.deadline = last = start + allowed - _RESERVE
    with tempfile.TemporaryDirectory() as scratch:
        host = Host(supervisor, options, Path(scratch))
        budgets = [_STEPS[name][0] for name in options.steps]
        for index, name in enumerate(options.steps):
            # Deadlines count from the start, so the time that a step leaves goes to the next.
            share = sum(budgets[: index + 1]) / sum(budgets)
            supervisor.deadline = min(start + allowed * share, last)
            supervisor.say(f"== {name}, {time.monotonic() - start:.0f} s after the start")
            _STEPS[name][1](host)
    return supervisor.conclude(time.monotonic() - start)


if __name__ == "__main__":
    sys.exit(main())
