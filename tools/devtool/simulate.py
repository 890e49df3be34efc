"""Runs commands on the simulated GPUs of tests/simulator."""

from __future__ import annotations

import argparse
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import build
from .process import ROOT

_MOST_GPUS = 64
_MOST_FAULTS_SHOWN = 20
# The fields of `Counts` in tests/simulator/report.h.
_COUNTS = (
    "collectives",
    "launches",
    "host_syncs",
    "peak_bytes",
    "overlapped_collectives",
    "overlapped_copies",
    "peak_pinned_bytes",
)


def gpu_count(word: str) -> int:
    if not word.isdecimal() or not 1 <= int(word) <= _MOST_GPUS:
        raise argparse.ArgumentTypeError(f"'{word}' is not a number from 1 to {_MOST_GPUS}")
    return int(word)


def byte_count(word: str) -> int:
    """K, KiB and the like are powers of 1024, and KB and the like are powers of 1000."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d\d?)?) ?(?:([kmgt])(i?b|i)?|b)?", word.strip().lower())
    if match:
        unit = (1000 if match[3] == "b" else 1024) ** " kmgt".index(match[2] or " ")
        if 1 <= (count := float(match[1]) * unit) < 2**62:
            return int(count)
    raise argparse.ArgumentTypeError(f"'{word}' is not a size such as 512MiB, 80GB or 5e8")


@dataclass(frozen=True)
class Simulator:
    gpus: int = 8
    memory: int | None = None
    counts: Path | None = None

    def run(self, command: Sequence[str | Path], env: Mapping[str, str]) -> None:
        """Exits if the simulator reports a fault in any process, even one that the command hid."""
        folder = build.cpu_build().make("zeroshard_preload").folder / "simulator"
        with tempfile.TemporaryDirectory() as log:
            variables = {
                **env,
                # LD_PRELOAD cannot hold a path with a space, so the library is found by its name.
                "LD_LIBRARY_PATH": _prepend(folder, env.get("LD_LIBRARY_PATH")),
                "LD_PRELOAD": _prepend("libzeroshard_preload.so", env.get("LD_PRELOAD")),
                "PYTHONPATH": _prepend(ROOT / "tests/simulator/python", env.get("PYTHONPATH")),
                "ZEROSHARD_SIMULATOR_GPUS": str(self.gpus),
                "ZEROSHARD_SIMULATOR_MEMORY": str(self.memory or ""),
                "ZEROSHARD_SIMULATOR_LOG": log,
            }
            done = subprocess.run(command, env=variables, check=False)
            if self.counts:
                self.counts.write_text(json.dumps(_totals(Path(log))) + "\n")
            if (faults := Path(log, "faults")).exists():
                lines = list(dict.fromkeys(faults.read_text(errors="replace").splitlines()))
                heading = f"tools/dev: the simulator reported {len(lines)} fault(s):"
                sys.exit("\n".join([heading, *lines[:_MOST_FAULTS_SHOWN]]))
        done.check_returncode()


def _prepend(entry: str | Path, rest: str | None) -> str:
    return os.pathsep.join(filter(None, [str(entry), rest]))


def _totals(log: Path) -> dict[str, int]:
    """A command may run several jobs, each with a rank 0 of its own."""
    jobs = [struct.unpack(f"{len(_COUNTS)}q", path.read_bytes()) for path in log.glob("counts-*")]
    columns = zip(_COUNTS, zip((0,) * len(_COUNTS), *jobs))
    return {name: max(each) if name.startswith("peak_") else sum(each) for name, each in columns}


def simulate(options: argparse.Namespace, _: list[str]) -> None:
    """Run zeroshard, the tests or a program linked against the CPU build on simulated GPUs."""
    command = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not command:
        sys.exit("tools/dev: give a command, as in `tools/dev simulate zeroshard train --help`.")
    if options.counts and (options.counts.is_dir() or not options.counts.parent.is_dir()):
        sys.exit(f"tools/dev: --counts is {options.counts}. Give a file in a folder that exists.")
    # The project's own programs are built if the command names them.
    names = {Path(word).name for word in command}
    targets = {"zeroshard_cli", *names & {"zeroshard_tests", "zeroshard_bench"}}
    made = build.cpu_build().make(*(["all"] if "ctest" in names else sorted(targets)))
    Simulator(options.gpus, options.memory, options.counts).run(command, made.env)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=gpu_count, default=8, metavar="N", help="default: 8")
    parser.add_argument("--memory", type=byte_count, metavar="SIZE", help="of a GPU, as in 512MiB")
    parser.add_argument("--counts", type=Path, metavar="FILE", help="write rank 0's totals as JSON")
    parser.add_argument("words", metavar="COMMAND...", nargs=argparse.REMAINDER)
