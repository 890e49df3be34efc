"""The tests that pytest runs: those of the Python package, and those beside the peers."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from . import build, installs, simulate
from .peers import oldest_python, peers_environment
from .process import ROOT, run


def environment() -> tuple[Path, dict[str, str]]:
    """Builds the package. Returns a Python that has the peers, and the variables that it needs."""
    peers = peers_environment()
    made = build.cpu_build().with_python(peers / "bin/python")
    made.make("zeroshard_cli", "zeroshard_python")
    return peers / "bin/python", {
        **os.environ,
        "PATH": os.pathsep.join(map(str, [made.folder / "bin", peers / "bin", os.environ["PATH"]])),
        "PYTHONPATH": str(made.folder / "python"),
        # torch.compile needs a compiler.
        "CXX": made.env["CXX"],
        # DeepSpeed compiles its NVMe offload against libaio.
        "CFLAGS": f"-I{peers}/include",
        "CPATH": str(peers / "include"),
        "LDFLAGS": f"-L{peers}/lib",
        "LIBRARY_PATH": str(peers / "lib"),
    }


def _pytest(interpreter: Path, folder: str, marks: list[str]) -> list[str | Path]:
    # Most tests run two ranks, which often wait for each other.
    workers = str(max(2, build.jobs() // 2))
    selection = ("-m", " and ".join(marks), ROOT / "tests" / folder)
    return [interpreter, "-m", "pytest", "--numprocesses", workers, *selection]


def python(options: argparse.Namespace, extra: list[str]) -> None:
    """Test the Python package. Other arguments go to pytest, as in `-k trainer`."""
    if options.versions == "newest":
        interpreter, env = installs.newest_environment()
    else:
        interpreter, env = environment()
        interpreter = oldest_python() if options.versions == "oldest" else interpreter
    marks = [] if options.full else ["not full"]
    if options.simulate:
        simulate.Simulator().run([*_pytest(interpreter, "python", [*marks, "gpu"]), *extra], env)
    else:
        run(*_pytest(interpreter, "python", marks), *extra, env={**env, "ZEROSHARD_DEVICE": "cpu"})


def interop(options: argparse.Namespace, extra: list[str]) -> None:
    """Test against the real PyTorch, DeepSpeed and transformers. Other arguments go to pytest."""
    benchmarks = ["zeroshard_bench"] if options.full else []
    made = build.cpu_build().make("zeroshard_cli", "zeroshard_interop", *benchmarks)
    peers = peers_environment()
    path = os.pathsep.join([str(made.folder / "bin"), str(peers / "bin"), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "ZEROSHARD_DEVICE": "cpu"}
    command = _pytest(peers / "bin/python", "interop", [] if options.full else ["not full"])
    # The tests of a file share their slow fixtures, and those on two hosts share their names.
    run(*command, "--dist", "loadfile", *extra, env=env)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="also run the slow tests and sweeps")
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--simulate", action="store_true", help="on simulated GPUs")
    other.add_argument(
        "--versions",
        choices=("oldest", "newest"),
        help="the oldest supported transformers, or whatever pip gives today, PyTorch included",
    )
