"""Runs the sides of a comparison in turn, and checks that they computed the same."""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shapes import SHAPES, shrunk

Json = dict[str, Any]

# glibc's best settings for speed and for memory. Every side gets both.
FAST_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
LEAN_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "131072"}
# The first steps allocate, and learn the order in which parameters are used.
WARM_UP_STEPS = 2
_PROGRAMS = {
    "zeroshard": "zeroshard_bench",
    "floor": "zeroshard_bench",
    "kernel": "zeroshard_kernel_bench",
}


@dataclass
class Side:
    """One contender. Its task has the keys `side`, `work`, `model` and `config`, and as the work
    needs them `batch`, `length`, `steps`, `folder` and `bytes`."""

    name: str
    task: Json
    env: dict[str, str] = field(default_factory=dict)
    ranks: int | None = None
    prepare: Callable[[], object] = lambda: None
    seconds: list[float] = field(default_factory=list)  # Of the slowest rank, in each run.
    mib: float | None = None  # Of the largest rank, in the last run that measured it.
    losses: list[float] = field(default_factory=list)
    disk_bytes: list[int] = field(default_factory=list)  # What a Python rank read and wrote last.

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def _warm_up(side: Side) -> int:
    return int(side.task.get("warm_up", WARM_UP_STEPS))


def _slowest(reports: list[Json]) -> list[float]:
    return [max(each) for each in zip(*(report["seconds"] for report in reports))]


class Runner:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch

    def _execute(self, *words: object, env: dict[str, str]) -> str:
        command = [str(word) for word in words]
        peers = {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
        if self.options.device == "cpu":
            peers |= {"DS_ACCELERATOR": "cpu", "ZEROSHARD_DEVICE": "cpu"}
        variables = {**os.environ, **peers, **env}
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def zeroshard(self, *words: object, env: dict[str, str] | None = None) -> str:
        return self._execute(self.options.programs / "zeroshard", *words, env=env or {})

    def shape(self, model: str) -> Json:
        return shrunk(SHAPES[model]) if self.options.small else SHAPES[model]

    def config_file(self, model: str) -> Path:
        path = self.scratch / f"{model}.json"
        path.write_text(json.dumps(self.shape(model)))
        return path

    def parameters(self, model: str) -> int:
        plan = self.zeroshard("plan", "--json", "--model", self.config_file(model))
        return int(json.loads(plan)["parameters"])

    def checkpoint(self, model: str) -> Path:
        path = self.scratch / f"{model} checkpoint"
        if not path.exists():
            ranks = self.options.ranks
            self.zeroshard("init", "-n", ranks, "--model", self.config_file(model), "--out", path)
        return path

    def folder(self, model: str) -> Path:
        """Random weights in Hugging Face's form, from which all sides start."""
        path = self.scratch / f"{model} folder"
        if not path.exists():
            self.zeroshard("consolidate", self.checkpoint(model), path)
            os.sync()
        return path

    def run(self, side: Side, malloc: dict[str, str], **changes: object) -> list[Json]:
        cold = self.options.cold or self.options.small or self.options.device != "cpu"
        task = {"warm_mib": 3500, **side.task, **changes, **({"warm_mib": 0} if cold else {})}
        program = (
            [self.options.programs / _PROGRAMS[task["side"]]]
            if task["side"] in _PROGRAMS
            else [sys.executable, Path(__file__).with_name(task.get("script", "peer.py"))]
        )
        side.prepare()
        env = {**malloc, **side.env}
        ranks = side.ranks or self.options.ranks
        printed = self.zeroshard(
            "launch", "-n", ranks, *program, json.dumps(task, default=str), env=env
        )
        return [json.loads(line) for line in re.findall(r'\{"seconds".*', printed)]

    def time(self, sides: list[Side], malloc: dict[str, str], least_repeats: int = 1) -> list[Side]:
        for _ in range(max(self.options.repeats, 1 if self.options.small else least_repeats)):
            for side in sides:
                reports = self.run(side, malloc)
                slowest = _slowest(reports)
                side.seconds.append(statistics.median(slowest[_warm_up(side) :] or slowest))
                # A table comes only after all its sides, and so is lost if one of them hangs.
                print(f"{side.name}: {side.seconds[-1]:.3g} s", file=sys.stderr, flush=True)
                by_step = zip(*(report["losses"] for report in reports))
                side.losses = [statistics.mean(losses) for losses in by_step]
                side.disk_bytes = reports[0].get("disk", [])
                weighs = malloc is LEAN_MALLOC or self.options.device != "cpu"
                if weighs and side.task["side"] != "kernel":
                    side.mib = max(report["mib"] for report in reports)
        return sides

    def take_turns(
        self, side: Side, malloc: dict[str, str], **changes: object
    ) -> tuple[list[float], list[float]]:
        """The times of two sides that take turns in one job, without those of the warm-up."""
        slowest = _slowest(self.run(side, malloc, **changes))[2 * WARM_UP_STEPS :]
        return slowest[0::2], slowest[1::2]

    def alternate(self, side: Side, floor: Side, steps: int) -> list[Side]:
        """Times the steps of two sides of zeroshard in one job, in which they take turns."""
        for _ in range(self.options.repeats):
            ours, floors = self.take_turns(
                side, FAST_MALLOC, work="alternate", steps=steps, floor_config=floor.task["config"]
            )
            side.seconds.append(statistics.median(ours))
            floor.seconds.append(statistics.median(floors))
        return [side, floor]

    def weigh(self, sides: list[Side]) -> None:
        """Measures the memory of steps that were timed with the allocator set for speed."""
        for side in sides:
            if side.mib is None:
                reports = self.run(side, LEAN_MALLOC, steps=_warm_up(side) + 1, warm_mib=0)
                side.mib = max(report["mib"] for report in reports)


def loss_gap(sides: list[Side], in_bf16: bool = False) -> float:
    """The largest relative difference from the first side's losses. Exits if it is too large."""
    gap = 0.0
    for side in sides[1:]:
        # Ranks that do not communicate train on half the batch, and agree in the first step only.
        count = 1 if side.task["side"] in ("floor", "plain") else None
        pairs = list(zip(side.losses, sides[0].losses, strict=True))[:count]
        gaps = [abs(theirs / ours - 1) for theirs, ours in pairs]
        bound = 2e-2 if in_bf16 or side.task["config"]["bf16"]["enabled"] else 1e-4
        if not all(each < bound for each in gaps):
            sys.exit(f"The losses of {side.name} and {sides[0].name} differ: {pairs}")
        gap = max(gap, *gaps)
    return gap
