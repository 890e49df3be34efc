"""Runs each test of zeroshard_tests in a process of its own, the most valuable first."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from host import Host
from results import FAILED, OUT_OF_TIME
from supervisor import Program

# The tests that depend most on a real GPU come first, in case the time runs out.
_ORDER = (
    r"^Streams\.",
    r"Offload|^Disk\.",
    r"^(Encoding|Quantized|Adam8bit|Engine|Prefetcher|Recompute|Lora)\.|Async",
    r"^(RunTime|Checkpoint|Models|Init|Traps|TensorParallel|Hybrid)\.",
    r"",
)
# Its many jobs would spend their time starting CUDA, and it tests only the file system.
_ON_THE_CPU = "Crash.NoneOfManyKillPoints"


def _names(listing: str) -> list[str]:
    """The simulator's own tests are left out."""
    suites = re.findall(r"^(\w+\.)\n((?:  .*\n?)+)", listing, re.MULTILINE)
    names = [suite + test for suite, tests in suites for test in tests.split()]
    return [name for name in names if not name.startswith("Simulat")]


def _place(name: str) -> int:
    return next(index for index, pattern in enumerate(_ORDER) if re.search(pattern, name))


def run_tests(host: Host, wanted: str, way: Program, most: int = 8) -> None:
    """Each test gets the variables and limit of `way`, whose command comes before the test's."""
    supervisor, wanted = host.supervisor, host.options.filter or wanted
    command = ["zeroshard_tests", "--gtest_list_tests", f"--gtest_filter={wanted}"]
    listing = supervisor.output_of(Program(f"listing the tests {way.name}", command))
    if listing is None:
        return
    names = sorted(_names(listing), key=_place)
    if not names:
        supervisor.say(f"{FAILED}no test matches {wanted}")
    left_out = []

    def run(name: str) -> None:
        if not supervisor.has_time():
            left_out.append(name)
            return
        command = [*way.command, "zeroshard_tests", "--gtest_brief=1", f"--gtest_filter={name}"]
        env = {"ZEROSHARD_DEVICE": "cpu"} if name.startswith(_ON_THE_CPU) else way.env
        supervisor.check(replace(way, name=f"{name} {way.name}", command=command, env=env))

    host.side_by_side((partial(run, name) for name in names), most)
    if left_out:
        supervisor.say(
            f"{OUT_OF_TIME}{len(left_out)} of {len(names)} tests {way.name} did not start"
        )
        supervisor.log(f"The tests that did not run {way.name}", ":".join(left_out))
