"""The commands of tools/dev."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from . import (
    build,
    bundle,
    demo,
    fuzz,
    installs,
    lint,
    package,
    python_package,
    reference,
    simulate,
)
from .process import BUILD, ROOT, matrix_variables, run

# These measure resident memory, which ASan's shadow and quarantine add to.
_MEMORY_TESTS = (
    "ItsShareOfLlama|OneAtATime|AndLittleMemory|FreesItsMemory|NeverBecomeWhole|CopyInTheCompute"
    "|NeverInMemory|PredictsThePeak"
)
# Simulated GPUs run these only under --full. Most are about files, flags and processes. Those of
# the last lines take the longest there, and quicker tests take the same paths.
_CPU_TESTS = (
    r"^(Backend|Config|Consolidate|Crash|Example|Export|FloatTypes|Formats|Launchers|Lint|LlamaMath"
    r"|MemoryLimit|Ranges|StoreExchange)\.|^Cli\.(.*CtrlC|Launch|Mistakes|EveryForm|Flags|PlanNames"
    r"|.*Masked|.*Best|Resuming|ABadToken|ConfigsAs|APreset|Sigterm)"
    r"|RankZeroOf512|EveryViewAndInPlace|EvenForOneHuge|TrainingLearnsAlike|StockModulesAndWeights"
    r"|LoadsAtAnyDegreeAndConsolidates|MemoryIsTheModelStateThe|ASplitModelStartsAndTrains"
    r"|FollowZerosFormulae|GlooConforms|ASteadyStep|AdaptersAreTrainedResumed|ADeathDuringAnAsync"
    r"|InitStreamsAModel|PlanIsWithinFive|AGanTrains|AnyLimitsHold"
    r"|WhenCollectivesFinishLate|DestroyingAnEngineFrees"
)
# These take the longest on the CPU, and also run only under --full.
_SLOW_TESTS = (
    "PlanPredictsThePeakOfUnseen|ARankThatStalls|WhereFoldersCannotBeRenamed|WatchdogIsStuck"
    "|ADebuggerStops|GradientsThatShareMemory|OutlastTheTimeout|EveryFormOfTheSameTokens"
    "|TrafficInProportionToTheRanks|TrainingAndResumingGiveTheBits|PlanPredictsLongSequences"
)
_SANITIZED_TESTS = {
    # The example is not built.
    "address": ("-E", f"Example|{_MEMORY_TESTS}"),
    "thread": ("-R", r"Comm\.|Failure\.|Async"),
}


def test(options: argparse.Namespace, extra: list[str]) -> None:
    """Run the tests. Other arguments go to ctest, as in `-R Engine`."""
    if options.sanitize:
        made = build.sanitized_build(options.sanitize).make("zeroshard_tests")
        extra = [*_SANITIZED_TESTS[options.sanitize], *extra]
    elif options.simulate:
        made = build.cpu_build().make()
        extra = extra if options.full or extra else ["-E", f"{_CPU_TESTS}|{_SLOW_TESTS}"]
    else:
        made = (build.wheel_build(options.torch) if options.torch else build.native_build()).make()
        extra = extra if options.full or extra else ["-E", _SLOW_TESTS]
    env = {**made.env, **matrix_variables(options.full)}
    ctest = ("ctest", "--test-dir", str(made.folder), "--output-on-failure", "--no-tests=error")
    # Many tests spend their time waiting, so even a small machine runs three at once.
    command = [*ctest, "--parallel", str(max(3, build.jobs() // 2)), *extra]
    command += ["--build-config", "Full"] if options.full else []
    if options.simulate:
        simulate.Simulator().run(command, env)
    else:
        run(*command, env=env)


def bench(_: argparse.Namespace, extra: list[str]) -> None:
    """Compare speed and memory with DeepSpeed, FSDP2 and DDP, in one run."""
    made = build.native_build().make("zeroshard_cli", "zeroshard_bench")
    if made.preset == "cuda":
        python, env = made.prefix / "bin/python", made.env
    else:
        python, env = python_package.environment()
    script, chart = ROOT / "tools/bench/compare.py", ("--chart", BUILD / "benchmarks.svg")
    run(python, script, made.folder / "bin", *chart, *extra, env=env, cwd=None)


def resume_matrix(_: argparse.Namespace, extra: list[str]) -> None:
    """Save and resume across stages, world sizes and tensor-parallel degrees. Needs --data."""
    program = build.native_build().make("zeroshard_cli").program("zeroshard")
    run(sys.executable, ROOT / "tools/resume_matrix.py", program, *extra, cwd=None)


def install(options: argparse.Namespace, _: list[str]) -> None:
    """Install the libraries, headers and programs under PREFIX."""
    made = build.native_build().make("zeroshard_cli")
    run(
        "cmake", "--install", made.folder, "--prefix", Path(options.prefix).absolute(), env=made.env
    )


def execute(command: list[str]) -> None:
    made = build.native_build().make("zeroshard_cli")
    os.execvpe(command[0], command, made.env)


Command = Callable[[argparse.Namespace, "list[str]"], None]
_COMMANDS: dict[str, Command] = {
    "demo": demo.demo,
    "test": test,
    "python": python_package.python,
    "simulate": simulate.simulate,
    "lint": lint.lint,
    "interop": python_package.interop,
    "docs": reference.docs,
    "bench": bench,
    "resume-matrix": resume_matrix,
    "gpu-bundle": bundle.gpu_bundle,
    "fuzz": fuzz.fuzz,
    "install": install,
    "installs": installs.installs,
    "package": package.package,
}
_PASS_ARGUMENTS_ON = ("demo", "test", "python", "interop", "bench", "resume-matrix")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/dev", description="Each command first sets up and builds what it needs."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    each = {
        name: commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        for name, command in _COMMANDS.items()
    }
    each["test"].add_argument(
        "--full", action="store_true", help="run the slow tests, and matrices whole"
    )
    other = each["test"].add_mutually_exclusive_group()
    other.add_argument("--sanitize", choices=_SANITIZED_TESTS, help="address includes UBSan")
    other.add_argument("--simulate", action="store_true", help="on 8 simulated GPUs")
    other.add_argument("--torch", metavar="VERSION", help="against that wheel from PyPI")
    simulate.add_arguments(each["simulate"])
    python_package.add_arguments(each["python"])
    each["interop"].add_argument("--full", action="store_true", help="also run the slow tests")
    installs.add_arguments(each["installs"])
    each["lint"].add_argument("--fix", action="store_true", help="only reformat the files")
    each["fuzz"].add_argument("--seconds", type=int, default=60, help="for each reader")
    each["package"].add_argument(
        "--fetch", action="store_true", help="also try the archive and FetchContent"
    )
    bundle.add_arguments(each["gpu-bundle"])
    each["install"].add_argument("prefix", metavar="PREFIX")
    running = commands.add_parser("exec", help="Run a command in the build environment.")
    running.add_argument("words", metavar="CMD", nargs="+")
    return parser


def main() -> int:
    words = sys.argv[1:]
    try:
        if len(words) > 1 and words[0] == "exec" and not words[1].startswith("-"):
            execute(words[1:])
        parser = _parser()
        options, extra = parser.parse_known_args(words)
        if options.command == "exec":
            execute(options.words)
        if extra and options.command not in _PASS_ARGUMENTS_ON:
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        _COMMANDS[options.command](options, extra)
    except subprocess.CalledProcessError as error:
        print(f"tools/dev: {Path(error.cmd[0]).name} failed; its output is above.", file=sys.stderr)
        return max(error.returncode, 1)
    except OSError as error:
        print(f"tools/dev: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
